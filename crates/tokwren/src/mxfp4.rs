//! The MXFP4 weight format, as checkpoints hold it.
//!
//! A block is 32 weights along the input axis: 16 bytes and one scale byte `e`. Byte `j` holds weight `2j` in its low
//! nibble and `2j + 1` in its high one. A nibble is a sign (bit 3) and one of 0, 0.5, 1, 1.5, 2, 3, 4, 6, and the
//! weight is that times 2^(e − 127).

use rayon::prelude::*;

use crate::{
    Cpu, DType, Error, Result, View,
    cpu::simd::{Level, vectorize},
    error::require,
    ops::check::Check,
};

/// Weights per block.
pub const BLOCK: usize = 32;
pub(crate) const BLOCK_BYTES: usize = BLOCK / 2;
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// 2^(e − 127), which is subnormal when `e` is zero.
fn scale(e: u8) -> f32 {
    f32::from_bits((u32::from(e) << 23).max(1 << 22))
}

fn decode(block: &[u8], e: u8) -> impl Iterator<Item = f32> {
    let weight = move |code: u8| MAGNITUDES[usize::from(code & 7)] * if code < 8 { scale(e) } else { -scale(e) };
    block.iter().flat_map(move |byte| [weight(byte & 15), weight(byte >> 4)])
}

/// The scale byte of a block, or `None` if a weight is not finite.
#[inline(always)]
fn encode(weights: &[f32; BLOCK], block: &mut [u8]) -> Option<u8> {
    let exponent = weights.iter().map(|w| w.abs().to_bits()).max()? >> 23;
    let e = exponent.saturating_sub(2).min(252) as u8;
    let inverse = scale(254 - e);
    let mut codes = [0u32; BLOCK];
    for (code, weight) in codes.iter_mut().zip(weights) {
        let x = weight.abs() * inverse;
        // The midpoints between magnitudes; a tie goes to the even code.
        let passed = [x > 0.25, x >= 0.75, x > 1.25, x >= 1.75, x > 2.5, x >= 3.5, x > 5.0];
        *code = passed.iter().map(|&passed| u32::from(passed)).sum::<u32>() | (weight.to_bits() >> 31 << 3);
    }
    for (byte, pair) in block.iter_mut().zip(codes.chunks_exact(2)) {
        *byte = (pair[0] | pair[1] << 4) as u8;
    }
    (exponent < 255).then_some(e)
}

/// Quantises contiguous f32, f16 or bf16 `weights`, whose last axis is a multiple of 32, into blocks and scales.
///
/// It follows the OCP MX rule: `e` = clamp(⌊log₂ max|w|⌋ + 125, 0, 252), round to nearest even, saturate. A weight that
/// is not finite is an error.
pub fn quantize(weights: View<Cpu>) -> Result<(Vec<u8>, Vec<u8>)> {
    const OP: &str = "quantize";
    const BLOCKS_PER_TASK: usize = 1024;
    let (raw, level) = (weights.raw, Level::choose()?);
    Check(OP).dtype("weights", &raw, DType::FLOATS)?;
    require!(OP, raw.is_contiguous(), "weights must be contiguous, but are {weights:?}");
    let inputs = raw.shape().last().copied().unwrap_or(1);
    require!(OP, inputs.is_multiple_of(BLOCK), "weights have rows of {inputs}, which is not a multiple of {BLOCK}");

    let (mut blocks, mut scales) = (vec![0; raw.len() / 2], vec![0; raw.len() / BLOCK]);
    let tasks = blocks.par_chunks_mut(BLOCKS_PER_TASK * BLOCK_BYTES).zip(scales.par_chunks_mut(BLOCKS_PER_TASK));
    let failed = tasks.enumerate().find_map_first(|(task, (blocks, scales))| {
        vectorize!(level, simd => {
            let mut values = [0.0; BLOCK];
            for (i, (block, e)) in blocks.chunks_exact_mut(BLOCK_BYTES).zip(scales).enumerate() {
                let first = (task * BLOCKS_PER_TASK + i) * BLOCK;
                // SAFETY: the view is contiguous and borrowed, and the block lies within it.
                unsafe { raw.values([]).skip(first).load(simd, &mut values) };
                let Some(scale) = encode(&values, block) else { return Some(first) };
                *e = scale;
            }
            None
        })
    });
    match failed {
        None => Ok((blocks, scales)),
        Some(first) => {
            let message = format!("row {}, block {} of weights is not finite", first / inputs, first % inputs / BLOCK);
            Err(Error::Invalid { op: OP, message })
        }
    }
}

/// The weights that `blocks` and `scales` stand for. A scale of 255 gives no finite weights.
pub fn dequantize(blocks: &[u8], scales: &[u8]) -> Result<Vec<f32>> {
    let (have, want) = (blocks.len(), scales.len() * BLOCK_BYTES);
    require!("dequantize", have == want, "blocks has {have} bytes, but {} scales need {want}", scales.len());
    Ok(blocks.chunks_exact(BLOCK_BYTES).zip(scales).flat_map(|(block, &e)| decode(block, e)).collect())
}

/// Checked MXFP4 tensors of shape `[experts, rows, columns]`, for a back end to pack.
pub(crate) use tensors::Tensors;

mod tensors {
    use super::*;

    #[derive(Clone, Copy)]
    pub struct Tensors<'a> {
        pub(crate) shape: [usize; 3],
        pub(crate) largest_scale: u8,
        blocks: &'a [u8],
        scales: &'a [u8],
    }

    impl<'a> Tensors<'a> {
        pub(crate) fn new(op: &'static str, shape: [usize; 3], blocks: &'a [u8], scales: &'a [u8]) -> Result<Self> {
            let [experts, rows, columns] = shape;
            require!(op, columns.is_multiple_of(BLOCK), "rows of {columns} weights are not a multiple of {BLOCK}");
            let (per_row, count) = (columns / BLOCK, experts * rows * columns / BLOCK);
            for (name, have, want) in [("blocks", blocks.len(), count * BLOCK_BYTES), ("scales", scales.len(), count)] {
                require!(op, have == want, "{name} has {have} bytes, but shape {shape:?} needs {want}");
            }
            let largest_scale = scales.iter().copied().max().unwrap_or(0);
            if largest_scale > 252 {
                for (i, (block, &e)) in blocks.chunks_exact(BLOCK_BYTES).zip(scales).enumerate() {
                    let (expert, row, index) = (i / per_row / rows, i / per_row % rows, i % per_row);
                    let fault = if e == 255 { "is NaN" } else { "makes a weight overflow f32" };
                    let finite = e <= 252 || decode(block, e).all(f32::is_finite);
                    require!(op, finite, "scale {e} of expert {expert}, row {row}, block {index} {fault}");
                }
            }
            Ok(Self { shape, largest_scale, blocks, scales })
        }

        /// A block and its scale. Past the last row or column it is all zeros, which is how layouts are padded.
        #[inline]
        pub(crate) fn block(&self, expert: usize, row: usize, index: usize) -> (&'a [u8; BLOCK_BYTES], u8) {
            let (rows, per_row) = (self.shape[1], self.shape[2] / BLOCK);
            if row >= rows || index >= per_row {
                return (&[0; BLOCK_BYTES], 0);
            }
            let i = (expert * rows + row) * per_row + index;
            (&self.blocks.as_chunks().0[i], self.scales[i])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(leading: &[f32]) -> (Vec<f32>, u8) {
        let mut weights = [0.0; BLOCK];
        weights[..leading.len()].copy_from_slice(leading);
        let (blocks, scales) = quantize(View::from_slice(&weights, &[BLOCK]).unwrap()).unwrap();
        (dequantize(&blocks, &scales).unwrap()[..leading.len()].to_vec(), scales[0])
    }

    #[test]
    fn ties_round_to_even_and_large_weights_saturate() {
        let (weights, e) = round_trip(&[0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5.0, 5.01, -7.9]);
        assert_eq!((weights, e), (vec![0.0, 1.0, 1.0, -2.0, 2.0, 4.0, 4.0, 6.0, -6.0], 127));
    }

    #[test]
    fn scales_stop_at_both_ends() {
        assert_eq!(round_trip(&[0.0]), (vec![0.0], 0));
        assert_eq!(round_trip(&[f32::MIN_POSITIVE]), (vec![f32::MIN_POSITIVE], 0));
        assert_eq!(round_trip(&[f32::MAX]), (vec![6.0 * 2f32.powi(125)], 252));
    }

    #[test]
    fn the_low_nibble_comes_first() {
        assert_eq!(dequantize(&[0xf1; 16], &[128]).unwrap()[..2], [1.0, -12.0]);
    }

    #[test]
    fn a_weight_that_is_not_finite_is_located() {
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let mut weights = [1.0; 128];
            weights[100] = bad;
            let error = quantize(View::from_slice(&weights, &[2, 64]).unwrap()).unwrap_err();
            assert_eq!(error.to_string(), "quantize: row 1, block 1 of weights is not finite");
        }
    }
}
