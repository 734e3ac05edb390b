//! MXFP4 weights: their packed layout, and products in 16-bit integers.
//!
//! A panel is 8 rows, one to each 32-bit lane, so sums never cross lanes. A byte shuffle turns nibbles into integers,
//! and a pairwise multiply-add meets them with activations that are scaled to 15 bits, block by block.

use fearless_simd::{i8x32, i16x16, i32x8, u8x32, u16x16, u32x8};
use rayon::prelude::*;

use super::{
    convert::slice_at,
    product::{ROWS, Sums},
    simd::*,
};
use crate::{
    mxfp4::{BLOCK, Tensors},
    weights::Matrix,
};

/// One block of each row of a panel.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct PanelBlock {
    /// Eight weights of each row, four times over, with their nibbles as the checkpoint has them.
    codes: [[[u8; 4]; LANES]; 4],
    scales: [u8; LANES],
}

/// One block of activations.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct InputBlock {
    /// Of each eight values, the pairs (0, 4), (2, 6), (1, 5) and (3, 7): the order in which nibbles come apart.
    pairs: [[i32; 4]; 4],
    /// What a sum of products with this block is multiplied by.
    factor: f32,
}

/// Twice the value of each code. It lands in the high byte of its 16 bits, so a product is 512 times too large.
const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// The largest activation, such that a block's sum stays within an i32.
const LARGEST: f32 = 16383.0;
const PREFETCH_BYTES: usize = 2048;

pub(super) fn bytes([experts, rows, columns]: [usize; 3]) -> usize {
    experts * rows.div_ceil(LANES) * (columns / BLOCK) * size_of::<PanelBlock>()
}

pub(super) fn pack(tensors: Tensors, packed: &mut [u8]) {
    let (panels, blocks) = (tensors.shape[1].div_ceil(LANES), tensors.shape[2] / BLOCK);
    bytemuck::cast_slice_mut::<_, PanelBlock>(packed).par_chunks_mut(blocks).enumerate().for_each(|(panel, packed)| {
        for lane in 0..LANES {
            for (index, packed) in packed.iter_mut().enumerate() {
                let (codes, scale) = tensors.block(panel / panels, panel % panels * LANES + lane, index);
                packed.scales[lane] = scale;
                for (packed, codes) in packed.codes.iter_mut().zip(codes.as_chunks().0) {
                    packed[lane] = *codes;
                }
            }
        }
    });
}

impl InputBlock {
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, values: &[f32; BLOCK]) -> Self {
        // As integers, NaN is larger than any number, so it reaches the factor.
        let largest = f32::from_bits(values.iter().fold(1, |most, value| value.abs().to_bits().max(most)));
        let mut pairs = [[0; 4]; 4];
        for (pairs, &lanes) in pairs.iter_mut().zip(vectors(values)) {
            let (low, high) =
                (V::load_array(simd, lanes) / largest * LARGEST).round_ties_even().to_int::<i32x8<S>>().split();
            let [a, b, c, d] = ((low & 0xffff) | (high << 16)).to_array();
            *pairs = [a, c, b, d];
        }
        Self { pairs, factor: largest / (LARGEST * 512.0) }
    }
}

#[inline(always)]
fn panel<S: Simd, const TOKENS: usize>(
    simd: S,
    weights: &[PanelBlock],
    inputs: [&[InputBlock]; TOKENS],
) -> [V<S>; TOKENS] {
    let table = i8x32::from_fn(simd, |lane| DOUBLED[lane % 16]);
    let mut totals = [V::splat(simd, 0.0); TOKENS];
    for (index, block) in weights.iter().enumerate() {
        for line in [0, 64, 128] {
            prefetch(std::ptr::from_ref(block).addr() + PREFETCH_BYTES + line);
        }
        let mut sums = [i32x8::splat(simd, 0); TOKENS];
        for (eighth, codes) in block.codes.iter().enumerate() {
            let codes = u16x16::load_array(simd, bytemuck::cast(*codes));
            for (nibble, codes) in [codes, codes >> 4].into_iter().enumerate() {
                let bytes: i16x16<S> =
                    table.swizzle_dyn_within_blocks((codes & 0x0f0f).bitcast::<u8x32<S>>()).bitcast();
                for (byte, doubled) in [bytes << 8, bytes & -256].into_iter().enumerate() {
                    for (sum, inputs) in sums.iter_mut().zip(inputs) {
                        let pair = i32x8::splat(simd, inputs[index].pairs[eighth][2 * nibble + byte]);
                        *sum += doubled.pairwise_dot_product(pair.bitcast::<i16x16<S>>());
                    }
                }
            }
        }
        // A scale byte of zero is the one subnormal power of two.
        let scales: V<S> = (u32x8::from_fn(simd, |lane| block.scales[lane].into()) << 23).max(1 << 22).bitcast();
        for ((total, sum), inputs) in totals.iter_mut().zip(sums).zip(inputs) {
            *total = (sum.to_float::<V<S>>() * inputs[index].factor).mul_add(scales, *total);
        }
    }
    totals
}

/// Multiplies up to [`ROWS`] rows of one expert, from `first_row` on, by each of `inputs`.
///
/// # Safety
/// `address` must hold the packed `matrix`, which has the expert, and each input must be a prepared row.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd>(
    simd: S,
    (address, matrix): (usize, &Matrix),
    expert: usize,
    first_row: usize,
    inputs: &[usize],
    sums: &mut [Sums],
) {
    let (panels, blocks) = (matrix.rows.div_ceil(LANES), matrix.columns / BLOCK);
    // SAFETY: as the caller promises.
    let (all, row) = unsafe { (slice_at(address, matrix.experts * panels * blocks), |input| slice_at(input, blocks)) };
    let own = all[(expert * panels + first_row / LANES) * blocks..(expert + 1) * panels * blocks].chunks_exact(blocks);
    for (index, weights) in own.take(ROWS / LANES).enumerate() {
        let mut token = 0;
        while token < inputs.len() {
            let totals: &[V<S>] = match inputs[token..] {
                [a, b, c, d, ..] => &panel(simd, weights, [row(a), row(b), row(c), row(d)]),
                [a, b, ..] => &panel(simd, weights, [row(a), row(b)]),
                _ => &panel(simd, weights, [row(inputs[token])]),
            };
            for total in totals {
                total.store_array(&mut vectors_mut(&mut sums[token])[index]);
                token += 1;
            }
        }
    }
}
