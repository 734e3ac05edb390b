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
        attention::{Attention, PAGE, Shape},
        delta_rule::{DeltaRule, Heads},
        latent_attention::LatentAttention,
    },
    suite::Suite,
};

/// The rows of logits whose arg-maxes are the indices are long, so that the op before is slow to finish.
const MOST_COLUMNS: usize = 1 << 14;
const MOST_LOGITS: usize = 1 << 18;

/// Runs the problems in turn, which differ only in their input of this `name`. The op just before each writes that.
fn after_an_arg_max<B: Backend, P: Problem + Send>(
    backend: &B,
    rng: &mut Rng,
    name: &'static str,
    problems: Vec<P>,
) -> Result<()> {
    let rows = problems[0].inputs()[name].len();
    let columns = MOST_COLUMNS.min(MOST_LOGITS / rows);
    let mut rounds = Vec::new();
    for problem in problems {
        let indices = &problem.inputs()[name];
        let wins = |place: usize| place % columns == indices.int(place / columns) as usize;
        let logits = Array::from_fn(DType::F32, &[rows, columns], |place| if wins(place) { 1.0 } else { 0.0 });
        let logits = Placed::new(backend, &logits, Layout::RowMajor, rng)?;
        let outputs = Outputs::place(backend, &problem.outputs(), row_major, rng)?;
        rounds.push((problem, logits, outputs));
    }

    let first = &rounds[0].0;
    let mut inputs = Inputs::place(backend, first.inputs(), row_major, rng)?;
    let mut probabilities = Buffer::zeros(backend, DType::F32, &[rows, 1])?;
    let mut needs = Vec::from_iter(first.need());
    needs.push(Need::TopK { rows, columns });
    let workspace = &mut Workspace::new(backend, &needs)?;
    let weights = &Uploaded::new();
    let step = || {
        for (problem, logits, outputs) in &mut rounds {
            let indices = inputs.get_mut(name).reshape(&[rows, 1])?;
            backend.top_k(TopK::new(logits.view(), probabilities.view_mut(), indices), workspace)?;
            problem.run(Call { backend, inputs: &inputs, weights, outputs: outputs.views(), workspace })?;
        }
        Ok(())
    };
    // SAFETY: the recording is used once, and all that it refers to outlives the fetches below, which wait for it.
    unsafe { backend.replay(&mut Recording::default(), step)? };
    rounds.iter().try_for_each(|(problem, _, outputs)| problem.verify(&outputs.fetch(backend)?))
}

/// Two sequences, again and again, with random lengths or a random page table.
fn with_random_indices(rng: &mut Rng, name: &'static str, heads: Shape) -> Vec<Attention> {
    const ROUNDS: usize = 8;
    const LENGTHS: [usize; 2] = [1024; 2];
    let problem = Attention::new(rng, &Shape { sequences: Shape::decode(&LENGTHS).sequences, ..heads });
    let limit = if name == "lengths" { LENGTHS[0] + 1 } else { LENGTHS.iter().sum::<usize>() / PAGE };
    let mut problems = Vec::new();
    for _ in 0..ROUNDS {
        let indices = problem.inputs[name].map(|_, _| rng.usize(..limit) as f64);
        problems.push(problem.clone().with(name, indices));
    }
    problems
}

fn of_attention<B: Backend>(backend: &B, rng: &mut Rng, name: &'static str) -> Result<()> {
    let problems = with_random_indices(rng, name, Shape::decode(&[]));
    after_an_arg_max(backend, rng, name, problems)
}

/// So many query heads that several warps share each tile of keys, and that their splits take a launch to merge.
fn of_many_heads<B: Backend>(backend: &B, rng: &mut Rng, name: &'static str) -> Result<()> {
    // Only the narrower heads leave a team the registers for that.
    for dim in [64, 200] {
        let problems = with_random_indices(rng, name, Shape { q_heads: 256, kv_heads: 8, dim, ..Shape::decode(&[]) });
        after_an_arg_max(backend, rng, name, problems)?;
    }
    Ok(())
}

fn of_latent_attention<B: Backend>(backend: &B, rng: &mut Rng, name: &'static str) -> Result<()> {
    const LATENT: usize = 16;
    let wholes = with_random_indices(rng, name, Shape { q_heads: 4, kv_heads: 1, dim: 24, ..Shape::decode(&[]) });
    let problems = wholes.into_iter().map(|whole| LatentAttention::new(whole, LATENT)).collect();
    after_an_arg_max(backend, rng, name, problems)
}

fn lone_length<B: Backend>(backend: &B, rng: &mut Rng, room: usize) -> Result<()> {
    let problem = Attention::new(rng, &Shape::decode(&[room]));
    let lengths = [room, 0, 700, 701, 20, room, room - 1, room / 2];
    let problems = lengths.map(|length| problem.clone().with("lengths", Array::ints(&[length as i32])));
    after_an_arg_max(backend, rng, "lengths", problems.into())
}

/// The pool has three slots.
fn slot_of_a_state<B: Backend>(backend: &B, rng: &mut Rng, name: &'static str, is_convolved: bool) -> Result<()> {
    let heads = Heads { k_heads: 1, v_heads: 2, k_dim: 16, v_dim: 8 };
    let mut problem = DeltaRule::new(rng, heads, &[2], 3, DType::BF16);
    if is_convolved {
        problem = problem.with_convolution(rng, 4, DType::BF16);
    }
    let problems = [0, 1, 3, 2, 2, 3, 0, 1].map(|slot| {
        let mut problem = problem.clone();
        problem.inputs.insert(name, Array::ints(&[slot]));
        problem
    });
    after_an_arg_max(backend, rng, name, problems.into())
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for name in ["lengths", "page_table"] {
        suite.custom(format!("replay/{name}-from-the-op-before"), move |backend, rng| of_attention(backend, rng, name));
        suite.custom(format!("guesses/{name}-of-many-heads"), move |backend, rng| of_many_heads(backend, rng, name));
        suite.custom(format!("latent_attention/{name}-from-the-op-before"), move |backend, rng| {
            of_latent_attention(backend, rng, name)
        });
    }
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
