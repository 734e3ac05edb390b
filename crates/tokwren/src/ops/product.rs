//! Dense and expert products.

use super::{
    RmsNorm, Rotation,
    cache::{CacheWritePlan, Destination},
    check::Check,
    limits,
    rows::NormPlan,
};
use crate::{Backend, DType, Need, Result, View, ViewMut, Weights, error::require, view::RawView, weights::Matrix};

/// The gated activation: `gate·σ(alpha·gate)·(up + offset)`, after `gate = min(gate, high)` and
/// `up = clamp(up, low, high)`. Output `i` has its gate in row `2i` of the weights, and its up in row `2i + 1`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SwiGlu {
    /// The steepness of the sigmoid.
    pub alpha: f32,
    /// The least up.
    pub low: f32,
    /// The greatest gate and up.
    pub high: f32,
    /// What is added to up.
    pub offset: f32,
}

impl SwiGlu {
    /// `silu(gate)·up`, as in Llama and Granite.
    pub const SILU: Self = Self::new(1.0, f32::NEG_INFINITY, f32::INFINITY, 0.0);
    /// The clamped form of gpt-oss.
    pub const GPT_OSS: Self = Self::new(1.702, -7.0, 7.0, 1.0);

    /// An activation with these constants. The limits may be infinite.
    pub const fn new(alpha: f32, low: f32, high: f32, offset: f32) -> Self {
        Self { alpha, low, high, offset }
    }

    /// The outputs that `rows` rows of weights give.
    pub(super) fn outputs(self, check: Check, rows: usize) -> Result<usize> {
        check.finite("SwiGLU's alpha", self.alpha)?;
        check.finite("SwiGLU's offset", self.offset)?;
        require!(check.0, self.low <= self.high, "SwiGLU's low limit {} is not below its high {}", self.low, self.high);
        require!(check.0, rows.is_multiple_of(2), "SwiGLU needs pairs of rows, but the weights have {rows}");
        Ok(rows / 2)
    }
}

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
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) precision: DType,
    pub(crate) weights: Matrix,
    /// `[experts, N]`.
    pub(crate) bias: Option<RawView>,
    pub(crate) swiglu: Option<SwiGlu>,
    pub(crate) scale: f32,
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

/// `[tokens, width]` as `[tokens, 1, width]`.
pub(super) fn with_one_slot(view: &RawView) -> RawView {
    view.with_axes(&[view.axis(0), (1, 0), view.axis(1)])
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
        let (norm, bias, swiglu, round_to) = (None, None, None, None);
        Self {
            x,
            weights: weights.matrix,
            ids: None,
            out,
            norm,
            bias,
            swiglu,
            round_to,
            scale: 1.0,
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

    /// Adds the result to what `out` holds, as for a residual stream.
    pub fn accumulate(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// Makes a dense product the projection of an attention layer. Each row of `out` is then a token's queries, keys
    /// and values, head by head, and those go on as by [`WriteCache`](super::WriteCache): the keys and values into `k`
    /// and `v`, and the queries, rotated, into `out`. What its other columns hold afterwards is unspecified.
    ///
    /// On CUDA this saves a launch for few tokens, if the rotation is [interleaved](Rotation::interleaved). Pairing the
    /// weights' rows that way, for queries and keys alike, leaves attention's scores as they were.
    pub fn write_cache(
        self,
        k: ViewMut<'a, B>,
        v: ViewMut<'a, B>,
        slots: View<'a, B>,
        rotation: impl Into<Option<Rotation<'a, B>>>,
    ) -> Self {
        Self { cache_write: Some(Destination::new([k, v], slots, rotation.into())), ..self }
    }

    /// The workspace that this call needs.
    pub fn need(&self) -> Need {
        let rows = self.ids.map_or(self.x.raw.axis(0).0, |ids| ids.raw.len());
        Need::Product { rows, inputs: self.weights.columns }
    }

    /// The cache write, if any, of a product that has passed [`Self::plan`].
    pub(crate) fn plan_cache_write(&self) -> Result<Option<CacheWritePlan>> {
        let (check, Some(write)) = (Check("product"), &self.cache_write) else { return Ok(None) };
        require!(check.0, self.ids.is_none(), "only a dense product can write a cache, but this one has ids");
        write.plan_packed(check, &self.out.raw)
    }

    pub(crate) fn plan(&self) -> Result<Option<(ProductPlan, Option<RawView>)>> {
        let (check, ids) = (Check("product"), self.ids.map(|view| view.raw));
        let Self { weights, swiglu, scale, accumulate, mut bias, .. } = *self;
        let (mut x, mut out) = (self.x.raw, self.out.raw);
        let outputs = swiglu.map_or(Ok(weights.rows), |activation| activation.outputs(check, weights.rows))?;
        if let Some(ids) = &ids {
            let [tokens, slots] = check.axes("ids", ids, ["tokens", "slots"])?;
            check.dtype("ids", ids, &[DType::I32])?;
            check_slots(check, tokens, slots)?;
            match x.shape().len() {
                3 => check.floats("x", &x, &[tokens, slots, weights.columns])?,
                _ => check.floats("x", &x, &[tokens, weights.columns])?,
            }
            check.floats("out", &out, &[tokens, slots, outputs])?;
            bias.map_or(Ok(()), |bias| check.floats("bias", &bias, &[weights.experts, weights.rows]))?;
        } else {
            let [tokens, _] = check.axes("x", &x, ["tokens", "inputs"])?;
            require!(check.0, weights.experts == 1, "weights has {} experts, but there are no ids", weights.experts);
            check.limit("tokens", tokens, limits::ROWS)?;
            check.floats("x", &x, &[tokens, weights.columns])?;
            check.floats("out", &out, &[tokens, outputs])?;
            bias.map_or(Ok(()), |bias| check.floats("bias", &bias, &[weights.rows]))?;
            bias = bias.map(|bias| bias.with_axes(&[(1, 0), bias.axis(0)]));
            out = with_one_slot(&out);
        }
        if x.shape().len() == 2 {
            x = with_one_slot(&x);
        }
        check.finite("scale", scale)?;
        let norm = self.norm.as_ref().map(|norm| norm.plan(check, weights.columns)).transpose()?;
        let precision = precision(check, &x, self.round_to)?;
        let plan = ProductPlan { x, norm, precision, weights, bias, swiglu, scale, accumulate, out };
        Ok((out.len() > 0).then_some((plan, ids)))
    }
}
