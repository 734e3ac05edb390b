//! Launches the merge of attention outputs.

use super::{
    Cuda,
    driver::Grid,
    launch::{Tensor, constants},
};
use crate::{Result, ops::plans::MergePlan};

#[repr(C)]
struct Args {
    outputs: Tensor<3>,
    lses: Tensor<3>,
    out: Tensor<2>,
    lse: Tensor<2>,
    parts: u32,
    heads: u32,
    dim: u32,
}

pub(super) unsafe fn run(cuda: &Cuda, plan: &MergePlan) -> Result<()> {
    let &MergePlan { outputs, lses, out, lse } = plan;
    let [parts, tokens, heads, dim] = [0, 1, 2, 3].map(|axis| outputs.shape()[axis] as u32);
    let args = Args { outputs: outputs.into(), lses: lses.into(), out: out.into(), lse: lse.into(), parts, heads, dim };
    let grid = Grid::warp_per_head(tokens as usize, heads as usize);
    // SAFETY: the arguments are those of a validated plan.
    unsafe { cuda.launch("merge", constants!(X: outputs.dtype, Out: out.dtype, THREADS: grid.threads), grid, &args) }
}
