//! FP8: E4M3 values, with an f32 scale for every 128 of a row.

use super::rows::{Rows, Shape, exponent};
use crate::Result;

pub(crate) const BLOCK: usize = 128;
pub(crate) const BLOCK_BYTES: usize = size_of::<Stored>();
pub(crate) const COLUMN_MULTIPLE: usize = 32;

const LARGEST_VALUE: f32 = 448.0;
pub(super) const SIGN_BIT: u8 = 0x80;
/// With either sign. E4M3 has no infinities.
pub(super) const NAN: u8 = 0x7f;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Stored {
    pub scale: [u8; 4],
    pub codes: [u8; BLOCK],
}

pub(crate) fn value(code: u8) -> f32 {
    /// Brings the code's exponent and mantissa to the low end of an f32's exponent and the high end of its mantissa.
    const SHIFT: u32 = 20;
    /// 2¹²⁰, the difference between the two biases.
    const REBIAS: f32 = f32::from_bits((127 + 120) << 23);
    let bits = code & !SIGN_BIT;
    let magnitude = if bits == NAN { f32::NAN } else { f32::from_bits(u32::from(bits) << SHIFT) * REBIAS };
    if code & SIGN_BIT == 0 { magnitude } else { -magnitude }
}

/// The largest magnitude that any of the codes stands for.
#[cfg(feature = "wgpu")]
pub(crate) fn largest_value(codes: &[u8]) -> f32 {
    value(codes.iter().map(|code| code & !SIGN_BIT).max().unwrap_or(0))
}

pub(super) fn decode(block: &[u8], weights: &mut [f32]) {
    let block: &Stored = bytemuck::from_bytes(block);
    for (weight, &code) in weights.iter_mut().zip(&block.codes) {
        *weight = value(code) * f32::from_le_bytes(block.scale);
    }
}

/// FP8 weights with no NaN among them, and no scale under which a value could overflow.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub(crate) shape: Shape,
    pub(super) largest_scale: u8,
    rows: Rows<'a>,
}

impl<'a> Tensor<'a> {
    pub(super) fn new(op: &'static str, rows: Rows<'a>) -> Result<Self> {
        let largest_scale = rows.largest(op, |block| {
            let block: &Stored = bytemuck::from_bytes(block);
            let scale = f32::from_le_bytes(block.scale);
            if !(scale * LARGEST_VALUE).is_finite() {
                return Err("has a scale that is not finite, or could make a weight overflow f32");
            }
            if block.codes.iter().map(|code| code & !SIGN_BIT).max() == Some(NAN) {
                return Err("holds NaN");
            }
            Ok(exponent(scale))
        })?;
        Ok(Self { shape: rows.shape, largest_scale, rows })
    }

    /// A block's codes and its scale. Past the last row or block it is all zeros, which is how layouts are padded. A
    /// block's codes past the last column are finite, and otherwise anything.
    #[inline]
    pub(crate) fn block(&self, expert: usize, row: usize, index: usize) -> (&'a [u8; BLOCK], f32) {
        let Some(block) = self.rows.block(expert, row, index) else { return (&[0; BLOCK], 0.0) };
        let block: &Stored = bytemuck::from_bytes(block);
        (&block.codes, f32::from_le_bytes(block.scale))
    }
}
