//! A fair timing of one problem: calls replay as one recording, over enough copies that no cache serves them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use fastrand::Rng;
use tokwren::{Backend, DType, Recording, Workspace};

use super::Measured;
use crate::{
    placed::{Layout, Placed},
    problems::{Arrays, Call, Inputs, Outputs, Problem},
};

const COLD_MEGABYTES: usize = 400;
const MOST_SETS: usize = 256;
const LEAST_CALLS: usize = 16;
const WARM_UP: Duration = Duration::from_millis(300);

pub(super) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Times `problem`, which must move `bytes`. In every call but the first, `vary` replaces some of its inputs.
pub(super) fn measure<B: Backend>(
    backend: &B,
    problem: &impl Problem,
    bytes: usize,
    layout: impl Fn(&str) -> Layout,
    mut vary: impl FnMut(&mut Rng) -> Arrays,
) -> Result<Measured> {
    let cold =
        std::env::var("TOKWREN_COLD_MB").map_or(Ok(COLD_MEGABYTES), |text| text.parse()).context("TOKWREN_COLD_MB")?;
    let (rng, sets) =
        (&mut Rng::with_seed(1), cold.max(1).saturating_mul(1_000_000).div_ceil(bytes.max(1)).min(MOST_SETS));
    let mut weights =
        vec![problem.matrices().iter().map(|matrix| matrix.upload(backend)).collect::<Result<Vec<_>, _>>()?];
    let outputs = problem
        .outputs()
        .iter()
        .map(|array| Placed::new(backend, array, Layout::RowMajor, rng))
        .collect::<Result<Vec<_>, _>>()?;
    let mut operands = vec![(Inputs::place(backend, problem.inputs(), |name, _| layout(name), rng)?, outputs)];
    let workspace = &mut Workspace::new(backend, problem.need().as_slice())?;

    let (inputs, outputs) = &mut operands[0];
    problem.run(Call { backend, inputs, weights: &weights[0], outputs: Outputs(outputs.iter_mut()), workspace })?;
    let results = outputs.iter().map(|output| output.fetch(backend)).collect::<Result<Vec<_>>>()?;
    problem.verify(&results).context("the result is wrong")?;

    // A slow call needs no company to hide the cost of starting it.
    let (started, outputs) = (Instant::now(), Outputs(outputs.iter_mut()));
    problem.run(Call { backend, inputs, weights: &weights[0], outputs, workspace })?;
    backend.synchronize()?;
    let calls = if started.elapsed() > Duration::from_millis(20) { sets } else { LEAST_CALLS.next_multiple_of(sets) };

    while weights.len() < sets {
        weights.push(weights[0].iter().map(|weights| weights.duplicate(backend)).collect::<Result<_, _>>()?);
    }
    while operands.len() < if problem.matrices().is_empty() { sets } else { calls } {
        let mut inputs = Inputs::place(backend, &vary(rng), |name, _| layout(name), rng)?;
        for (&name, first) in &operands[0].0.0 {
            // Lengths and page tables are shared, as they are among the layers of a model.
            let copy =
                if first.view().dtype() == DType::I32 { first.clone() } else { Arc::new(first.duplicate(backend)?) };
            inputs.0.entry(name).or_insert(copy);
        }
        let outputs = operands[0].1.iter().map(|output| output.duplicate(backend)).collect::<Result<_, _>>()?;
        operands.push((inputs, outputs));
    }

    let mut recording = Recording::default();
    let mut seconds = |replays: usize| -> Result<f64> {
        let started = Instant::now();
        for _ in 0..replays {
            let step = || {
                (0..calls).try_for_each(|call| {
                    let count = operands.len();
                    let (inputs, outputs) = &mut operands[call % count];
                    problem.run(Call {
                        backend,
                        inputs,
                        weights: &weights[call % sets],
                        outputs: Outputs(outputs.iter_mut()),
                        workspace,
                    })
                })
            };
            // SAFETY: the step is the same each time, and all that it uses outlives the recording.
            unsafe { backend.replay(&mut recording, step)? };
        }
        backend.synchronize()?;
        Ok(started.elapsed().as_secs_f64() / replays as f64)
    };
    seconds(1)?;
    // Outside CUDA, a GPU that has been idle takes a while to reach its full speed.
    let warming = Instant::now();
    while backend.name() == "wgpu" && warming.elapsed() < WARM_UP {
        seconds(1)?;
    }
    // Samples of a few milliseconds, beside which the host's part is small.
    let once = seconds(1)?;
    let (replays, samples) = ((3e-3 / once).ceil() as usize, if once > 0.5 { 3 } else { 9 });
    let samples = (0..samples).map(|_| seconds(replays)).collect::<Result<_>>()?;
    Ok(Measured { us: median(samples) * 1e6 / calls as f64, bytes, ..Measured::default() })
}
