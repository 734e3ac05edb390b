//! Dense and expert products.

use rayon::prelude::*;
use tokwren::{
    Backend, DType, Need, Result,
    ops::{self, SwiGlu},
};

use super::{
    Arrays, Call, Inputs, Problem,
    rows::{norm, normed},
};
use crate::{
    array::Array,
    compare::{self, Sum, Tolerance},
    matrix::Matrix,
};

/// An expert product if there are `ids`, and a dense one if not.
pub struct Product {
    pub inputs: Arrays,
    pub weights: [Matrix; 1],
    pub swiglu: Option<SwiGlu>,
    pub round_to: DType,
    pub scale: f32,
    pub out: DType,
    /// What the result is added to.
    pub residual: Option<Array>,
}

/// One expert's `swiglu(W · x + bias)`.
pub fn reference(weights: &Matrix, expert: usize, x: &[f64], bias: Option<&Array>, swiglu: Option<SwiGlu>) -> Vec<Sum> {
    let rows = weights.shape()[1];
    let sum = |row| {
        Sum::of(
            weights
                .row(expert, row)
                .iter()
                .zip(x)
                .map(|(w, x)| w * x)
                .chain(bias.map(|bias| bias.get(expert * rows + row))),
        )
    };
    let sums: Vec<_> = (0..rows).into_par_iter().with_min_len(64).map(sum).collect();
    let Some(activation) = swiglu else { return sums };
    let [alpha, low, high, offset] =
        [activation.alpha, activation.low, activation.high, activation.offset].map(f64::from);
    let activate = |pair: &[Sum]| {
        let (gate, up) =
            (if pair[0].value > high { high } else { pair[0].value }, pair[1].value.clamp(low, high) + offset);
        let sigmoid = 1.0 / (1.0 + (-alpha * gate).exp());
        // Each sum's terms count by how strongly the result depends on it.
        let slope = sigmoid * (1.0 + alpha * gate * (1.0 - sigmoid));
        Sum { value: gate * sigmoid * up, terms: (pair[0].terms * slope * up).hypot(pair[1].terms * gate * sigmoid) }
    };
    sums.chunks(2).map(activate).collect()
}

/// Checks a row of `scale · sums`, added to any residual.
pub fn verify_row(
    t: f64,
    out: &Array,
    row: usize,
    sums: &[Sum],
    scale: f32,
    residual: Option<&Array>,
) -> anyhow::Result<()> {
    let earlier = |column| Sum::of(residual.map(|residual| residual.get(row * sums.len() + column)));
    let reference: Vec<_> =
        sums.iter().enumerate().map(|(column, sum)| sum.times(scale.into()).plus(earlier(column))).collect();
    match out.dtype {
        DType::F16 => compare::row(t, out, row, &reference),
        _ => compare::row_above(f32::MIN_POSITIVE.into(), t, out, row, &reference),
    }
}

impl Product {
    /// `W · x` alone, in the dtype of `x`.
    pub fn new(x: Array, weights: Matrix) -> Self {
        let (out, inputs) = (x.dtype, Arrays::from([("x", x)]));
        Self { inputs, weights: [weights], swiglu: None, round_to: DType::F32, scale: 1.0, out, residual: None }
    }

    pub fn with(mut self, name: &'static str, array: Array) -> Self {
        self.inputs.insert(name, array);
        self
    }

    pub fn with_options<'a, B: Backend>(&self, op: ops::Product<'a, B>, inputs: &'a Inputs<B>) -> ops::Product<'a, B> {
        let mut op = op.bias(inputs.optional("bias")).round_to(self.round_to).scale(self.scale);
        op = norm(inputs).into_iter().fold(op, ops::Product::norm);
        op = self.swiglu.into_iter().fold(op, ops::Product::swiglu);
        if self.residual.is_some() { op.accumulate() } else { op }
    }

    pub fn out_shape(&self) -> Vec<usize> {
        let rows = self.inputs.get("ids").map_or(&self.inputs["x"].shape[..1], |ids| &ids.shape);
        [rows, &[self.weights[0].shape()[1] >> usize::from(self.swiglu.is_some())]].concat()
    }
}

impl Problem for Product {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn matrices(&self) -> &[Matrix] {
        &self.weights
    }

    fn outputs(&self) -> Vec<Array> {
        vec![self.residual.clone().unwrap_or_else(|| Array::poisoned(self.out, &self.out_shape()))]
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Product { rows: self.out_shape().iter().rev().skip(1).product(), inputs: self.inputs["x"].width() })
    }

    fn run<B: Backend>(&self, Call { backend, inputs, weights, mut outputs, workspace }: Call<B>) -> Result<()> {
        let op = match inputs.optional("ids") {
            Some(ids) => ops::Product::experts(inputs.get("x"), &weights[0], ids, outputs.take()),
            None => ops::Product::dense(inputs.get("x"), &weights[0], outputs.take()),
        };
        backend.product(self.with_options(op, inputs), workspace)
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let (x, ids, [weights], out) = (&self.inputs["x"], self.inputs.get("ids"), &self.weights, &outputs[0]);
        let tolerance = if let Matrix::Plain(_) = weights { Tolerance::ORDINARY } else { Tolerance::EXPERTS };
        let ([experts, rows, columns], t) = (weights.shape(), tolerance.of([x.dtype, self.round_to, self.out]));
        compare::sampled(out.len() / out.width().max(1), rows * columns, |row| {
            let input = if x.shape.len() == 3 { row } else { row / ids.map_or(1, Array::width) };
            let sums = match ids.map_or(0, |ids| ids.int(row) as usize) {
                expert if expert >= experts => vec![Sum::default(); out.width()],
                expert => reference(
                    weights,
                    expert,
                    &normed(&self.inputs, x.row(input)),
                    self.inputs.get("bias"),
                    self.swiglu,
                ),
            };
            verify_row(t, out, row, &sums, self.scale, self.residual.as_ref())
        })
    }
}
