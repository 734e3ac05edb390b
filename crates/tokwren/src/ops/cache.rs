//! The layouts of a KV cache, the op that writes one, and the rotation that rides on it.

use super::{check::Check, limits};
use crate::{Backend, DType, Result, View, ViewMut, error::require, view::RawView};

/// One half of a cache. Every layout is this one, with its own strides.
#[derive(Clone, Copy, Debug)]
pub struct CacheLayout {
    /// `[pages or sequences, kv_heads, slots, chunks, chunk]`. Only key-packed keys have more than one chunk.
    pub(crate) view: RawView,
    /// f32 `[kv_heads]`: what a stored value is multiplied by.
    pub(crate) scale: Option<RawView>,
}

impl CacheLayout {
    /// `[pages, kv_heads, slots, head_dim]`.
    pub(crate) fn shape(&self) -> [usize; 4] {
        let shape = self.view.shape();
        [shape[0], shape[1], shape[2], shape[3] * shape[4]]
    }

    /// Validates both halves. `operand` is the dtype of the queries, or of the new keys.
    pub(super) fn pair(
        check: Check,
        [k, v]: [RawView; 2],
        scales: [Option<RawView>; 2],
        operand: DType,
    ) -> Result<[Self; 2]> {
        let [pages, heads, slots, dim] =
            check.axes("v", &v, ["pages or sequences", "kv_heads", "slots", "head_dim"])?;
        check.rows("v", &v, DType::CACHES)?;
        check.rows("k", &k, &[v.dtype])?;
        require!(check.0, dim > 0 && dim.is_multiple_of(8), "head_dim is {dim}, expected a multiple of 8");
        check.limit("head_dim", dim, limits::HEAD_DIM)?;
        check.limit("kv_heads", heads, limits::HEADS)?;
        check.limit("the cache's slot axis", slots, limits::AXIS)?;

        let whole = |view: RawView| view.with_axes(&[view.axis(0), view.axis(1), view.axis(2), (1, 0), view.axis(3)]);
        let k = if k.shape().len() == 5 {
            let x = 16 / operand.size();
            check.shape("key-packed k", &k, &[pages, heads, dim / x, slots, x])?;
            k.with_axes(&[0, 1, 3, 2, 4].map(|axis| k.axis(axis)))
        } else {
            check.shape("k", &k, v.shape())?;
            whole(k)
        };
        let per_head = |name: &str, scale: RawView| {
            check.dtype(name, &scale, &[DType::F32])?;
            require!(check.0, v.dtype.size() == 1, "{name} is for an 8-bit cache, but this one is {}", v.dtype);
            let fits = scale.len() == 1 || scale.shape() == [heads];
            require!(check.0, fits, "{name} has shape {:?}, expected [1] or [{heads}]", scale.shape());
            Ok(scale.with_axes(&[(heads, scale.strides[0])]))
        };
        Ok([
            Self { view: k, scale: scales[0].map(|scale| per_head("k_scale", scale)).transpose()? },
            Self { view: whole(v), scale: scales[1].map(|scale| per_head("v_scale", scale)).transpose()? },
        ])
    }
}

/// Rotary position embedding, from the caller's tables.
///
/// `cos` and `sin` are f32 `[table_positions, R / 2]`, and `positions` is i32 `[tokens]`. Of the first R dimensions of
/// each head, the pair `(a, b)` = `(i, i + R / 2)` becomes `(a·cos − b·sin, b·cos + a·sin)`. A position outside the
/// tables makes those dimensions NaN.
pub struct Rotation<'a, B> {
    cos: View<'a, B>,
    sin: View<'a, B>,
    positions: View<'a, B>,
    interleaved: bool,
}

#[derive(Clone, Copy)]
pub struct RotationPlan {
    pub(crate) cos: RawView,
    pub(crate) sin: RawView,
    pub(crate) positions: RawView,
    pub(crate) interleaved: bool,
}

impl<'a, B: Backend> Rotation<'a, B> {
    /// A rotation of each token by the angles at its position.
    pub fn new(cos: View<'a, B>, sin: View<'a, B>, positions: View<'a, B>) -> Self {
        Self { cos, sin, positions, interleaved: false }
    }

    /// Pairs dimensions `(2i, 2i + 1)` instead.
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    fn plan(&self, check: Check, tokens: usize, dim: usize) -> Result<RotationPlan> {
        let (cos, sin, positions) = (self.cos.raw, self.sin.raw, self.positions.raw);
        let [table_positions, pairs] = check.axes("cos", &cos, ["positions", "pairs"])?;
        require!(check.0, pairs <= dim / 2, "cos has {pairs} pairs, but a head of {dim} has room for {}", dim / 2);
        check.limit("the positions in cos", table_positions, limits::AXIS)?;
        check.shape("sin", &sin, cos.shape())?;
        check.rows("cos", &cos, &[DType::F32])?;
        check.rows("sin", &sin, &[DType::F32])?;
        check.array("positions", &positions, &[DType::I32], &[tokens])?;
        Ok(RotationPlan { cos, sin, positions, interleaved: self.interleaved })
    }

    pub(crate) fn plan_alone(&self, x: &RawView) -> Result<Option<CacheWritePlan>> {
        let check = Check("rotate");
        let [tokens, _, dim] = heads(check, "x", x)?;
        let rotation = Some(self.plan(check, tokens, dim)?);
        Ok((x.len() > 0).then_some(CacheWritePlan { tokens, dim, queries: Some(*x), rotation, store: None }))
    }
}

/// The shape of float `[tokens, heads, head_dim]`.
pub(super) fn heads(check: Check, name: &str, view: &RawView) -> Result<[usize; 3]> {
    let shape @ [tokens, heads, dim] = check.axes(name, view, ["tokens", "heads", "head_dim"])?;
    check.rows(name, view, DType::FLOATS)?;
    check.limit("tokens", tokens, limits::ROWS)?;
    check.limit("heads", heads, limits::HEADS)?;
    check.limit("head_dim", dim, limits::HEAD_DIM)?;
    Ok(shape)
}

/// Puts new keys and values into a cache of any layout that [`Attention`](super::Attention) reads.
///
/// `k_new` and `v_new` are float `[tokens, kv_heads, head_dim]`, and `slots` is i32 `[tokens]`. Slot `s` is place
/// `s % n` of page (or sequence) `s / n`, where `n` is the length of the cache's slot axis. A slot out of range is
/// skipped. If tokens share a slot, each element there comes from one of them. An 8-bit cache stores the value divided
/// by its scale, and saturates.
pub struct WriteCache<'a, B> {
    new: [RawView; 2],
    queries: Option<RawView>,
    to: Destination<'a, B>,
}

/// Where keys and values go, and what is done to them on the way.
pub(super) struct Destination<'a, B> {
    cache: [ViewMut<'a, B>; 2],
    slots: View<'a, B>,
    scales: [Option<RawView>; 2],
    rotation: Option<Rotation<'a, B>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Store {
    /// Keys, then values.
    pub new: [RawView; 2],
    pub cache: [CacheLayout; 2],
    pub slots: RawView,
}

#[derive(Clone, Copy)]
pub struct CacheWritePlan {
    pub(crate) tokens: usize,
    pub(crate) dim: usize,
    /// Rotated in place.
    pub(crate) queries: Option<RawView>,
    pub(crate) rotation: Option<RotationPlan>,
    pub(crate) store: Option<Store>,
}

impl<'a, B: Backend> WriteCache<'a, B> {
    /// Writes token `t` to `slots[t]` of `k` and `v`.
    pub fn new(
        k_new: View<'a, B>,
        v_new: View<'a, B>,
        k: ViewMut<'a, B>,
        v: ViewMut<'a, B>,
        slots: View<'a, B>,
    ) -> Self {
        Self { new: [k_new.raw, v_new.raw], queries: None, to: Destination::new([k, v], slots, None) }
    }

    /// The key scale of an 8-bit cache: f32, one value or `[kv_heads]`. It is 1 by default.
    pub fn k_scale(mut self, scale: impl Into<Option<View<'a, B>>>) -> Self {
        self.to.scales[0] = scale.into().map(|view| view.raw);
        self
    }

    /// The value scale of an 8-bit cache, like [`Self::k_scale`].
    pub fn v_scale(mut self, scale: impl Into<Option<View<'a, B>>>) -> Self {
        self.to.scales[1] = scale.into().map(|view| view.raw);
        self
    }

    /// Rotates the keys on their way in, and `queries` in place: float `[tokens, q_heads, head_dim]`.
    pub fn rotate(mut self, rotation: Rotation<'a, B>, queries: impl Into<Option<ViewMut<'a, B>>>) -> Self {
        (self.to.rotation, self.queries) = (Some(rotation), queries.into().map(|view| view.raw));
        self
    }

    pub(crate) fn plan(&self) -> Result<Option<CacheWritePlan>> {
        self.to.plan(Check("write_cache"), self.new, self.queries)
    }
}

impl<'a, B: Backend> Destination<'a, B> {
    pub fn new(cache: [ViewMut<'a, B>; 2], slots: View<'a, B>, rotation: Option<Rotation<'a, B>>) -> Self {
        Self { cache, slots, scales: [None; 2], rotation }
    }

    /// The plan for `rows` that each hold a token's queries, keys and values, in that order.
    pub fn plan_packed(&self, check: Check, rows: &RawView) -> Result<Option<CacheWritePlan>> {
        let [_, kv_heads, _, dim] =
            check.axes("v", &self.cache[1].raw, ["pages or sequences", "kv_heads", "slots", "head_dim"])?;
        let width = rows.shape()[1];
        let whole_heads = dim > 0 && width.is_multiple_of(dim) && width / dim / 2 >= kv_heads;
        require!(
            check.0,
            whole_heads,
            "out has {width} columns, which are not queries and 2 × {kv_heads} heads of {dim}"
        );
        let q_heads = width / dim - 2 * kv_heads;
        let part = |first: usize, heads: usize| {
            let mut part = rows.with_axes(&[rows.axis(0), (heads, dim), (dim, 1)]);
            part.address = rows.at([0, first * dim]);
            part
        };
        self.plan(check, [part(q_heads, kv_heads), part(q_heads + kv_heads, kv_heads)], Some(part(0, q_heads)))
    }

    fn plan(&self, check: Check, new: [RawView; 2], queries: Option<RawView>) -> Result<Option<CacheWritePlan>> {
        let ([tokens, ..], slots) = (heads(check, "k_new", &new[0])?, self.slots.raw);
        let cache = CacheLayout::pair(check, self.cache.each_ref().map(|view| view.raw), self.scales, new[0].dtype)?;
        let [_, kv_heads, _, dim] = cache[0].shape();
        check.shape("k_new", &new[0], &[tokens, kv_heads, dim])?;
        check.floats("v_new", &new[1], &[tokens, kv_heads, dim])?;
        check.array("slots", &slots, &[DType::I32], &[tokens])?;
        if let Some(queries) = &queries {
            check.shape("queries", queries, &[tokens, heads(check, "queries", queries)?[1], dim])?;
        }
        let rotation = self.rotation.as_ref().map(|rotation| rotation.plan(check, tokens, dim)).transpose()?;
        let store = Some(Store { new, cache, slots });
        Ok((tokens > 0).then_some(CacheWritePlan { tokens, dim, queries, rotation, store }))
    }
}
