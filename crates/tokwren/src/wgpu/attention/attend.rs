//! Launches `attend.wgsl`, or `tiles/decode.wgsl` in its place.

use super::{
    call,
    parts::{Parts, SOFTMAX_WORDS, SPAN_WORDS},
    shape::{Shape, TEAM_KEYS},
    tiles,
};
use crate::{
    ops::plans::AttentionPlan,
    wgpu::runtime::{Kernel, QUAD},
};

/// It leaves out sequences of `least_tiled` queries or more.
pub fn kernel(plan: &AttentionPlan, shape: &Shape, parts: Option<Parts>, least_tiled: Option<usize>) -> Kernel {
    let workgroups = shape.parts(plan) * shape.groups;
    let kernel = match shape.matrices {
        Some(matrices) => tiles::decode(plan, matrices, workgroups),
        None => in_teams(plan, shape, workgroups),
    };
    call::declare_attending(kernel, plan, least_tiled)
        .arg("groups", shape.groups)
        .arg("groups_per_kv_head", shape.groups / plan.kv_heads)
        .arg("chunks", shape.chunks)
        .arg("least_chunk", shape.least_chunk)
        .output("partials", parts.map(|parts| parts.partials), QUAD)
        .output("statistics", parts.map(|parts| parts.statistics), SOFTMAX_WORDS)
        .output("spans", parts.map(|parts| parts.spans), SPAN_WORDS)
}

fn in_teams(plan: &AttentionPlan, shape: &Shape, workgroups: usize) -> Kernel {
    let [_pages, _kv_heads, page_slots, _dim] = plan.k.shape();
    Kernel::new("attention/attend", workgroups, shape.threads)
        .constant("ROWS", shape.rows)
        .constant("LANES", shape.lanes)
        .constant("TEAM_KEYS", TEAM_KEYS)
        .constant("SHORT_PAGES", plan.options.page_table.is_some() && page_slots < TEAM_KEYS)
}
