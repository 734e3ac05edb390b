//! Launches `write_cache.wgsl`.

use super::layout::key_run;
use crate::{
    ops::plans::{CacheWritePlan, RotationPlan},
    wgpu::runtime::{Kernel, QUAD},
};

const LEAST_THREADS: usize = 64;

/// The sizes of the cache. A rotation alone has none.
struct Cache {
    pages: usize,
    kv_heads: usize,
    page_slots: usize,
    key_run: usize,
}

impl Cache {
    /// The shader divides by the last two, so they are never zero.
    fn of(plan: &CacheWritePlan) -> Self {
        let Some(store) = plan.store else { return Self { pages: 0, kv_heads: 0, page_slots: 1, key_run: 1 } };
        let [pages, kv_heads, page_slots, _dim] = store.cache.keys.shape();
        let key_run = key_run(&store.cache.keys);
        if page_slots == 0 {
            return Self { pages: 0, kv_heads, page_slots: 1, key_run };
        }
        Self { pages, kv_heads, page_slots, key_run }
    }
}

pub fn kernel(plan: &CacheWritePlan) -> Kernel {
    let CacheWritePlan { tokens, dim, v_dim, queries, rotation, store, .. } = *plan;
    let cache = Cache::of(plan);
    let [_tokens, q_heads] = queries.map(|queries| queries.sizes()).unwrap_or_default();
    let heads = q_heads + 2 * cache.kv_heads;
    let lanes = dim.max(v_dim).div_ceil(QUAD).next_power_of_two();
    let threads = lanes.max(LEAST_THREADS);
    let per_token = (heads * lanes).div_ceil(threads).max(1);
    let kernel = Kernel::new("attention/write_cache", tokens * per_token, threads)
        .arg("per_token", per_token)
        .arg("lanes", lanes)
        .arg("q_heads", q_heads)
        .arg("kv_heads", cache.kv_heads)
        .arg("dim", dim)
        .arg("v_dim", v_dim)
        .arg("key_run", cache.key_run)
        .arg("pages", cache.pages)
        .arg("page_slots", cache.page_slots)
        .input("queries", queries, 1)
        .input("k_new", store.map(|store| store.new.keys), 1)
        .input("v_new", store.map(|store| store.new.values), QUAD)
        .input("k_scale", store.and_then(|store| store.cache.keys.scale), 1)
        .input("v_scale", store.and_then(|store| store.cache.values.scale), 1)
        .input("cache_slots", store.map(|store| store.slots), 1);
    let kernel = declare_norms(kernel, plan);
    declare_rotation(kernel, rotation)
        .output("rotated", queries, QUAD)
        .output("k", store.map(|store| store.cache.keys.view), QUAD)
        .output("v", store.map(|store| store.cache.values.view), QUAD)
}

fn declare_norms(kernel: Kernel, plan: &CacheWritePlan) -> Kernel {
    let CacheWritePlan { query_norm, key_norm, value_norm, .. } = *plan;
    kernel
        .arg("query_epsilon", query_norm.map_or(0.0, |norm| norm.epsilon))
        .arg("key_epsilon", key_norm.map_or(0.0, |norm| norm.epsilon))
        .arg("value_epsilon", value_norm.map_or(0.0, |norm| norm.epsilon))
        .input("query_gain", query_norm.map(|norm| norm.gain), 1)
        .input("key_gain", key_norm.map(|norm| norm.gain), 1)
        .input("value_gain", value_norm.map(|norm| norm.gain), QUAD)
}

fn declare_rotation(kernel: Kernel, rotation: Option<RotationPlan>) -> Kernel {
    let [table_positions, pairs] = rotation.map(|rotation| rotation.cos.sizes()).unwrap_or_default();
    kernel
        .constant("INTERLEAVED", rotation.is_some_and(|rotation| rotation.interleaved))
        .arg("pairs", pairs)
        .arg("table_positions", table_positions)
        .input("cosines", rotation.map(|rotation| rotation.cos), 1)
        .input("sines", rotation.map(|rotation| rotation.sin), 1)
        .input("positions", rotation.map(|rotation| rotation.positions), 1)
}
