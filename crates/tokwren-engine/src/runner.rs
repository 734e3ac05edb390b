//! Runs steps. It owns the recorded decode steps and everything that they refer to, which is what makes replay sound.

use std::collections::HashMap;

use tokwren::{Backend, Download, Recording, Result};

use crate::{
    forward::{Forward, LEAST_LOGIT_ROWS},
    inputs::{Inputs, Row, Shape},
};

/// A step that the device has been given.
#[derive(Clone, Copy)]
pub(crate) struct Launched {
    pub rows: usize,
    download: usize,
}

pub(crate) struct Runner<'b, B: Backend> {
    pub backend: &'b B,
    recordings: HashMap<Shape, Recording<B>>,
    inputs: Inputs<B>,
    pub forward: Forward<B>,
    /// Steps take turns at these, so two can be under way.
    downloads: [Download<'b, B>; 2],
    turn: usize,
    drawn: Vec<u32>,
}

impl<'b, B: Backend> Runner<'b, B> {
    pub fn new(backend: &'b B, inputs: Inputs<B>, forward: Forward<B>, max_batch: usize) -> Result<Self> {
        let downloads = [Download::new(backend, 4 * max_batch)?, Download::new(backend, 4 * max_batch)?];
        Ok(Self { backend, recordings: HashMap::new(), inputs, forward, downloads, turn: 0, drawn: vec![0; max_batch] })
    }

    pub fn is_asynchronous(&self) -> bool {
        self.downloads[0].is_asynchronous()
    }

    /// Starts to take in each row's new tokens, and to draw an id after each row's last.
    pub fn launch<'a>(&mut self, rows: impl Iterator<Item = Row<'a>> + Clone) -> Result<Launched> {
        let Self { backend, recordings, inputs, forward, .. } = self;
        let shape = inputs.upload(backend, rows)?;
        let mut step = || forward.step(backend, shape, inputs.views(shape)?);
        if shape.max_queries == 1 {
            // SAFETY: the ops of a step and their memory depend on its shape alone, and that memory is never replaced
            // while `self` lives. The back end is borrowed exclusively by the engine's constructor.
            unsafe { backend.replay(recordings.entry(shape).or_default(), step)? };
        } else {
            step()?;
        }
        self.turn ^= 1;
        self.downloads[self.turn].start(inputs.drawn(shape.rows)?)?;
        Ok(Launched { rows: shape.rows, download: self.turn })
    }

    /// Waits for a step's ids. Only the last one launched can be `scored`, since the next overwrites its logits.
    pub fn finish(&mut self, step: Launched, scored: bool) -> Result<()> {
        if scored {
            self.forward.normalize(self.backend, step.rows)?;
        }
        self.downloads[step.download].wait(&mut self.drawn[..step.rows])
    }

    /// What the finished step drew for a row.
    pub fn drawn(&self, row: usize) -> u32 {
        self.drawn[row]
    }

    pub fn log_probability(&self, row: usize, id: u32) -> Result<f32> {
        self.forward.logit(self.backend, row, id)
    }

    /// Takes in a row's new tokens, and appends the log-probability of the token that follows each.
    pub fn score(&mut self, row: Row, log_probabilities: &mut Vec<f32>) -> Result<()> {
        let (backend, targets) = (self.backend, &row.tokens[row.new.start + 1..=row.new.end]);
        let decoding = targets.len() == 1;
        if decoding {
            self.launch([row].into_iter())?;
        } else {
            let shape = self.inputs.upload(backend, [row].into_iter())?;
            self.forward.layers(backend, shape, &self.inputs.views(shape)?)?;
        }
        for (run, targets) in targets.chunks(LEAST_LOGIT_ROWS).enumerate() {
            if !decoding {
                self.forward.head(backend, Some(run * LEAST_LOGIT_ROWS), targets.len())?;
            }
            self.forward.normalize(backend, targets.len())?;
            for (row, &id) in targets.iter().enumerate() {
                log_probabilities.push(self.log_probability(row, id)?);
            }
        }
        Ok(())
    }
}
