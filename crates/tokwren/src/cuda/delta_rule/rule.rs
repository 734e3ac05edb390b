//! Launches the rule token by token.

use super::call::{self, Args};
use crate::{
    Result,
    cuda::runtime::{Grid, Kernel, Launch, Runtime, constants},
    ops::plans::Rule,
};

const KERNEL: Kernel = Kernel { name: "delta_rule", file: "delta_rule/rule.cu" };

const WARPS: usize = 4;

/// As many as have the registers for their parts of the states.
fn blocks_per_sm(plan: &Rule) -> usize {
    const USUAL_ROWS: usize = 128;
    if plan.k_dim <= USUAL_ROWS { 6 } else { 3 }
}

pub unsafe fn run(runtime: &Runtime, plan: &Rule, args: &Args, is_convolved: bool) -> Result<()> {
    let device = &runtime.device;
    let blocks_per_sm = blocks_per_sm(plan);
    let constants = constants! {
        ..call::constants(plan),
        WARPS: WARPS,
        BLOCKS_PER_SM: blocks_per_sm,
        STATE_WIDTH: plan.states.vector_width(),
        CONVOLVED: is_convolved,
        EARLY_BLOCKS: if device.dependent_launch { blocks_per_sm * device.sms } else { 0 },
    };
    let grid = Grid::of_warps(plan.runs.count() * call::bands(plan), WARPS);
    // SAFETY: the arguments are those of a validated plan.
    unsafe { runtime.launch(Launch { kernel: &KERNEL, constants, grid }, args) }
}
