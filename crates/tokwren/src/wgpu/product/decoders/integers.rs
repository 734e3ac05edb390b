//! Packs GGUF's formats of small integers for `integers.wgsl`. Their codings differ only in the sizes of the planes.

use super::{
    decoder::{Decoder, OCTET, USUAL_OPERANDS},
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

/// The codes of eight columns are one run of bits, which `codes` has the first word of, and `more_codes` the rest.
pub fn planes(coding: Coding) -> [Plane; 4] {
    let code_bytes = VALUES * coding.held_bits() / u8::BITS as usize;
    let terms = if coding.has_mins { 2 } else { 1 };
    let has_factors = coding.group < coding.block;
    [
        Plane { name: "codes", columns: VALUES, entry_bytes: WORD },
        Plane { name: "more_codes", columns: VALUES, entry_bytes: code_bytes - WORD },
        Plane { name: "headers", columns: coding.block, entry_bytes: terms * size_of::<half::f16>() },
        Plane { name: "factors", columns: coding.group, entry_bytes: if has_factors { terms } else { 0 } },
    ]
}

pub fn decoder(coding: Coding, packed: Packed, shape: Shape) -> Result<Decoder> {
    let planes = planes(coding);
    let [_codes, more_codes, headers, factors] = planes;
    let zero = match coding.values {
        Values::Linear { zero } => usize::from(zero),
        Values::Table => 0,
    };
    Ok(Decoder {
        shader: "product/decoders/integers",
        operands: USUAL_OPERANDS,
        constants: vec![
            ("CODE_BITS", coding.held_bits().into()),
            ("ZERO", zero.into()),
            ("HAS_TABLE", (coding.values == Values::Table).into()),
            ("TABLE", Constant::List(&TABLE)),
            ("HAS_MINS", coding.has_mins.into()),
            ("BLOCK", coding.block.into()),
            ("FACTOR_COLUMNS", coding.group.into()),
            ("MORE_CODE_BYTES", more_codes.entry_bytes.into()),
            ("HEADER_BYTES", headers.entry_bytes.into()),
            ("FACTOR_BYTES", factors.entry_bytes.into()),
        ],
        inputs: planes::inputs(&planes, shape, packed.address)?,
        rows_per_index: OCTET,
        fill: planes::fill(shape),
    })
}

pub fn pack(tensor: Tensor, write: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    let coding = tensor.spec.coding;
    let push_row = |expert, row, entries: &mut [Vec<u32>; 4]| {
        let mut block = Block::ZEROS;
        for index in 0..tensor.shape.columns / coding.block {
            tensor.unpack(expert, row, index, &mut block);
            push_block(coding, &block, entries);
        }
    };
    planes::pack(planes(coding), tensor.shape, push_row, write)
}

/// A minimum's part of an entry comes last, so a plane with no room for it drops it.
fn push_block(coding: Coding, block: &Block, [codes, more_codes, headers, factors]: &mut [Vec<u32>; 4]) {
    let (eights, _) = block.codes[..coding.block].as_chunks::<VALUES>();
    for eight in eights {
        let bits = eight.iter().rfold(0, |later, &code| later << coding.held_bits() | u64::from(code));
        codes.push(bits as u32);
        more_codes.push((bits >> u32::BITS) as u32);
    }
    headers.push(u32::from(block.header.scale.to_bits()) | u32::from(block.header.min.to_bits()) << u16::BITS);
    for group in 0..coding.block / coding.group {
        factors.push(u32::from_le_bytes([block.factors[group] as u8, block.min_factors[group], 0, 0]));
    }
}
