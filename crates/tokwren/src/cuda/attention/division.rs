//! Divides a call's sequences between the decode kernel and one for many queries.

use super::{decode, shape::Shape};
use crate::{
    cuda::runtime::{Device, KIB},
    ops::plans::AttentionPlan,
};

pub struct Division {
    pub decodes: bool,
    pub prefills: bool,
    /// The most queries that a sequence may have, and still be decoded.
    pub most_queries: usize,
    /// What the decode kernel can expect.
    pub decoded: Shape,
}

impl Division {
    pub fn choose(device: &Device, plan: &AttentionPlan, has_hopper: bool) -> Self {
        let ragged = plan.options.query_offsets.is_some();
        let few_queries = few_queries(device, plan, has_hopper);
        let decoded = Shape::of(plan, few_queries);
        // The decode kernel is right for any number of queries, as long as its line of work fits.
        let prefills = plan.max_queries > few_queries || (ragged && !decode::line_fits(device, plan));
        if !prefills {
            return Self { decodes: true, prefills, most_queries: plan.tokens, decoded };
        }
        // Offsets could give a lone sequence few of the queries, but that is not worth a launch.
        if plan.sequences == 1 && !plan.options.batch_invariant {
            return Self { decodes: false, prefills, most_queries: 0, decoded };
        }
        Self { decodes: ragged, prefills, most_queries: few_queries, decoded }
    }
}

/// The most queries for which a sequence is better decoded. For batch invariance, it depends on the head ratio alone.
fn few_queries(device: &Device, plan: &AttentionPlan, has_hopper: bool) -> usize {
    const REREADING_ROWS: usize = 64;
    const REREADING_QUERIES: usize = 16;
    let in_several_units = (REREADING_ROWS / plan.ratio).clamp(1, REREADING_QUERIES);
    let all_queries = plan.max_queries.max(in_several_units);
    if plan.options.batch_invariant {
        return in_several_units;
    }
    if plan.max_queries * plan.ratio <= decode::most_rows(plan.dim) {
        return all_queries;
    }
    if !has_hopper {
        return in_several_units;
    }
    if rereading_is_dear(device, plan) {
        return (decode::MANY_ROWS / plan.ratio).max(1);
    }
    // Hopper's kernel takes long to start, so a very short prompt is better decoded, if the shapes tell its cost.
    let is_plain = plan.options.query_offsets.is_none() && plan.options.query_positions.is_none();
    let is_small = is_plain && decode::is_small(device, &Shape::of(plan, plan.max_queries));
    if is_small { all_queries } else { in_several_units }
}

/// Each of a decoded sequence's units reads its keys. Does that cost more than the launches that would read them once?
fn rereading_is_dear(device: &Device, plan: &AttentionPlan) -> bool {
    const LAUNCHES_KIB_PER_SM: usize = 256;
    /// A ragged batch has a page table for the longest sequence that could come.
    const TYPICAL_RAGGED_KEYS: usize = 2048;
    let mut shape = Shape::of(plan, plan.max_queries);
    if plan.options.query_offsets.is_some() {
        shape.keys = shape.keys.min(TYPICAL_RAGGED_KEYS);
    }
    let further_units = (plan.tokens * plan.ratio).div_ceil(decode::MANY_ROWS).saturating_sub(plan.sequences);
    let bytes = (further_units * plan.kv_heads).saturating_mul(shape.tiles() * shape.tile_bytes());
    bytes > device.sms * device.tuned("hopper.kib", LAUNCHES_KIB_PER_SM) * KIB
}
