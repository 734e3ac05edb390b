//! The benchmark families of whole models, on random weights. They time the engine's public loop by the wall clock.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Deserialize;
use serde_json::{Value, from_value};
use tokwren::Backend;
use tokwren_engine::{Engine, Options, Request};

use super::{Measured, kernels::plausible, timing::median};

/// A prompt of random tokens, to be continued by sampling.
fn request(rng: &mut Rng, length: usize, max_tokens: usize) -> Request {
    let mut request = Request::new((0..length).map(|_| rng.u32(..40_000)).collect(), max_tokens);
    let sampling = &mut request.sampling;
    (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) = (1.0, 50, 0.9, rng.u64(..));
    request
}

pub(super) fn step<B: Backend>(backend: &mut B, fields: Value) -> Result<Measured> {
    const WARM_UP: usize = 8;
    const MOST_STEPS: usize = 256;
    #[derive(Deserialize)]
    struct Case {
        model: String,
        batch: usize,
        context: usize,
    }
    let (Case { model, batch, context }, rng, mut options) =
        (from_value(fields)?, &mut Rng::with_seed(0), Options::default());
    plausible(&[batch, context])?;
    let steps = WARM_UP + 1 + MOST_STEPS;
    (options.context, options.max_batch, options.cache_tokens) = (Some(context + steps), batch, usize::MAX);
    options.step_tokens = Some(batch);
    let mut engine = Engine::random(backend, &model, &options)?;
    (0..batch).try_for_each(|_| engine.submit_cached(request(rng, context, steps)))?;

    let mut touched = 0;
    for _ in 0..WARM_UP {
        engine.step()?;
        touched += engine.experts_touched(batch)?;
    }
    // Counting waited for the step that runs ahead, which must not come free.
    engine.step()?;
    let (started, mut steps) = (Instant::now(), 0);
    while !engine.is_idle() && (steps < 8 || started.elapsed() < Duration::from_secs(2)) {
        ensure!(engine.step()?.len() == batch, "a step did not decode every sequence");
        steps += 1;
    }
    let us = started.elapsed().as_secs_f64() * 1e6 / steps as f64;
    // The context grew meanwhile.
    let bytes = engine.step_bytes(batch, context + WARM_UP + steps / 2, batch);
    Ok(Measured { us, bytes, tokens: Some(batch), experts_touched: Some(touched as f64 / WARM_UP as f64) })
}

pub(super) fn prompt<B: Backend>(backend: &mut B, fields: Value) -> Result<Measured> {
    #[derive(Deserialize)]
    struct Case {
        model: String,
        tokens: usize,
    }
    let (Case { model, tokens }, rng, mut options) = (from_value(fields)?, &mut Rng::with_seed(0), Options::default());
    plausible(&[tokens])?;
    options.context = Some(tokens + 1);
    let (mut engine, started, mut times) = (Engine::random(backend, &model, &options)?, Instant::now(), Vec::new());
    // The first run also compiles kernels, which the median forgives. Runs that take long are not repeated.
    while times.is_empty() || (times.len() < 3 && started.elapsed() < Duration::from_secs(60)) {
        engine.submit(request(rng, tokens, 1))?;
        let started = Instant::now();
        while engine.step()?.is_empty() {}
        times.push(started.elapsed().as_secs_f64() * 1e6);
    }
    Ok(Measured {
        us: median(times),
        bytes: engine.step_bytes(1, tokens, tokens),
        tokens: Some(tokens),
        experts_touched: None,
    })
}
