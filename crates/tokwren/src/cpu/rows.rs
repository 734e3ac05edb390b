//! Embedding and RMS norm. A task is one row, taken in pieces that fit the stack.

use super::{Cpu, VALUES_PER_TASK, convert::Values, simd::*};
use crate::ops::plans::{NormPlan, RowsPlan};

const PIECE: usize = 256;

/// A stored row, seen through an optional norm.
pub(super) struct Normed {
    row: Values,
    gain: Option<(Values, f32)>,
}

impl Normed {
    /// # Safety
    /// `row` and the gain must have `width` floats each, which nothing writes while this lives.
    #[inline(always)]
    pub unsafe fn new<S: Isa>(simd: S, row: Values, width: usize, norm: Option<&NormPlan>) -> Self {
        let Some(norm) = norm else { return Self { row, gain: None } };
        prefetch_bytes(norm.gain.address, width.min(4 * PIECE) * norm.gain.dtype.size());
        let (mut piece, mut total) = ([0.0; PIECE], 0.0);
        for first in (0..width).step_by(PIECE) {
            let len = PIECE.min(width - first);
            piece[len..].fill(0.0);
            // SAFETY: the piece lies within the row.
            unsafe { row.skip(first).load(simd, &mut piece[..len]) };
            let mut squares = simd.splat(0.0);
            for lanes in piece.chunks_exact(S::LANES) {
                let x = simd.load(lanes);
                squares = x.mul_add(x, squares);
            }
            total += squares.reduce_sum();
        }
        Self { row, gain: Some((norm.gain.values([]), (total / width as f32 + norm.epsilon).sqrt().recip())) }
    }

    /// Fills `to` with the values from `first` on.
    ///
    /// # Safety
    /// They must lie within the row.
    #[inline(always)]
    pub unsafe fn load<S: Isa>(&self, simd: S, first: usize, to: &mut [f32]) {
        // SAFETY: as promised here and to `new`.
        unsafe {
            self.row.skip(first).load(simd, to);
            if let Some((gain, inverse_rms)) = self.gain {
                gain.skip(first).fold_into(simd, to, |x, gain| x * inverse_rms * gain);
            }
        }
    }
}

#[inline(always)]
unsafe fn map_row<S: Isa>(simd: S, plan: &RowsPlan, token: usize) {
    let (entries, width, mut piece) = (plan.x.shape()[0], plan.x.shape()[1], [0.0; PIECE]);
    // SAFETY: the plan is validated, the id is checked, and this task alone writes the row.
    unsafe {
        let id = plan.ids.map_or(token, |ids| ids.get::<i32, 1>([token]) as usize);
        let row =
            if id < entries { Some(Normed::new(simd, plan.x.values([id]), width, plan.norm.as_ref())) } else { None };
        for first in (0..width).step_by(PIECE) {
            let piece = &mut piece[..PIECE.min(width - first)];
            if let Some(row) = &row {
                row.load(simd, first, piece);
            }
            plan.out.values([token]).skip(first).finish(simd, piece, plan.scale, false);
        }
    }
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &RowsPlan) {
    cpu.pool.for_ranges(plan.out.shape()[0], VALUES_PER_TASK / plan.out.shape()[1], &|_, tokens| {
        // SAFETY: the plan is validated, and each token is dealt once.
        vectorize!(cpu.level, simd => for token in tokens { unsafe { map_row(simd, plan, token) } });
    });
}
