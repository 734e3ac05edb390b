//! How the work of an attention call is divided.

use super::tiles::{self, DECODE_KEYS, DECODE_ROWS, DECODE_THREADS, MOST_DECODE_DIM};
use crate::{
    ops::plans::AttentionPlan,
    wgpu::runtime::{Device, Matrices, QUAD, USUAL_SUBGROUP, VALUES},
};

/// The most query heads that share a workgroup's pass over the keys.
pub const MOST_ROWS: usize = 4;
pub const MOST_THREADS: usize = 128;
const MOST_TEAMS: usize = 32;
/// The adjacent keys that a team takes at a step.
pub const TEAM_KEYS: usize = QUAD;
/// The fewest steps in a chunk.
const LEAST_STEPS: usize = 2;

pub struct Shape {
    /// If `tiles/decode.wgsl` takes the call.
    pub matrices: Option<Matrices>,
    /// Query heads in a workgroup.
    pub rows: usize,
    /// The workgroups that one token's heads take.
    pub groups: usize,
    /// The threads that share a key.
    pub lanes: usize,
    pub threads: usize,
    /// How many chunks all the contexts together are cut into, about. Zero if none is cut.
    pub chunks: usize,
    /// The fewest keys in a chunk.
    pub least_chunk: usize,
}

impl Shape {
    pub fn choose(device: &Device, plan: &AttentionPlan) -> Self {
        let matrices = device.matrices.filter(|_| pays_for_matrices(device, plan));
        let lanes = (plan.dim.max(plan.v_dim) / VALUES).next_power_of_two();
        let (most_rows, threads, step) = if matrices.is_some() {
            (DECODE_ROWS, DECODE_THREADS, DECODE_KEYS)
        } else {
            let threads = threads(device, plan, lanes).max(lanes);
            (MOST_ROWS, threads, TEAM_KEYS * threads / lanes)
        };
        let groups_per_kv_head = plan.ratio.div_ceil(most_rows);
        let mut shape = Self {
            matrices,
            rows: plan.ratio.div_ceil(groups_per_kv_head),
            groups: plan.kv_heads * groups_per_kv_head,
            lanes,
            threads,
            chunks: 0,
            least_chunk: device.tuned("attention.least_steps", LEAST_STEPS) * step,
        };
        if shape.cuts_contexts(plan) {
            // One context is cut evenly, and so needs no chunks to spare, which would only be more to join.
            let workgroups = if plan.tokens == 1 { filling_workgroups(device) / 2 } else { filling_workgroups(device) };
            let to_fill = workgroups / shape.groups;
            let most = plan.tokens * most_seen(plan).div_ceil(shape.least_chunk);
            shape.chunks = to_fill.min(most);
        }
        shape
    }

    fn cuts_contexts(&self, plan: &AttentionPlan) -> bool {
        // Sharing chunks out takes a thread for each token.
        let few_tokens = plan.tokens <= self.threads;
        let long = most_seen(plan) > 2 * self.least_chunk;
        few_tokens && long && !plan.options.batch_invariant
    }

    /// The most parts that a call has. Each token may end with a chunk that is not full.
    pub fn parts(&self, plan: &AttentionPlan) -> usize {
        plan.tokens + self.chunks
    }
}

/// Matrices read the keys once, where teams would read them several times.
fn pays_for_matrices(device: &Device, plan: &AttentionPlan) -> bool {
    let has_many_heads = plan.ratio > device.tuned("attention.most_ratio", MOST_ROWS);
    let has_short_lines = plan.dim.max(plan.v_dim) <= MOST_DECODE_DIM;
    has_many_heads && has_short_lines && tiles::suits_matrices(plan) && !plan.options.batch_invariant
}

fn threads(device: &Device, plan: &AttentionPlan, lanes: usize) -> usize {
    // With many tokens, a workgroup that is one subgroup merges the least.
    if plan.tokens > MOST_THREADS && !plan.options.batch_invariant {
        return USUAL_SUBGROUP;
    }
    device.tuned("attention.threads", MOST_THREADS).min(MOST_TEAMS * lanes)
}

/// The most keys that a query sees.
fn most_seen(plan: &AttentionPlan) -> usize {
    match plan.options.window {
        Some(window) => window.min(plan.capacity),
        None => plan.capacity,
    }
}

/// Lengths are on the device, so this guess is midway, by ratio, between the queries' own keys and the most.
pub fn likely_seen(plan: &AttentionPlan) -> usize {
    let most = most_seen(plan);
    most.saturating_mul(plan.max_queries.min(most)).isqrt()
}

/// These workgroups take many registers, so a quarter as many fill a GPU.
pub fn filling_workgroups(device: &Device) -> usize {
    device.workgroups() / 4
}
