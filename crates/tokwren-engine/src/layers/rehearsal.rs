//! Goes through the steps that an engine may come to run, on a back end's understudy, so that their kernels compile
//! while the rest of the model loads. Nothing here knows which kernels there are, or how they are chosen.
//!
//! It takes every number of tokens, of rows that decode, and of draws. Batches with rows of several lengths are too many
//! for that, so it takes a spread of them. A kernel that it misses is compiled at its launch.

use std::cmp::Reverse;

use tokwren::{Backend, Result};

use super::{
    forward::Forward,
    inputs::{Inputs, SHORT_TABLE_KEYS, Shape},
    memory::LEAST_LOGIT_ROWS,
    steering::Places,
};
use crate::{Rehearse, architecture::Layer, request::MOST_LIKELIEST, schedule::Limits};

/// About as long as a first prompt, in its template.
const SHORT_PROMPT_TOKENS: usize = 48;

pub(super) struct Rehearsal<B: Backend> {
    understudy: B,
    limits: Limits,
    scores: bool,
}

impl<B: Backend> Rehearsal<B> {
    /// `None` if none is wanted, or the back end gains nothing from one.
    pub fn new(backend: &B, limits: Limits, wanted: Rehearse) -> Option<Self> {
        if wanted == Rehearse::Nothing {
            return None;
        }
        // SAFETY: the understudy stays in this file, which only issues ops on it, and never allocates.
        let understudy = unsafe { backend.understudy() }?;
        Some(Self { understudy, limits, scores: wanted == Rehearse::Everything })
    }

    /// Rehearses the last of the layers that have been `loaded`, unless it is like an earlier one.
    pub fn take_in(&self, forward: &mut Forward<B>, inputs: &mut Inputs<B>, loaded: &[Layer]) -> Result<()> {
        let Some((layer, earlier)) = loaded.split_last() else { return Ok(()) };
        let index = earlier.len();
        let mut rehearse = |shapes: Vec<Shape>| -> Result<()> {
            for shape in shapes {
                forward.step_through(index..index + 1, &self.understudy, shape, inputs.views(shape)?)?;
            }
            Ok(())
        };

        // Layers that are described alike may still have weights in different formats, which any step shows.
        let known_kernels = self.understudy.rehearsed_kernels();
        rehearse(first_shapes(&self.limits))?;
        let has_new_kernels = self.understudy.rehearsed_kernels() > known_kernels;
        if has_new_kernels || !earlier.contains(layer) {
            rehearse(all_shapes(&self.limits))?;
        }
        if earlier.is_empty() {
            self.rehearse_draws(forward, inputs)?;
            if self.scores {
                self.rehearse_scores(forward)?;
            }
        }
        Ok(())
    }

    fn most_draws(&self) -> usize {
        self.limits.draws().min(self.limits.step_tokens)
    }

    /// The head and sampling, steered or not, for each number of draws.
    fn rehearse_draws(&self, forward: &mut Forward<B>, inputs: &mut Inputs<B>) -> Result<()> {
        let understudy = &self.understudy;
        for draws in (1..=self.most_draws()).rev() {
            let shape = Shape { draws, ..shape(draws, 1, draws) };
            forward.step_through(0..0, understudy, shape, inputs.views(shape)?)?;
            forward.draw(understudy, shape, inputs.views(shape)?, Some(&Places::of_masks(draws)))?;
        }
        Ok(())
    }

    /// For each number of draws, or of a prompt's tokens, that is scored at once.
    fn rehearse_scores(&self, forward: &mut Forward<B>) -> Result<()> {
        let Self { understudy, limits, .. } = self;
        let most_rows = self.most_draws().max(LEAST_LOGIT_ROWS.min(limits.step_tokens));
        for rows in (1..=most_rows).rev() {
            forward.logits_after(understudy, 0..rows)?;
            for likeliest in ladder(MOST_LIKELIEST.min(limits.vocabulary)) {
                forward.score(understudy, &vec![0; rows], likeliest)?;
            }
        }
        Ok(())
    }
}

fn longest_row(limits: &Limits) -> usize {
    limits.step_tokens.min(limits.context)
}

/// A step whose rows draw once each.
fn shape(tokens: usize, rows: usize, max_queries: usize) -> Shape {
    Shape { tokens, rows, max_queries, draws: rows, is_steered: false, table_keys: None }
}

/// One token of a sequence that is still short.
fn short_shapes() -> Vec<Shape> {
    SHORT_TABLE_KEYS.map(|keys| Shape { table_keys: Some(keys), ..shape(1, 1, 1) }).to_vec()
}

/// What a first request is likeliest to need, which with few cores must not wait behind the rest.
fn first_shapes(limits: &Limits) -> Vec<Shape> {
    let prompt = SHORT_PROMPT_TOKENS.min(longest_row(limits));
    [short_shapes(), vec![shape(prompt, 1, prompt)]].concat()
}

/// The largest are first. Their kernels take longest to compile, and would otherwise end with most cores idle.
fn all_shapes(limits: &Limits) -> Vec<Shape> {
    let mut shapes = [prompt_shapes(limits), batch_shapes(limits)].concat();
    shapes.sort_by_key(|shape| Reverse(shape.tokens));
    shapes
}

/// Each number of tokens, in as few rows as hold them.
fn prompt_shapes(limits: &Limits) -> Vec<Shape> {
    let in_fewest_rows = |tokens: usize| {
        let max_queries = tokens.min(longest_row(limits));
        shape(tokens, tokens.div_ceil(max_queries), max_queries)
    };
    (1..=limits.step_tokens).map(in_fewest_rows).collect()
}

/// Each batch that decodes. Then some with a longer row, in which the others are as long, or have one token.
fn batch_shapes(limits: &Limits) -> Vec<Shape> {
    let mut shapes: Vec<Shape> = (1..=limits.max_batch).map(|rows| shape(rows, rows, 1)).collect();
    for rows in ladder(limits.max_batch) {
        let other_rows = rows - 1;
        let most_queries = longest_row(limits).min(limits.step_tokens - other_rows);
        for max_queries in ladder(most_queries) {
            let fewest_tokens = max_queries + other_rows;
            let most_tokens = limits.step_tokens.min(rows * max_queries);
            shapes.push(shape(fewest_tokens, rows, max_queries));
            shapes.push(shape(most_tokens, rows, max_queries));
        }
    }
    shapes
}

/// From 1 to `most`, each about half as large again as the one before.
fn ladder(most: usize) -> Vec<usize> {
    let mut rungs = Vec::new();
    let mut rung = 1;
    while rung < most {
        rungs.push(rung);
        rung += rung.div_ceil(2);
    }
    rungs.push(most);
    rungs
}
