//! Packs FP8 weights for `fp8.wgsl`.

use super::{
    decoder::Decoder,
    planes::{self, Plane},
};
use crate::{
    Result,
    formats::{
        Shape,
        fp8::{BLOCK, Tensor, largest_value},
    },
    weights::Packed,
    wgpu::runtime::{VALUES, WORD, pieces},
};

pub const PLANES: [Plane; 4] = [
    Plane { name: "codes", columns: VALUES, entry_bytes: WORD },
    Plane { name: "more_codes", columns: VALUES, entry_bytes: WORD },
    Plane { name: "scales", columns: BLOCK, entry_bytes: size_of::<f32>() },
    planes::EXPONENTS,
];

pub fn decoder(packed: Packed, shape: Shape) -> Result<Decoder> {
    Ok(Decoder {
        constants: vec![("BLOCK", BLOCK.into())],
        ..planes::decoder("product/decoders/fp8", &PLANES, shape, packed.address)?
    })
}

pub fn pack(tensor: Tensor, write: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    let columns = tensor.shape.columns;
    let push_row = |expert, row, [codes, more_codes, scales, exponents]: &mut [Vec<u32>; 4]| {
        let mut largest = 0.0;
        for (index, in_block) in pieces(columns, BLOCK).enumerate() {
            let (block_codes, scale) = tensor.block(expert, row, index);
            let (eights, _) = block_codes[..in_block.len()].as_chunks::<VALUES>();
            for &eight in eights {
                let bits = u64::from_le_bytes(eight);
                codes.push(bits as u32);
                more_codes.push((bits >> u32::BITS) as u32);
            }
            scales.push(scale.to_bits());
            largest = f32::max(largest, largest_value(&block_codes[..in_block.len()]) * scale.abs());
        }
        exponents.push(planes::exponent_entry(largest));
    };
    planes::pack(PLANES, tensor.shape, push_row, write)
}
