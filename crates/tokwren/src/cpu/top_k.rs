//! Softmax + top-k. A task is one row, read once: a threshold rejects most logits 64 at a time, and the rest
//! gather in a buffer that is cut back to its best k whenever it fills.

use super::{
    Cpu, VALUES_PER_TASK,
    convert::{Values, slice_at_mut},
    simd::*,
};
use crate::ops::{limits::TOP_K, plans::TopKPlan};

/// A logit and its id, ordered as top-k ranks them: a greater key comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u64);

impl Key {
    /// Below every logit's key. Its logit is NaN.
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(logit: f32, id: usize) -> Self {
        // Adding zero turns −0 into +0.
        let bits = (logit + 0.0).to_bits();
        let order = if logit.is_nan() { 0 } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) };
        Self(u64::from(order) << 32 | u64::from(!(id as u32)))
    }

    #[inline(always)]
    pub fn logit(self) -> f32 {
        let order = (self.0 >> 32) as u32;
        f32::from_bits(order ^ ((!order as i32 >> 31) as u32 | 1 << 31))
    }

    pub fn id(self) -> usize {
        !(self.0 as u32) as usize
    }
}

/// Logits that one mask covers.
const RUN: usize = 64;

/// Some logits of a row, as f32.
#[repr(align(64))]
pub(super) struct Piece([f32; 16 * RUN]);

/// A task's memory.
pub(super) struct Buffers {
    pub piece: Piece,
    candidates: [Key; 2 * TOP_K + RUN],
}

impl Buffers {
    pub const EMPTY: Self = Self { piece: Piece([0.0; _]), candidates: [Key::NONE; _] };
}

/// A row of logits, and what their differences are multiplied by.
#[derive(Clone, Copy)]
pub(super) struct Row {
    logits: Values,
    columns: usize,
    pub inverse_temperature: f32,
}

impl Row {
    /// # Safety
    /// `logits` must hold `columns` floats, which nothing writes while the row lives.
    pub unsafe fn new(logits: Values, columns: usize, temperature: f32) -> Self {
        Self { logits, columns, inverse_temperature: temperature.recip() }
    }

    /// Calls `visit` with the first id and the logits of each piece of the row, padded with −∞ to whole runs.
    #[inline(always)]
    pub fn for_each_piece<S: Isa>(&self, simd: S, Piece(piece): &mut Piece, mut visit: impl FnMut(usize, &[f32])) {
        for first in (0..self.columns).step_by(piece.len()) {
            let len = piece.len().min(self.columns - first);
            // SAFETY: the piece lies within the row that `new` was promised.
            unsafe { self.logits.skip(first).load(simd, &mut piece[..len]) };
            piece[len..len.next_multiple_of(RUN)].fill(f32::NEG_INFINITY);
            visit(first, &piece[..len.next_multiple_of(RUN)]);
        }
    }

    /// The weight of the piece that begins at `first`. The next is prefetched meanwhile.
    #[inline(never)]
    fn weigh<S: Isa>(self, simd: S, first: usize, logits: &[f32], max: f32) -> f32 {
        let (next, size) = (self.logits.skip(first + logits.len()).address, self.logits.dtype.size());
        vectorize!(simd => {
            let mut weights = simd.splat(0.0);
            for (index, lanes) in logits.chunks_exact(S::LANES).enumerate() {
                prefetch(next + index * S::LANES * size);
                weights += exp(simd, (simd.load(lanes) - max) * self.inverse_temperature);
            }
            weights.reduce_sum()
        })
    }

    /// The unnormalised probability of a logit, in a row whose largest is `max`.
    pub fn weight(&self, logit: f32, max: f32) -> f32 {
        ((logit - max) * self.inverse_temperature).exp()
    }
}

pub(super) struct Selection<'a> {
    /// The best k, in order.
    pub keys: &'a [Key],
    /// The largest logit, and at least `f32::MIN`.
    pub max: f32,
    /// The weight of the whole row. It is NaN if the row has NaN or +∞.
    pub sum: f32,
}

/// The largest of each lane. NaN may be passed over, and shows in the sum.
#[inline(always)]
fn largest<S: Isa>(simd: S, logits: &[f32]) -> V<S> {
    let (mut a, mut b) = (simd.splat(f32::NEG_INFINITY), simd.splat(f32::NEG_INFINITY));
    for pair in logits.chunks_exact(2 * S::LANES) {
        (a, b) = (simd.load(&pair[..S::LANES]).max(a), simd.load(&pair[S::LANES..]).max(b));
    }
    a.max(b)
}

/// A key that at least `k` of `lanes` rank above. With it a router's row has hardly more candidates than winners.
#[inline(always)]
fn first_threshold<S: Isa>(simd: S, lanes: V<S>, k: usize) -> Key {
    let (mut as_large, none) = (simd.splat(0.0), simd.splat(f32::NEG_INFINITY));
    for &other in lanes.as_slice() {
        as_large += lanes.simd_le(other).select(simd.splat(1.0), simd.splat(0.0));
    }
    let kth = as_large.simd_ge(k as f32).select(lanes, none).reduce_max();
    let below = kth - kth.abs() * f32::EPSILON - f32::MIN_POSITIVE;
    if below.is_finite() { Key::new(below, 0) } else { Key::NONE }
}

/// Moves the best `k` of `keys` to the front, and returns the last of those.
fn cut(keys: &mut [Key], k: usize) -> Key {
    *keys.select_nth_unstable_by(k - 1, |a, b| b.cmp(a)).1
}

#[inline(always)]
pub(super) fn select<'a, S: Isa>(simd: S, row: &Row, k: usize, buffers: &'a mut Buffers) -> Selection<'a> {
    let Buffers { piece, candidates } = buffers;
    let (room, mut count, mut threshold) = ((2 * k).max(32), 0, Key::NONE);
    let (mut max, mut sum) = (f32::MIN, 0f64);
    row.for_each_piece(
        simd,
        piece,
        #[inline(always)]
        |first, logits| {
            let lanes = largest(simd, logits);
            let most = lanes.reduce_max();
            if first == 0 {
                (max, threshold) = (most.max(max), first_threshold(simd, lanes, k));
            } else if most > max {
                (sum, max) = (sum * f64::from(row.weight(max, most)), most);
            }
            sum += f64::from(row.weigh(simd, first, logits, max));

            for (first, run) in (first..).step_by(RUN).zip(logits.as_chunks::<RUN>().0) {
                // Ids ascend, so a tie with the threshold loses. NaN on either side goes on to the exact comparison.
                let (least, mut lost) = (simd.splat(threshold.logit()), 0);
                for lane in (0..RUN).step_by(S::LANES) {
                    lost |= simd.load(&run[lane..][..S::LANES]).simd_le(least).to_bitmask() << lane;
                }
                let mut passed = !lost & u64::MAX >> (first + RUN).saturating_sub(row.columns);
                while passed != 0 {
                    let place = passed.trailing_zeros() as usize;
                    passed &= passed - 1;
                    candidates[count] = Key::new(run[place], first + place);
                    count += usize::from(candidates[count] > threshold);
                }
                if count >= room {
                    (threshold, count) = (cut(&mut candidates[..count], k), k);
                }
            }
        },
    );
    cut(&mut candidates[..count], k);
    candidates[..k].sort_unstable_by(|a, b| b.cmp(a));
    Selection { keys: &candidates[..k], max, sum: sum as f32 }
}

#[inline(always)]
unsafe fn top_k<S: Isa>(simd: S, plan: &TopKPlan, index: usize, buffers: &mut Buffers) {
    let k = plan.ids.shape()[1];
    // SAFETY: the plan is validated, and this task alone writes the row.
    let (row, ids, probabilities) = unsafe {
        let row = Row::new(plan.logits.values([index]), plan.logits.shape()[1], plan.temperature);
        (row, slice_at_mut::<i32>(plan.ids.at([index]), k), slice_at_mut::<f32>(plan.probabilities.at([index]), k))
    };
    let Selection { keys, max, mut sum } = select(simd, &row, k, buffers);
    for ((id, probability), key) in ids.iter_mut().zip(&mut *probabilities).zip(keys) {
        (*id, *probability) = (key.id() as i32, row.weight(key.logit(), max));
    }
    if plan.renormalize && !sum.is_nan() {
        sum = probabilities.iter().map(|&weight| f64::from(weight)).sum::<f64>() as f32;
    }
    let factor = if sum == 0.0 { 0.0 } else { sum.recip() };
    probabilities.iter_mut().for_each(|probability| *probability *= factor);
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &TopKPlan) {
    cpu.pool.for_ranges(plan.logits.shape()[0], VALUES_PER_TASK / plan.logits.shape()[1], &|_, rows| {
        let buffers = &mut { Buffers::EMPTY };
        // SAFETY: the plan is validated, and each row is dealt once.
        vectorize!(cpu.level, simd => for row in rows { unsafe { top_k(simd, plan, row, buffers) } });
    });
}
