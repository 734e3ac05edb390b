//! Softmax.

use anyhow::ensure;
use tokwren::{Backend, Need, Result, ops};

use super::{Arrays, Call, Problem};
use crate::{
    array::{Array, rounded},
    compare::{self, Tolerance},
};

pub struct Softmax {
    pub inputs: Arrays,
    pub axis: usize,
    /// How much longer the output's axis is.
    pub padding: usize,
    pub log: bool,
    pub in_place: bool,
    /// The op sees both tensors with their first and last axes swapped.
    pub transposed: bool,
}

/// The log-probabilities of `logits`.
pub fn reference(logits: &[f64], temperature: f64) -> Vec<f64> {
    let most = logits.iter().copied().fold(f64::MIN, f64::max);
    let scaled = || logits.iter().map(|logit| (logit - most) / temperature);
    let total = scaled().map(f64::exp).sum::<f64>();
    scaled().map(|scaled| if total == 0.0 { f64::NEG_INFINITY } else { scaled - total.ln() }).collect()
}

impl Softmax {
    pub fn new(x: Array, axis: usize) -> Self {
        Self { inputs: Arrays::from([("x", x)]), axis, padding: 0, log: false, in_place: false, transposed: false }
    }
}

impl Problem for Softmax {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn outputs(&self) -> Vec<Array> {
        let (x, mut shape) = (&self.inputs["x"], self.inputs["x"].shape.clone());
        shape[self.axis] += self.padding;
        vec![if self.in_place { x.clone() } else { Array::poisoned(x.dtype, &shape) }]
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Softmax { elements: self.outputs()[0].len() })
    }

    fn run<B: Backend>(&self, Call { backend, inputs, mut outputs, workspace, .. }: Call<B>) -> Result<()> {
        let other = if self.transposed { self.inputs["x"].shape.len() - 1 } else { 0 };
        let (x, out) = (inputs.get("x").transpose(0, other)?, outputs.take().transpose(0, other)?);
        let axis = if self.axis == 0 || self.axis == other { other - self.axis } else { self.axis };
        let op = if self.in_place { ops::Softmax::in_place(out, axis) } else { ops::Softmax::new(x, axis, out) };
        backend.softmax(if self.log { op.log() } else { op }, workspace)
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let (x, out) = (&self.inputs["x"], &outputs[0]);
        let (length, padded, inner) =
            (x.shape[self.axis], out.shape[self.axis], x.shape[self.axis + 1..].iter().product::<usize>());
        compare::sampled(out.len() / padded.max(1), 16 * padded, |slice| {
            let index = |length: usize, place: usize| (slice / inner * length + place) * inner + slice % inner;
            let mut logs = reference(&(0..length).map(|place| x.get(index(length, place))).collect::<Vec<_>>(), 1.0);
            logs.resize(padded, f64::NEG_INFINITY);
            logs.into_iter().enumerate().try_for_each(|(place, log)| {
                let (actual, expected) = (out.get(index(padded, place)), if self.log { log } else { log.exp() });
                let right = match self.log {
                    true => {
                        compare::near(actual, log, Tolerance::ORDINARY.of([x.dtype]) * log.abs() + 2e-5)
                            || actual == rounded(x.dtype, log)
                    }
                    false => compare::near_probability(x.dtype, actual, expected),
                };
                ensure!(right, "slice {slice}, place {place}: got {actual:e}, expected {expected:e}");
                Ok(())
            })
        })
    }
}
