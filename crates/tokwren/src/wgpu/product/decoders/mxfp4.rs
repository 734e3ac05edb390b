//! Packs MXFP4 weights for `mxfp4.wgsl`, so that three loads give a thread eight columns of an octet of rows.

use super::{
    decoder::{Decoder, USUAL_OPERANDS},
    planes::{self, Plane},
};
use crate::{
    Result,
    formats::{
        Shape,
        mxfp4::{BLOCK, Tensors, are_zeros},
    },
    weights::Packed,
    wgpu::runtime::{VALUES, WORD},
};

/// The shader has a slower way for scale bytes above this.
const HIGHEST_USUAL_SCALE: u8 = 240;
/// A code in an f16 is too small by two to this power. Without high scales, the stored ones make up for that.
const SHORTFALL_BITS: u32 = 14;

/// For each pair of columns, how far below their places in two f16s its magnitudes lie in a word, and its signs.
const MAGNITUDE_SHIFTS: [u32; 4] = [0, 3, 6, 9];
const SIGN_SHIFTS: [u32; 4] = [0, 3, 1, 2];

pub const PLANES: [Plane; 2] = [
    Plane { name: "codes", columns: VALUES, entry_bytes: WORD },
    Plane { name: "scales", columns: BLOCK, entry_bytes: 1 },
];

fn is_high(scale: u8) -> bool {
    scale > HIGHEST_USUAL_SCALE
}

pub fn decoder(packed: Packed, shape: Shape) -> Result<Decoder> {
    let has_high_scales = is_high(packed.largest_scale);
    Ok(Decoder {
        operands: if has_high_scales { USUAL_OPERANDS } else { "product/decoders/mxfp4_operands" },
        constants: vec![("HAS_HIGH_SCALES", has_high_scales.into())],
        ..planes::decoder("product/decoders/mxfp4", &PLANES, shape, packed.address)?
    })
}

pub fn pack(tensors: Tensors, write: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    let bias = if is_high(tensors.largest_scale) { 0 } else { SHORTFALL_BITS };
    let push_row = |expert, row, [codes, scales]: &mut [Vec<u32>; 2]| {
        for block in 0..tensors.shape.columns / BLOCK {
            let (block_codes, scale) = tensors.block(expert, row, block);
            let (words, _) = block_codes.as_chunks::<WORD>();
            codes.extend(words.iter().copied().map(scattered));
            // Zeros may come with any scale, and on matrices a row's largest must be that of its largest weights.
            let scale = if are_zeros(&block_codes) { 0 } else { scale };
            scales.push(u32::from(scale) + bias);
        }
    };
    planes::pack(PLANES, tensors.shape, push_row, write)
}

/// Moves the bits of four pairs of codes to where a shift or two and a mask make each pair two f16s.
fn scattered(pairs: [u8; WORD]) -> u32 {
    const MAGNITUDES: u32 = 0x0007_0007;
    const SIGNS: u32 = 0x0008_0008;
    /// From a code's bits to those of an f16.
    const TO_MAGNITUDE: u32 = 9;
    const TO_SIGN: u32 = 12;
    let mut word = 0;
    for (index, pair) in pairs.into_iter().enumerate() {
        let halves = u32::from(pair & 0xf) | u32::from(pair >> 4) << u16::BITS;
        word |= (halves & MAGNITUDES) << (TO_MAGNITUDE - MAGNITUDE_SHIFTS[index]);
        word |= (halves & SIGNS) << (TO_SIGN - SIGN_SHIFTS[index]);
    }
    word
}
