//! A decoder brings one layout of weights to the tensor cores: `x.rs` packs it, and `x.cuh` reads it. `decoder.cuh`
//! lists what the kernels ask of one. Every `match` here is exhaustive, so the compiler lists what a new format needs.

mod fp8;
mod integers;
mod mxfp4;
mod packed;
mod plain;

use self::packed::Layout;
use crate::{
    DType, Result,
    cuda::runtime::{Constants, Tensor, constants},
    formats::{self, Blocks, Format, Shape},
    weights::{Matrix, Storage},
};

/// What the choice of a kernel's configuration knows of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Decoder {
    Plain(DType),
    /// 16-bit, in rows that are not aligned.
    Shifted,
    Packed(Layout),
}

impl Decoder {
    pub fn of(weights: &Matrix) -> Self {
        match weights.storage {
            Storage::Plain(view) if plain::is_shifted(&view) => Self::Shifted,
            Storage::Plain(view) => Self::Plain(view.dtype),
            Storage::Packed(packed) => Self::Packed(layout(packed.format, weights.columns)),
        }
    }

    /// What a tile takes in shared memory.
    pub fn tile_bytes(self) -> usize {
        match self {
            Self::Plain(dtype) => plain::tile_bytes(dtype),
            Self::Shifted => plain::shifted_tile_bytes(),
            Self::Packed(layout) => layout.tile_bytes(),
        }
    }
}

pub fn layout(format: Format, columns: usize) -> Layout {
    match format.decoder() {
        formats::Decoder::Mxfp4 => mxfp4::LAYOUT,
        formats::Decoder::Integers(spec) => integers::layout(spec.coding),
        formats::Decoder::Fp8 => fp8::layout(columns),
    }
}

/// Adds the constants of `decoder.cuh`, and those of the weights' own decoder.
pub fn constants(earlier: Constants, storage: &Storage, columns: usize, read_once: bool) -> Constants {
    let earlier = constants!(..earlier, READ_ONCE: read_once);
    match storage {
        Storage::Plain(view) => plain::constants(earlier, view),
        Storage::Packed(packed) => match packed.format.decoder() {
            formats::Decoder::Mxfp4 => mxfp4::constants(earlier, packed),
            formats::Decoder::Integers(spec) => integers::constants(earlier, spec.coding, packed.largest_scale),
            formats::Decoder::Fp8 => fp8::constants(earlier, columns),
        },
    }
}

/// The weights as a kernel's argument.
pub fn tensor(storage: &Storage) -> Tensor<2> {
    match storage {
        Storage::Plain(view) => plain::tensor(view),
        Storage::Packed(packed) => Tensor { data: packed.address, ..Tensor::default() },
    }
}

pub fn packed_bytes(format: Format, shape: Shape) -> usize {
    layout(format, shape.columns).bytes(shape)
}

/// The memory that [`pack`] fills.
pub fn bytes_of(blocks: Blocks) -> usize {
    packed_bytes(blocks.format(), blocks.shape())
}

/// Calls `write` with the offset and bytes of each piece of the packed weights, so that the host never holds them whole.
pub fn pack(blocks: Blocks, write: impl Fn(usize, &[u8]) -> Result<()> + Sync) -> Result<()> {
    let fill = |line: packed::Line| match &blocks {
        Blocks::Mxfp4(tensors) => mxfp4::pack_line(tensors, line),
        Blocks::Integers(tensor) => integers::pack_line(tensor, line),
        Blocks::Fp8(tensor) => fp8::pack_line(tensor, line),
    };
    layout(blocks.format(), blocks.shape().columns).pack(blocks.shape(), fill, write)
}
