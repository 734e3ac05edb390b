//! Launches cache writes and rotation.

use super::{
    Cuda,
    driver::Grid,
    launch::{Tensor, constants},
};
use crate::{Result, ops::plans::CacheWritePlan};

#[repr(C)]
struct Args {
    queries: Tensor<2>,
    new: [Tensor<2>; 2],
    cache: [Tensor<4>; 2],
    scales: [Tensor; 2],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    q_heads: u32,
    kv_heads: u32,
    dim: u32,

    pages: u32,
    page_slots: u32,
    pairs: u32,
    table_positions: u32,
}

pub(super) unsafe fn run(cuda: &Cuda, plan: &CacheWritePlan) -> Result<()> {
    let &CacheWritePlan { tokens, dim, queries, rotation, store } = plan;
    let [new, cache] = [store.map(|store| store.new), store.map(|store| store.cache.map(|half| half.view))]
        .map(|halves| [0, 1].map(|half| halves.map(|halves| halves[half])));
    let [pages, kv_heads, page_slots, _] = store.map_or([0; 4], |store| store.cache[0].shape());
    let q_heads = queries.map_or(0, |queries| queries.shape()[1]);
    let args = Args {
        queries: queries.into(),
        new: new.map(Tensor::from),
        cache: cache.map(Tensor::from),
        scales: [0, 1].map(|half| store.and_then(|store| store.cache[half].scale).into()),
        cos: rotation.map(|rotation| rotation.cos).into(),
        sin: rotation.map(|rotation| rotation.sin).into(),
        positions: rotation.map(|rotation| rotation.positions).into(),
        slots: store.map(|store| store.slots).into(),
        q_heads: q_heads as u32,
        kv_heads: kv_heads as u32,
        dim: dim as u32,

        pages: if page_slots == 0 { 0 } else { pages.min(i32::MAX as usize) as u32 },
        page_slots: page_slots.max(1) as u32,
        pairs: rotation.map_or(0, |rotation| rotation.cos.shape()[1]) as u32,
        table_positions: rotation.map_or(0, |rotation| rotation.cos.shape()[0]) as u32,
    };
    let grid = Grid::warp_per_head(tokens, (q_heads + 2 * kv_heads).max(1));
    let key_chunk = cache[0].map(|k| k.shape()[4]).filter(|&chunk| chunk < dim).unwrap_or(0);
    let interleaved = rotation.is_some_and(|rotation| rotation.interleaved);
    let constants = constants! {
        Q: queries,
        NewK: new[0],
        NewV: new[1],
        Cache: cache[0],
        KEY_CHUNK: key_chunk,
        INTERLEAVED: interleaved,
        THREADS: grid.threads,
    };
    // SAFETY: the arguments are those of a validated plan.
    unsafe { cuda.launch("cache", constants, grid, &args) }
}
