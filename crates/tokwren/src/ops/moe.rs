//! The whole mixture-of-experts layer.

use std::marker::PhantomData;

use super::{
    RmsNorm, SwiGlu,
    check::Check,
    product::{ProductPlan, check_slots, precision, with_one_slot},
    top_k::TopKPlan,
};
use crate::{Backend, DType, Need, Result, View, ViewMut, Weights, error::require, view::RawView, weights::Matrix};

/// Which experts each token goes to, and with what weights.
pub struct Routing<'a, B>(RoutingPlan, PhantomData<View<'a, B>>);

#[derive(Clone, Copy)]
pub enum RoutingPlan {
    Chosen { ids: RawView, weights: RawView },
    Logits { logits: RawView, top_k: usize },
}

impl<'a, B: Backend> Routing<'a, B> {
    /// The caller's choice: i32 `ids` and float `weights`, both `[tokens, slots]`. An id out of range contributes
    /// zero, which is how experts are sharded.
    pub fn chosen(ids: View<'a, B>, weights: View<'a, B>) -> Self {
        Self(RoutingPlan::Chosen { ids: ids.raw, weights: weights.raw }, PhantomData)
    }

    /// The renormalised [`TopK`](super::TopK) of a router's float `logits`, `[tokens, experts]`.
    pub fn top_k(logits: View<'a, B>, top_k: usize) -> Self {
        Self(RoutingPlan::Logits { logits: logits.raw, top_k }, PhantomData)
    }
}

/// A mixture-of-experts layer: `out[t] = scale · Σₛ weight[t, s] · (W₂ · swiglu(W₁ · norm(x[t]) + b₁) + b₂)`, with the
/// weights and biases of the expert in slot `s`.
///
/// `x` and `out` are float `[tokens, hidden]`. `gate_up` is `[experts, 2 · intermediate, hidden]`, and `down` is
/// `[experts, hidden, intermediate]`. Tokens are grouped by expert on the device, so a recorded step follows the
/// routing as it changes.
pub struct Moe<'a, B> {
    x: RawView,
    out: ViewMut<'a, B>,
    gate_up: Matrix,
    down: Matrix,
    activation: SwiGlu,
    routing: Routing<'a, B>,
    norm: Option<RmsNorm<'a, B>>,
    biases: [Option<RawView>; 2],
    round_to: Option<DType>,
    scale: f32,
    accumulate: bool,
}

#[derive(Clone, Copy)]
pub struct MoePlan {
    /// Its `out` is a placeholder: see [`MoePlan::products`].
    gate_up: ProductPlan,
    down: Matrix,
    down_bias: Option<RawView>,
    pub(crate) routing: RoutingPlan,
    pub(crate) tokens: usize,
    pub(crate) slots: usize,
    pub(crate) scale: f32,
    pub(crate) accumulate: bool,
    /// May be the memory of `x`: it is written only after both products.
    pub(crate) out: RawView,
}

impl MoePlan {
    #[cfg(feature = "cuda")]
    pub(crate) fn precision(&self) -> DType {
        self.gate_up.precision
    }

    /// The layer's two products, which write to scratch of the given dtypes from `take`.
    pub(crate) fn products(
        &self,
        dtypes: [DType; 2],
        mut take: impl FnMut(usize) -> usize,
    ) -> Result<[ProductPlan; 2]> {
        let mut per_slot = |dtype: DType, width: usize| {
            let address = take(self.tokens * self.slots * width * dtype.size());
            RawView::contiguous(address, dtype, &[self.tokens, self.slots, width])
        };
        let (h, y) = (per_slot(dtypes[0], self.down.columns)?, per_slot(dtypes[1], self.down.rows)?);
        let down = ProductPlan {
            x: h,
            norm: None,
            weights: self.down,
            bias: self.down_bias,
            swiglu: None,
            out: y,
            ..self.gate_up
        };
        Ok([ProductPlan { out: h, ..self.gate_up }, down])
    }

    /// The router's top-k over `logits`, which writes to scratch from `take`.
    pub(crate) fn router(&self, logits: RawView, mut take: impl FnMut(usize) -> usize) -> Result<TopKPlan> {
        let mut per_slot =
            |dtype| RawView::contiguous(take(self.tokens * self.slots * 4), dtype, &[self.tokens, self.slots]);
        let (probabilities, ids) = (per_slot(DType::F32)?, per_slot(DType::I32)?);
        Ok(TopKPlan { logits, probabilities, ids, temperature: 1.0, renormalize: true })
    }
}

impl<'a, B: Backend> Moe<'a, B> {
    /// A layer that overwrites `out`.
    pub fn new(
        x: View<'a, B>,
        gate_up: &'a Weights<B>,
        down: &'a Weights<B>,
        activation: SwiGlu,
        routing: Routing<'a, B>,
        out: ViewMut<'a, B>,
    ) -> Self {
        Self { x: x.raw, accumulate: false, ..Self::residual(out, gate_up, down, activation, routing) }
    }

    /// A layer that reads a residual stream and adds its result to it.
    pub fn residual(
        stream: ViewMut<'a, B>,
        gate_up: &'a Weights<B>,
        down: &'a Weights<B>,
        activation: SwiGlu,
        routing: Routing<'a, B>,
    ) -> Self {
        Self {
            x: stream.raw,
            out: stream,
            gate_up: gate_up.matrix,
            down: down.matrix,
            activation,
            routing,
            norm: None,
            biases: [None; 2],
            round_to: None,
            scale: 1.0,
            accumulate: true,
        }
    }

    /// Normalises each row of `x` first.
    pub fn norm(self, norm: RmsNorm<'a, B>) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// b₁: float `[experts, 2 · intermediate]`.
    pub fn gate_up_bias(mut self, bias: impl Into<Option<View<'a, B>>>) -> Self {
        self.biases[0] = bias.into().map(|view| view.raw);
        self
    }

    /// b₂: float `[experts, hidden]`.
    pub fn down_bias(mut self, bias: impl Into<Option<View<'a, B>>>) -> Self {
        self.biases[1] = bias.into().map(|view| view.raw);
        self
    }

    /// Lets the inputs of both products be rounded to this dtype. bf16 is the fastest on tensor cores.
    pub fn round_to(self, dtype: DType) -> Self {
        Self { round_to: Some(dtype), ..self }
    }

    /// What the result is multiplied by.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    fn slots(&self) -> usize {
        match self.routing.0 {
            RoutingPlan::Chosen { ids, .. } => ids.axis(1).0,
            RoutingPlan::Logits { top_k, .. } => top_k,
        }
    }

    /// The workspace that this call needs.
    pub fn need(&self) -> Need {
        let slots = self.x.axis(0).0.saturating_mul(self.slots());
        Need::Moe { slots, hidden: self.gate_up.columns, intermediate: self.down.columns }
    }

    pub(crate) fn plan(&self) -> Result<Option<MoePlan>> {
        const OP: &str = "moe";
        let (check, out, routing, slots) = (Check(OP), self.out.raw, self.routing.0, self.slots());
        let Self { x, gate_up, down, activation, biases, scale, accumulate, .. } = *self;
        let (experts, hidden) = (gate_up.experts, gate_up.columns);
        let have = [down.experts, down.rows, down.columns];
        let want = [experts, hidden, activation.outputs(check, gate_up.rows)?];
        require!(OP, have == want, "down has shape {have:?}, but gate_up calls for {want:?}");
        let [tokens, _] = check.axes("x", &x, ["tokens", "hidden"])?;
        check.floats("x", &x, &[tokens, hidden])?;
        check.floats("out", &out, &[tokens, hidden])?;
        match &routing {
            RoutingPlan::Chosen { ids, weights } => {
                check.array("ids", ids, &[DType::I32], &[tokens, slots])?;
                check.array("weights", weights, DType::FLOATS, &[tokens, slots])?;
            }
            RoutingPlan::Logits { logits, .. } => {
                check.floats("logits", logits, &[tokens, experts])?;
                require!(OP, slots <= experts, "top_k is {slots}, but there are {experts} experts");
            }
        }
        require!(OP, slots > 0, "tokens have 0 slots, expected at least 1");
        check_slots(check, tokens, slots)?;
        biases[0].map_or(Ok(()), |bias| check.floats("gate_up_bias", &bias, &[experts, gate_up.rows]))?;
        biases[1].map_or(Ok(()), |bias| check.floats("down_bias", &bias, &[experts, hidden]))?;
        check.finite("scale", scale)?;
        let gate_up = ProductPlan {
            x: with_one_slot(&x),
            norm: self.norm.as_ref().map(|norm| norm.plan(check, hidden)).transpose()?,
            precision: precision(check, &x, self.round_to)?,
            weights: gate_up,
            bias: biases[0],
            swiglu: Some(activation),
            scale: 1.0,
            accumulate: false,
            out,
        };
        let plan = MoePlan { gate_up, down, down_bias: biases[1], routing, tokens, slots, scale, accumulate, out };
        Ok((tokens > 0).then_some(plan))
    }
}
