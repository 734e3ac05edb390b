//! Which kernel takes a product, and with how many slots in a group.

use super::{groups::all_slots, matrix};
use crate::{
    DType,
    ops::plans::ProductPlan,
    wgpu::runtime::{Device, Matrices},
};

/// The most slots in a group that streams its weights.
const MOST_STREAMED: usize = 4;
/// Past this many slots for an expert, any tiles are faster than streaming it again and again.
const MOST_STREAMED_PER_EXPERT: usize = 32;
/// Past this many, matrices are taken too, if their tiles are enough to keep a GPU busy.
const MOST_STREAMED_BESIDE_MATRICES: usize = 8;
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
        let has_many = per_expert > device.tuned("product.most_streamed", MOST_STREAMED_PER_EXPERT);
        if let Some(matrices) = device.matrices
            && plan.precision != DType::F32
        {
            let group_size = matrix_group(device, plan, per_expert);
            let has_enough = per_expert > MOST_STREAMED_BESIDE_MATRICES;
            if has_many || (has_enough && tiles(plan, group_size) >= busy_tiles(device)) {
                return Self { method: Method::Matrix(matrices), group_size };
            }
        }
        if has_many {
            return Self { method: Method::Tiled, group_size: TILED };
        }
        Self { method: Method::Stream, group_size: per_expert.next_power_of_two().min(MOST_STREAMED) }
    }
}

/// A larger group decodes each weight for more slots, and a smaller one makes more tiles.
fn matrix_group(device: &Device, plan: &ProductPlan, per_expert: usize) -> usize {
    // Routing is uneven, and an expert with one slot more than a group takes two.
    let spare = if plan.weights.experts > 1 { per_expert / 4 } else { 0 };
    let mut size = (per_expert + spare).next_power_of_two().min(matrix::MOST_GROUP);
    if size == matrix::MOST_GROUP && tiles(plan, size) <= busy_tiles(device) / 2 {
        size /= 2;
    }
    device.tuned("matrix.group", size).next_power_of_two().clamp(matrix::LEAST_GROUP, matrix::MOST_GROUP)
}

/// If the slots are spread evenly over the experts.
fn tiles(plan: &ProductPlan, group_size: usize) -> usize {
    let groups = all_slots(plan).div_ceil(group_size).max(plan.weights.experts);
    groups * plan.weights.rows.div_ceil(matrix::TILE_ROWS)
}

/// A tile takes most of a core's workgroup memory and registers, so this is about one for each core of a large GPU.
fn busy_tiles(device: &Device) -> usize {
    device.workgroups() / 16
}
