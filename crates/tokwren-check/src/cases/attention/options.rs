//! Attention's options: each alone, and in random combinations.

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    host::{
        array::Array,
        random::{normal, one_in, pick, pick_float},
    },
    problems::{
        attention::{Attention, Sequence, Shape},
        solve::solve,
    },
    suite::Suite,
};

/// An option, and how a problem is given a random value of it.
#[derive(Clone, Copy)]
pub struct Setter {
    pub name: &'static str,
    pub set: fn(&mut Rng, Attention) -> Attention,
}

/// The options that change what a query sees, or how it weighs it.
pub const MEANINGS: [Setter; 6] = [
    Setter { name: "scale", set: with_scale },
    Setter { name: "window", set: with_window },
    Setter { name: "soft-cap", set: with_soft_cap },
    Setter { name: "sinks", set: with_sinks },
    Setter { name: "alibi", set: with_alibi },
    Setter { name: "starts", set: with_starts },
];

/// Padding rows come first, since they change how many positions there are.
const OTHERS: [Setter; 6] = [
    Setter { name: "padding-rows", set: with_padding_rows },
    Setter { name: "positions", set: with_positions },
    Setter { name: "low-max-queries", set: |_, problem| Attention { max_queries: Some(1), ..problem } },
    Setter { name: "batch-invariant", set: |_, problem| Attention { batch_invariant: true, ..problem } },
    Setter { name: "other-output-dtype", set: |rng, problem| Attention { out: pick_float(rng), ..problem } },
    Setter { name: "lse", set: |_, problem| Attention { lse: true, ..problem } },
];

pub fn with_scale(rng: &mut Rng, problem: Attention) -> Attention {
    Attention { scale: Some(pick(rng, &[0.3, -0.1, 0.015625])), ..problem }
}

fn with_window(rng: &mut Rng, problem: Attention) -> Attention {
    Attention { window: Some(pick(rng, &[1, 17, 128, 900])), ..problem }
}

fn with_soft_cap(rng: &mut Rng, problem: Attention) -> Attention {
    Attention { soft_cap: Some(pick(rng, &[1.5, 30.0])), ..problem }
}

fn with_sinks(rng: &mut Rng, problem: Attention) -> Attention {
    let [_tokens, heads, _dim] = problem.inputs["q"].axes();
    let dtype = pick_float(rng);
    problem.with("sinks", Array::from_fn(dtype, &[heads], |_| 3.0 + 3.0 * normal(rng)))
}

fn with_alibi(rng: &mut Rng, problem: Attention) -> Attention {
    let [_tokens, heads, _dim] = problem.inputs["q"].axes();
    let dtype = pick_float(rng);
    problem.with("alibi_slopes", Array::from_fn(dtype, &[heads], |_| 0.5f64.powi(rng.i32(1..9))))
}

/// From just before a sequence's first key to past its last.
fn with_starts(rng: &mut Rng, problem: Attention) -> Attention {
    let starts = problem.inputs["lengths"].map(|_, length| length * 1.2 * rng.f64() - 2.0);
    problem.with("starts", starts)
}

/// A tenth are negative, and some lie far past the cache.
fn with_positions(rng: &mut Rng, problem: Attention) -> Attention {
    let [tokens, _heads, _dim] = problem.inputs["q"].axes();
    let positions = Array::from_fn(DType::I32, &[tokens], |_| {
        let range = pick(rng, &[40.0, 400.0, 1e5]);
        range * (rng.f64() - 0.1)
    });
    problem.with("query_positions", positions)
}

fn with_gates(rng: &mut Rng, problem: Attention) -> Attention {
    let dtype = pick_float(rng);
    let gates = Array::normal(rng, dtype, &problem.out_shape(), 3.0);
    problem.with("gates", gates)
}

/// Rows that belong to no sequence, if there are offsets to say so.
pub fn with_padding_rows(rng: &mut Rng, problem: Attention) -> Attention {
    const ROWS_BEFORE: usize = 1;
    const ROWS_AFTER: usize = 3;
    let Some(offsets) = problem.inputs.get("query_offsets") else { return problem };
    let offsets = offsets.map(|_, offset| offset + ROWS_BEFORE as f64);
    let [tokens, heads, dim] = problem.inputs["q"].axes();
    let q = Array::normal(rng, problem.inputs["q"].dtype, &[ROWS_BEFORE + tokens + ROWS_AFTER, heads, dim], 1.0);
    problem.with("q", q).with("query_offsets", offsets)
}

pub fn random_shape(rng: &mut Rng) -> Shape {
    let dtype = pick_float(rng);
    let kv_heads = rng.usize(1..4);
    let cache = if dtype == DType::F32 { dtype } else { pick(rng, &[dtype, dtype, DType::E4M3, DType::E5M2]) };
    let most_queries = pick(rng, &[1, 1, 5, 60]);
    let equal_queries = rng.bool();
    let q_heads = kv_heads * pick(rng, &[1, 2, 3, 8, 12]);
    let dim = pick(rng, &[16, 24, 64, 64, 80, 128, 184]);
    let page = pick(rng, &[None, Some(2), Some(8), Some(16), Some(64)]);
    let key_packed = one_in(rng, 4);

    let mut sequences = Vec::new();
    for _ in 0..rng.usize(1..6) {
        let longest = pick(rng, &[20, 300, 2500]);
        let length = rng.usize(..longest);
        let queries = if equal_queries { most_queries } else { rng.usize(..=most_queries) };
        sequences.push(Sequence { length, queries });
    }
    // A call with no query at all would try no kernel.
    if sequences.iter().all(|sequence| sequence.queries == 0) {
        sequences[0].queries = 1;
    }
    Shape { dtype, cache, q_heads, kv_heads, dim, v_dim: None, page, key_packed, sequences }
}

fn random(rng: &mut Rng) -> Attention {
    let shape = random_shape(rng);
    with_random_options(rng, &shape)
}

/// Heads above 256, or values of another size than the keys.
fn random_wide(rng: &mut Rng) -> Attention {
    let (dim, v_dim) = pick(rng, &[(264, 264), (512, 512), (392, 40), (24, 328), (72, 48), (8, 16)]);
    let shape = Shape { dim, v_dim: Some(v_dim), ..shortened(random_shape(rng)) };
    let problem = with_random_options(rng, &shape);
    if rng.bool() { with_gates(rng, problem) } else { problem }
}

/// Few enough keys and queries for large heads to be quick.
pub fn shortened(mut shape: Shape) -> Shape {
    for sequence in &mut shape.sequences {
        sequence.length %= 700;
        sequence.queries = sequence.queries.min(11);
    }
    shape
}

pub fn with_random_options(rng: &mut Rng, shape: &Shape) -> Attention {
    let mut problem = Attention::new(rng, shape);
    if shape.cache != shape.dtype {
        for name in ["k_scale", "v_scale"] {
            let count = pick(rng, &[1, shape.kv_heads]);
            problem = problem.with(name, Array::from_fn(DType::F32, &[count], |_| 0.5 + rng.f64()));
        }
    }
    for option in MEANINGS.into_iter().chain(OTHERS) {
        if one_in(rng, 3) {
            problem = (option.set)(rng, problem);
        }
    }
    problem.poisoned()
}

fn alone(rng: &mut Rng, option: Setter) -> Attention {
    let shape = Shape::new(&[
        Sequence { length: 2100, queries: 1 },
        Sequence { length: 150, queries: 90 },
        Sequence { length: 33, queries: 4 },
        Sequence { length: 2, queries: 5 },
    ]);
    let problem = Attention::new(rng, &shape);
    (option.set)(rng, problem).poisoned()
}

fn batch_invariant_bits<B: Backend>(backend: &B, rng: &mut Rng, first: Sequence) -> Result<()> {
    let mut sequences = vec![first, Sequence { length: 50, queries: 3 }, Sequence { length: 900, queries: 40 }];
    sequences.extend([Sequence { length: 333, queries: 1 }; 150]);
    first_sequence_keeps_its_bits(backend, rng, &Shape::new(&sequences))
}

/// The first sequence gives the same bits whichever others share its call.
fn first_sequence_keeps_its_bits<B: Backend>(backend: &B, rng: &mut Rng, shape: &Shape) -> Result<()> {
    let first = shape.sequences[0];
    let crowd = Attention { batch_invariant: true, out: DType::F32, ..Attention::new(rng, shape) };
    let mut alone = crowd
        .clone()
        .with("q", crowd.inputs["q"].first(first.queries))
        .with("lengths", crowd.inputs["lengths"].first(1))
        .with("page_table", crowd.inputs["page_table"].first(1));
    alone.inputs.swap_remove("query_offsets");

    let from_crowd = solve(backend, &crowd, rng)?;
    let from_alone = solve(backend, &alone, rng)?;
    ensure!(from_crowd["out"].bytes.starts_with(&from_alone["out"].bytes), "the sequence's bits depend on its batch");
    Ok(())
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for option in MEANINGS.into_iter().chain(OTHERS) {
        suite.case(format!("attention/{}-alone", option.name), move |rng| alone(rng, option));
    }
    suite.custom("attention/batch-invariant-bits-in-decode", |backend, rng| {
        batch_invariant_bits(backend, rng, Sequence { length: 5000, queries: 1 })
    });
    suite.custom("attention/batch-invariant-bits-in-prefill", |backend, rng| {
        batch_invariant_bits(backend, rng, Sequence { length: 700, queries: 50 })
    });
    suite.random("attention", 32, random);
    suite.case("attention/gates-alone", |rng| alone(rng, Setter { name: "gates", set: with_gates }));
    suite.random("attention/gated", 4, |rng| {
        let problem = random(rng);
        with_gates(rng, problem)
    });
    suite.random("attention/wide", 4, random_wide);
    suite.custom("attention/wide/batch-invariant-bits", |backend, rng| {
        let sequences = [Sequence { length: 900, queries: 2 }, Sequence { length: 70, queries: 30 }];
        first_sequence_keeps_its_bits(backend, rng, &Shape { v_dim: Some(32), ..Shape::new(&sequences) })
    });
}
