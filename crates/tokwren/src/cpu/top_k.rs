//! Softmax + top-k. A task is one row, read once: a threshold rejects most logits a vector at a time, and the rest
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

const PIECE: usize = 1024;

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

    /// Calls `visit` with the first id and the logits of each piece of the row, padded with −∞ to whole vectors.
    #[inline(always)]
    pub fn for_each_piece<S: Simd>(&self, simd: S, mut visit: impl FnMut(usize, &[f32])) {
        let mut piece = [0.0; PIECE];
        for first in (0..self.columns).step_by(PIECE) {
            let len = PIECE.min(self.columns - first);
            // SAFETY: the piece lies within the row that `new` was promised.
            unsafe { self.logits.skip(first).load(simd, &mut piece[..len]) };
            piece[len..len.next_multiple_of(LANES)].fill(f32::NEG_INFINITY);
            visit(first, &piece[..len.next_multiple_of(LANES)]);
        }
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

pub(super) type Candidates = [Key; 2 * TOP_K];

#[inline(always)]
pub(super) fn select<'a, S: Simd>(simd: S, row: &Row, k: usize, candidates: &'a mut Candidates) -> Selection<'a> {
    let (room, mut count, mut threshold) = ((2 * k).max(32), 0, Key::NONE);
    let (mut max, mut sum) = (f32::MIN, 0f64);
    row.for_each_piece(
        simd,
        #[inline(always)]
        |first, logits| {
            let most = largest(simd, logits);
            if most > max {
                (sum, max) = (sum * f64::from(row.weight(max, most)), most);
            }
            let mut weights = V::splat(simd, 0.0);
            for &lanes in vectors(logits) {
                weights += exp(simd, (V::load_array(simd, lanes) - max) * row.inverse_temperature);
            }
            sum += f64::from(weights.reduce_sum());

            // Ids ascend, so a tie with the threshold loses. NaN on either side goes on to the exact comparison.
            let mut least = threshold.logit();
            for (index, lanes) in vectors(logits).iter().enumerate() {
                let mut passed = !V::load_array(simd, *lanes).simd_le(least).to_bitmask() as u8;
                while passed != 0 {
                    let lane = passed.trailing_zeros() as usize;
                    passed &= passed - 1;
                    let id = first + index * LANES + lane;
                    let key = Key::new(lanes[lane], id);
                    if key > threshold && id < row.columns {
                        candidates[count] = key;
                        count += 1;
                    }
                    if count == room {
                        (threshold, count) = (*candidates[..room].select_nth_unstable_by(k - 1, |a, b| b.cmp(a)).1, k);
                        least = threshold.logit();
                    }
                }
            }
        },
    );
    candidates[..count].select_nth_unstable_by(k - 1, |a, b| b.cmp(a));
    candidates[..k].sort_unstable_by(|a, b| b.cmp(a));
    Selection { keys: &candidates[..k], max, sum: sum as f32 }
}

#[inline(always)]
unsafe fn top_k<S: Simd>(simd: S, plan: &TopKPlan, index: usize, candidates: &mut Candidates) {
    let k = plan.ids.shape()[1];
    // SAFETY: the plan is validated, and this task alone writes the row.
    let (row, ids, probabilities) = unsafe {
        let row = Row::new(plan.logits.values([index]), plan.logits.shape()[1], plan.temperature);
        (row, slice_at_mut::<i32>(plan.ids.at([index]), k), slice_at_mut::<f32>(plan.probabilities.at([index]), k))
    };
    let Selection { keys, max, mut sum } = select(simd, &row, k, candidates);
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
        let mut candidates = [Key::NONE; 2 * TOP_K];
        // SAFETY: the plan is validated, and each row is dealt once.
        vectorize!(cpu.level, simd => for row in rows { unsafe { top_k(simd, plan, row, &mut candidates) } });
    });
}
