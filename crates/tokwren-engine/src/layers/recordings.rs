//! Which steps are recorded.

use std::collections::HashMap;

use tokwren::{Backend, Recording};

use super::inputs::Shape;

/// Steps with drafts come in many shapes, and recording one takes about as long as a step. So a shape is recorded only
/// once it has come this often, and only so many are.
const VISITS_BEFORE_RECORDING: usize = 2;
const MOST_DRAFTED_SHAPES: usize = 512;
/// A larger batch's shape is less likely to come again, so it needs one more visit for each so many rows.
const ROWS_PER_VISIT: usize = 8;
/// The first shapes may have kernels to compile. A large batch has a new one at nearly every step, and is timed anyway.
const UNTIMED_SHAPES: usize = 16;

pub(super) struct Recordings<B: Backend> {
    recorded: HashMap<Shape, Recording<B>>,
    /// For the shapes with drafts.
    visits: HashMap<Shape, usize>,
}

/// How to run a step.
pub(super) struct Way<'a, B: Backend> {
    pub recording: Option<&'a mut Recording<B>>,
    /// It needs nothing prepared, so its time says what the next will take.
    pub is_routine: bool,
}

impl<B: Backend> Recordings<B> {
    pub fn new() -> Self {
        Self { recorded: HashMap::new(), visits: HashMap::new() }
    }

    pub fn way_of(&mut self, shape: Shape) -> Way<'_, B> {
        if !shape.is_decoding() {
            return Way { recording: None, is_routine: false };
        }
        if shape.draws > shape.rows {
            if self.visits.len() == MOST_DRAFTED_SHAPES && !self.visits.contains_key(&shape) {
                // They are of batches that are long gone.
                self.recorded.retain(|shape, _| shape.draws == shape.rows);
                self.visits.clear();
            }
            let is_warm = self.visits.len() >= UNTIMED_SHAPES;
            let visits = self.visits.entry(shape).or_default();
            *visits += 1;
            if *visits <= VISITS_BEFORE_RECORDING + shape.rows / ROWS_PER_VISIT {
                return Way { recording: None, is_routine: is_warm || *visits > 1 };
            }
        }
        let is_routine = self.recorded.contains_key(&shape);
        Way { recording: Some(self.recorded.entry(shape).or_default()), is_routine }
    }
}
