//! Launches softmax over short slices that vectors do not fit.

use super::{Cuda, driver::Grid, launch::constants};
use crate::{Result, ops::plans::SoftmaxPlan};

const MOST_LENGTH: usize = 40;
const TILE_BYTES: usize = 16 << 10;
/// A block takes a multiple of this many slabs, so that each starts on a vector.
const SLAB_MULTIPLE: usize = 8;

#[repr(C)]
struct Args {
    x: usize,
    out: usize,
    elements: usize,
    length: u32,
    block_elements: u32,
}

fn slab_bytes(plan: &SoftmaxPlan) -> usize {
    plan.x.bytes() / plan.x.shape()[0]
}

pub(super) fn can_run(plan: &SoftmaxPlan) -> bool {
    [plan.x, plan.out].iter().all(|view| view.is_contiguous() && view.address.is_multiple_of(16))
        && plan.x.shape() == plan.out.shape()
        && plan.x.shape()[1] <= MOST_LENGTH
        && SLAB_MULTIPLE * slab_bytes(plan) <= TILE_BYTES
}

pub(super) unsafe fn run(cuda: &Cuda, plan: &SoftmaxPlan) -> Result<()> {
    let [outer, length, inner] = [0, 1, 2].map(|axis| plan.x.shape()[axis]);
    let slabs = TILE_BYTES / slab_bytes(plan) / SLAB_MULTIPLE * SLAB_MULTIPLE;
    let args = Args {
        x: plan.x.address,
        out: plan.out.address,
        elements: plan.x.len(),
        length: length as u32,
        block_elements: (slabs * length * inner) as u32,
    };
    let threads = cuda.device.tuned("softmax.short_threads", 128);
    let constants = constants! {
        T: plan.x.dtype,
        MOST: if length <= 4 { length } else { length.next_multiple_of(4) },
        INNER: inner,
        THREADS: threads,
        LOG: plan.log,
    };
    let grid = Grid { shared_bytes: TILE_BYTES, ..Grid::new(outer.div_ceil(slabs), threads) };
    // SAFETY: the arguments are those of a validated plan that passed `can_run`.
    unsafe { cuda.launch("softmax_short", constants, grid, &args) }
}
