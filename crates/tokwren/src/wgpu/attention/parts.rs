//! The scratch through which `attend.wgsl` hands the parts of split contexts to `join.wgsl`.

use super::{
    shape::{MOST_ROWS, MOST_THREADS, Shape, filling_workgroups},
    tiles::{DECODE_ROWS, MOST_DECODE_DIM},
};
use crate::{
    DType, Result,
    layout::RawView,
    ops::plans::AttentionPlan,
    wgpu::runtime::{Device, WORD},
    workspace::Scratch,
};

/// The fields of a `Softmax` and of a `Span`, in `parts.wgsl`.
pub const SOFTMAX_WORDS: usize = 2;
pub const SPAN_WORDS: usize = 2;

#[derive(Clone, Copy)]
pub struct Parts {
    /// f32 `[parts, q_heads, dim]`: weighted sums of values.
    pub partials: RawView,
    /// A `Softmax` for each part and head.
    pub statistics: RawView,
    /// A `Span` for each token.
    pub spans: RawView,
}

impl Parts {
    pub fn take(plan: &AttentionPlan, shape: &Shape, scratch: &mut Scratch) -> Result<Self> {
        let parts = shape.parts(plan);
        let q_heads = plan.kv_heads * plan.ratio;
        Ok(Self {
            partials: scratch.take_view(DType::F32, &[parts, q_heads, plan.v_dim])?,
            statistics: scratch.take_view(DType::F32, &[parts, q_heads, SOFTMAX_WORDS])?,
            spans: scratch.take_view(DType::I32, &[plan.tokens, SPAN_WORDS])?,
        })
    }
}

/// Contexts are cut only if a workgroup has a thread for each token.
pub fn scratch_bytes(device: &Device, tokens: usize, q_heads: usize, dim: usize) -> usize {
    let may_take_matrices = device.matrices.is_some() && dim <= MOST_DECODE_DIM;
    let most_rows = if may_take_matrices { DECODE_ROWS } else { MOST_ROWS };
    let rows = filling_workgroups(device) * most_rows + tokens.min(MOST_THREADS) * q_heads;
    let partials = rows * dim * WORD;
    let statistics = rows * SOFTMAX_WORDS * WORD;
    let spans = MOST_THREADS * SPAN_WORDS * WORD;
    Scratch::room(&[partials, statistics, spans])
}
