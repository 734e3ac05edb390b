//! Launches cache writes, norms of heads and rotation.

use super::heads::{self, Heads};
use crate::{
    Result,
    cuda::runtime::{Constants, Grid, Kernel, Launch, Runtime, Tensor, WARP_LANES, constants, twin},
    ops::plans::CacheWritePlan,
};

const KERNEL: Kernel = Kernel { name: "write_cache", file: "attention/write_cache.cu" };
const THREADS: usize = 128;
/// The most pairs of dimensions that a lane takes together.
const WIDEST: usize = 4;

twin! {
    struct Args {
        queries: Tensor<2>,
        k_new: Tensor<2>,
        v_new: Tensor<2>,
        query_gain: usize,
        key_gain: usize,
        heads: Heads,
        tokens: u32,
        query_epsilon: f32,
        key_epsilon: f32,
        value_gain: usize,
        value_epsilon: f32,
        query_blocks: u32,
        key_blocks: u32,
    }
}

/// The pairs that a lane takes together, as two vectors that every view must be aligned for.
fn width(plan: &CacheWritePlan) -> usize {
    let mut views = Vec::from_iter(plan.queries);
    views.extend([plan.query_norm, plan.key_norm, plan.value_norm].into_iter().flatten().map(|norm| norm.gain));
    if let Some(rotation) = plan.rotation {
        views.extend([rotation.cos, rotation.sin]);
    }
    if let Some(store) = plan.store {
        views.extend([store.new.keys, store.new.values, store.cache.keys.view, store.cache.values.view]);
    }
    let fits = |width: usize| {
        let has_whole_pieces = plan.dim.is_multiple_of(2 * width) && plan.v_dim.is_multiple_of(2 * width);
        has_whole_pieces && views.iter().all(|view| view.vector_width() >= width)
    };
    [WIDEST, WIDEST / 2].into_iter().find(|&width| fits(width)).unwrap_or(1)
}

/// Those that take the heads of one kind.
struct Teams {
    /// In each.
    lanes: usize,
    blocks: usize,
}

impl Teams {
    fn new(heads: usize, head_pieces: usize) -> Self {
        let lanes = head_pieces.next_power_of_two().min(WARP_LANES);
        Self { lanes, blocks: (heads * lanes).div_ceil(THREADS) }
    }
}

pub unsafe fn run(runtime: &Runtime, plan: &CacheWritePlan) -> Result<()> {
    let k_new = plan.store.map(|store| store.new.keys);
    let v_new = plan.store.map(|store| store.new.values);
    let query_gain = plan.query_norm.map(|norm| norm.gain);
    let key_gain = plan.key_norm.map(|norm| norm.gain);
    let value_gain = plan.value_norm.map(|norm| norm.gain);
    let q_heads = plan.queries.map_or(0, |queries| queries.shape()[1]);
    let kv_heads = k_new.map_or(0, |keys| keys.shape()[1]);
    let rotated_pairs = plan.rotation.map_or(0, |rotation| rotation.cos.shape()[1]);
    let query_pairs = if query_gain.is_some() { plan.dim / 2 } else { rotated_pairs };
    let width = width(plan);
    let queries = Teams::new(plan.tokens * q_heads, query_pairs / width);
    let keys = Teams::new(plan.tokens * kv_heads, plan.dim / 2 / width);
    let values = Teams::new(plan.tokens * kv_heads, plan.v_dim / 2 / width);
    let args = Args {
        queries: plan.queries.into(),
        k_new: k_new.into(),
        v_new: v_new.into(),
        query_gain: query_gain.map_or(0, |gain| gain.address),
        key_gain: key_gain.map_or(0, |gain| gain.address),
        heads: Heads::of(plan),
        query_blocks: queries.blocks as u32,
        key_blocks: keys.blocks as u32,
        tokens: plan.tokens as u32,
        query_epsilon: plan.query_norm.map_or(0.0, |norm| norm.epsilon),
        key_epsilon: plan.key_norm.map_or(0.0, |norm| norm.epsilon),
        value_gain: value_gain.map_or(0, |gain| gain.address),
        value_epsilon: plan.value_norm.map_or(0.0, |norm| norm.epsilon),
    };
    let grid = Grid::new((queries.blocks + keys.blocks + values.blocks).max(1), THREADS);
    let constants = constants! {
        ..heads::constants(Constants::new(), Some(plan)),
        Q: plan.queries,
        NewK: k_new,
        NewV: v_new,
        QueryGain: query_gain,
        KeyGain: key_gain,
        ValueGain: value_gain,
        NORMS_QUERIES: query_gain.is_some(),
        NORMS_KEYS: key_gain.is_some(),
        NORMS_VALUES: value_gain.is_some(),
        INTERLEAVED: plan.rotation.is_some_and(|rotation| rotation.interleaved),
        DIM: plan.dim,
        V_DIM: plan.v_dim,
        ROTATED_PAIRS: rotated_pairs,
        WIDTH: width,
        QUERY_LANES: queries.lanes,
        KEY_LANES: keys.lanes,
        VALUE_LANES: values.lanes,
        THREADS: THREADS,
    };
    // SAFETY: the arguments are those of a validated plan.
    unsafe { runtime.launch(Launch { kernel: &KERNEL, constants, grid }, &args) }
}
