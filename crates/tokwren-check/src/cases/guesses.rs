//! A kernel may set out from what an index held before the op ahead of it had finished. That must change no result.

use anyhow::Result;
use fastrand::Rng;
use tokwren::{Backend, Buffer, DType, Need, Recording, Workspace, ops::TopK};

use crate::{
    device::{
        layout::Layout,
        operands::{Inputs, Outputs, row_major},
        placed::Placed,
    },
    host::array::Array,
    problems::{
        Call, Problem, Uploaded,
        attention::{Attention, Shape},
        delta_rule::{DeltaRule, Heads},
    },
    suite::Suite,
};

/// The length of the row of logits whose arg-max is an index.
const COLUMNS: usize = 1 << 14;

/// Runs `problem(index)` for each index in turn. The op just before each writes its one-element input of this `name`.
fn after_an_arg_max<B: Backend, P: Problem + Send>(
    backend: &B,
    rng: &mut Rng,
    name: &'static str,
    indices: &[usize],
    problem: impl Fn(Array) -> P,
) -> Result<()> {
    let mut rounds = Vec::new();
    for &index in indices {
        let problem = problem(Array::ints(&[index as i32]));
        let logits = Array::from_fn(DType::F32, &[1, COLUMNS], |column| if column == index { 1.0 } else { 0.0 });
        let logits = Placed::new(backend, &logits, Layout::RowMajor, rng)?;
        let outputs = Outputs::place(backend, &problem.outputs(), row_major, rng)?;
        rounds.push((problem, logits, outputs));
    }

    let first = &rounds[0].0;
    let mut inputs = Inputs::place(backend, first.inputs(), row_major, rng)?;
    let mut probability = Buffer::zeros(backend, DType::F32, &[1, 1])?;
    let mut needs = Vec::from_iter(first.need());
    needs.push(Need::TopK { rows: 1, columns: COLUMNS });
    let workspace = &mut Workspace::new(backend, &needs)?;
    let weights = &Uploaded::new();
    let step = || {
        for (problem, logits, outputs) in &mut rounds {
            let index = inputs.get_mut(name).reshape(&[1, 1])?;
            backend.top_k(TopK::new(logits.view(), probability.view_mut(), index), workspace)?;
            problem.run(Call { backend, inputs: &inputs, weights, outputs: outputs.views(), workspace })?;
        }
        Ok(())
    };
    // SAFETY: the recording is used once, and all that it refers to outlives the fetches below, which wait for it.
    unsafe { backend.replay(&mut Recording::default(), step)? };
    rounds.iter().try_for_each(|(problem, _, outputs)| problem.verify(&outputs.fetch(backend)?))
}

fn lone_length<B: Backend>(backend: &B, rng: &mut Rng, room: usize) -> Result<()> {
    let problem = Attention::new(rng, &Shape::decode(&[room]));
    let lengths = [room, 0, 700, 701, 20, room, room - 1, room / 2];
    after_an_arg_max(backend, rng, "lengths", &lengths, |length| problem.clone().with("lengths", length))
}

/// The pool has three slots.
fn slot_of_a_state<B: Backend>(backend: &B, rng: &mut Rng, name: &'static str, is_convolved: bool) -> Result<()> {
    let heads = Heads { k_heads: 1, v_heads: 2, k_dim: 16, v_dim: 8 };
    let mut problem = DeltaRule::new(rng, heads, &[2], 3, DType::BF16);
    if is_convolved {
        problem = problem.with_convolution(rng, 4, DType::BF16);
    }
    after_an_arg_max(backend, rng, name, &[0, 1, 3, 2, 2, 3, 0, 1], |slot| {
        let mut problem = problem.clone();
        problem.inputs.insert(name, slot);
        problem
    })
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for room in [1200, 9000] {
        suite.custom(format!("guesses/lone-length-in-{room}"), move |backend, rng| lone_length(backend, rng, room));
    }
    for name in ["slots", "sources"] {
        for (stage, is_convolved) in [("rule", false), ("convolution", true)] {
            suite.custom(format!("guesses/{name}-of-the-{stage}"), move |backend, rng| {
                slot_of_a_state(backend, rng, name, is_convolved)
            });
        }
    }
}
