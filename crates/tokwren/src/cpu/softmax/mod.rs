//! Softmax, in three passes over what a task has in cache: the maximum, the exponentials and their sum, and the
//! output. The exponentials wait in the worker's scratch, unless they are too many and must be taken again. They are
//! the arithmetic, so while it takes them a task prefetches its output and the next task's input.

mod columns;
mod rows;

use super::{Cpu, VALUES_PER_TASK, convert::slice_at_mut, float::with_float, simd::*};
use crate::{ops::plans::SoftmaxPlan, workspace::Scratch};

/// Values in a worker's scratch: a vocabulary fits.
const KEPT: usize = 256 << 10;
/// Values that a lane sums before their sum joins its total, which keeps rounding small.
const RUN: usize = 256;

pub(super) fn scratch_bytes(threads: usize) -> usize {
    threads * KEPT * size_of::<f32>()
}

/// What a sum of exponentials does to each: its reciprocal, or its logarithm. A sum of zero, from a slice that is all
/// −∞, is taken as one.
#[inline(always)]
fn norm(sum: f32, log: bool) -> f32 {
    let sum = if sum == 0.0 { 1.0 } else { sum };
    if log { sum.ln() } else { sum.recip() }
}

/// What the places past the input's hold.
fn padding(log: bool) -> f32 {
    if log { f32::NEG_INFINITY } else { 0.0 }
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &SoftmaxPlan, scratch: &mut Scratch) {
    let [outer, padded, inner] = [0, 1, 2].map(|axis| plan.out.shape()[axis]);
    let kept = scratch.take(scratch_bytes(cpu.pool.threads()));
    // SAFETY: each worker has its own part of the scratch.
    let kept = |worker| unsafe { slice_at_mut::<f32>(kept + scratch_bytes(worker), KEPT) };
    if plan.has_contiguous_slices() {
        return cpu.pool.for_ranges(outer, VALUES_PER_TASK / padded, &|worker, tasks| {
            // SAFETY: the plan is validated, and each row is dealt once.
            with_float!(plan.x.dtype, F => vectorize!(cpu.level, simd => unsafe {
                rows::softmax::<_, F>(simd, plan, tasks, kept(worker))
            }));
        });
    }
    let width = columns::strip_width(padded).min(inner);
    let strips = inner.div_ceil(width);
    cpu.pool.for_ranges(outer * strips, VALUES_PER_TASK / (padded * width), &|worker, tasks| {
        let strip = |task: usize| [task / strips, task % strips * width];
        vectorize!(cpu.level, simd => for task in tasks {
            // SAFETY: the plan is validated, and each strip is dealt once.
            unsafe { columns::softmax(simd, plan, strip(task), width, strip(task + 1), kept(worker)) };
        });
    });
}
