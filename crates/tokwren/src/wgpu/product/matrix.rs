//! Launches `matrix.wgsl`.

use super::{call::Call, narrow::Narrowed};
use crate::{
    DType,
    ops::plans::ProductPlan,
    wgpu::runtime::{
        Device, Kernel, Matrices, QUAD, VALUES,
        matrices::{FRAGMENT, THREADS},
    },
};

pub const TILE_ROWS: usize = 128;
pub const LEAST_GROUP: usize = FRAGMENT;
pub const MOST_GROUP: usize = 128;

/// With this many columns in a step, every thread decodes a quad of rows.
const LONG_STEP: usize = THREADS / (TILE_ROWS / QUAD) * VALUES;
/// As in `fragments.wgsl`.
const OPERAND_GAP: usize = 8;
/// Enough workgroup memory for all but the operands: the stored sums, the members and the rows' exponents.
const OTHER_BYTES: usize = 11 << 10;

pub fn kernel(device: &Device, matrices: Matrices, call: Call, narrowed: Narrowed) -> Kernel {
    let columns = step_columns(device, call.groups.size);
    let teams = THREADS / (columns / VALUES);

    // A subgroup loads the least if its share of the tile is about square.
    let group_fragments = call.groups.size / FRAGMENT;
    let own_fragments = TILE_ROWS / FRAGMENT * group_fragments / matrices.subgroups;
    let member_fragments = group_fragments.min(1 << own_fragments.ilog2().div_ceil(2));

    let row_tiles = call.piece.rows.len().div_ceil(TILE_ROWS);
    let kernel = Kernel::new("product/matrix", call.groups.count * row_tiles, THREADS)
        .include(call.piece.decoder.operands)
        .constant("TILE_ROWS", TILE_ROWS)
        .constant("COLUMN_FRAGMENTS", columns / FRAGMENT)
        .constant("ROW_FRAGMENTS", own_fragments / member_fragments)
        .constant("MEMBER_FRAGMENTS", member_fragments)
        .constant("INPUT_LOADS", call.groups.size.div_ceil(teams))
        .constant("WHOLE_STEPS", call.plan.weights.columns.is_multiple_of(columns))
        .arg("row_tiles", row_tiles)
        .input("exponents", narrowed.exponents, 1);
    let plan = ProductPlan { x: narrowed.values, norm: None, ..*call.plan };
    Call { plan: &plan, ..call }.declare(matrices.declare(kernel))
}

/// A step is short only where workgroup memory is, as on Apple's GPUs.
fn step_columns(device: &Device, group_size: usize) -> usize {
    let operand_bytes = (TILE_ROWS + group_size) * (LONG_STEP + OPERAND_GAP) * DType::F16.size();
    if operand_bytes + OTHER_BYTES <= device.workgroup_bytes { LONG_STEP } else { LONG_STEP / 2 }
}
