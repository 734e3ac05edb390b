//! Lists the kernels of a product that goes on into a cache. For few tokens, `into_cache.wgsl` does both.

use super::{
    call::Call,
    decoders::OCTET,
    groups::Groups,
    multiply,
    path::{Method, Path},
    pieces, stream,
};
use crate::{
    Result,
    ops::plans::{CacheWritePlan, ProductPlan},
    wgpu::{
        attention::{key_run, write_cache},
        runtime::{Device, Kernel, QUAD},
    },
    workspace::Scratch,
};

pub fn kernels(
    device: &Device,
    plan: &ProductPlan,
    write: &CacheWritePlan,
    scratch: &mut Scratch,
) -> Result<Vec<Kernel>> {
    let path = Path::choose(device, plan);
    if let Method::Stream = path.method
        && octets_stand_alone(plan, write)
        && let [piece] = pieces::split(device, &plan.weights)?.as_slice()
    {
        let call = Call { plan, piece, groups: Groups::adjacent(plan, path.group_size, None) };
        return Ok(vec![kernel(device, call, write)]);
    }
    let mut kernels = multiply::kernels(device, &[*plan], None, scratch)?;
    kernels.push(write_cache::kernel(write));
    Ok(kernels)
}

/// Whether the results of an octet of rows can be rotated and stored with nothing else at hand.
fn octets_stand_alone(plan: &ProductPlan, write: &CacheWritePlan) -> bool {
    let Some(store) = write.store else { return false };
    let has_whole_heads = write.dim.is_multiple_of(OCTET) && write.v_dim.is_multiple_of(OCTET);
    let has_whole_pairs =
        write.rotation.is_none_or(|rotation| rotation.interleaved && rotation.cos.axis(1).size.is_multiple_of(QUAD));
    let has_norms = write.query_norm.is_some() || write.key_norm.is_some() || write.value_norm.is_some();
    let has_scales = store.cache.keys.scale.is_some() || store.cache.values.scale.is_some();
    let has_slots = store.cache.keys.view.len() > 0;
    let is_plain = plan.swiglu.is_none() && !plan.accumulate && !has_norms && !has_scales;
    has_whole_heads && has_whole_pairs && has_slots && is_plain
}

fn kernel(device: &Device, call: Call, write: &CacheWritePlan) -> Kernel {
    let store = write.store.expect("a product's cache write stores its keys and values");
    let [pages, kv_heads, page_slots, _dim] = store.cache.keys.shape();
    let first_value = call.plan.weights.rows - kv_heads * write.v_dim;
    let rotation = write.rotation;
    let [table_positions, pairs] = rotation.map(|rotation| rotation.cos.sizes()).unwrap_or_default();
    stream::over_adjacent_octets("product/into_cache", device, call)
        .constant("DIM", write.dim)
        .constant("VALUE_DIM", write.v_dim)
        .constant("KEY_RUN", key_run(&store.cache.keys))
        .arg("first_key", first_value - kv_heads * write.dim)
        .arg("first_value", first_value)
        .arg("pages", pages)
        .arg("page_slots", page_slots)
        .arg("pairs", pairs)
        .arg("table_positions", table_positions)
        .input("cache_slots", store.slots, 1)
        .input("cosines", rotation.map(|rotation| rotation.cos), QUAD)
        .input("sines", rotation.map(|rotation| rotation.sin), QUAD)
        .input("positions", rotation.map(|rotation| rotation.positions), 1)
        .output("k", store.cache.keys.view, QUAD)
        .output("v", store.cache.values.view, QUAD)
}
