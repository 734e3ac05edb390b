//! Products with row-major weights: tiles of 4 rows by up to 3 tokens, whose sums stay in registers along K.

use fearless_simd::u32x8;
use half::{bf16, f16};

use super::{
    convert::{from_f16, slice_at},
    product::{ROWS, Sums},
    simd::*,
};
use crate::view::RawView;

/// Inputs per step, which is two vectors.
pub(super) const STEP: usize = 2 * LANES;
const TILE_ROWS: usize = 4;

pub(super) trait Weight: bytemuck::Pod {
    /// Half of a step's weights, in the order that [`arrange`] gave the inputs.
    fn half<S: Simd>(simd: S, step: &[Self; STEP], half: usize) -> V<S>;
}

impl Weight for f32 {
    #[inline(always)]
    fn half<S: Simd>(simd: S, step: &[f32; STEP], half: usize) -> V<S> {
        V::load_array(simd, vectors(step)[half])
    }
}

impl Weight for f16 {
    #[inline(always)]
    fn half<S: Simd>(simd: S, step: &[f16; STEP], half: usize) -> V<S> {
        from_f16(simd, step.as_chunks().0[half])
    }
}

/// The even weights and then the odd ones, which takes one instruction each.
impl Weight for bf16 {
    #[inline(always)]
    fn half<S: Simd>(simd: S, step: &[bf16; STEP], half: usize) -> V<S> {
        let pairs = u32x8::load_array(simd, bytemuck::cast(*step));
        if half == 0 { pairs << 16 } else { pairs & 0xffff_0000 }.bitcast()
    }
}

/// Puts inputs in the order in which bf16 weights come.
#[inline(always)]
pub(super) fn arrange<S: Simd>(simd: S, inputs: &mut [f32]) {
    for [first, second] in vectors_mut(inputs).as_chunks_mut().0 {
        let (even, odd) = V::load_array(simd, *first).deinterleave(V::load_array(simd, *second));
        (*first, *second) = (even.to_array(), odd.to_array());
    }
}

#[inline(always)]
fn step<S: Simd, W: Weight, const TOKENS: usize>(
    simd: S,
    weights: [&[W; STEP]; TILE_ROWS],
    inputs: [&[f32; STEP]; TOKENS],
    sums: &mut [[V<S>; TILE_ROWS]; TOKENS],
) {
    for half in 0..2 {
        for (row, weights) in weights.into_iter().enumerate() {
            let weights = W::half(simd, weights, half);
            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                sums[row] = weights.mul_add(V::load_array(simd, vectors(inputs)[half]), sums[row]);
            }
        }
    }
}

/// # Safety
/// Each of `rows` must hold `columns` weights, and each of `inputs` as many f32, padded with zeros to a whole step.
#[inline(always)]
unsafe fn tile<S: Simd, W: Weight, const TOKENS: usize>(
    simd: S,
    rows: [usize; TILE_ROWS],
    columns: usize,
    inputs: [usize; TOKENS],
    ahead: Option<usize>,
) -> [[f32; TILE_ROWS]; TOKENS] {
    let (whole, step_bytes) = (columns / STEP, size_of::<[W; STEP]>());
    let mut sums = [[V::splat(simd, 0.0); TILE_ROWS]; TOKENS];
    // SAFETY: as the caller promises.
    unsafe {
        let inputs_at = |index: usize| inputs.map(|row| &slice_at(row + index * size_of::<[f32; STEP]>(), 1)[0]);
        for index in 0..whole {
            // The next tile is fetched in address order, which memory serves faster than four interleaved rows.
            if let Some(ahead) = ahead {
                for line in (0..TILE_ROWS * step_bytes).step_by(64) {
                    prefetch(ahead + index * TILE_ROWS * step_bytes + line);
                }
            }
            step::<S, W, TOKENS>(
                simd,
                rows.map(|row| &slice_at(row + index * step_bytes, 1)[0]),
                inputs_at(index),
                &mut sums,
            );
        }
        if !columns.is_multiple_of(STEP) {
            let mut padded = [[W::zeroed(); STEP]; TILE_ROWS];
            for (padded, row) in padded.iter_mut().zip(rows) {
                padded[..columns % STEP].copy_from_slice(slice_at(row + whole * step_bytes, columns % STEP));
            }
            step(simd, padded.each_ref(), inputs_at(whole), &mut sums);
        }
    }
    let mut totals = [[0.0; TILE_ROWS]; TOKENS];
    for (totals, [a, b, c, d]) in totals.iter_mut().zip(sums) {
        *totals = sum_each(simd, [a, b, c, d, a, b, c, d]).split().0.to_array();
    }
    totals
}

/// Multiplies up to [`ROWS`] rows of one expert, from `first_row` on, by each of `inputs`.
///
/// # Safety
/// `weights` must be a validated matrix of `W` that has the expert, and each input a prepared row.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd, W: Weight>(
    simd: S,
    weights: &RawView,
    expert: usize,
    first_row: usize,
    inputs: &[usize],
    sums: &mut [Sums],
) {
    let (rows, columns) = (weights.shape()[1], weights.shape()[2]);
    for offset in (0..ROWS.min(rows - first_row)).step_by(TILE_ROWS) {
        let row = first_row + offset;
        // Past the last row, the last row again; those sums are never stored.
        let tile_rows = std::array::from_fn(|index| weights.at([expert, (row + index).min(rows - 1)]));
        let mut ahead = Some(weights.at([expert, row + TILE_ROWS]));
        for (inputs, sums) in inputs.chunks(3).zip(sums.chunks_mut(3)) {
            // SAFETY: as the caller promises.
            let totals: &[_] = unsafe {
                match (inputs, ahead.take()) {
                    (&[a], ahead) => &tile::<S, W, 1>(simd, tile_rows, columns, [a], ahead),
                    (&[a, b], ahead) => &tile::<S, W, 2>(simd, tile_rows, columns, [a, b], ahead),
                    (three, ahead) => &tile::<S, W, 3>(simd, tile_rows, columns, [three[0], three[1], three[2]], ahead),
                }
            };
            for (sums, totals) in sums.iter_mut().zip(totals) {
                sums[offset..offset + TILE_ROWS].copy_from_slice(totals);
            }
        }
    }
}
