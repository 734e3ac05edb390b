//! Softmax + top-k.

use anyhow::ensure;
use tokwren::{Backend, DType, Need, Result, ops};

use super::{Arrays, Call, Problem, softmax};
use crate::{array::Array, compare};

pub struct TopK {
    pub inputs: Arrays,
    pub k: usize,
    pub temperature: f32,
    pub renormalize: bool,
    /// The logits are `[rows, tokens, columns]`, and the op is given the slice of the last token.
    pub last_token: bool,
}

/// All ids by a full stable sort, largest logit first and NaN last.
pub fn ranked(logits: &[f64]) -> Vec<usize> {
    let mut ids: Vec<_> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| {
        logits[b].partial_cmp(&logits[a]).unwrap_or_else(|| logits[a].is_nan().cmp(&logits[b].is_nan()))
    });
    ids
}

/// The best k ids and their probabilities.
pub fn reference(logits: &[f64], k: usize, temperature: f64, renormalize: bool) -> Vec<(usize, f64)> {
    let (ids, logs) = (ranked(logits), softmax::reference(logits, temperature));
    let kept = ids[..k].iter().map(|&id| logs[id].exp()).sum::<f64>();
    ids[..k].iter().map(|&id| (id, logs[id].exp() / if renormalize && kept > 0.0 { kept } else { 1.0 })).collect()
}

impl TopK {
    pub fn new(logits: Array, k: usize) -> Self {
        Self { inputs: Arrays::from([("logits", logits)]), k, temperature: 1.0, renormalize: false, last_token: false }
    }
}

impl Problem for TopK {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn outputs(&self) -> Vec<Array> {
        let mut shape = self.inputs["logits"].shape.clone();
        shape.pop();
        shape.push(self.k);
        if self.last_token {
            shape[1] = 1;
        }
        vec![Array::poisoned(DType::I32, &shape), Array::poisoned(DType::F32, &shape)]
    }

    fn need(&self) -> Option<Need> {
        let logits = &self.inputs["logits"];
        Some(Need::TopK { rows: logits.len() / logits.width(), columns: logits.width() })
    }

    fn run<B: Backend>(&self, Call { backend, inputs, mut outputs, workspace, .. }: Call<B>) -> Result<()> {
        let (mut logits, ids) = (inputs.get("logits"), outputs.take());
        if self.last_token {
            logits = logits.split(1, logits.shape()[1] - 1)?.1;
        }
        let op = ops::TopK::new(logits, outputs.take(), ids).temperature(self.temperature);
        backend.top_k(if self.renormalize { op.renormalize() } else { op }, workspace)
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let logits = &self.inputs["logits"];
        let tokens = if self.last_token { logits.shape[1] } else { 1 };
        compare::sampled(outputs[0].len() / self.k, 30 * logits.width(), |row| {
            let expected =
                reference(&logits.row((row + 1) * tokens - 1), self.k, self.temperature.into(), self.renormalize);
            expected.into_iter().enumerate().try_for_each(|(place, (id, probability))| {
                let [actual_id, actual] = [0, 1].map(|output| outputs[output].get(row * self.k + place));
                let right = actual_id == id as f64 && compare::near_probability(DType::F32, actual, probability);
                ensure!(right, "row {row}[{place}] is id {actual_id}, {actual:e}; expected {id}, {probability:e}");
                Ok(())
            })
        })
    }
}
