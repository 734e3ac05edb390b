//! Sizes an engine, and loads its model and any model that drafts for it.

use std::collections::HashMap;

use tokwren::{Backend, ops::limits};

use super::{
    Engine,
    drafter::{Drafter, SmallModel, Source},
};
use crate::{
    Checkpoint, Error, Options, Rehearse, Result,
    architecture::Architecture,
    checkpoint,
    layers::{Loader, Runner},
    schedule::{Output, PAGE, Scheduler, drafts::Follower},
    sizes::Sizes,
};

/// The rest is for the driver, recorded steps and compiled kernels.
const GPU_MEMORY_SHARE: f64 = 0.9;
/// The host has other programs to run.
const HOST_MEMORY_SHARE: f64 = 0.5;
/// Only a toy's cache would grow past this, and each page costs the host some memory too.
const MOST_FILLED_TOKENS: usize = 1 << 22;

/// A checkpoint, or random weights.
#[derive(Clone, Copy)]
pub(super) struct Stored<'a> {
    pub architecture: &'a Architecture,
    pub weights: &'a dyn checkpoint::Source,
}

impl<'a> Stored<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Self {
        Self { architecture: checkpoint.architecture(), weights: checkpoint.source() }
    }
}

/// A model that has not been loaded yet.
struct Unloaded<'a, B: Backend> {
    architecture: &'a Architecture,
    loader: Loader<'a, B>,
    weight_bytes: usize,
}

impl<'a, B: Backend> Unloaded<'a, B> {
    fn new(backend: &'a B, Stored { architecture, weights }: Stored<'a>, options: &Options) -> Self {
        let loader = Loader::new(backend, architecture, weights, options.quantize);
        Self { architecture, weight_bytes: loader.bytes(), loader }
    }

    /// The model's limit, or attention's.
    fn longest_context(&self, batch: usize) -> usize {
        let heads = self.architecture.most_heads().unwrap_or(1);
        self.architecture.max_context.min(limits::KEYS / (batch * heads) / PAGE * PAGE)
    }

    fn bytes(&self, sizes: &Sizes) -> Result<usize> {
        Ok(Runner::bytes(self.loader.backend, self.architecture, sizes)?.saturating_add(self.weight_bytes))
    }
}

struct Models<'a, B: Backend> {
    backend: &'a B,
    main: Unloaded<'a, B>,
    small: Option<Unloaded<'a, B>>,
}

impl<B: Backend> Models<'_, B> {
    fn sizes(&self, options: &Options) -> Result<Sizes> {
        Sizes::new(options, self.main.architecture, self.backend.name())
    }

    fn bytes(&self, options: &Options) -> Result<usize> {
        let sizes = self.sizes(options)?;
        let mut bytes = self.main.bytes(&sizes)?;
        if let Some(small) = &self.small {
            let sizes = sizes.of_drafter(options, small.architecture, self.backend.name())?;
            bytes = bytes.saturating_add(small.bytes(&sizes)?);
        }
        Ok(bytes)
    }

    /// The options with the largest cache that leaves the rest of `free` alone. That may be as they were.
    fn filling(&self, options: &Options, free: usize) -> Result<Options> {
        let share = if self.backend.name() == "cpu" { HOST_MEMORY_SHARE } else { GPU_MEMORY_SHARE };
        let weights = self.main.weight_bytes + self.small.as_ref().map_or(0, |small| small.weight_bytes);
        let allowed = weights + (free.saturating_sub(weights) as f64 * share) as usize;
        let longest = self.main.longest_context(options.max_batch);
        let with_cache = |tokens: usize| {
            let mut grown = options.clone();
            grown.cache_tokens = tokens;
            grown.context = options.context.or(Some(tokens.min(longest)));
            grown
        };
        let mut fits = options.cache_tokens.max(self.sizes(options)?.limits.context);
        let mut too_many = MOST_FILLED_TOKENS;
        while fits.saturating_add(PAGE) < too_many {
            let middle = fits.midpoint(too_many);
            if self.bytes(&with_cache(middle))? <= allowed {
                fits = middle;
            } else {
                too_many = middle;
            }
        }
        Ok(with_cache(fits))
    }

    /// The options to load with, unless the back end can tell that the models would not fit.
    fn fitted(&self, options: &Options) -> Result<Options> {
        let needed = self.bytes(options)?;
        match self.backend.free_memory() {
            Some(free) if free < needed => Err(Error::TooLarge { needed, free }),
            // On wgpu a cache that fills the memory could outgrow a binding.
            Some(free) if options.fill_memory && self.backend.name() != "wgpu" => self.filling(options, free),
            _ => Ok(options.clone()),
        }
    }
}

impl<'b, B: Backend> Engine<'b, B> {
    /// `small` drafts for `main`, whatever kind of drafts the options ask for.
    pub(super) fn new(backend: &'b B, main: Stored, small: Option<Stored>, options: &Options) -> Result<Self> {
        let architecture = main.architecture;
        let small = small.map(|small| Unloaded::new(backend, small, options));
        let models = Models { backend, main: Unloaded::new(backend, main, options), small };
        let options = models.fitted(options)?;
        let sizes = models.sizes(&options)?;
        let runner = Runner::load(backend, &models.main.loader, architecture, &sizes, options.rehearse)?;

        let source = match &models.small {
            Some(small) => {
                let sizes = sizes.of_drafter(&options, small.architecture, backend.name())?;
                let rehearse = options.rehearse.min(Rehearse::Generating);
                Some(Source::Model(SmallModel {
                    runner: Runner::load(backend, &small.loader, small.architecture, &sizes, rehearse)?,
                    follower: Follower::new(sizes.limits),
                    relative_size: small.weight_bytes as f32 / models.main.weight_bytes as f32,
                }))
            }
            None => options.draft.is_some().then(|| Source::Repeats(HashMap::new())),
        };
        backend.await_rehearsed_kernels();
        Ok(Self {
            architecture: architecture.clone(),
            sizes,
            scheduler: Scheduler::new(sizes.limits),
            drafter: source.map(|source| Drafter::new(backend, source, sizes.limits)),
            runs_ahead: runner.is_asynchronous(),
            runner,
            ahead: None,
            output: Output::default(),
            notes: models.main.loader.notes(),
        })
    }
}
