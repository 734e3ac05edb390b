//! Runs steps. It owns the recorded decode steps and everything that they refer to, which is what makes replay sound.

use std::time::{Duration, Instant};

use tokwren::{Backend, Buffer, Download, Result, View};

use super::{
    forward::Forward,
    inputs::{Inputs, Shape},
    load::Loader,
    memory::{LEAST_LOGIT_ROWS, Memory},
    model::Model,
    recordings::{Recordings, Way},
    rehearsal::Rehearsal,
};
use crate::{
    Rehearse,
    architecture::Architecture,
    schedule::{Draw, Outcome, Row, Scored, Steering, Step},
    sizes::Sizes,
};

/// One step can be under way while the host reads the one before.
const DOWNLOADS: usize = 2;
/// A status and an id.
const WORDS_PER_DRAW: usize = 2;

/// A step that the device has been given.
pub(crate) struct Launched {
    pub step: Step,
    shape: Shape,
    download: usize,
    started: Instant,
    is_routine: bool,
}

impl Launched {
    /// Whether it waits for [`Runner::steer`].
    pub fn is_steered(&self) -> bool {
        self.shape.is_steered
    }
}

pub(crate) struct Runner<'b, B: Backend> {
    pub backend: &'b B,
    recordings: Recordings<B>,
    inputs: Inputs<B>,
    forward: Forward<B>,
    /// Steps take turns at these.
    downloads: Vec<Download<'b, B>>,
    launches: usize,
    last_finish: Instant,
    /// How long the last step that finished had the device, if it only decoded and nothing had to be prepared for it.
    pub last_routine_time: Option<Duration>,
}

impl<'b, B: Backend> Runner<'b, B> {
    /// All that it needs of the device's memory besides the weights.
    pub fn bytes(backend: &B, architecture: &Architecture, sizes: &Sizes) -> Result<usize> {
        Memory::new(architecture, sizes).bytes(backend, architecture, sizes)
    }

    /// While the layers load, the back end compiles the kernels of the steps that it is to `rehearse`.
    pub fn load(
        backend: &'b B,
        loader: &Loader<B>,
        architecture: &Architecture,
        sizes: &Sizes,
        rehearse: Rehearse,
    ) -> crate::Result<Self> {
        let model = Model::load_ends(loader, architecture, sizes)?;
        let mut forward = Forward::new(backend, model, &Memory::new(architecture, sizes), sizes)?;
        let mut inputs = Inputs::new(backend, &sizes.limits)?;
        let rehearsal = Rehearsal::new(backend, sizes.limits, rehearse);
        for index in 0..architecture.layers.len() {
            forward.model.load_next_layer(loader, architecture, sizes)?;
            if let Some(rehearsal) = &rehearsal {
                rehearsal.take_in(&mut forward, &mut inputs, &architecture.layers[..=index])?;
            }
        }

        let download = |_| Download::new(backend, sizes.limits.draws() * WORDS_PER_DRAW * size_of::<u32>());
        Ok(Self {
            backend,
            recordings: Recordings::new(),
            inputs,
            forward,
            downloads: (0..DOWNLOADS).map(download).collect::<Result<_>>()?,
            launches: 0,
            last_finish: Instant::now(),
            last_routine_time: None,
        })
    }

    /// Whether the device works while the host goes on.
    pub fn is_asynchronous(&self) -> bool {
        self.downloads[0].is_asynchronous()
    }

    pub fn since_last_finish(&self) -> Duration {
        self.last_finish.elapsed()
    }

    /// Starts to feed each row's tokens, and unless the step is steered, to draw.
    pub fn launch(&mut self, step: Step) -> Result<Launched> {
        let started = Instant::now();
        let Self { backend, recordings, inputs, forward, .. } = self;
        let shape = Shape::of(&step);
        inputs.upload(backend, &step, shape)?;
        let mut issue = || forward.step(backend, shape, inputs.views(shape)?);
        let Way { recording, is_routine } = recordings.way_of(shape);
        match recording {
            // SAFETY: the ops of a step and their memory depend on its shape alone, and that memory is never replaced
            // while `self` lives. The back end is always the same, and the engine borrows it exclusively.
            Some(recording) => unsafe { backend.replay(recording, issue)? },
            None => issue()?,
        }
        let download = self.launches % DOWNLOADS;
        self.launches += 1;
        if !shape.is_steered {
            self.downloads[download].start(inputs.drawn(shape.draws)?)?;
        }
        Ok(Launched { step, shape, download, started, is_routine })
    }

    /// Starts the draws of a steered step, which must be the last that was launched. So the host can make masks while
    /// the device is busy with the layers.
    pub fn steer(&mut self, launched: &Launched, steerings: &[Steering]) -> Result<()> {
        let shape = launched.shape;
        let places = self.forward.steerings.upload(self.backend, &launched.step, steerings)?;
        self.forward.draw(self.backend, shape, self.inputs.views(shape)?, Some(&places))?;
        self.downloads[launched.download].start(self.inputs.drawn(shape.draws)?)
    }

    /// Waits for what a step gave for each row. If a row reads its logits, no later step may have been launched.
    pub fn finish(&mut self, launched: &Launched) -> Result<Vec<Outcome>> {
        let mut draws = self.wait_for_draws(launched)?.into_iter();
        let mut outcomes = Vec::new();
        let mut first_token = 0;
        for row in &launched.step.rows {
            let draws = draws.by_ref().take(1 + row.drafts).collect();
            outcomes.push(Outcome { draws, scores: self.score_targets(row, first_token)? });
            first_token += row.positions.len();
        }
        let time = launched.started.max(self.last_finish).elapsed();
        self.last_routine_time = launched.is_routine.then_some(time);
        self.last_finish = Instant::now();
        Ok(outcomes)
    }

    fn wait_for_draws(&mut self, launched: &Launched) -> Result<Vec<Draw>> {
        let mut words = vec![0u32; WORDS_PER_DRAW * launched.shape.draws];
        self.downloads[launched.download].wait(&mut words)?;
        let (statuses, ids) = words.split_at(launched.shape.draws);
        let draw = |(&status, &id)| Draw { id, failed: status != 0, scored: None };
        let mut draws: Vec<_> = statuses.iter().zip(ids).map(draw).collect();

        let step = &launched.step;
        if let Some(likeliest) = step.rows.iter().filter(|row| row.scores_draw).map(|row| row.likeliest).max() {
            let scores = self.forward.score(self.backend, ids, likeliest)?;
            for ((draw, row), mut scored) in draws.iter_mut().zip(step.draws()).zip(scores) {
                scored.likeliest.truncate(row.likeliest);
                draw.scored = row.scores_draw.then_some(scored);
            }
        }
        Ok(draws)
    }

    /// The logits before a row's targets take more products with the head, a run of tokens at a time.
    fn score_targets(&mut self, row: &Row, first_token: usize) -> Result<Vec<Scored>> {
        let mut scores = Vec::new();
        for targets in row.targets.chunks(LEAST_LOGIT_ROWS) {
            let position = row.first_target - 1 + scores.len();
            let first = first_token + position - row.positions.start;
            self.forward.logits_after(self.backend, first..first + targets.len())?;
            scores.extend(self.forward.score(self.backend, targets, row.likeliest)?);
        }
        Ok(scores)
    }

    /// Every layer's keys and values.
    pub fn caches(&mut self) -> impl Iterator<Item = &mut Buffer<B>> {
        self.forward.model.caches().into_iter()
    }

    /// What the last layer with experts left for each token of the last step.
    pub fn router_logits(&self) -> View<'_, B> {
        self.forward.activations.router_logits.view()
    }
}
