//! Softmax + top-k.

use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    array::{Array, FLOATS, normal, pick},
    problems::top_k::TopK,
    suite::Suite,
};

/// A logit by its id.
type Pattern = fn(&mut Rng, usize) -> f64;

fn spaced<const GAP: usize>(rng: &mut Rng, id: usize) -> f64 {
    normal(rng) + if id.is_multiple_of(GAP) && (3..67).contains(&(id / GAP)) { 20.0 } else { 0.0 }
}

const PATTERNS: [(&str, Pattern); 14] = [
    ("normal", |rng, _| 3.0 * normal(rng)),
    ("equal", |_, _| 1.5),
    ("ascending", |_, id| id as f64 / 4096.0),
    ("descending", |_, id| id as f64 / -4096.0),
    ("adjacent-winners", spaced::<1>),
    ("winners-32-apart", spaced::<32>),
    ("winners-256-apart", spaced::<256>),
    ("winners-1024-apart", spaced::<1024>),
    ("one-far-ahead", |rng, id| normal(rng) + if id == 17 { 200.0 } else { 0.0 }),
    ("signed-zeros", |rng, _| pick(rng, &[0.0, -0.0, -1.0])),
    ("mostly-masked", |rng, id| if id % 5000 == 9 { normal(rng) } else { f64::NEG_INFINITY }),
    ("all-masked", |_, _| f64::NEG_INFINITY),
    ("mostly-nan", |rng, id| if id % 9000 == 4 { pick(rng, &[1.0, f64::NEG_INFINITY]) } else { f64::NAN }),
    ("one-infinity", |rng, id| if id == 20 { f64::INFINITY } else { normal(rng) }),
];

/// Rows that each follow a random pattern.
pub(super) fn random_logits(rng: &mut Rng, shape: &[usize]) -> Array {
    let (columns, mut pattern) = (shape[shape.len() - 1], PATTERNS[0].1);
    Array::from_fn(pick(rng, &FLOATS), shape, |index| {
        if index % columns == 0 {
            pattern = PATTERNS[rng.usize(..2 * PATTERNS.len()).saturating_sub(PATTERNS.len())].1;
        }
        pattern(rng, index % columns)
    })
}

fn random(rng: &mut Rng) -> TopK {
    let most = pick(rng, &[40, 1000, 9000, 60_000]);
    let (columns, most_k) = (rng.usize(1..most), pick(rng, &[8, 32, 300, 1024]));
    let shape = [&[rng.usize(1..4), rng.usize(1..5)][rng.usize(..2)..], &[columns]].concat();
    let problem = TopK::new(random_logits(rng, &shape), rng.usize(1..=most_k.min(columns)));
    TopK { temperature: pick(rng, &[1.0, 0.7, 4.0]), renormalize: rng.bool(), ..problem }
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    suite.known(
        "top_k/ties-go-to-the-lower-id",
        |_| TopK::new(Array::filled(DType::F32, &[1, 100], 2.0), 2),
        |place| place as f64,
    );
    for (name, pattern) in PATTERNS {
        for (rows, columns, k) in [(2, 128, 4), (1, 70_000, 64), (150, 20_000, 64), (1, 70_000, 1024)] {
            suite.case(format!("top_k/{name}-{rows}x{columns}-k{k}"), move |rng| {
                TopK::new(Array::from_fn(DType::F32, &[columns], |id| pattern(rng, id)).reshaped(&[rows, columns]), k)
            });
        }
    }
    suite.known(
        "top_k/winners-then-the-lowest-ids",
        |_| {
            TopK::new(
                Array::from_fn(DType::F32, &[1, 8320], |id| if id >= 8220 { 8320.0 - id as f64 } else { 0.0 }),
                1024,
            )
        },
        |place| if place < 100 { 8220 + place } else { place - 100 } as f64,
    );
    suite.case("top_k/last-token-slice", |rng| TopK {
        last_token: true,
        ..TopK::new(Array::normal(rng, DType::F16, &[3, 2, 50_257], 3.0), 50)
    });
    suite.case("top_k/no-rows", |_| TopK::new(Array::filled(DType::F32, &[0, 9], 0.0), 2));
    suite.random("top_k", 20, random);
}
