//! The shapes and caches that take each of attention's paths.

use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    host::{array::Array, random::FLOATS},
    problems::attention::{Attention, Sequence, Shape},
    suite::{Case, Suite},
};

/// Decoding sequences, a whole prompt, an empty sequence, a few drafted tokens and a chunk of a prompt.
const MIXED: &[Sequence] = &[
    Sequence { length: 700, queries: 1 },
    Sequence { length: 150, queries: 150 },
    Sequence { length: 0, queries: 0 },
    Sequence { length: 33, queries: 4 },
    Sequence { length: 2100, queries: 1 },
    Sequence { length: 90, queries: 19 },
];

/// Chunks so far into their sequences that a GPU splits the keys, beside a decoding sequence.
const LATE_CHUNKS: &[Sequence] = &[
    Sequence { length: 2500, queries: 19 },
    Sequence { length: 900, queries: 1 },
    Sequence { length: 1301, queries: 70 },
];

/// The same kinds in few tokens, for heads that are slow to check.
pub const BRIEF: &[Sequence] = &[
    Sequence { length: 1100, queries: 1 },
    Sequence { length: 21, queries: 21 },
    Sequence { length: 0, queries: 0 },
    Sequence { length: 150, queries: 3 },
];

fn add_shape<'a, B: Backend>(suite: &'a mut Suite<B>, name: &str, shape: Shape) -> &'a mut Case<B> {
    suite.case(format!("attention/{name}"), move |rng| Attention::new(rng, &shape).poisoned())
}

fn add_heads<B: Backend>(suite: &mut Suite<B>) {
    let three_sequences = Shape::new(&[
        Sequence { length: 1300, queries: 1 },
        Sequence { length: 77, queries: 2 },
        Sequence { length: 40, queries: 17 },
    ]);
    for ratio in [1, 5, 7, 16, 64] {
        let shape = Shape { q_heads: ratio * three_sequences.kv_heads, ..three_sequences.clone() };
        add_shape(suite, &format!("ratio-{ratio}"), shape);
    }
    for dim in [8, 40, 96, 128, 256] {
        for dtype in FLOATS {
            let shape = Shape { q_heads: 4, kv_heads: 1, dim, ..Shape::new(MIXED).in_dtype(dtype) };
            add_shape(suite, &format!("head-{dim}-{dtype}"), shape);
        }
    }
    for dim in [64, 128, 192, 256] {
        let shape = Shape { q_heads: 3, kv_heads: 1, dim, ..Shape::new(LATE_CHUNKS) };
        add_shape(suite, &format!("late-chunks-{dim}"), shape);
    }
    add_shape(suite, "wide/head-512", Shape { dim: 512, ..Shape::new(BRIEF) });
    add_shape(
        suite,
        "wide/narrow-values",
        Shape { dim: 192, v_dim: Some(128), ..Shape::new(BRIEF).in_dtype(DType::F16) },
    );
    for keys in [50, 700, 2500] {
        let shape = Shape { q_heads: 22, kv_heads: 11, dim: 32, ..Shape::decode(&[keys]) };
        add_shape(suite, &format!("eleven-kv-heads-{keys}-keys"), shape);
    }
}

/// A sequence of one key for each 8-bit code, which fills its value.
fn every_code(rng: &mut Rng, cache: DType) -> Attention {
    const CODES: usize = 256;
    const DIM: usize = 8;
    let shape = Shape { cache, q_heads: 1, kv_heads: 1, dim: DIM, page: None, ..Shape::decode(&[1; CODES]) };
    let problem = Attention::new(rng, &shape);
    let codes = (0..=u8::MAX).flat_map(|code| [code; DIM]).collect();
    let v = Array::from_bytes(cache, &problem.inputs["v"].shape, codes);
    problem.with("v", v)
}

fn add_caches<B: Backend>(suite: &mut Suite<B>) {
    add_shape(suite, "page-0", Shape { page: None, ..Shape::new(MIXED) });
    for page in [1, 4, 256] {
        add_shape(suite, &format!("page-{page}"), Shape { page: Some(page), ..Shape::new(MIXED) });
    }
    for cache in [DType::E4M3, DType::E5M2] {
        for dtype in [DType::F16, DType::BF16] {
            add_shape(suite, &format!("{cache}-under-{dtype}"), Shape { dtype, cache, ..Shape::new(MIXED) });
        }
        suite.case(format!("attention/every-{cache}-code"), move |rng| every_code(rng, cache));
    }
    for (dtype, cache) in [(DType::F32, DType::F32), (DType::F16, DType::F16), (DType::BF16, DType::E4M3)] {
        let shape = Shape { dtype, cache, key_packed: true, ..Shape::new(MIXED) };
        add_shape(suite, &format!("key-packed-{cache}"), shape);
    }
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    add_heads(suite);
    add_caches(suite);
    let ragged_lengths: Vec<usize> = (1..=300).map(|number| 6000 / number).collect();
    add_shape(suite, "many-ragged-sequences", Shape::decode(&ragged_lengths));
    // So many units that a GPU takes the heads in bands, of which the first is larger.
    suite.case("attention/many-units-in-bands", |rng| {
        let prompt = Shape::new(&[Sequence { length: 1200, queries: 1200 }]);
        let shape = Shape { q_heads: 8 * 19, kv_heads: 19, dim: 8, ..prompt };
        Attention { window: Some(5), ..Attention::new(rng, &shape) }
    });
    add_shape(suite, "no-tokens", Shape::new(&[Sequence { length: 5, queries: 0 }])).launches_no_kernel();
}
