//! Embedding and RMS norm.

use tokwren::{Backend, DType, Result, ops};

use super::{Arrays, Call, Inputs, Problem};
use crate::{
    array::Array,
    compare::{self, Sum, Tolerance},
};

const EPSILON: f32 = 1e-5;

/// The norm of a problem that has a `gain`.
pub fn norm<B: Backend>(inputs: &Inputs<B>) -> Option<ops::RmsNorm<'_, B>> {
    inputs.optional("gain").map(|gain| ops::RmsNorm::new(gain, EPSILON))
}

/// `x`, normalised if the problem has a `gain`.
pub fn normed(inputs: &Arrays, x: Vec<f64>) -> Vec<f64> {
    let Some(gain) = inputs.get("gain") else { return x };
    let rms = (x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64 + f64::from(EPSILON)).sqrt();
    x.iter().enumerate().map(|(index, x)| gain.get(index) * x / rms).collect()
}

/// An embedding of `ids` in `x`, or else a norm of `x`.
pub struct Rows {
    pub inputs: Arrays,
    pub out: DType,
    pub scale: f32,
}

impl Problem for Rows {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn outputs(&self) -> Vec<Array> {
        let x = &self.inputs["x"];
        vec![Array::poisoned(self.out, &[self.inputs.get("ids").unwrap_or(x).shape[0], x.width()])]
    }

    fn run<B: Backend>(&self, Call { backend, inputs, mut outputs, .. }: Call<B>) -> Result<()> {
        match norm(inputs) {
            Some(norm) => backend.rms_norm(inputs.get("x"), norm, outputs.take()),
            None => backend
                .embedding(ops::Embedding::new(inputs.get("x"), inputs.get("ids"), outputs.take()).scale(self.scale)),
        }
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let x = &self.inputs["x"];
        (0..outputs[0].shape[0]).try_for_each(|token| {
            let id = self.inputs.get("ids").map_or(token, |ids| ids.int(token) as usize);
            let row = if id < x.shape[0] { normed(&self.inputs, x.row(id)) } else { vec![0.0; x.width()] };
            let reference: Vec<_> = row.into_iter().map(|value| Sum::exact(value * f64::from(self.scale))).collect();
            compare::row(Tolerance::ORDINARY.of([self.out]), &outputs[0], token, &reference)
        })
    }
}
