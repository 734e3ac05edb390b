//! What tokwren's own benchmarks and tests need of the engine. None of it is part of the API.

use tokwren::{Backend, View};

use super::Engine;
use crate::{
    Options, Quantize, Request, Result,
    config::Config,
    load::{Loader, Projection},
    random::{self, Random},
};

#[doc(hidden)]
impl<'b, B: Backend> Engine<'b, B> {
    /// Random weights and a random cache, at the shapes of `granite`, `gpt-oss-20b` or `gpt-oss-120b`.
    pub fn random(backend: &'b mut B, name: &str, options: &Options) -> Result<Self> {
        let (backend, config) = (&*backend, random::config(name)?);
        let loader = Loader { backend, source: &Random, config: &config, quantize: Some(Quantize::Mxfp4) };
        let mut engine = Self::new(backend, &loader, options, || {
            // Layers get copies of the same experts, which are made on the device.
            let [gate_up, down] = [loader.experts("", Projection::GateUp)?, loader.experts("", Projection::Down)?];
            loader.model(|_, projection| {
                Ok(if projection == Projection::GateUp { &gate_up } else { &down }.duplicate(backend)?)
            })
        })?;
        let bytes = |view: View<B>| view.shape().iter().product::<usize>() * view.dtype().size();
        let caches = &mut engine.runner.forward.caches;
        let noise = random::cache_bytes(caches.iter().map(|cache| bytes(cache.view())).max().unwrap_or(0));
        caches.iter_mut().try_for_each(|cache| backend.write(&noise[..bytes(cache.view())], cache.view_mut()))?;
        Ok(engine)
    }

    /// Launches steps ahead, or not, whatever the back end.
    pub fn run_ahead(&mut self, allowed: bool) {
        self.runs_ahead = allowed;
    }

    /// Submits a request as if all of its prompt but the last token were in the cache.
    pub fn submit_cached(&mut self, request: Request) -> Result<()> {
        self.submit(request)?;
        if let Some(sequence) = self.waiting.back_mut() {
            sequence.taken = sequence.request.prompt.len() - 1;
            sequence.advance(&mut self.pools);
        }
        Ok(())
    }

    /// The distinct experts that the last layer touched for the first `tokens` of the last step.
    pub fn experts_touched(&self, tokens: usize) -> Result<usize> {
        let Config { experts, top_k, .. } = *self.config();
        let (mut logits, mut touched) = (vec![0f32; tokens * experts], vec![false; experts]);
        self.runner.backend.read(self.runner.forward.inner.view().narrow(0, 0..tokens)?, &mut logits)?;
        for row in logits.chunks(experts) {
            touched
                .iter_mut()
                .zip(row)
                .for_each(|(touched, own)| *touched |= row.iter().filter(|&other| other > own).count() < top_k);
        }
        Ok(touched.into_iter().filter(|&touched| touched).count())
    }

    /// The bytes that a step must read if it has `sequences` of `length`, and takes in `tokens` with uniform routing.
    pub fn step_bytes(&self, sequences: usize, length: usize, tokens: usize) -> usize {
        let (config, (dense, per_expert)) = (self.config(), self.config().parameters());
        let touched =
            config.experts as f64 * (1.0 - (1.0 - config.top_k as f64 / config.experts as f64).powi(tokens as i32));
        let keys = config
            .windowed
            .iter()
            .map(|&windowed| config.window.filter(|_| windowed).map_or(length, |window| window.min(length)));
        let cache =
            sequences * keys.sum::<usize>() * 2 * config.kv_heads * config.head_dim * self.sizes.kv_dtype.size();
        2 * dense + (touched * (per_expert * 17 / 32) as f64) as usize + cache
    }
}
