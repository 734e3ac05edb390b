//! Runs steps. It owns the recorded decode steps and everything that they refer to, which is what makes replay sound.

use std::collections::HashMap;

use tokwren::{Backend, Recording, Result};

use crate::{
    forward::{Forward, LEAST_LOGIT_ROWS},
    inputs::{Inputs, Row, Shape},
};

pub(crate) struct Runner<'b, B: Backend> {
    pub backend: &'b B,
    recordings: HashMap<Shape, Recording<B>>,
    inputs: Inputs<B>,
    pub forward: Forward<B>,
}

impl<'b, B: Backend> Runner<'b, B> {
    pub fn new(backend: &'b B, inputs: Inputs<B>, forward: Forward<B>) -> Self {
        Self { backend, recordings: HashMap::new(), inputs, forward }
    }

    /// Takes in each row's new tokens, and returns the id drawn after each row's last.
    pub fn step<'a>(&mut self, rows: impl Iterator<Item = Row<'a>> + Clone) -> Result<&[i32]> {
        let Self { backend, recordings, inputs, forward } = self;
        let shape = inputs.upload(backend, rows)?;
        let mut step = || forward.step(backend, shape, inputs.views(shape)?);
        if shape.max_queries == 1 {
            // SAFETY: the ops of a step and their memory depend on its shape alone, and that memory is never replaced
            // while `self` lives. The back end is borrowed exclusively by the engine's constructor.
            unsafe { backend.replay(recordings.entry(shape).or_default(), step)? };
        } else {
            step()?;
        }
        inputs.sampled(backend, shape.rows)
    }

    /// Takes in a row's new tokens, and appends the log-probability of the token that follows each.
    pub fn score(&mut self, row: Row, log_probabilities: &mut Vec<f32>) -> Result<()> {
        let (backend, targets) = (self.backend, &row.tokens[row.new.start + 1..=row.new.end]);
        let decoding = targets.len() == 1;
        if decoding {
            self.step([row].into_iter())?;
        } else {
            let shape = self.inputs.upload(backend, [row].into_iter())?;
            self.forward.layers(backend, shape, &self.inputs.views(shape)?)?;
        }
        for (run, targets) in targets.chunks(LEAST_LOGIT_ROWS).enumerate() {
            if !decoding {
                self.forward.head(backend, Some(run * LEAST_LOGIT_ROWS), targets.len())?;
            }
            let all = self.forward.log_probabilities(backend, targets.len())?;
            for (index, &id) in targets.iter().enumerate() {
                let mut value = [0f32];
                backend.read(all.strided(index * all.shape()[1] + id as usize, &[1], &[1])?, &mut value)?;
                log_probabilities.extend(value);
            }
        }
        Ok(())
    }
}
