//! MXFP4: a block's size, decoding and encoding. [`crate::mxfp4`] describes the format as safetensors files hold it.
//! GGUF has the same codes and scales in [another order](GgufBlock).

use std::sync::atomic::{AtomicBool, Ordering};

use super::rows::{Fault, Rows, Shape};
use crate::{Error, Result, error::require};

/// Weights per block.
pub const BLOCK: usize = 32;
pub(crate) const CODE_BYTES: usize = BLOCK / 2;
/// With the scale.
pub(crate) const BLOCK_BYTES: usize = CODE_BYTES + 1;

/// By a code's low three bits.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const SIGN_BIT: u8 = 8;

/// The exponent of the largest magnitude: 6 is 1.5 × 2².
const LARGEST_EXPONENT: u32 = 2;
/// The largest scale byte under which every code is a finite f32.
const LARGEST_SAFE_SCALE: u8 = 252;
const NAN_SCALE: u8 = 255;
/// Weights under a lower scale are tiny: below 10⁻³², which no model's are.
pub(crate) const LEAST_USUAL_SCALE: u8 = 16;

const F32_MANTISSA_BITS: u32 = 23;
const F32_EXPONENT_BIAS: u8 = 127;

/// 2^(scale − 127).
fn power_of_two(scale: u8) -> f32 {
    const SUBNORMAL: u32 = 1 << (F32_MANTISSA_BITS - 1);
    f32::from_bits(if scale == 0 { SUBNORMAL } else { u32::from(scale) << F32_MANTISSA_BITS })
}

pub(crate) fn decode(codes: &[u8; CODE_BYTES], scale: u8) -> impl Iterator<Item = f32> {
    let weight = move |code: u8| {
        let magnitude = MAGNITUDES[usize::from(code & !SIGN_BIT)] * power_of_two(scale);
        if code & SIGN_BIT == 0 { magnitude } else { -magnitude }
    };
    codes.iter().flat_map(move |byte| [weight(byte & 0xf), weight(byte >> 4)])
}

/// The code that is nearest to a weight which has been divided by its scale.
#[inline(always)]
fn nearest_code(weight: f32) -> u32 {
    let x = weight.abs();
    // The midpoints between magnitudes. A tie goes to the even code.
    let passed = [x > 0.25, x >= 0.75, x > 1.25, x >= 1.75, x > 2.5, x >= 3.5, x > 5.0];
    let magnitude: u32 = passed.iter().map(|&passed| u32::from(passed)).sum();
    let sign = if weight.is_sign_negative() { SIGN_BIT } else { 0 };
    magnitude | u32::from(sign)
}

/// A block's codes and its scale byte, or `None` if a weight is not finite.
#[inline(always)]
pub(crate) fn encode(weights: &[f32; BLOCK]) -> Option<([u8; CODE_BYTES], u8)> {
    let largest_bits = weights.iter().map(|weight| weight.abs().to_bits()).max()?;
    if !f32::from_bits(largest_bits).is_finite() {
        return None;
    }
    let scale = (largest_bits >> F32_MANTISSA_BITS).saturating_sub(LARGEST_EXPONENT) as u8;
    let inverse = power_of_two(2 * F32_EXPONENT_BIAS - scale);
    let mut nibbles = [0; BLOCK];
    for (nibble, weight) in nibbles.iter_mut().zip(weights) {
        *nibble = nearest_code(weight * inverse);
    }
    let mut codes = [0; CODE_BYTES];
    for (byte, [low, high]) in codes.iter_mut().zip(nibbles.as_chunks().0) {
        *byte = (low | high << 4) as u8;
    }
    Some((codes, scale))
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct GgufBlock {
    scale: u8,
    /// Byte `j` holds weight `j` in its low nibble, and weight `j + 16` in its high one.
    codes: [u8; CODE_BYTES],
}

impl GgufBlock {
    /// Its codes in the usual order.
    #[inline]
    fn codes(&self) -> [u8; CODE_BYTES] {
        let mut codes = [0; CODE_BYTES];
        for (index, [even, odd]) in self.codes.as_chunks().0.iter().enumerate() {
            codes[index] = even & 0xf | odd << 4;
            codes[index + CODE_BYTES / 2] = even >> 4 | odd & 0xf0;
        }
        codes
    }
}

pub(super) fn decode_gguf(block: &[u8], weights: &mut [f32]) {
    let block: &GgufBlock = bytemuck::from_bytes(block);
    for (weight, value) in weights.iter_mut().zip(decode(&block.codes(), block.scale)) {
        *weight = value;
    }
}

#[inline(always)]
pub(crate) fn encode_gguf(weights: &[f32; BLOCK], block: &mut [u8]) -> Option<()> {
    let in_gguf_order = std::array::from_fn(|index| weights[index / 2 + index % 2 * (BLOCK / 2)]);
    let (codes, scale) = encode(&in_gguf_order)?;
    *bytemuck::from_bytes_mut(block) = GgufBlock { scale, codes };
    Some(())
}

/// The scale, if every weight under it is finite. The order of the codes does not matter.
#[inline]
fn checked_scale(codes: &[u8; CODE_BYTES], scale: u8) -> Result<u8, Fault> {
    if scale <= LARGEST_SAFE_SCALE || decode(codes, scale).all(f32::is_finite) {
        return Ok(scale);
    }
    Err(if scale == NAN_SCALE { "is NaN" } else { "makes a weight overflow f32" })
}

/// A block of zeros is not tiny, though quantising gives it the least scale.
#[inline]
fn is_tiny(codes: &[u8; CODE_BYTES], scale: u8) -> bool {
    scale < LEAST_USUAL_SCALE && !are_zeros(codes)
}

#[inline]
pub(crate) fn are_zeros(codes: &[u8; CODE_BYTES]) -> bool {
    const SIGN_BITS: u8 = SIGN_BIT << 4 | SIGN_BIT;
    codes.iter().all(|byte| byte & !SIGN_BITS == 0)
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Apart { codes: &'a [[u8; CODE_BYTES]], scales: &'a [u8] },
    Gguf(Rows<'a>),
}

/// MXFP4 weights that are all finite.
#[derive(Clone, Copy)]
pub struct Tensors<'a> {
    pub(crate) shape: Shape,
    pub(crate) largest_scale: u8,
    pub(crate) has_tiny_weights: bool,
    source: Source<'a>,
}

impl<'a> Tensors<'a> {
    /// From the two tensors of a safetensors file. `shape` must have whole blocks in a row.
    pub(crate) fn new(op: &'static str, shape: Shape, blocks: &'a [u8], scales: &'a [u8]) -> Result<Self> {
        let per_row = shape.columns / BLOCK;
        let count = shape.experts * shape.rows * per_row;
        for (name, have, want) in [("blocks", blocks.len(), count * CODE_BYTES), ("scales", scales.len(), count)] {
            require!(op, have == want, "{name} has {have} bytes, but shape {:?} needs {want}", shape.to_array());
        }
        let codes = blocks.as_chunks().0;
        let largest_scale = scales.iter().copied().max().unwrap_or(0);
        if largest_scale > LARGEST_SAFE_SCALE {
            for (index, (codes, &scale)) in codes.iter().zip(scales).enumerate() {
                checked_scale(codes, scale).map_err(|fault| {
                    let expert = index / per_row / shape.rows;
                    let row = index / per_row % shape.rows;
                    let message =
                        format!("scale {scale} of expert {expert}, row {row}, block {} {fault}", index % per_row);
                    Error::Invalid { op, message }
                })?;
            }
        }
        let least_scale = scales.iter().copied().min().unwrap_or(0);
        let has_tiny_weights =
            least_scale < LEAST_USUAL_SCALE && codes.iter().zip(scales).any(|(codes, &scale)| is_tiny(codes, scale));
        Ok(Self { shape, largest_scale, has_tiny_weights, source: Source::Apart { codes, scales } })
    }

    pub(super) fn from_gguf(op: &'static str, rows: Rows<'a>) -> Result<Self> {
        let has_tiny_weights = AtomicBool::new(false);
        let largest_scale = rows.largest(op, |block| {
            let block: &GgufBlock = bytemuck::from_bytes(block);
            if is_tiny(&block.codes, block.scale) {
                has_tiny_weights.store(true, Ordering::Relaxed);
            }
            checked_scale(&block.codes, block.scale)
        })?;
        let has_tiny_weights = has_tiny_weights.into_inner();
        Ok(Self { shape: rows.shape, largest_scale, has_tiny_weights, source: Source::Gguf(rows) })
    }

    /// A block's codes and its scale. Past the last row or column it is all zeros, which is how layouts are padded.
    #[inline]
    pub(crate) fn block(&self, expert: usize, row: usize, index: usize) -> ([u8; CODE_BYTES], u8) {
        const ZEROS: ([u8; CODE_BYTES], u8) = ([0; CODE_BYTES], 0);
        let per_row = self.shape.columns / BLOCK;
        match self.source {
            Source::Apart { .. } if row >= self.shape.rows || index >= per_row => ZEROS,
            Source::Apart { codes, scales } => {
                let place = (expert * self.shape.rows + row) * per_row + index;
                (codes[place], scales[place])
            }
            Source::Gguf(rows) => {
                let Some(block) = rows.block(expert, row, index) else { return ZEROS };
                let block: &GgufBlock = bytemuck::from_bytes(block);
                (block.codes(), block.scale)
            }
        }
    }
}
