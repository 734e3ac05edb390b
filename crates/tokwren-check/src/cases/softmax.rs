//! Softmax.

use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    array::{Array, FLOATS, normal, pick},
    problems::softmax::Softmax,
    suite::Suite,
};

fn random(rng: &mut Rng) -> Softmax {
    let (rank, dtype) = (rng.usize(1..5), pick(rng, &FLOATS));
    let (mut shape, axis): (Vec<_>, _) = ((0..rank).map(|_| pick(rng, &[1, 2, 3, 5, 8])).collect(), rng.usize(..rank));
    shape[rank - 1] = pick(rng, &[1, 3, 8, 40, 100]);
    let longest = pick(rng, &[9, 70, 600, 6000]).min(200_000 / shape.iter().product::<usize>());
    shape[axis] = rng.usize(1..=longest).next_multiple_of(pick(rng, &[1, 8]));
    let x = Array::from_fn(dtype, &shape, |_| if rng.usize(..10) == 0 { f64::NEG_INFINITY } else { 6.0 * normal(rng) });
    let (padding, in_place) = pick(rng, &[(0, false), (0, true), (8, false), (27, false)]);
    Softmax { padding, in_place, log: rng.usize(..3) == 0, transposed: rng.usize(..4) == 0, ..Softmax::new(x, axis) }
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    let last_alone = |_: &mut Rng| {
        Softmax::new(Array::from_fn(DType::F32, &[32_768], |i| if i == 32_767 { -4.0 } else { f64::NEG_INFINITY }), 0)
    };
    suite.known("softmax/only-the-last-is-finite", last_alone, |index| f64::from(index == 32_767));
    for (dtype, most) in [(DType::F32, 3e38), (DType::BF16, 3e38), (DType::F16, 65_504.0)] {
        let extremes = move |_: &mut Rng| {
            Softmax::new(Array::new(dtype, &[2, 4], [most, -most, most, 0.0, -most, -most, -most, -most]), 1)
        };
        suite.known(format!("softmax/extreme-{dtype}"), extremes, |index| {
            [0.5, 0.0, 0.5, 0.0, 0.25, 0.25, 0.25, 0.25][index]
        });
    }
    suite.known(
        "softmax/axis-of-one",
        |rng| Softmax::new(Array::normal(rng, DType::F16, &[50, 1, 3], 3.0), 1),
        |_| 1.0,
    );
    suite.case("softmax/padded-197-to-224", |rng| Softmax {
        padding: 27,
        ..Softmax::new(Array::normal(rng, DType::F16, &[5, 197, 3], 3.0), 1)
    });
    suite.known(
        "softmax/nothing-but-padding",
        |_| Softmax { padding: 5, ..Softmax::new(Array::filled(DType::F32, &[3, 0], 0.0), 1) },
        |_| 0.0,
    );
    suite.case("softmax/no-slices", |_| Softmax::new(Array::filled(DType::F32, &[0, 7], 0.0), 1));

    for (length, log) in [5, 700, 40_000].into_iter().flat_map(|length| [(length, false), (length, true)]) {
        suite.case(
            format!("softmax/slices-that-are-not-finite-{length}{}", if log { "-log" } else { "" }),
            move |rng| {
                let x = Array::normal(rng, DType::F32, &[4, length], 3.0).map(|index, x| {
                    match (index / length, index % length) {
                        (0, _) => f64::NEG_INFINITY,
                        (1, 3) => f64::NAN,
                        (2, 3) => f64::INFINITY,
                        _ => x,
                    }
                });
                Softmax { log, padding: 4, ..Softmax::new(x, 1) }
            },
        );
    }
    // From part of a warp to more than a cluster holds.
    let shapes =
        [[999, 2, 1], [300, 32, 1], [70, 197, 1], [9, 4096, 1], [3, 50_257, 1], [1, 201_088, 1], [2, 1_100_001, 1]];
    let columns = [[2, 21, 5000], [3, 4096, 64], [2, 70_001, 3], [1, 40_000, 40]];
    for ([outer, length, inner], dtype) in
        shapes.into_iter().chain(columns).flat_map(|shape| [(shape, DType::F32), (shape, DType::BF16)])
    {
        suite.case(format!("softmax/{outer}x{length}x{inner}-{dtype}"), move |rng| Softmax {
            in_place: dtype == DType::BF16,
            ..Softmax::new(Array::normal(rng, dtype, &[outer, length, inner], 3.0), 1)
        });
    }
    // Short odd slices, and a few slices interleaved.
    let short = [[9001, 3, 1], [777, 7, 3], [301, 33, 1], [50, 5, 37]];
    let interleaved = [[41, 197, 3], [9, 1024, 7], [5, 4099, 6], [3, 200_003, 5], [70, 64, 2]];
    for (index, shape @ [outer, length, inner]) in short.into_iter().chain(interleaved).enumerate() {
        for dtype in [DType::F32, DType::F16] {
            suite.case(format!("softmax/odd-{outer}x{length}x{inner}-{dtype}"), move |rng| {
                // Each inner slice has its own level, so that none can pass with another's statistics.
                let x = Array::normal(rng, dtype, &shape, 3.0).map(|place, x| x + 40.0 * (place % inner) as f64);
                Softmax { log: index % 3 == 1, in_place: index % 2 == 1, ..Softmax::new(x, 1) }
            });
        }
    }
    suite.case("softmax/odd-padded", |rng| Softmax {
        padding: 8,
        ..Softmax::new(Array::normal(rng, DType::F16, &[5, 197, 3], 3.0), 1)
    });
    suite.random("softmax", 32, random);
}
