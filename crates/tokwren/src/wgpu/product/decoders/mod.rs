//! The decoders, one for each way in which weights are stored. The product kernels are written over them.
//!
//! A decoder is two files. Its `.wgsl` fetches and decodes weights, as `decoder.wgsl` lays down. Its `.rs` packs them,
//! and describes them as a [`Decoder`]. The matches below are the only places that choose among them.

mod decoder;
mod fp8;
mod integers;
mod mxfp4;
mod plain;
mod planes;

pub use self::decoder::{Decoder, OCTET, RowSizes};
use crate::{
    Result,
    formats::{self, Blocks, Format, Shape},
    weights::{Packed, Storage},
};

pub fn decoder(storage: Storage, shape: Shape) -> Result<Decoder> {
    match storage {
        Storage::Plain(weights) => Ok(plain::decoder(weights)),
        Storage::Packed(packed) => packed_decoder(packed, shape),
    }
}

fn packed_decoder(packed: Packed, shape: Shape) -> Result<Decoder> {
    match packed.format.decoder() {
        formats::Decoder::Mxfp4 => mxfp4::decoder(packed, shape),
        formats::Decoder::Integers(spec) => integers::decoder(spec.coding, packed, shape),
        formats::Decoder::Fp8 => fp8::decoder(packed, shape),
    }
}

/// The memory that [`pack`] fills.
pub fn packed_bytes(format: Format, shape: Shape) -> usize {
    match format.decoder() {
        formats::Decoder::Mxfp4 => planes::packed_bytes(&mxfp4::PLANES, shape),
        formats::Decoder::Integers(spec) => planes::packed_bytes(&integers::planes(spec.coding), shape),
        formats::Decoder::Fp8 => planes::packed_bytes(&fp8::PLANES, shape),
    }
}

/// Packs a bounded number of bytes at a time, and gives `write` each piece with its offset.
pub fn pack(blocks: Blocks, write: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    match blocks {
        Blocks::Mxfp4(tensors) => mxfp4::pack(tensors, write),
        Blocks::Integers(tensor) => integers::pack(tensor, write),
        Blocks::Fp8(tensor) => fp8::pack(tensor, write),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_adds_little_to_a_file() {
        let shape = Shape { experts: 3, rows: 64, columns: 512 };
        for &format in Format::ALL {
            let weights = shape.experts * shape.rows * shape.columns;
            let exponents = shape.experts * shape.rows;
            let most = match format {
                Format::Q2K => weights * 41 / 64,
                Format::Q3K => weights * 37 / 64,
                _ => format.bytes(weights) * 103 / 100,
            };
            assert!(packed_bytes(format, shape) <= most + exponents, "{format}");
        }
    }
}
