//! Packs GGUF's formats of small integers for `integers.wgsl`. Their codings differ only in the sizes of the planes.

use super::{
    decoder::Decoder,
    planes::{self, Plane},
};
use crate::{
    Result,
    formats::{
        Shape,
        integers::{Block, Coding, TABLE, Tensor, Values},
    },
    weights::Packed,
    wgpu::runtime::{Constant, VALUES, WORD},
};

/// The order of the codes in a word, if they are in pairs.
const PAIRED_COLUMNS: [usize; VALUES] = [0, 2, 4, 6, 1, 3, 5, 7];

/// The codes of eight columns are one run of bits, which `codes` has the first word of, and `more_codes` the rest.
pub fn planes(coding: Coding) -> [Plane; 5] {
    let code_bytes = VALUES * coding.held_bits() / u8::BITS as usize;
    let terms = if coding.has_mins { 2 } else { 1 };
    let has_factors = coding.group < coding.block;
    [
        Plane { name: "codes", columns: VALUES, entry_bytes: WORD },
        Plane { name: "more_codes", columns: VALUES, entry_bytes: code_bytes - WORD },
        Plane { name: "headers", columns: coding.block, entry_bytes: terms * size_of::<half::f16>() },
        Plane { name: "factors", columns: coding.group, entry_bytes: if has_factors { terms } else { 0 } },
        planes::EXPONENTS,
    ]
}

/// Whether two codes at a time can be made f16s, with nothing to subtract.
fn is_in_pairs(coding: Coding) -> bool {
    coding.held_bits() == 4 && coding.values == Values::Linear { zero: 0 }
}

pub fn decoder(coding: Coding, packed: Packed, shape: Shape) -> Result<Decoder> {
    let planes = planes(coding);
    let [_codes, more_codes, headers, factors, _exponents] = planes;
    let zero = match coding.values {
        Values::Linear { zero } => usize::from(zero),
        Values::Table => 0,
    };
    Ok(Decoder {
        constants: vec![
            ("CODE_BITS", coding.held_bits().into()),
            ("ZERO", zero.into()),
            ("IN_PAIRS", is_in_pairs(coding).into()),
            ("HAS_TABLE", (coding.values == Values::Table).into()),
            ("TABLE", Constant::List(&TABLE)),
            ("HAS_MINS", coding.has_mins.into()),
            ("BLOCK", coding.block.into()),
            ("FACTOR_COLUMNS", coding.group.into()),
            ("MORE_CODE_BYTES", more_codes.entry_bytes.into()),
            ("HEADER_BYTES", headers.entry_bytes.into()),
            ("FACTOR_BYTES", factors.entry_bytes.into()),
        ],
        ..planes::decoder("product/decoders/integers", &planes, shape, packed.address)?
    })
}

pub fn pack(tensor: Tensor, write: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    let coding = tensor.spec.coding;
    let push_row = |expert, row, [entries @ .., exponents]: &mut [Vec<u32>; 5]| {
        let mut largest = 0.0;
        let mut block = Block::ZEROS;
        for index in 0..tensor.shape.columns / coding.block {
            tensor.unpack(expert, row, index, &mut block);
            push_block(coding, &block, entries);
            largest = f32::max(largest, block.largest_weight(coding));
        }
        exponents.push(planes::exponent_entry(largest));
    };
    planes::pack(planes(coding), tensor.shape, push_row, write)
}

/// A minimum's part of an entry comes last, so a plane with no room for it drops it.
fn push_block(coding: Coding, block: &Block, [codes, more_codes, headers, factors]: &mut [Vec<u32>; 4]) {
    let (eights, _) = block.codes[..coding.block].as_chunks::<VALUES>();
    for &eight in eights {
        let eight = if is_in_pairs(coding) { PAIRED_COLUMNS.map(|column| eight[column]) } else { eight };
        let bits = eight.iter().rfold(0, |later, &code| later << coding.held_bits() | u64::from(code));
        codes.push(bits as u32);
        more_codes.push((bits >> u32::BITS) as u32);
    }
    headers.push(u32::from(block.header.scale.to_bits()) | u32::from(block.header.min.to_bits()) << u16::BITS);
    for group in 0..coding.block / coding.group {
        factors.push(u32::from_le_bytes([block.factors[group] as u8, block.min_factors[group], 0, 0]));
    }
}
