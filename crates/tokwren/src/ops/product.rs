//! Dense and expert products.

use super::{
    RmsNorm, Rotation, SwiGlu,
    check::Check,
    limits,
    rows::NormPlan,
    write_cache::{CacheWritePlan, Destination},
};
use crate::{
    Backend, DType, Need, Result, View, ViewMut, Weights,
    error::require,
    layout::{Axis, RawView},
    weights::Matrix,
};

const OP: &str = "product";

/// Weights times activations: `out = scale · swiglu(W · norm(x) + bias)`, where all but `W · x` is optional.
///
/// `x`, `bias` and `out` are float, each with its own dtype. The weights are `[experts, N, K]`, and an output row has
/// N values, or N / 2 after SwiGLU. Results below the smallest normal f32 may flush to zero.
pub struct Product<'a, B> {
    x: View<'a, B>,
    weights: Matrix,
    ids: Option<View<'a, B>>,
    out: ViewMut<'a, B>,
    norm: Option<RmsNorm<'a, B>>,
    bias: Option<RawView>,
    swiglu: Option<SwiGlu>,
    round_to: Option<DType>,
    scale: f32,
    soft_cap: Option<f32>,
    accumulate: bool,
    cache_write: Option<Destination<'a, B>>,
}

/// A dense product is an expert product with one expert and one slot a token.
#[derive(Clone, Copy)]
pub struct ProductPlan {
    /// `[tokens, slots, K]`, or `[tokens, 1, K]` if a token's slots share their input.
    pub(crate) x: RawView,
    pub(crate) norm: Option<NormPlan>,
    /// The precision that is enough for `x`, after any norm.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
    pub(crate) precision: DType,
    pub(crate) weights: Matrix,
    /// `[experts, N]`.
    pub(crate) bias: Option<RawView>,
    pub(crate) swiglu: Option<SwiGlu>,
    pub(crate) scale: f32,
    pub(crate) soft_cap: Option<f32>,
    pub(crate) accumulate: bool,
    /// `[tokens, slots, outputs]`.
    pub(crate) out: RawView,
}

impl ProductPlan {
    pub(crate) fn tokens(&self) -> usize {
        self.out.shape()[0]
    }

    /// Slots per token.
    pub(crate) fn slots(&self) -> usize {
        self.out.shape()[1]
    }
}

/// `[tokens, slots, width]`, from that or from `[tokens, width]`.
pub(super) fn with_slots(view: RawView) -> RawView {
    if view.shape().len() == 3 { view } else { view.with_axes(&[view.axis(0), Axis::ONE, view.axis(1)]) }
}

/// `[experts, rows]`, from that or from `[rows]`.
fn with_experts(bias: RawView) -> RawView {
    if bias.shape().len() == 2 { bias } else { bias.with_axes(&[Axis::ONE, bias.axis(0)]) }
}

pub(super) fn plan_norm<B: Backend>(check: Check, norm: &Option<RmsNorm<B>>, width: usize) -> Result<Option<NormPlan>> {
    match norm {
        Some(norm) => Ok(Some(norm.plan(check, width)?)),
        None => Ok(None),
    }
}

pub(super) fn check_slots(check: Check, tokens: usize, slots: usize) -> Result<()> {
    check.limit("slots per token", slots, limits::SLOTS)?;
    check.limit("tokens × slots", tokens.saturating_mul(slots), limits::ROWS)
}

/// The coarser of the dtype of `x` and the one that the caller allows.
pub(super) fn precision(check: Check, x: &RawView, round_to: Option<DType>) -> Result<DType> {
    let allowed = round_to.unwrap_or(x.dtype);
    require!(check.0, DType::FLOATS.contains(&allowed), "round_to is {allowed}, expected f32 or f16 or bf16");
    Ok(if x.dtype == DType::BF16 || allowed == DType::F32 { x.dtype } else { allowed })
}

impl<'a, B: Backend> Product<'a, B> {
    /// One matrix for every token: `x` is `[tokens, K]`, and `out` is `[tokens, outputs]`.
    pub fn dense(x: View<'a, B>, weights: &'a Weights<B>, out: ViewMut<'a, B>) -> Self {
        Self {
            x,
            weights: weights.matrix,
            ids: None,
            out,
            norm: None,
            bias: None,
            swiglu: None,
            round_to: None,
            scale: 1.0,
            soft_cap: None,
            accumulate: false,
            cache_write: None,
        }
    }

    /// Slot `s` of token `t` uses expert `ids[t, s]`, and an id out of range gives zeros.
    ///
    /// `ids` is i32 `[tokens, slots]`, and `out` is `[tokens, slots, outputs]`. `x` is `[tokens, K]`, or
    /// `[tokens, slots, K]` to give each slot its own input.
    pub fn experts(x: View<'a, B>, weights: &'a Weights<B>, ids: View<'a, B>, out: ViewMut<'a, B>) -> Self {
        Self { ids: Some(ids), ..Self::dense(x, weights, out) }
    }

    /// Normalises each row of `x` first.
    pub fn norm(self, norm: RmsNorm<'a, B>) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// Adds a bias: `[N]` in a dense product, `[experts, N]` in an expert product.
    pub fn bias(self, bias: impl Into<Option<View<'a, B>>>) -> Self {
        Self { bias: bias.into().map(|view| view.raw), ..self }
    }

    /// Turns each pair of rows into one output.
    pub fn swiglu(self, activation: SwiGlu) -> Self {
        Self { swiglu: Some(activation), ..self }
    }

    /// Lets the activations be rounded to this dtype, after any norm. bf16 is the fastest on tensor cores.
    pub fn round_to(self, dtype: DType) -> Self {
        Self { round_to: Some(dtype), ..self }
    }

    /// What the result is multiplied by.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Turns each result `y`, after its scale, into `cap · tanh(y / cap)`.
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// Adds the result to what `out` holds, as for a residual stream.
    pub fn accumulate(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// Makes a dense product the projection of an attention layer. Each row of `out` is then a token's queries, keys
    /// and values, head by head, and those go on as by [`WriteCache`](super::WriteCache): the keys and values into `k`
    /// and `v`, and the queries, rotated, into `out`. What its other columns hold afterwards is unspecified.
    ///
    /// On a GPU this saves a launch for few tokens, if the rotation is [interleaved](Rotation::interleaved). Pairing the
    /// weights' rows that way, for queries and keys alike, leaves attention's scores as they were.
    pub fn write_cache(
        self,
        k: ViewMut<'a, B>,
        v: ViewMut<'a, B>,
        slots: View<'a, B>,
        rotation: impl Into<Option<Rotation<'a, B>>>,
    ) -> Self {
        Self { cache_write: Some(Destination::new(k, v, slots, rotation.into())), ..self }
    }

    /// The workspace that this call needs.
    pub fn need(&self) -> Need {
        let rows = match self.ids() {
            Some(ids) => ids.len(),
            None => self.x.raw.axis(0).size,
        };
        Need::Product { rows, inputs: self.weights.columns }
    }

    pub(crate) fn ids(&self) -> Option<RawView> {
        self.ids.map(|view| view.raw)
    }

    /// The cache write, if any, of a product that has passed [`Self::plan`].
    pub(crate) fn plan_cache_write(&self) -> Result<Option<CacheWritePlan>> {
        let Some(destination) = &self.cache_write else { return Ok(None) };
        require!(OP, self.ids.is_none(), "only a dense product can write a cache, but this one has ids");
        destination.plan_joined(Check(OP), &self.out.raw)
    }

    fn check_dense(&self, outputs: usize) -> Result<()> {
        let check = Check(OP);
        let Matrix { experts, rows, columns, .. } = self.weights;
        let [tokens, _] = check.axes("x", &self.x.raw, ["tokens", "inputs"])?;
        require!(OP, experts == 1, "weights has {experts} experts, but there are no ids");
        check.limit("tokens", tokens, limits::ROWS)?;
        check.floats("x", &self.x.raw, &[tokens, columns])?;
        check.floats("out", &self.out.raw, &[tokens, outputs])?;
        check.optional_floats("bias", self.bias, &[rows])
    }

    fn check_experts(&self, ids: &RawView, outputs: usize) -> Result<()> {
        let check = Check(OP);
        let Matrix { experts, rows, columns, .. } = self.weights;
        let [tokens, slots] = check.axes("ids", ids, ["tokens", "slots"])?;
        check.dtype("ids", ids, &[DType::I32])?;
        check_slots(check, tokens, slots)?;
        if self.x.shape().len() == 3 {
            check.floats("x", &self.x.raw, &[tokens, slots, columns])?;
        } else {
            check.floats("x", &self.x.raw, &[tokens, columns])?;
        }
        check.floats("out", &self.out.raw, &[tokens, slots, outputs])?;
        check.optional_floats("bias", self.bias, &[experts, rows])
    }

    pub(crate) fn plan(&self) -> Result<Option<ProductPlan>> {
        let check = Check(OP);
        let Self { weights, swiglu, scale, soft_cap, accumulate, .. } = *self;
        let outputs = match swiglu {
            Some(activation) => activation.outputs(check, weights.rows)?,
            None => weights.rows,
        };
        match self.ids() {
            Some(ids) => self.check_experts(&ids, outputs)?,
            None => self.check_dense(outputs)?,
        }
        check.finite("scale", scale)?;
        if let Some(cap) = soft_cap {
            check.positive("soft_cap", cap)?;
        }
        let plan = ProductPlan {
            x: with_slots(self.x.raw),
            norm: plan_norm(check, &self.norm, weights.columns)?,
            precision: precision(check, &self.x.raw, self.round_to)?,
            weights,
            bias: self.bias.map(with_experts),
            swiglu,
            scale,
            soft_cap,
            accumulate,
            out: with_slots(self.out.raw),
        };
        Ok((plan.out.len() > 0).then_some(plan))
    }
}
