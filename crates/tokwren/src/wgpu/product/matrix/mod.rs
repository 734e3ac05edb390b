//! Products on cooperative matrices. `narrow` makes the inputs f16, and then `tile.wgsl` multiplies, in the `shape`
//! that suits the call.

pub mod narrow;
mod shape;

use self::{
    narrow::Narrowed,
    shape::{SUBGROUPS, Shape},
};
use super::{call::Call, decoders::RowSizes};
use crate::{
    ops::plans::ProductPlan,
    wgpu::runtime::{Device, Kernel, Matrices, QUAD, VALUES, matrices::FRAGMENT},
};

pub use self::shape::group_size;

pub fn kernel(device: &Device, matrices: Matrices, call: Call, narrowed: Narrowed) -> Kernel {
    let shape = Shape::choose(device, matrices, call.plan, call.groups.size);
    let row_shares = SUBGROUPS / shape.parts / shape.member_shares();
    let teams = shape.threads / (shape.step_columns() / VALUES);
    let row_tiles = call.piece.rows.len().div_ceil(shape.rows());
    let decoder = &call.piece.decoder;

    let kernel = Kernel::new("product/matrix/tile", call.groups.count * row_tiles, shape.threads)
        .include(decoder.operands)
        .constant("TILE_ROWS", shape.rows())
        .constant("PARTS", shape.parts)
        .constant("COLUMN_FRAGMENTS", shape.part_columns / FRAGMENT)
        .constant("ROW_FRAGMENTS", shape.rows() / row_shares / FRAGMENT)
        .constant("MEMBER_FRAGMENTS", shape.group_size.div_ceil(shape.member_shares() * FRAGMENT))
        .constant("WEIGHT_LOADS", shape.rows() / QUAD / teams)
        .constant("INPUT_LOADS", shape.group_size.div_ceil(teams))
        .constant("HELD_STEPS", shape.held_steps())
        .constant("WHOLE_STEPS", call.plan.weights.columns.is_multiple_of(shape.step_columns()))
        .arg("row_tiles", row_tiles)
        .input("input_exponents", narrowed.exponents, 1);
    let kernel = match decoder.row_sizes {
        RowSizes::Packed(exponents) => exponents.declare(kernel).include("product/matrix/packed_rows").loading_ahead(),
        RowSizes::InScales => kernel.include("product/matrix/mxfp4_rows").loading_ahead(),
        // These take four times the loads, which are slower when they are kept in place.
        RowSizes::Unknown => kernel.include("product/matrix/plain_rows"),
    };
    let plan = ProductPlan { x: narrowed.values, norm: None, ..*call.plan };
    Call { plan: &plan, ..call }.declare(matrices.for_threads(shape.threads).declare(kernel))
}
