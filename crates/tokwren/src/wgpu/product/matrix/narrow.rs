//! Launches `narrow.wgsl`, and lays out the scratch that it fills.

use crate::{
    DType, Result,
    layout::{Axis, RawView},
    ops::plans::ProductPlan,
    wgpu::runtime::{Kernel, LEAST_THREADS, USUAL_SUBGROUP, VALUES, WORD},
    workspace::Scratch,
};

/// A product's inputs after any norm: each row is its `values` times two to the power of its exponent.
#[derive(Clone, Copy)]
pub struct Narrowed {
    /// f16, shaped like `x`, but with zeros up to a whole eight of columns.
    pub values: RawView,
    /// i32, one for each row.
    pub exponents: RawView,
}

pub fn scratch_bytes(rows: usize, columns: usize) -> usize {
    Scratch::room(&[rows * columns.next_multiple_of(VALUES) * DType::F16.size(), rows * WORD])
}

impl Narrowed {
    pub fn take(plan: &ProductPlan, scratch: &mut Scratch) -> Result<Self> {
        let own_slots = plan.x.shape()[1];
        let columns = plan.weights.columns.next_multiple_of(VALUES);
        let mut take = |dtype, width| -> Result<RawView> {
            let view = scratch.take_view(dtype, &[plan.tokens(), own_slots, width])?;
            // A row that a token's slots share is found at each of them.
            let slots = if own_slots == 1 { Axis::ONE } else { view.axis(1) };
            Ok(view.with_axes(&[view.axis(0), slots, view.axis(2)]))
        };
        Ok(Self { values: take(DType::F16, columns)?, exponents: take(DType::I32, 1)? })
    }
}

pub fn kernel(plan: &ProductPlan, narrowed: Narrowed) -> Kernel {
    let own_slots = plan.x.shape()[1];
    let columns = plan.weights.columns;
    let threads = columns.div_ceil(VALUES).next_power_of_two().clamp(USUAL_SUBGROUP, LEAST_THREADS);
    Kernel::new("product/matrix/narrow", plan.tokens() * own_slots, threads)
        .depth(columns)
        .arg("slots", own_slots)
        .arg("columns", columns)
        .arg("epsilon", plan.norm.map_or(0.0, |norm| norm.epsilon))
        .input("x", plan.x, VALUES)
        .input("gain", plan.norm.map(|norm| norm.gain), VALUES)
        .output("narrowed", narrowed.values, VALUES)
        .output("exponents", narrowed.exponents, 1)
}
