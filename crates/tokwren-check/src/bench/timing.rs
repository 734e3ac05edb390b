//! A fair timing of one problem: calls replay as one recording, over enough copies that no cache serves them.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use fastrand::Rng;
use tokwren::{Backend, Recording, Workspace};

use super::{
    benchmark::{Measured, median},
    warm_up::{keep_busy, slows_when_idle},
};
use crate::{
    device::{
        layout::Layout,
        operands::{Inputs, Outputs, row_major},
    },
    host::array::Arrays,
    problems::{
        Call, Problem, Uploaded,
        solve::{upload_weights, workspace_for},
    },
};

/// What the copies take together, unless `TOKWREN_COLD_MB` says otherwise.
const COLD_MEGABYTES: usize = 400;
const MOST_COPIES: usize = 256;
/// The calls in a recording, which share the cost of starting it.
const LEAST_CALLS: usize = 16;
/// A call that takes longer needs no company to hide that cost.
const SLOW_CALL: Duration = Duration::from_millis(20);
/// Long enough that the host's part of a sample is small.
const SAMPLE_SECONDS: f64 = 3e-3;
const SAMPLES: usize = 9;
/// A recording that takes longer is sampled less often.
const LONG_REPLAY_SECONDS: f64 = 0.5;
const SAMPLES_OF_A_LONG_REPLAY: usize = 3;

/// Why a problem that ran was not timed.
#[derive(Debug)]
pub struct WrongResult;

impl fmt::Display for WrongResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the result is wrong")
    }
}

/// A problem to time.
pub struct Workload<'a, P> {
    pub problem: &'a P,
    /// The least that a call must read and write.
    pub bytes: usize,
    /// The layout of each input.
    pub layout: fn(&str, &mut Rng) -> Layout,
    /// The inputs that differ in every copy but the first.
    pub vary: &'a dyn Fn(&mut Rng) -> Arrays,
}

impl<'a, P: Problem> Workload<'a, P> {
    /// Row-major inputs, which are the same in every copy.
    pub fn new(problem: &'a P, bytes: usize) -> Self {
        Self { problem, bytes, layout: row_major, vary: &|_| Arrays::new() }
    }

    /// Checks the problem's result, and then times it.
    pub fn measure<B: Backend>(&self, backend: &B) -> Result<Measured> {
        let problem = self.problem;
        let cold_copies = cold_copies(self.bytes)?;
        let rng = &mut Rng::with_seed(1);
        let mut copies = self.first_copy(backend, rng)?;

        problem.run(copies.call(backend, 0))?;
        let results = copies.operands[0].outputs.fetch(backend);
        results.and_then(|results| problem.verify(&results)).context(WrongResult)?;

        let started = Instant::now();
        problem.run(copies.call(backend, 0))?;
        backend.synchronize()?;
        let calls = if started.elapsed() > SLOW_CALL { cold_copies } else { LEAST_CALLS.next_multiple_of(cold_copies) };

        while copies.weights.len() < cold_copies {
            copies.add_weights(backend)?;
        }
        // Beside weights the other operands are small, so every call can have its own, with its own routing.
        let operand_copies = if problem.matrices().is_empty() { cold_copies } else { calls };
        while copies.operands.len() < operand_copies {
            let varied = Inputs::place(backend, &(self.vary)(rng), self.layout, rng)?;
            copies.add_operands(backend, varied)?;
        }

        let mut replayer = Replayer { backend, problem, calls, recording: Recording::default(), copies };
        Ok(Measured::new(replayer.median_seconds()? * 1e6 / calls as f64, self.bytes))
    }

    fn first_copy<B: Backend>(&self, backend: &B, rng: &mut Rng) -> Result<Copies<B>> {
        let weights = upload_weights(backend, self.problem)?;
        let outputs = Outputs::place(backend, &self.problem.outputs(), row_major, rng)?;
        let inputs = Inputs::place(backend, self.problem.inputs(), self.layout, rng)?;
        let workspace = workspace_for(backend, self.problem)?;
        Ok(Copies { weights: vec![weights], operands: vec![Operands { inputs, outputs }], workspace })
    }
}

/// How many copies of a call that moves `bytes` it takes to push the first out of every cache.
fn cold_copies(bytes: usize) -> Result<usize> {
    let megabytes = match std::env::var("TOKWREN_COLD_MB") {
        Ok(text) => text.parse().context("TOKWREN_COLD_MB")?,
        Err(_) => COLD_MEGABYTES,
    };
    let cold_bytes = megabytes.max(1).saturating_mul(1_000_000);
    Ok(cold_bytes.div_ceil(bytes.max(1)).min(MOST_COPIES))
}

struct Operands<B: Backend> {
    inputs: Inputs<B>,
    outputs: Outputs<B>,
}

/// The memory that calls cycle through.
struct Copies<B: Backend> {
    weights: Vec<Uploaded<'static, B>>,
    operands: Vec<Operands<B>>,
    workspace: Workspace<'static, B>,
}

impl<B: Backend> Copies<B> {
    fn add_weights(&mut self, backend: &B) -> Result<()> {
        let mut copy = Uploaded::new();
        for (&name, weights) in &self.weights[0] {
            copy.insert(name, weights.duplicate(backend)?);
        }
        self.weights.push(copy);
        Ok(())
    }

    /// Adds operands with these `inputs`, and with copies of all the others.
    fn add_operands(&mut self, backend: &B, mut inputs: Inputs<B>) -> Result<()> {
        let first = &self.operands[0];
        inputs.copy_missing(backend, &first.inputs)?;
        let outputs = first.outputs.duplicate(backend)?;
        self.operands.push(Operands { inputs, outputs });
        Ok(())
    }

    fn call<'a>(&'a mut self, backend: &'a B, number: usize) -> Call<'a, B> {
        let weights = &self.weights[number % self.weights.len()];
        let copy = number % self.operands.len();
        let Operands { inputs, outputs } = &mut self.operands[copy];
        Call { backend, inputs, weights, outputs: outputs.views(), workspace: &mut self.workspace }
    }
}

/// Replays so many `calls` of a problem as one recording.
struct Replayer<'a, B: Backend, P> {
    backend: &'a B,
    problem: &'a P,
    calls: usize,
    /// Before `copies`, so that it is dropped before the memory that it refers to.
    recording: Recording<B>,
    copies: Copies<B>,
}

impl<B: Backend, P: Problem> Replayer<'_, B, P> {
    /// The mean time of so many `replays` in a row.
    fn seconds(&mut self, replays: usize) -> Result<f64> {
        let started = Instant::now();
        for _ in 0..replays {
            let step = || {
                for number in 0..self.calls {
                    self.problem.run(self.copies.call(self.backend, number))?;
                }
                Ok(())
            };
            // SAFETY: the step is the same each time, and all that it uses outlives the recording.
            unsafe { self.backend.replay(&mut self.recording, step)? };
        }
        self.backend.synchronize()?;
        Ok(started.elapsed().as_secs_f64() / replays as f64)
    }

    fn median_seconds(&mut self) -> Result<f64> {
        // The first replay also records.
        self.seconds(1)?;
        if slows_when_idle(self.backend) {
            keep_busy(|| self.seconds(1))?;
        }

        let estimate = self.seconds(1)?;
        let replays = (SAMPLE_SECONDS / estimate).ceil() as usize;
        let count = if estimate > LONG_REPLAY_SECONDS { SAMPLES_OF_A_LONG_REPLAY } else { SAMPLES };
        let mut samples = Vec::new();
        for _ in 0..count {
            samples.push(self.seconds(replays)?);
        }
        Ok(median(samples))
    }
}
