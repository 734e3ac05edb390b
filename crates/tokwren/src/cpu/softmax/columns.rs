//! Slices that run across memory. A task is a strip of them side by side, one to a lane, taken line by line.

use super::{KEPT, RUN, norm, padding};
use crate::{cpu::simd::*, ops::plans::SoftmaxPlan};

const NARROWEST: usize = 64;
const WIDEST: usize = 512;

/// Strips are as wide as leaves them in the second cache, since memory serves long runs best.
pub(super) fn strip_width(length: usize) -> usize {
    (KEPT / 8 / length).clamp(NARROWEST, WIDEST) / MOST_LANES * MOST_LANES
}

/// The softmax of up to `width` slices from `[outer, column]` on. `next` is the strip to prefetch.
///
/// # Safety
/// The plan must be validated and have the first of those slices, and no other thread may use them.
#[inline(always)]
pub(super) unsafe fn softmax<S: Isa>(
    simd: S,
    plan: &SoftmaxPlan,
    [outer, column]: [usize; 2],
    width: usize,
    next: [usize; 2],
    kept: &mut [f32],
) {
    let (length, count, log) = (plan.x.shape()[1], width.min(plan.x.shape()[2] - column), plan.log);
    let (width, line_bytes) = (count.next_multiple_of(S::LANES), count * plan.x.dtype.size());
    // Without room for the strip, each pass reads its lines into the first.
    let stride = if length * width <= kept.len() { width } else { 0 };
    let mut statistics = [[0.0; WIDEST]; 3];
    let [max, sum, run] = statistics.each_mut().map(|lanes| &mut lanes[..width]);
    // SAFETY: as the caller promises.
    let load =
        |place, line: &mut [f32]| unsafe { plan.x.values([outer, place, column]).load(simd, &mut line[..count]) };

    max.fill(f32::MIN);
    for place in 0..length {
        let line = &mut kept[place * stride..][..width];
        simd.splat(0.0).store_slice(&mut line[width - S::LANES..]);
        load(place, line);
        for (x, max) in line.chunks_exact(S::LANES).zip(max.chunks_exact_mut(S::LANES)) {
            simd.load(x).max(simd.load(max)).store_slice(max);
        }
    }

    for place in 0..length {
        prefetch_bytes(plan.x.at([next[0], place, next[1]]), line_bytes);
        prefetch_bytes(plan.out.at([outer, place, column]), line_bytes);
        let line = &mut kept[place * stride..][..width];
        if stride == 0 {
            load(place, line);
        }
        let lanes = line.chunks_exact_mut(S::LANES).zip(max.chunks_exact(S::LANES));
        for ((x, max), run) in lanes.zip(run.chunks_exact_mut(S::LANES)) {
            let weights = exp(simd, simd.load(x) - simd.load(max));
            (simd.load(run) + weights).store_slice(run);
            if !log {
                weights.store_slice(x);
            }
        }
        if (place + 1).is_multiple_of(RUN) || place + 1 == length {
            sum.iter_mut().zip(&mut *run).for_each(|(sum, run)| *sum += std::mem::take(run));
        }
    }

    let norms = sum;
    // In a loop of their own, the reciprocals vectorise.
    match log {
        true => norms.iter_mut().for_each(|sum| *sum = norm(*sum, true)),
        false => norms.iter_mut().for_each(|sum| *sum = norm(*sum, false)),
    }
    for place in 0..length {
        let line = &mut kept[place * stride..][..width];
        if stride == 0 {
            load(place, line);
        }
        let lanes = line.chunks_exact_mut(S::LANES).zip(max.chunks_exact(S::LANES));
        for ((lanes, max), norm) in lanes.zip(norms.chunks_exact(S::LANES)) {
            let (x, max, norm) = (simd.load(lanes), simd.load(max), simd.load(norm));
            let out = match (log, stride) {
                (true, _) => x - max - norm,
                (false, 0) => exp(simd, x - max) * norm,
                (false, _) => x * norm,
            };
            out.store_slice(lanes);
        }
        // SAFETY: as the caller promises, and this line of the input is not read again.
        unsafe { plan.out.values([outer, place, column]).store(simd, &line[..count]) };
    }
    run.fill(padding(log));
    for place in length..plan.out.shape()[1] {
        // SAFETY: as the caller promises.
        unsafe { plan.out.values([outer, place, column]).store(simd, &run[..count]) };
    }
}
