//! A recorded step must follow the values on the device as they change.

use std::sync::Arc;

use fastrand::Rng;
use tokwren::{Backend, Buffer, DType, Need, Recording, Workspace, ops::TopK};

use crate::{
    array::Array,
    placed::{Layout, Placed},
    problems::{
        Call, Inputs, Outputs, Problem,
        attention::{self, Attention},
        moe::{self, Moe},
    },
    suite::Suite,
};

/// Records a problem once, and then replays it while `change` rewrites one of its inputs, whose name it returns.
fn replayed<B: Backend, P: Problem>(
    backend: &B,
    rng: &mut Rng,
    mut problem: P,
    mut change: impl FnMut(&mut Rng, &mut P, usize) -> &'static str,
) -> anyhow::Result<()> {
    let mut inputs = Inputs::place(backend, problem.inputs(), |_, _| Layout::RowMajor, rng)?;
    let weights = problem.matrices().iter().map(|matrix| matrix.upload(backend)).collect::<Result<Vec<_>, _>>()?;
    let mut out = [Placed::new(backend, &problem.outputs()[0], Layout::RowMajor, rng)?];
    let (workspace, mut recording) = (&mut Workspace::new(backend, problem.need().as_slice())?, Recording::default());
    for round in 0..6 {
        let name = change(rng, &mut problem, round);
        if let Some(placed) = inputs.0.get_mut(name).and_then(Arc::get_mut) {
            backend.write(&problem.inputs()[name].bytes, placed.view_mut())?;
        }
        let call = Call { backend, inputs: &inputs, weights: &weights, outputs: Outputs(out.iter_mut()), workspace };
        // SAFETY: every round makes the same call on the same memory, which outlives the recording.
        unsafe { backend.replay(&mut recording, || problem.run(call))? };
        problem.verify(&[out[0].fetch(backend)?])?;
    }
    Ok(())
}

/// The op just before each attention call writes its lengths or its page table, as an arg-max.
fn indices_from_the_op_before<B: Backend>(backend: &B, rng: &mut Rng, name: &'static str) -> anyhow::Result<()> {
    const ROUNDS: usize = 8;
    let problem = Attention::new(rng, &attention::Shape::decode(8, 2, 64, &[1024; 2]));
    let (shape, most) = (problem.inputs[name].shape.clone(), if name == "lengths" { 1025 } else { 128 });
    let (rows, mut rounds) = (shape.iter().product::<usize>(), Vec::new());
    for _ in 0..ROUNDS {
        let indices = Array::from_fn(DType::I32, &shape, |_| rng.usize(..most) as f64);
        let logits = Array::from_fn(DType::F32, &[rows, 2048], |index| {
            f64::from(indices.int(index / 2048) as usize == index % 2048)
        });
        let [logits, out] =
            [&logits, &problem.outputs()[0]].map(|array| Placed::new(backend, array, Layout::RowMajor, rng));
        rounds.push((problem.clone().with(name, indices), logits?, [out?]));
    }
    let mut inputs = Inputs::place(backend, problem.inputs(), |_, _| Layout::RowMajor, rng)?;
    let mut probabilities = Buffer::zeros(backend, DType::F32, &[rows, 1])?;
    let workspace = &mut Workspace::new(
        backend,
        &problem.need().into_iter().chain([Need::TopK { rows, columns: 2048 }]).collect::<Vec<_>>(),
    )?;
    let step = || {
        rounds.iter_mut().try_for_each(|(problem, logits, out)| {
            if let Some(placed) = inputs.0.get_mut(name).and_then(Arc::get_mut) {
                backend.top_k(
                    TopK::new(logits.view(), probabilities.view_mut(), placed.view_mut().reshape(&[rows, 1])?),
                    workspace,
                )?;
            }
            problem.run(Call { backend, inputs: &inputs, weights: &[], outputs: Outputs(out.iter_mut()), workspace })
        })
    };
    // SAFETY: the recording is used once, and all that it refers to outlives the fetches below, which wait for it.
    unsafe { backend.replay(&mut Recording::default(), step)? };
    rounds.iter().try_for_each(|(problem, _, out)| problem.verify(&[out[0].fetch(backend)?]))
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    for name in ["lengths", "page_table"] {
        suite.custom(format!("replay/{name}-from-the-op-before"), move |backend, rng| {
            indices_from_the_op_before(backend, rng, name)
        });
    }
    for batch_invariant in [false, true] {
        suite.custom(
            format!("replay/growing-lengths{}", if batch_invariant { "-invariant" } else { "" }),
            move |backend, rng| {
                let problem = Attention {
                    batch_invariant,
                    ..Attention::new(rng, &attention::Shape::decode(8, 2, 64, &[8192; 3]))
                };
                replayed(backend, rng, problem, |rng, problem, round| {
                    problem
                        .inputs
                        .entry("lengths")
                        .and_modify(|lengths| *lengths = lengths.map(|_, _| rng.usize(..=8 << (2 * round)) as f64));
                    "lengths"
                })
            },
        );
    }
    for tokens in [2, 200] {
        suite.custom(format!("replay/changing-routes-{tokens}-tokens"), move |backend, rng| {
            let problem = Moe::new(
                rng,
                moe::Shape { tokens, experts: 8, top_k: 2, hidden: 160, intermediate: 96 },
                DType::BF16,
                None,
            );
            replayed(backend, rng, problem, |rng, problem, round| {
                problem
                    .inputs
                    .entry("logits")
                    .and_modify(|logits| *logits = logits.map(|index, _| rng.f64() + f64::from(index % 8 < round)));
                "logits"
            })
        });
    }
}
