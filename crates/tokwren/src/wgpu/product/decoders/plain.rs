//! Row-major f32, f16 or bf16 weights, which `plain.wgsl` reads where they lie.

use super::decoder::{Decoder, Input, RowSizes, USUAL_FILL, USUAL_OPERANDS};
use crate::{layout::RawView, wgpu::runtime::VALUES};

pub fn decoder(weights: RawView) -> Decoder {
    Decoder {
        shader: "product/decoders/plain",
        operands: USUAL_OPERANDS,
        constants: Vec::new(),
        inputs: vec![Input { name: "weights", view: weights, width: VALUES }],
        row_sizes: RowSizes::Unknown,
        rows_per_index: 1,
        fill: USUAL_FILL,
    }
}
