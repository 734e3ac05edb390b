//! Contiguous slices. A task is one of them, taken as whole vectors and a last one that overlaps them.

use std::ops::Range;

use super::{RUN, norm, padding};
use crate::{
    cpu::{
        convert::{slice_at, slice_at_mut},
        float::Float,
        simd::*,
    },
    ops::plans::SoftmaxPlan,
};

/// The largest of `last` and the whole vectors of `x`, and at least `f32::MIN`. NaN may be passed over.
#[inline(always)]
fn largest<S: Isa, F: Float>(simd: S, x: &[F], last: V<S>) -> f32 {
    let (mut a, mut b, pairs) = (last.max(f32::MIN), simd.splat(f32::MIN), x.chunks_exact(2 * S::LANES));
    if let Some(odd) = pairs.remainder().get(..S::LANES) {
        b = F::widen(simd, odd).max(b);
    }
    for pair in pairs {
        (a, b) = (F::half(simd, pair, 0).max(a), F::half(simd, pair, 1).max(b));
    }
    a.max(b).reduce_max()
}

/// # Safety
/// The plan must be validated, of `F` and with contiguous slices, and no other thread may use those in `rows`.
#[inline(always)]
pub(super) unsafe fn softmax<S: Isa, F: Float>(simd: S, plan: &SoftmaxPlan, rows: Range<usize>, kept: &mut [f32]) {
    let (length, padded, log) = (plan.x.shape()[1], plan.out.shape()[1], plan.log);
    let whole = length.saturating_sub(1) / S::LANES * S::LANES;
    let (vector_bytes, keeping) = (S::LANES * size_of::<F>(), !log && whole <= kept.len());
    // The lanes of the last vector that no other has.
    let own = match length.checked_sub(S::LANES) {
        Some(first) => simd.lane_numbers().simd_ge((whole - first) as f32),
        None => simd.lane_numbers().simd_lt(length as f32),
    };
    // Short rows pass sooner than memory answers, so their prefetches go a kilobyte ahead.
    let rows_ahead = 1024usize.div_ceil(padded * size_of::<F>());
    for row in rows {
        let (from, to, next) = (plan.x.at([row]), plan.out.at([row]), plan.x.at([row + rows_ahead]));
        let soon = if rows_ahead > 1 { plan.out.at([row + rows_ahead]) } else { to };
        // SAFETY: as the caller promises. The output may be the input, so no slice of either outlives its use.
        let (x, out) = unsafe {
            (
                |first: usize, len| slice_at::<F>(from + first * size_of::<F>(), len),
                |first: usize, len| slice_at_mut::<F>(to + first * size_of::<F>(), len),
            )
        };
        let last = if length > 0 { F::widen_last(simd, x(0, length)) } else { simd.splat(0.0) };
        let max = largest(simd, if whole > 0 { x(0, whole) } else { &[] }, own.select(last, simd.splat(f32::MIN)));

        let last_weight = exp(simd, last - max);
        let mut sum = own.select(last_weight, simd.splat(0.0));
        for first in (0..whole / S::LANES).step_by(RUN) {
            let mut run = simd.splat(0.0);
            for index in first..(whole / S::LANES).min(first + RUN) {
                prefetch(next + index * vector_bytes);
                prefetch(soon + index * vector_bytes);
                let weights = exp(simd, F::widen(simd, x(index * S::LANES, S::LANES)) - max);
                if keeping {
                    weights.store_slice(&mut kept[index * S::LANES..][..S::LANES]);
                }
                run += weights;
            }
            sum += run;
        }

        let norm = norm(sum.reduce_sum(), log);
        if keeping {
            for (weights, out) in kept[..whole].chunks_exact(S::LANES).zip(out(0, whole).chunks_exact_mut(S::LANES)) {
                F::narrow(simd, simd.load(weights) * norm, out);
            }
        } else {
            for first in (0..whole).step_by(S::LANES) {
                let lowered = F::widen(simd, x(first, S::LANES)) - max;
                F::narrow(simd, if log { lowered - norm } else { exp(simd, lowered) * norm }, out(first, S::LANES));
            }
        }
        F::narrow_last(simd, if log { last - max - norm } else { last_weight * norm }, out(0, length));
        if padded > length {
            let tail = &mut [F::zeroed(); MOST_LANES][..S::LANES];
            F::narrow(simd, simd.splat(padding(log)), tail);
            out(length, padded - length).fill(tail[0]);
        }
    }
}
