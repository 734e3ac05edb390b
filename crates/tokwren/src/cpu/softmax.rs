//! Softmax. A task is a strip 32 lanes wide: 32 slices side by side, or one contiguous slice folded into lines of 32.
//! The strip is widened into the worker's scratch, so memory is read once and each exponential is taken once, unless
//! the strip is too long for it.

use super::{Cpu, VALUES_PER_TASK, convert::slice_at_mut, simd::*};
use crate::{ops::plans::SoftmaxPlan, view::RawView, workspace::Scratch};

const WIDTH: usize = 32;
const VECTORS: usize = WIDTH / LANES;
/// Lines in a worker's scratch: a vocabulary fits.
const LINES: usize = 8192;
/// Lines that are summed before their sum joins the total, which keeps rounding small.
const RUN: usize = 64;

type Line = [f32; WIDTH];
type Lanes<S> = [V<S>; VECTORS];

pub(super) fn scratch_bytes(threads: usize) -> usize {
    threads * LINES * size_of::<Line>()
}

#[derive(Clone, Copy)]
struct Strip {
    outer: usize,
    /// The first slice along the inner axis and how many there are, or `None` for one folded slice.
    columns: Option<(usize, usize)>,
}

impl Strip {
    /// Places along the axis that one line covers.
    fn per_line(self) -> usize {
        if self.columns.is_some() { 1 } else { WIDTH }
    }

    /// Calls `visit` with each run of adjacent values of `view` that `lines` stand for, from place `first` on.
    #[inline(always)]
    fn runs(self, view: &RawView, first: usize, lines: &mut [Line], mut visit: impl FnMut([usize; 3], &mut [f32])) {
        let places = view.shape()[1].saturating_sub(first).min(lines.len() * self.per_line());
        match self.columns {
            None if places == 0 => {}
            None => visit([self.outer, first, 0], &mut lines.as_flattened_mut()[..places]),
            Some((column, count)) => {
                for (place, line) in (first..).zip(&mut lines[..places]) {
                    visit([self.outer, place, column], &mut line[..count]);
                }
            }
        }
    }

    /// Fills the places of `lines` from `length` on.
    #[inline(always)]
    fn fill_past(self, length: usize, first: usize, lines: &mut [Line], value: f32) {
        let held = length.saturating_sub(first).min(LINES * self.per_line()) * (WIDTH / self.per_line());
        lines.as_flattened_mut()[held..].fill(value);
    }

    /// # Safety
    /// The strip must lie within `x`, and no other thread may write it.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, x: &RawView, first: usize, lines: &mut [Line]) {
        // SAFETY: as the caller promises.
        self.runs(
            x,
            first,
            lines,
            #[inline(always)]
            |index, to| unsafe { x.values(index).load(simd, to) },
        );
        self.fill_past(x.shape()[1], first, lines, f32::NEG_INFINITY);
    }

    /// Gives each lane the `fold` of all the lanes of its slice.
    #[inline(always)]
    fn across<S: Simd>(self, simd: S, lanes: Lanes<S>, fold: impl Fn(Lanes<S>) -> f32) -> Lanes<S> {
        if self.columns.is_some() { lanes } else { [V::splat(simd, fold(lanes)); VECTORS] }
    }
}

/// Replaces each vector of `lines` by `map` of its index in the line and of it.
#[inline(always)]
fn map_lines<S: Simd>(simd: S, lines: &mut [Line], mut map: impl FnMut(usize, V<S>) -> V<S>) {
    for line in lines {
        for (index, lanes) in vectors_mut(line).iter_mut().enumerate() {
            map(index, V::load_array(simd, *lanes)).store_array(lanes);
        }
    }
}

#[inline(always)]
unsafe fn softmax<S: Simd>(simd: S, plan: &SoftmaxPlan, strip: Strip, scratch: &mut [Line]) {
    let (length, padded, span) = (plan.x.shape()[1], plan.out.shape()[1], LINES * strip.per_line());
    let lines_from = |first: usize| (padded - first).min(span).div_ceil(strip.per_line());

    let (mut max, mut sum) = ([V::splat(simd, f32::MIN); VECTORS], [V::splat(simd, 0.0); VECTORS]);
    for first in (0..padded).step_by(span) {
        let (lines, earlier) = (&mut scratch[..lines_from(first)], max);
        // SAFETY: the plan is validated, and this task alone has the strip.
        unsafe { strip.load(simd, &plan.x, first, lines) };
        for line in &*lines {
            for (max, &lanes) in max.iter_mut().zip(vectors(line)) {
                *max = V::load_array(simd, lanes).max(*max);
            }
        }
        max = strip.across(
            simd,
            max,
            #[inline(always)]
            |[a, b, c, d]| a.max(b).max(c.max(d)).reduce_max(),
        );
        for index in 0..if first > 0 { VECTORS } else { 0 } {
            sum[index] *= exp(simd, earlier[index] - max[index]);
        }
        for lines in lines.chunks_mut(RUN) {
            let mut run = [V::splat(simd, 0.0); VECTORS];
            map_lines(
                simd,
                lines,
                #[inline(always)]
                |index, x| {
                    let weight = exp(simd, x - max[index]);
                    run[index] += weight;
                    if plan.log { x } else { weight }
                },
            );
            sum.iter_mut().zip(run).for_each(|(sum, run)| *sum += run);
        }
    }

    // The reciprocal or logarithm of the sum. A sum of zero, from a slice that is all −∞, is taken as one.
    let mut norm = strip.across(
        simd,
        sum,
        #[inline(always)]
        |[a, b, c, d]| (a + b + c + d).reduce_sum(),
    );
    for norm in &mut norm {
        let sum = norm.simd_eq(0.0).select(V::splat(simd, 1.0), *norm);
        *norm = if plan.log { V::from_fn(simd, |lane| sum[lane].ln()) } else { sum.recip() };
    }
    for first in (0..padded).step_by(span) {
        let lines = &mut scratch[..lines_from(first)];
        if padded > span {
            // SAFETY: the plan is validated, and this task alone has the strip.
            unsafe { strip.load(simd, &plan.x, first, lines) };
        }
        match (plan.log, padded > span) {
            (true, _) => map_lines(
                simd,
                lines,
                #[inline(always)]
                |index, x| x - max[index] - norm[index],
            ),
            (false, true) => map_lines(
                simd,
                lines,
                #[inline(always)]
                |index, x| exp(simd, x - max[index]) * norm[index],
            ),
            (false, false) => map_lines(
                simd,
                lines,
                #[inline(always)]
                |index, weight| weight * norm[index],
            ),
        }
        if padded > length {
            strip.fill_past(length, first, lines, if plan.log { f32::NEG_INFINITY } else { 0.0 });
        }
        // SAFETY: the plan is validated, and this task alone writes its strip, after reading those places.
        strip.runs(
            &plan.out,
            first,
            lines,
            #[inline(always)]
            |index, from| unsafe { plan.out.values(index).store(from) },
        );
    }
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &SoftmaxPlan, scratch: &mut Scratch) {
    let [outer, padded, inner] = [0, 1, 2].map(|axis| plan.out.shape()[axis]);
    let folded = plan.has_contiguous_slices();
    let (strips, lines) = (inner.div_ceil(WIDTH), scratch.take(scratch_bytes(cpu.pool.threads())));
    cpu.pool.for_ranges(outer * strips, VALUES_PER_TASK / (padded * inner.min(WIDTH)), &|worker, tasks| {
        // SAFETY: each worker has its own part of the scratch.
        let lines = unsafe { slice_at_mut(lines + scratch_bytes(worker), LINES) };
        vectorize!(cpu.level, simd => for task in tasks {
            let column = task % strips * WIDTH;
            let columns = (!folded).then_some((column, WIDTH.min(inner - column)));
            // SAFETY: the plan is validated, and each strip is dealt once.
            unsafe { softmax(simd, plan, Strip { outer: task / strips, columns }, lines) };
        });
    });
}
