//! Attention's options: each alone, each across a merge, and in random combinations.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    array::{Array, FLOATS, normal, pick},
    compare,
    placed::Layout,
    problems::{
        attention::{Attention, Shape},
        merge::Merge,
        solve,
    },
    suite::Suite,
};

type Setter = fn(&mut Rng, Attention) -> Attention;

fn per_head(rng: &mut Rng, problem: &Attention, value: fn(&mut Rng) -> f64) -> Array {
    Array::from_fn(pick(rng, &FLOATS), &[problem.inputs["q"].shape[1]], |_| value(rng))
}

/// The options that change what a query sees, or how it weighs it.
const MEANINGS: [(&str, Setter); 6] = [
    ("scale", |rng, problem| Attention { scale: Some(pick(rng, &[0.3, -0.1, 0.015625])), ..problem }),
    ("window", |rng, problem| Attention { window: Some(pick(rng, &[1, 17, 128, 900])), ..problem }),
    ("soft-cap", |rng, problem| Attention { soft_cap: Some(pick(rng, &[1.5, 30.0])), ..problem }),
    ("sinks", |rng, problem| {
        let sinks = per_head(rng, &problem, |rng| 3.0 + 3.0 * normal(rng));
        problem.with("sinks", sinks)
    }),
    ("alibi", |rng, problem| {
        let slopes = per_head(rng, &problem, |rng| 0.5f64.powi(rng.i32(1..9)));
        problem.with("alibi_slopes", slopes)
    }),
    ("starts", |rng, problem| {
        let starts = problem.inputs["lengths"].map(|_, length| length * 1.2 * rng.f64() - 2.0);
        problem.with("starts", starts)
    }),
];

const OTHERS: [(&str, Setter); 6] = [
    ("lse", |_, problem| Attention { lse: true, ..problem }),
    ("other-output-dtype", |rng, problem| Attention { out: pick(rng, &FLOATS), ..problem }),
    ("batch-invariant", |_, problem| Attention { batch_invariant: true, ..problem }),
    ("low-max-queries", |_, problem| Attention { max_queries: Some(1), ..problem }),
    ("positions", |rng, problem| {
        let positions =
            Array::from_fn(DType::I32, &[problem.tokens()], |_| pick(rng, &[40.0, 400.0, 1e5]) * (rng.f64() - 0.1));
        problem.with("query_positions", positions)
    }),
    ("padding-rows", |rng, problem| {
        let Some(offsets) = problem.inputs.get("query_offsets").map(|offsets| offsets.map(|_, offset| offset + 1.0))
        else {
            return problem;
        };
        let q = &problem.inputs["q"];
        let q = Array::normal(rng, q.dtype, &[q.shape[0] + 4, q.shape[1], q.shape[2]], 1.0);
        problem.with("q", q).with("query_offsets", offsets)
    }),
];

fn random(rng: &mut Rng) -> Attention {
    let (dtype, kv_heads) = (pick(rng, &FLOATS), rng.usize(1..4));
    let cache = if dtype == DType::F32 { dtype } else { pick(rng, &[dtype, dtype, DType::E4M3, DType::E5M2]) };
    let (most_queries, alike) = (pick(rng, &[1, 1, 5, 60]), rng.bool());
    let sequence = |rng: &mut Rng| {
        let longest = pick(rng, &[20, 300, 2500]);
        (rng.usize(..longest), if alike { most_queries } else { rng.usize(..=most_queries) })
    };
    let shape = Shape {
        dtype,
        cache,
        kv_heads,
        q_heads: kv_heads * pick(rng, &[1, 2, 3, 8, 12]),
        dim: pick(rng, &[16, 24, 64, 64, 80, 128, 184]),
        page: pick(rng, &[None, Some(2), Some(8), Some(16), Some(64)]),
        key_packed: rng.usize(..4) == 0,
        sequences: (0..rng.usize(1..6)).map(|_| sequence(rng)).collect(),
    };
    let mut problem = Attention::new(rng, &shape);
    for name in ["k_scale", "v_scale"].into_iter().filter(|_| cache != dtype) {
        problem = problem.with(name, Array::from_fn(DType::F32, &[pick(rng, &[1, kv_heads])], |_| 0.5 + rng.f64()));
    }
    for (_, set) in MEANINGS.iter().chain(OTHERS.iter().rev()) {
        if rng.usize(..3) == 0 {
            problem = set(rng, problem);
        }
    }
    problem.poisoned()
}

/// Attends to each third of one sequence's pages, and checks their merge against the whole.
fn merged_in_three<B: Backend>(backend: &B, rng: &mut Rng, set: Setter) -> anyhow::Result<()> {
    const THIRD: usize = 320;
    let shape = Shape { sequences: vec![(3 * THIRD - 7, 3)], ..Shape::decode(4, 2, 64, &[]).of(DType::F32) };
    let whole = Attention::new(rng, &shape);
    let whole = set(rng, whole);
    let mut results = [Vec::new(), Vec::new()];
    for first in [0, THIRD, 2 * THIRD] {
        let mut part = Attention { lse: true, ..whole.clone() }
            .with(
                "page_table",
                Array::from_fn(DType::I32, &[1, THIRD / 16], |page| whole.inputs["page_table"].get(first / 16 + page)),
            )
            .with("lengths", whole.inputs["lengths"].map(|_, length| (length - first as f64).min(THIRD as f64)))
            .with(
                "query_positions",
                Array::from_fn(DType::I32, &[3], |token| (whole.position(0, token) - first as i64) as f64),
            );
        part.inputs.entry("starts").and_modify(|starts| *starts = starts.map(|_, start| start - first as f64));
        part.inputs.retain(|&name, _| name != "sinks" || first == THIRD);
        for (result, output) in results.iter_mut().zip(solve(backend, &part, &[Layout::RowMajor], rng)?) {
            result.extend((0..output.len()).map(|index| output.get(index)));
        }
    }
    let [outputs, lses] = results;
    let merge = Merge::new(
        Array::new(DType::F32, &[3, 3, 4, 64], outputs),
        Array::new(DType::F32, &[3, 3, 4], lses),
        DType::F32,
    );
    let merged = &solve(backend, &merge, &[Layout::RowMajor], rng)?[0];
    (0..12).try_for_each(|row| compare::row(whole.tolerance(), merged, row, &whole.reference(row / 4, row % 4).0))
}

/// The first sequence gives the same bits whichever others share its call.
fn invariant<B: Backend>(backend: &B, rng: &mut Rng, first: (usize, usize)) -> anyhow::Result<()> {
    let sequences = [first, (50, 3), (900, 40)].into_iter().chain([(333, 1); 150]).collect();
    let crowd = Attention::new(rng, &Shape { sequences, ..Shape::decode(8, 2, 64, &[]) });
    let crowd = Attention { batch_invariant: true, out: DType::F32, ..crowd };
    let mut alone = crowd.clone();
    alone.inputs.remove("query_offsets");
    for (name, rows) in [("q", first.1), ("lengths", 1), ("page_table", 1)] {
        alone.inputs.entry(name).and_modify(|array| array.shape[0] = rows);
    }
    let [crowd, alone] =
        [solve(backend, &crowd, &[Layout::RowMajor], rng)?, solve(backend, &alone, &[Layout::RowMajor], rng)?];
    ensure!(crowd[0].bytes.starts_with(&alone[0].bytes), "the sequence's bits depend on its batch");
    Ok(())
}

fn random_merge(rng: &mut Rng) -> Merge {
    let shape = [pick(rng, &[1, 3, 40]), rng.usize(1..4), rng.usize(1..7), pick(rng, &[8, 64, 200])];
    let lses = Array::from_fn(DType::F32, &shape[..3], |_| {
        if rng.usize(..3) == 0 { f64::NEG_INFINITY } else { 200.0 + 3.0 * normal(rng) }
    });
    let outputs = Array::from_fn(pick(rng, &FLOATS), &shape, |index| {
        if lses.get(index / shape[3]).is_finite() { normal(rng) } else { f64::NAN }
    });
    Merge::new(outputs, lses, pick(rng, &FLOATS))
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    for (name, set) in MEANINGS.into_iter().chain(OTHERS) {
        suite.case(format!("attention/{name}-alone"), move |rng| {
            let problem = Attention::new(
                rng,
                &Shape { sequences: vec![(2100, 1), (150, 90), (33, 4), (2, 5)], ..Shape::decode(8, 2, 64, &[]) },
            );
            set(rng, problem).poisoned()
        });
    }
    for (name, set) in MEANINGS {
        suite.custom(format!("merge/thirds-with-{name}"), move |backend, rng| merged_in_three(backend, rng, set));
    }
    for (path, first) in [("decode", (5000, 1)), ("prefill", (700, 50))] {
        suite.custom(format!("attention/batch-invariant-bits-in-{path}"), move |backend, rng| {
            invariant(backend, rng, first)
        });
    }
    suite.random("attention", 32, random);
    suite.random("merge", 6, random_merge);
}
