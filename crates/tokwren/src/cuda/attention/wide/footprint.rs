//! The registers and the memory that a block of `attend.cu` takes.

use crate::{
    DType,
    cuda::attention::shape::{TILE_KEYS, shared_row_bytes},
    ops::plans::AttentionPlan,
};

pub const WARPS: usize = 4;
/// Rows come in these, and a warp weighs one.
pub const OCTET: usize = 8;
pub const MOST_ROWS: usize = WARPS * OCTET;
/// With this many, a thread may still have all 255 registers.
pub const MOST_BLOCKS_PER_SM: usize = 2;

/// What a row of an operand holds.
const MMA_BYTES: usize = 32;
/// The dimensions of the values that one product sums.
const BLOCK_DIMS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub key_dim: usize,
    pub value_dim: usize,
    pub is_latent: bool,
    pub query: DType,
    pub cache: DType,
}

impl Heads {
    pub fn of(plan: &AttentionPlan) -> Self {
        Self {
            key_dim: plan.dim,
            value_dim: plan.v_dim,
            is_latent: plan.latent_queries.is_some(),
            query: plan.q.dtype,
            cache: plan.k.view.dtype,
        }
    }

    /// A warp's share of `dim`, in whole operands.
    fn slice(&self, dim: usize) -> usize {
        dim.div_ceil(WARPS).next_multiple_of(MMA_BYTES / self.cache.size())
    }

    pub fn key_slice(&self) -> usize {
        self.slice(self.key_dim)
    }

    pub fn value_slice(&self) -> usize {
        self.slice(self.value_dim).next_multiple_of(BLOCK_DIMS)
    }

    /// What a thread holds for each octet of rows: its share of the queries, of a tile's scores and of the values.
    pub fn octet_registers(&self) -> usize {
        const WARP_REGISTER_BYTES: usize = 128;
        let query_dims = self.key_slice() + if self.is_latent { self.value_slice() } else { 0 };
        let row_bytes = query_dims * self.query.size() + (TILE_KEYS + self.value_slice()) * size_of::<f32>();
        OCTET * row_bytes / WARP_REGISTER_BYTES
    }

    /// One stage of every warp's ring.
    pub fn tile_bytes(&self) -> usize {
        let row_bytes = |slice: usize| shared_row_bytes(slice * self.cache.size());
        WARPS * TILE_KEYS * (row_bytes(self.key_slice()) + row_bytes(self.value_slice()))
    }

    /// `sizeof(Exchange)` of `softmax.cuh`.
    pub fn exchange_bytes(&self, rows: usize) -> usize {
        const PADDING: usize = 4;
        let scores = WARPS * (TILE_KEYS + PADDING) * size_of::<f32>();
        let weights = TILE_KEYS * self.query.size();
        rows * (scores + weights + size_of::<f32>())
    }
}

/// `sizeof(Partial)` of `item.cuh`.
pub fn partial_bytes(rows: usize, value_dim: usize) -> usize {
    const BANKS: usize = 32;
    const PADDING: usize = 4;
    const STATISTICS: usize = 2;
    rows * (value_dim.next_multiple_of(BANKS) + PADDING + STATISTICS) * size_of::<f32>()
}
