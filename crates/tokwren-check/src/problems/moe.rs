//! The expert layer.

use fastrand::Rng;
use tokwren::{
    Backend, DType, Need, Result,
    ops::{self, Routing, SwiGlu},
};

use super::{
    Arrays, Call, Problem, product,
    rows::{norm, normed},
    top_k,
};
use crate::{
    array::Array,
    compare::{self, Sum, Tolerance},
    matrix::Matrix,
};

#[derive(Clone, Copy, serde::Deserialize)]
pub struct Shape {
    pub tokens: usize,
    pub experts: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub intermediate: usize,
}

/// Routed by `ids` and `weights` if it has them, and by `logits` if not.
pub struct Moe {
    pub inputs: Arrays,
    pub matrices: [Matrix; 2],
    pub shape: Shape,
    pub activation: SwiGlu,
    pub round_to: DType,
    pub scale: f32,
    pub out: DType,
    /// `x` is a residual stream, which the result is added to.
    pub residual: bool,
}

impl Moe {
    /// gpt-oss's layer, with biases and uniformly random routing. The weights are of `weights`, or else MXFP4.
    pub fn new(rng: &mut Rng, shape: Shape, dtype: DType, weights: Option<DType>) -> Self {
        let Shape { tokens, experts, hidden, intermediate, .. } = shape;
        let inputs = Arrays::from([
            ("x", Array::normal(rng, dtype, &[tokens, hidden], 1.0)),
            ("logits", Array::normal(rng, DType::F32, &[tokens, experts], 1.0)),
            ("gate_up_bias", Array::normal(rng, DType::BF16, &[experts, 2 * intermediate], 1.0)),
            ("down_bias", Array::normal(rng, DType::BF16, &[experts, hidden], 1.0)),
        ]);
        let matrices = [[experts, 2 * intermediate, hidden], [experts, hidden, intermediate]]
            .map(|shape| Matrix::random(rng, weights, shape));
        Self {
            inputs,
            matrices,
            shape,
            activation: SwiGlu::GPT_OSS,
            round_to: DType::F32,
            scale: 1.0,
            out: dtype,
            residual: false,
        }
    }

    /// Routes by `id` of each slot's number instead, with random weights.
    pub fn routed(mut self, rng: &mut Rng, mut id: impl FnMut(&mut Rng, usize) -> i32) -> Self {
        let shape = [self.shape.tokens, self.shape.top_k];
        self.inputs.insert("ids", Array::from_fn(DType::I32, &shape, |slot| id(rng, slot).into()));
        self.inputs.insert("weights", Array::from_fn(DType::F32, &shape, |_| rng.f64()));
        self
    }

    fn choices(&self, token: usize) -> Vec<(usize, f64)> {
        match self.inputs.get("ids") {
            Some(ids) => {
                ids.row(token).into_iter().map(|id| id as i64 as usize).zip(self.inputs["weights"].row(token)).collect()
            }
            None => top_k::reference(&self.inputs["logits"].row(token), self.shape.top_k, 1.0, true),
        }
    }
}

impl Problem for Moe {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn matrices(&self) -> &[Matrix] {
        &self.matrices
    }

    fn outputs(&self) -> Vec<Array> {
        vec![if self.residual { self.inputs["x"].clone() } else { Array::poisoned(self.out, &self.inputs["x"].shape) }]
    }

    fn need(&self) -> Option<Need> {
        let Shape { tokens, top_k, hidden, intermediate, .. } = self.shape;
        Some(Need::Moe { slots: tokens * top_k, hidden, intermediate })
    }

    fn run<B: Backend>(&self, Call { backend, inputs, weights, mut outputs, workspace }: Call<B>) -> Result<()> {
        let routing = match inputs.optional("ids") {
            Some(ids) => Routing::chosen(ids, inputs.get("weights")),
            None => Routing::top_k(inputs.get("logits"), self.shape.top_k),
        };
        let op = match self.residual {
            true => ops::Moe::residual(outputs.take(), &weights[0], &weights[1], self.activation, routing),
            false => ops::Moe::new(inputs.get("x"), &weights[0], &weights[1], self.activation, routing, outputs.take()),
        };
        let op = op.gate_up_bias(inputs.optional("gate_up_bias")).down_bias(inputs.optional("down_bias"));
        backend
            .moe(norm(inputs).into_iter().fold(op.round_to(self.round_to).scale(self.scale), ops::Moe::norm), workspace)
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let (Shape { tokens, experts, top_k, hidden, intermediate }, x) = (self.shape, &self.inputs["x"]);
        let t = Tolerance::EXPERTS.of([x.dtype, self.round_to, outputs[0].dtype]);
        compare::sampled(tokens, 3 * top_k * hidden * intermediate, |token| {
            let (input, mut sums) = (normed(&self.inputs, x.row(token)), vec![Sum::default(); hidden]);
            for (expert, weight) in self.choices(token).into_iter().filter(|choice| choice.0 < experts) {
                let h = product::reference(
                    &self.matrices[0],
                    expert,
                    &input,
                    self.inputs.get("gate_up_bias"),
                    Some(self.activation),
                );
                let h: Vec<_> = h.iter().map(|sum| sum.value).collect();
                let y = product::reference(&self.matrices[1], expert, &h, self.inputs.get("down_bias"), None);
                sums.iter_mut().zip(y).for_each(|(sum, y)| *sum = sum.plus(y.times(weight)));
            }
            product::verify_row(t, &outputs[0], token, &sums, self.scale, self.residual.then_some(x))
        })
    }
}
