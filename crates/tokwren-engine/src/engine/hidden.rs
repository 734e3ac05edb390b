//! What tokwren's own benchmarks and tests need of the engine. None of it is part of the API.

use std::collections::BTreeSet;

use tokwren::{Backend, Buffer};

use super::{Engine, drafter::Source, load::Stored};
use crate::{
    Options, Rehearse, Request, Result,
    checkpoint::random::{self, RandomModel},
    schedule::Goal,
};

fn bytes<B: Backend>(buffer: &Buffer<B>) -> usize {
    buffer.view().shape().iter().product::<usize>() * buffer.view().dtype().size()
}

fn stored(model: &RandomModel) -> Stored<'_> {
    Stored { architecture: &model.architecture, weights: model }
}

#[doc(hidden)]
impl<'b, B: Backend> Engine<'b, B> {
    /// An engine with random weights and a random cache.
    pub fn random(backend: &'b mut B, model: &RandomModel, options: &Options) -> Result<Self> {
        Self::random_with_drafter(backend, model, None, options)
    }

    /// The same, with a model that makes the drafts if the options ask for any.
    pub fn random_with_drafter(
        backend: &'b mut B,
        model: &RandomModel,
        drafter: Option<&RandomModel>,
        options: &Options,
    ) -> Result<Self> {
        let backend = &*backend;
        // A benchmark takes few shapes, and nothing may compile beside it.
        let options = Options { rehearse: Rehearse::Nothing, ..options.clone() };
        let mut engine = Self::new(backend, stored(model), drafter.map(stored), &options)?;
        let noise = random::cache_bytes(engine.runner.caches().map(|cache| bytes(cache)).max().unwrap_or(0))?;
        for cache in engine.runner.caches() {
            backend.write(&noise.as_ref()[..bytes(cache)], cache.view_mut())?;
        }
        Ok(engine)
    }

    /// Launches steps ahead, or not, whatever the back end.
    pub fn run_ahead(&mut self, allowed: bool) {
        self.runs_ahead = allowed;
    }

    /// Checks every draft that there is room for, whatever it costs, so that a run does not depend on timings.
    pub fn always_draft(&mut self) {
        if let Some(drafter) = &mut self.drafter {
            drafter.costs = None;
        }
    }

    /// The same, with random drafts.
    pub fn draft_at_random(&mut self) {
        self.always_draft();
        if let Some(drafter) = &mut self.drafter {
            drafter.source = Source::Random(fastrand::Rng::with_seed(0));
            self.runs_ahead = false;
        }
    }

    /// Whether a step has been launched whose tokens have not been returned.
    pub fn is_ahead(&self) -> bool {
        self.ahead.is_some()
    }

    /// Submits a request as if all of its prompt but the last token were in the cache.
    pub fn submit_cached(&mut self, request: Request) -> Result<()> {
        self.check_request(&request)?;
        self.scheduler.submit(request, Goal::Pretend);
        Ok(())
    }

    /// The distinct experts that the last layer touched for the first `tokens` of the last step.
    pub fn experts_touched(&self, tokens: usize) -> Result<usize> {
        let Some(last) = self.architecture.layers.last().and_then(|layer| layer.mlp.experts()) else { return Ok(0) };
        let experts = last.count;
        let mut logits = vec![0f32; tokens * last.logits()];
        self.runner.backend.read(self.runner.router_logits().narrow(0, 0..tokens)?, &mut logits)?;
        let mut touched = BTreeSet::new();
        for row in logits.chunks(last.logits()).map(|row| &row[..experts]) {
            let rank = |expert: usize| row.iter().filter(|&&other| other > row[expert]).count();
            touched.extend((0..experts).filter(|&expert| rank(expert) < last.top_k));
        }
        Ok(touched.len())
    }
}
