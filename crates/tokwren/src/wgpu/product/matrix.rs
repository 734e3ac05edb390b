//! Launches `matrix.wgsl`.

use super::{call::Call, narrow::Narrowed};
use crate::{
    ops::plans::ProductPlan,
    wgpu::runtime::{
        Device, Kernel, Matrices, QUAD, VALUES,
        matrices::{FRAGMENT, THREADS},
    },
};

pub const TILE_ROWS: usize = 128;
pub const LEAST_GROUP: usize = FRAGMENT;
pub const MOST_GROUP: usize = 128;

/// Two threads' worth of long steps decode whole quads of rows, so short ones are only for want of workgroup memory.
fn step_columns(device: &Device, group: usize) -> usize {
    let operands = (TILE_ROWS + group) * (64 + 8) * 2;
    if operands + (11 << 10) <= device.workgroup_bytes { 64 } else { 32 }
}

pub fn kernel(device: &Device, matrices: Matrices, call: Call, narrowed: Narrowed) -> Kernel {
    let rows = device.tuned("matrix.rows", TILE_ROWS);
    let threads = device.tuned("matrix.threads", THREADS);
    let columns = device.tuned("matrix.columns", step_columns(device, call.groups.size));
    let matrices = Matrices { subgroups: matrices.subgroups * threads / THREADS, ..matrices };
    let fragments = rows / FRAGMENT * (call.groups.size / FRAGMENT) / matrices.subgroups;
    let member_fragments =
        device.tuned("matrix.members", 1 << fragments.ilog2().div_ceil(2)).min(call.groups.size / FRAGMENT);
    let held = device.tuned("matrix.held", 1);
    let teams = threads / (columns / VALUES);
    let row_tiles = call.piece.rows.len().div_ceil(rows);
    let kernel = Kernel::new("product/matrix", call.groups.count * row_tiles, threads)
        .include(call.piece.decoder.operands)
        .constant("TILE_ROWS", rows)
        .constant("COLUMN_FRAGMENTS", columns / FRAGMENT)
        .constant("ROW_FRAGMENTS", fragments / member_fragments)
        .constant("MEMBER_FRAGMENTS", member_fragments)
        .constant("WEIGHT_LOADS", (rows / QUAD).div_ceil(teams))
        .constant("INPUT_LOADS", call.groups.size.div_ceil(teams))
        .constant("HELD_STEPS", held)
        .constant("EARLY", device.tuned("matrix.early", 1) == 1)
        .constant("WHOLE_STEPS", call.plan.weights.columns.is_multiple_of(held * columns))
        .constant("STORING", device.tuned("matrix.storing", 8).min(matrices.subgroups))
        .arg("row_tiles", row_tiles)
        .input("exponents", narrowed.exponents, 1);
    let plan = ProductPlan { x: narrowed.values, norm: None, ..*call.plan };
    Call { plan: &plan, ..call }.declare(matrices.declare(kernel))
}
