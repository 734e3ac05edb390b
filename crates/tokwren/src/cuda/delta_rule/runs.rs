//! What a kernel is told of a call's runs of tokens.

use crate::{
    cuda::runtime::{Tensor, twin},
    ops::plans,
};

twin! {
    /// `Runs` of `runs.cuh`.
    pub struct Runs {
        slots: Tensor<1>,
        sources: Tensor<1>,
        offsets: Tensor<1>,
        copies: Tensor<1>,
        tokens: u32,
        sequences: u32,
        tokens_each: u32,
        pool: u32,
    }
}

impl From<plans::Runs> for Runs {
    fn from(runs: plans::Runs) -> Self {
        Self {
            slots: runs.slots.into(),
            sources: runs.sources.into(),
            offsets: runs.offsets.into(),
            copies: runs.copies.into(),
            tokens: runs.tokens as u32,
            sequences: runs.sequences as u32,
            tokens_each: (runs.tokens / runs.sequences.max(1)) as u32,
            pool: runs.pool as u32,
        }
    }
}
