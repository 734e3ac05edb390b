//! What the host knows of a call's work. The lengths are on the device.

use crate::{DType, ops::plans::AttentionPlan};

pub const TILE_KEYS: usize = 16;
/// The largest head whose values one warp can hold.
pub const LARGEST_HEAD: usize = 256;

/// `SharedRows::STRIDE` of `async.cuh`, for rows of this many bytes.
pub fn shared_row_bytes(bytes: usize) -> usize {
    const SWIZZLED_BYTES: usize = 64;
    const PADDING_BYTES: usize = 16;
    if bytes.is_multiple_of(SWIZZLED_BYTES) { bytes } else { bytes + PADDING_BYTES }
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub dim: usize,
    pub cache: DType,
    pub sequences: usize,
    pub kv_heads: usize,
    /// Of a typical decoded sequence, for each KV head.
    pub rows: usize,
    /// The most that a decoded sequence can see.
    pub keys: usize,
    pub batch_invariant: bool,
}

impl Shape {
    /// If sequences with up to `few_queries` are decoded.
    pub fn of(plan: &AttentionPlan, few_queries: usize) -> Self {
        // Beside a prompt, the other sequences mostly have one query.
        let queries = if plan.max_queries > few_queries { 1 } else { plan.max_queries };
        let keys = match plan.options.window {
            // Queries with positions of their own may lie windows apart.
            Some(window) if plan.options.query_positions.is_none() => {
                plan.capacity.min(window + few_queries + TILE_KEYS)
            }
            _ => plan.capacity,
        };
        Self {
            dim: plan.dim,
            cache: plan.k.view.dtype,
            sequences: plan.sequences,
            kv_heads: plan.kv_heads,
            rows: queries * plan.ratio,
            keys,
            batch_invariant: plan.options.batch_invariant,
        }
    }

    pub fn is_eight_bit(&self) -> bool {
        self.cache.size() == 1
    }

    pub fn tiles(&self) -> usize {
        self.keys.div_ceil(TILE_KEYS)
    }

    /// `TILE_BYTES` of `tile.cuh`: a tile's keys and values, as `SharedRows`.
    pub fn tile_bytes(&self) -> usize {
        let operand_dims = if self.is_eight_bit() { 32 } else { 16 };
        let key_bytes = self.dim.next_multiple_of(operand_dims) * self.cache.size();
        2 * TILE_KEYS * shared_row_bytes(key_bytes)
    }

    /// Shapes of every head size and kind of cache, from no sequences to thousands.
    #[cfg(test)]
    pub fn of_every_kind() -> Vec<Self> {
        let mut all = Vec::new();
        for dim in (8..=LARGEST_HEAD).step_by(8) {
            for cache in [DType::F32, DType::F16, DType::E4M3] {
                for (sequences, rows) in [(0, 1), (1, 1), (3, 64), (40, 16), (5000, 4), (5000, 32)] {
                    all.push(Self { dim, cache, sequences, kv_heads: 8, rows, keys: 4096, batch_invariant: false });
                }
            }
        }
        all
    }
}
