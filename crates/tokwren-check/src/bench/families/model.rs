//! `step` and `prompt`: whole models, on random weights. They time the engine's public loop by the wall clock.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Deserialize;
use tokwren::Backend;
use tokwren_engine::{Draft, Engine, Options, RandomModel, Request};

use crate::bench::{
    benchmark::{Benchmark, Measured, data_rng, median, microseconds},
    fields::plausible,
    warm_up::{keep_busy, slows_when_idle},
};

/// A prompt of random tokens, to be continued by sampling.
fn request(rng: &mut Rng, length: usize, max_tokens: usize) -> Request {
    /// Every model has at least this many ids.
    const VOCABULARY: u32 = 40_000;
    let prompt = (0..length).map(|_| rng.u32(..VOCABULARY)).collect();
    let mut request = Request::new(prompt, max_tokens);
    request.sampling.temperature = 1.0;
    request.sampling.top_k = 50;
    request.sampling.top_p = 0.9;
    request.sampling.seed = rng.u64(..);
    request
}

/// With all its layers, or only the first few.
fn random_model(name: &str, format: &str, layers: Option<usize>) -> Result<RandomModel> {
    let whole = RandomModel::new(name, format)?;
    match layers {
        Some(layers) => Ok(whole.cut_to(layers)?),
        None => Ok(whole),
    }
}

fn bf16() -> String {
    "bf16".into()
}

/// A decode step of `batch` sequences, each with `context` tokens in the cache.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepCase {
    model: String,
    #[serde(default = "bf16")]
    format: String,
    layers: Option<usize>,
    batch: usize,
    context: usize,
    /// The drafted tokens that it checks for each. They are random, so hardly any is accepted.
    #[serde(default)]
    drafts: usize,
    /// A model that makes the drafts, within the step's time.
    drafter: Option<String>,
}

impl StepCase {
    const WARM_UP_STEPS: usize = 8;
    const LEAST_STEPS: usize = 8;
    const MOST_STEPS: usize = 256;
    const ENOUGH_TIME: Duration = Duration::from_secs(2);

    /// In a step.
    fn tokens(&self) -> usize {
        self.batch * (1 + self.drafts)
    }

    /// Of a sequence that is timed.
    fn max_tokens(&self) -> usize {
        Self::WARM_UP_STEPS + 1 + Self::MOST_STEPS + self.drafts
    }

    fn engine<'b, B: Backend>(&self, backend: &'b mut B, model: &RandomModel) -> Result<Engine<'b, B>> {
        let mut options = Options::default();
        options.context = Some(self.context + self.max_tokens());
        options.max_batch = self.batch;
        options.cache_tokens = usize::MAX;
        options.step_tokens = Some(self.tokens());
        if self.drafts > 0 {
            options.draft = Some(Draft::Ngram);
            options.draft_tokens = self.drafts;
        }

        let drafter = self.drafter.as_ref().map(|name| random_model(name, &self.format, self.layers)).transpose()?;
        let mut engine = Engine::random_with_drafter(backend, model, drafter.as_ref(), &options)?;
        if drafter.is_some() {
            engine.always_draft();
        } else {
            engine.draft_at_random();
        }
        Ok(engine)
    }

    fn submit_batch<B: Backend>(&self, engine: &mut Engine<B>, rng: &mut Rng, max_tokens: usize) -> Result<()> {
        for _ in 0..self.batch {
            engine.submit_cached(request(rng, self.context, max_tokens))?;
        }
        Ok(())
    }

    /// Decodes a batch of its own to the end, so that the contexts that are timed grow no longer for it.
    fn rehearse<B: Backend>(&self, engine: &mut Engine<B>, rng: &mut Rng) -> Result<()> {
        self.submit_batch(engine, rng, Self::WARM_UP_STEPS + self.drafts)?;
        while !engine.is_idle() {
            engine.step()?;
        }
        Ok(())
    }

    /// Takes the steps that are not timed, and returns the mean count of experts that a layer touched in them.
    fn warm_up<B: Backend>(&self, engine: &mut Engine<B>) -> Result<f64> {
        let mut touched = 0;
        for _ in 0..Self::WARM_UP_STEPS {
            engine.step()?;
            touched += engine.experts_touched(self.tokens())?;
        }
        // Counting waited for the step that runs ahead, which must not come free.
        engine.step()?;
        Ok(touched as f64 / Self::WARM_UP_STEPS as f64)
    }
}

impl<B: Backend> Benchmark<B> for StepCase {
    fn validate(&self) -> Result<()> {
        ensure!(self.drafts > 0 || self.drafter.is_none(), "a drafter needs drafts");
        plausible(&[("batch", self.batch), ("context", self.context), ("drafts", self.drafts.max(1))])
    }

    fn measure(&self, backend: &mut B) -> Result<Measured> {
        let model = random_model(&self.model, &self.format, self.layers)?;
        let slows_when_idle = slows_when_idle(backend);
        let mut engine = self.engine(backend, &model)?;
        let rng = &mut data_rng();
        if slows_when_idle {
            // The first rehearsal also compiles kernels.
            self.rehearse(&mut engine, rng)?;
            keep_busy(|| self.rehearse(&mut engine, rng))?;
        }
        self.submit_batch(&mut engine, rng, self.max_tokens())?;
        let experts_touched = self.warm_up(&mut engine)?;

        let started = Instant::now();
        let mut steps = 0;
        let has_time = || started.elapsed() < Self::ENOUGH_TIME;
        while !engine.is_idle() && steps < Self::MOST_STEPS && (steps < Self::LEAST_STEPS || has_time()) {
            ensure!(engine.step()?.len() >= self.batch, "a step did not decode every sequence");
            steps += 1;
        }
        let us = microseconds(started.elapsed()) / steps as f64;

        let mean_context = self.context + Self::WARM_UP_STEPS + steps / 2;
        let bytes = model.step_bytes(self.batch, mean_context, self.tokens());
        Ok(Measured { us, bytes, tokens: Some(self.batch), experts_touched: Some(experts_touched) })
    }
}

/// The time to the first token after a prompt of so many `tokens`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PromptCase {
    model: String,
    #[serde(default = "bf16")]
    format: String,
    layers: Option<usize>,
    tokens: usize,
}

impl PromptCase {
    /// The microseconds that a new prompt takes.
    fn read<B: Backend>(&self, engine: &mut Engine<B>, rng: &mut Rng) -> Result<f64> {
        engine.submit(request(rng, self.tokens, 1))?;
        let started = Instant::now();
        while engine.step()?.is_empty() {}
        Ok(microseconds(started.elapsed()))
    }
}

impl<B: Backend> Benchmark<B> for PromptCase {
    fn validate(&self) -> Result<()> {
        plausible(&[("tokens", self.tokens)])
    }

    fn measure(&self, backend: &mut B) -> Result<Measured> {
        /// The first run also compiles kernels, which the median forgives.
        const RUNS: usize = 3;
        const ENOUGH_TIME: Duration = Duration::from_secs(60);
        let mut options = Options::default();
        options.context = Some(self.tokens + 1);
        let model = random_model(&self.model, &self.format, self.layers)?;
        let slows_when_idle = slows_when_idle(backend);
        let mut engine = Engine::random(backend, &model, &options)?;

        let rng = &mut data_rng();
        let started = Instant::now();
        let has_time = || started.elapsed() < ENOUGH_TIME;
        let mut times = vec![self.read(&mut engine, rng)?];
        if slows_when_idle && has_time() {
            keep_busy(|| self.read(&mut engine, rng))?;
        }
        while times.len() < RUNS && has_time() {
            times.push(self.read(&mut engine, rng)?);
        }
        let bytes = model.step_bytes(1, self.tokens, self.tokens);
        Ok(Measured { tokens: Some(self.tokens), ..Measured::new(median(times), bytes) })
    }
}
