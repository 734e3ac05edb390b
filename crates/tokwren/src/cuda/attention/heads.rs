//! What a kernel that rotates heads, or puts them in a cache, is told.

use crate::{
    DType,
    cuda::runtime::{Constants, Tensor, constants, twin},
    ops::plans::CacheWritePlan,
};

twin! {
    /// `Heads` of `heads.cuh`. Its arrays have the keys' half, and then the values'.
    pub struct Heads {
        halves: [Tensor<4>; 2],
        scales: [Tensor<1>; 2],
        cos: Tensor<1>,
        sin: Tensor<1>,
        positions: Tensor<1>,
        slots: Tensor<1>,
        q_heads: u32,
        kv_heads: u32,
        pages: u32,
        page_slots: u32,
        pairs: u32,
        table_positions: u32,
    }
}

/// No heads, rotation or cache.
impl Default for Heads {
    fn default() -> Self {
        Self {
            halves: Default::default(),
            scales: Default::default(),
            cos: Tensor::default(),
            sin: Tensor::default(),
            positions: Tensor::default(),
            slots: Tensor::default(),
            q_heads: 0,
            kv_heads: 0,
            pages: 0,
            // Kernels divide by it.
            page_slots: 1,
            pairs: 0,
            table_positions: 0,
        }
    }
}

impl Heads {
    pub fn of(plan: &CacheWritePlan) -> Self {
        let mut heads = Self::default();
        if let Some(queries) = &plan.queries {
            heads.q_heads = queries.shape()[1] as u32;
        }
        if let Some(rotation) = &plan.rotation {
            heads.cos = rotation.cos.into();
            heads.sin = rotation.sin.into();
            heads.positions = rotation.positions.into();
            heads.table_positions = rotation.cos.shape()[0] as u32;
            heads.pairs = rotation.cos.shape()[1] as u32;
        }
        if let Some(store) = &plan.store {
            let cache = &store.cache;
            let [pages, kv_heads, page_slots, _] = cache.keys.shape();
            heads.halves = [cache.keys.view.into(), cache.values.view.into()];
            heads.scales = [cache.keys.scale.into(), cache.values.scale.into()];
            heads.slots = store.slots.into();
            heads.kv_heads = kv_heads as u32;
            // Pages with no slots are as good as none.
            if page_slots > 0 {
                heads.pages = pages.min(i32::MAX as usize) as u32;
                heads.page_slots = page_slots as u32;
            }
        }
        heads
    }
}

/// Adds the constants of `heads.cuh`. A product that writes no cache takes them too.
pub fn constants(earlier: Constants, plan: Option<&CacheWritePlan>) -> Constants {
    let store = plan.and_then(|plan| plan.store.as_ref());
    let keys = store.map(|store| &store.cache.keys);
    let slots = store.map_or(DType::I32, |store| store.slots.dtype);
    let key_chunk = match (plan, keys) {
        (Some(plan), Some(keys)) if keys.chunk_dims() < plan.dim => keys.chunk_dims(),
        _ => 0,
    };
    constants!(..earlier, Cache: keys.map(|keys| keys.view), CacheSlot: slots, KEY_CHUNK: key_chunk)
}
