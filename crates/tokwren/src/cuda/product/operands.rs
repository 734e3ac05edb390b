//! How a product's two sides reach the tensor cores.

use super::{
    decoders::Decoder,
    tile::{TILE_COLUMNS, TILE_ROWS},
};
use crate::{
    DType,
    cuda::runtime::{Constants, VECTOR_BYTES, constants},
    ops::plans::ProductPlan,
};

/// An operand is f16 or bf16.
pub const OPERAND_BYTES: usize = 2;
/// The most operands that one value is split into.
pub const MOST_PARTS: usize = 2;
/// The activations that a thread loads at once: an `Eight` of `operands.cuh`.
pub const THREAD_COLUMNS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operands {
    pub dtype: DType,
    /// The operands that add up to one activation.
    pub x_parts: usize,
    /// The columns, as whole tiles.
    pub padded_columns: usize,
    /// Of one matrix of weights.
    pub row_tiles: usize,
    pub has_experts: bool,
    pub decoder: Decoder,
}

impl Operands {
    pub fn of(plan: &ProductPlan) -> Self {
        let decoder = Decoder::of(&plan.weights);
        let has_f16_weights = plan.weights.plain().is_some_and(|weights| weights.dtype == DType::F16);
        // After a norm's gain, values may leave f16's range.
        let both_f16 = has_f16_weights && plan.x.dtype == DType::F16 && plan.norm.is_none();
        Self {
            dtype: if both_f16 { DType::F16 } else { DType::BF16 },
            x_parts: if both_f16 || plan.precision == DType::BF16 { 1 } else { MOST_PARTS },
            padded_columns: plan.weights.columns.next_multiple_of(TILE_COLUMNS),
            row_tiles: plan.weights.rows.div_ceil(TILE_ROWS),
            has_experts: plan.weights.experts > 1,
            decoder,
        }
    }

    pub fn column_tiles(self) -> usize {
        self.padded_columns / TILE_COLUMNS
    }

    /// The operands that one row of activations becomes.
    pub fn row_length(self) -> usize {
        self.x_parts * self.padded_columns
    }

    /// The constants of `tile.cuh` and `operands.cuh`.
    pub fn constants(self, plan: &ProductPlan) -> Constants {
        constants! {
            COLUMNS: plan.weights.columns,
            X: plan.x.dtype,
            Gain: plan.norm.map(|norm| norm.gain),
            Operand: self.dtype,
            X_PARTS: self.x_parts,
            X_ALIGNED: x_is_aligned(plan),
            NORM: plan.norm.is_some(),
        }
    }

    #[cfg(test)]
    pub fn of_every_kind() -> Vec<Self> {
        let mut all = Vec::new();
        let mut kinds = vec![(Decoder::Plain(DType::F32), 2)];
        let packed = crate::Format::ALL.iter().map(|&format| Decoder::Packed(super::decoders::layout(format, 256)));
        for decoder in packed.chain([Decoder::Plain(DType::BF16), Decoder::Shifted]) {
            kinds.extend([(decoder, 1), (decoder, 2)]);
        }
        for (decoder, x_parts) in kinds {
            for padded_columns in [64, 2880, 14336, crate::ops::limits::INPUTS] {
                for (row_tiles, has_experts) in [(1, false), (1, true), (1000, false), (1000, true)] {
                    all.push(Self { dtype: DType::BF16, x_parts, padded_columns, row_tiles, has_experts, decoder });
                }
            }
        }
        all
    }
}

/// Whether all activations, and the norm's gain, can be loaded as whole vectors.
pub fn x_is_aligned(plan: &ProductPlan) -> bool {
    let gain_is_aligned = plan.norm.is_none_or(|norm| norm.gain.row_alignment() == VECTOR_BYTES);
    plan.x.row_alignment() == VECTOR_BYTES && gain_is_aligned && plan.weights.columns.is_multiple_of(THREAD_COLUMNS)
}
