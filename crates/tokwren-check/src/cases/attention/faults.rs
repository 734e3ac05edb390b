//! Whatever the device holds, only the sequence or row at fault may suffer.

use anyhow::Result;
use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    host::{array::Array, random::pick},
    problems::{
        Problem,
        attention::{Attention, PAGE, Sequence, Shape},
        latent_attention::LatentAttention,
        solve::Prepared,
    },
    suite::Suite,
};

const SEQUENCES: usize = 3;
const LENGTH: usize = 3000;
const PAGES_PER_SEQUENCE: usize = LENGTH.div_ceil(PAGE);

/// One wrong element of one input.
#[derive(Clone, Copy)]
struct Fault {
    name: &'static str,
    input: &'static str,
    index: usize,
    value: f64,
}

const LAST_PAGE_OF_THE_SECOND_SEQUENCE: usize = 2 * PAGES_PER_SEQUENCE - 1;

const FAULTS: [Fault; 5] = [
    Fault { name: "negative-page", input: "page_table", index: LAST_PAGE_OF_THE_SECOND_SEQUENCE, value: -1.0 },
    Fault {
        name: "too-high-page",
        input: "page_table",
        index: LAST_PAGE_OF_THE_SECOND_SEQUENCE,
        value: (SEQUENCES * PAGES_PER_SEQUENCE) as f64,
    },
    Fault { name: "length-past-the-table", input: "lengths", index: 1, value: (PAGES_PER_SEQUENCE * PAGE + 1) as f64 },
    Fault { name: "negative-length", input: "lengths", index: 1, value: -5.0 },
    Fault { name: "nan-query", input: "q", index: 3, value: f64::NAN },
];

/// No fault at all under a window of [`WINDOW`]: this page ends before the first key that any query sees.
const FREED_PAGE: Fault = Fault { name: "freed-page-outside-the-window", input: "page_table", index: 175, value: -1.0 };
const WINDOW: usize = 100;

fn shape_with(queries: usize) -> Shape {
    Shape::new(&[Sequence { length: LENGTH, queries }; SEQUENCES])
}

fn with_fault(rng: &mut Rng, shape: &Shape, fault: Fault) -> Attention {
    let problem = Attention { lse: true, ..Attention::new(rng, shape) };
    let faulty = problem.inputs[fault.input].with_value(fault.index, fault.value);
    problem.with(fault.input, faulty)
}

/// Values of either sign: of any size, in the hundreds, or in the tens.
fn rubbish(rng: &mut Rng, shape: &[usize]) -> Array {
    Array::from_fn(DType::I32, shape, |_| {
        let bits = rng.i32(..);
        let shift = pick(rng, &[0, 22, 26]);
        (bits >> shift).into()
    })
}

/// The result is unspecified, so this checks only that the guards are intact.
fn rubbish_indices_stay_in_bounds<B: Backend>(backend: &B, rng: &mut Rng, v_dim: Option<usize>) -> Result<()> {
    const ROUNDS: usize = 20;
    let shape = Shape::new(&[
        Sequence { length: 900, queries: 1 },
        Sequence { length: 40, queries: 30 },
        Sequence { length: 5, queries: 2 },
        Sequence { length: 700, queries: 3 },
    ]);
    let shape = Shape { v_dim, ..shape };
    let sequences = shape.sequences.len();
    let mut problem = Attention { window: Some(50), ..Attention::new(rng, &shape) };
    let table_shape = problem.inputs["page_table"].shape.clone();
    for _ in 0..ROUNDS {
        problem = problem
            .with("lengths", rubbish(rng, &[sequences]))
            .with("starts", rubbish(rng, &[sequences]))
            .with("query_offsets", rubbish(rng, &[sequences + 1]))
            .with("query_positions", rubbish(rng, &[shape.tokens()]))
            .with("page_table", rubbish(rng, &table_shape));
        let mut prepared = Prepared::new(backend, &problem, rng)?;
        problem.run(prepared.call(backend))?;
        prepared.outputs.fetch(backend)?;
    }
    Ok(())
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    // With such large heads, the drafts' keys are too many for a GPU to read more than once.
    let drafts = Shape { dim: 256, ..shape_with(8) };
    let paths = [("decode", shape_with(1)), ("a-team", shape_with(8)), ("drafts", drafts), ("prefill", shape_with(70))];
    for (path, shape) in paths {
        for fault in FAULTS {
            let shape = shape.clone();
            suite.case(format!("attention/{}-in-{path}", fault.name), move |rng| with_fault(rng, &shape, fault));
        }
        suite.case(format!("attention/{}-in-{path}", FREED_PAGE.name), move |rng| {
            Attention { window: Some(WINDOW), ..with_fault(rng, &shape, FREED_PAGE) }.poisoned()
        });
    }
    for (group, v_dim) in [("attention", None), ("attention/wide", Some(32))] {
        let name = format!("{group}/rubbish-indices-stay-in-bounds");
        suite.custom(name, move |backend, rng| rubbish_indices_stay_in_bounds(backend, rng, v_dim));
    }
    for fault in FAULTS {
        suite.case(format!("latent_attention/{}", fault.name), move |rng| {
            // So many rows that some of a sequence's do not see its last page.
            let shape = Shape { q_heads: 4, kv_heads: 1, dim: 24, ..shape_with(20) };
            LatentAttention::new(with_fault(rng, &shape, fault), 16)
        });
    }
}
