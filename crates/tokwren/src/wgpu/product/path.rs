//! Which kernel takes a product, and with how many slots in a group.

use super::{groups::all_slots, matrix};
use crate::{
    DType,
    ops::plans::ProductPlan,
    wgpu::runtime::{Device, Matrices, matrices::FRAGMENT},
};

/// The most slots in a group that streams its weights.
const MOST_STREAMED: usize = 4;
/// Past this many slots for an expert, tiles of f32 are faster than streaming it again and again.
const MOST_STREAMED_PER_EXPERT: usize = 32;
/// The slots in a tile of f32.
const TILED: usize = 64;

#[derive(Clone, Copy)]
pub enum Method {
    Stream,
    Tiled,
    Matrix(Matrices),
}

#[derive(Clone, Copy)]
pub struct Path {
    pub method: Method,
    pub group_size: usize,
}

impl Path {
    pub fn choose(device: &Device, plan: &ProductPlan) -> Self {
        let per_expert = all_slots(plan).div_ceil(plan.weights.experts);
        let streamed = per_expert.next_power_of_two().min(MOST_STREAMED);
        let has_many = per_expert > device.tuned("product.most_streamed", MOST_STREAMED_PER_EXPERT);
        if let Some(matrices) = device.matrices
            && plan.precision != DType::F32
            && (has_many || cost_on_matrices(matrices, plan) < cost_of_streaming(plan, streamed))
        {
            return Self { method: Method::Matrix(matrices), group_size: matrix::group_size(device, matrices, plan) };
        }
        if has_many {
            return Self { method: Method::Tiled, group_size: TILED };
        }
        Self { method: Method::Stream, group_size: streamed }
    }
}

// A cost counts in the time that it takes to stream one weight for one slot.

/// The share of that which is decoding, and so is paid once for a whole group.
const DECODING: f64 = 0.7;
/// Of the dispatch that narrows the inputs, and of the last tiles, which leave most of a GPU idle.
const COST_OF_STARTING: f64 = 25e6;

fn cost_of_streaming(plan: &ProductPlan, group_size: usize) -> f64 {
    let slots = all_slots(plan);
    let mut groups = slots.div_ceil(group_size) as f64;
    if plan.weights.experts > 1 {
        // On average, an expert's last group lacks this much.
        groups += used_experts(plan) * (group_size - 1) as f64 / (2 * group_size) as f64;
    }
    groups * expert_weights(plan) * (DECODING + (1.0 - DECODING) * group_size as f64)
}

/// For a few slots of each expert, which cost no less than a whole fragment.
fn cost_on_matrices(matrices: Matrices, plan: &ProductPlan) -> f64 {
    // Apple's matrices, which are the small ones, multiply no faster than its threads do.
    let per_weight = if matrices.side == FRAGMENT { 1.5 } else { 4.0 };
    used_experts(plan) * expert_weights(plan) * per_weight + COST_OF_STARTING
}

fn expert_weights(plan: &ProductPlan) -> f64 {
    plan.weights.rows as f64 * plan.weights.columns as f64
}

/// How many experts have a slot, if each slot takes any of them.
fn used_experts(plan: &ProductPlan) -> f64 {
    let experts = plan.weights.experts as f64;
    let unused_share = (1.0 - 1.0 / experts).powf(all_slots(plan) as f64);
    experts * (1.0 - unused_share)
}
