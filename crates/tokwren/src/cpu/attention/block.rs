//! The two products of a block of 32 keys, which go from the cache to registers, and the prefetching of the next.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll, which keeps a tile in registers")]

use super::pieces::KEYS;
use crate::cpu::{
    convert::slice_at,
    dot::{self, TILE_ROWS},
    float::Float,
    merge::State,
    simd::*,
};

/// Where each of a block's keys or values begins. Past the last key, the last key again.
pub(super) type Addresses = [usize; KEYS];

/// Values that are weighted between two ticks of [`Ahead`].
const TICK_KEYS: usize = 8;

/// Prefetches a block at an even pace, as four runs of memory: each half of its keys, and of its values.
pub(super) struct Ahead<'a> {
    halves: &'a [Addresses; 2],
    /// What is added to the addresses of each half.
    offsets: [usize; 2],
    head_bytes: usize,
    /// Keys of each half so far.
    fetched: usize,
    /// How many there will be. Each earns half a block of credit, and fetching a key costs this much.
    ticks: usize,
    credit: usize,
}

impl<'a> Ahead<'a> {
    /// Paced for the products of `rows` rows of `steps` steps.
    #[inline(always)]
    pub fn new<S: Isa>(
        halves: &'a [Addresses; 2],
        offsets: [usize; 2],
        head_bytes: usize,
        rows: usize,
        steps: usize,
    ) -> Self {
        let tile = if S::ROOMY { 4 } else { 2 };
        let ticks = rows.div_ceil(tile) * KEYS / TILE_ROWS + rows.div_ceil(2 * tile) * steps * KEYS / TICK_KEYS;
        Self { halves, offsets, head_bytes, fetched: 0, ticks, credit: ticks }
    }

    #[inline(always)]
    fn tick(&mut self) {
        self.credit += KEYS / 2;
        while self.credit > self.ticks && self.fetched < KEYS / 2 {
            let ([keys, values], [k, v], key) = (self.halves, self.offsets, self.fetched);
            let heads = [keys[key] + k, keys[key + KEYS / 2] + k, values[key] + v, values[key + KEYS / 2] + v];
            // Two lines at a time, which is the whole of the commonest head.
            let mut line = 0;
            while line < self.head_bytes {
                heads.iter().for_each(|head| prefetch_bytes(head + line, 2 * CACHE_LINE));
                line += 2 * CACHE_LINE;
            }
            (self.credit, self.fetched) = (self.credit - self.ticks, key + 1);
        }
    }
}

/// The keys or values of one head. Each has `steps` steps, from `offset` bytes past its address.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub addresses: &'a Addresses,
    pub offset: usize,
    pub keys: usize,
    pub steps: usize,
}

impl Block<'_> {
    /// The scores of these keys, for each of `queries`.
    ///
    /// # Safety
    /// The block must be of `F`, and there must be a query of as many steps for each row of `scores`.
    #[inline(never)]
    pub unsafe fn score<S: Isa, F: Float>(
        self,
        simd: S,
        queries: &[f32],
        scores: &mut [[f32; KEYS]],
        ahead: &mut Ahead,
    ) {
        let (query_bytes, queries) =
            (self.steps * 2 * S::LANES * size_of::<f32>(), queries.as_ptr().expose_provenance());
        vectorize!(simd => for_tiles!(first in scores.len(), ROWS in [4 if S::ROOMY, 2, 1] => {
            let queries = std::array::from_fn(|row| queries + (first + row) * query_bytes);
            let scores: &mut [_; ROWS] = &mut scores[first..].as_chunks_mut().0[0];
            for index in 0..self.keys.min(KEYS).div_ceil(TILE_ROWS) {
                ahead.tick();
                let keys = self.addresses.as_chunks().0[index].map(|key| key + self.offset);
                // SAFETY: as the caller promises.
                let totals = unsafe { dot::tile::<S, F, ROWS>(simd, keys, queries, self.steps, false) };
                for row in 0..ROWS {
                    totals[row].store_array(&mut scores[row].as_chunks_mut().0[index]);
                }
            }
        }))
    }

    /// Adds these values to each of `states`, by its own `weights`.
    ///
    /// # Safety
    /// The block must be of `F`.
    #[inline(never)]
    pub unsafe fn accumulate<S: Isa, F: Float>(
        self,
        simd: S,
        weights: &[[f32; KEYS]],
        states: &mut [State],
        ahead: &mut Ahead,
    ) {
        vectorize!(simd => for_tiles!(first in states.len(), ROWS in [8 if S::ROOMY, 4, 2, 1] => {
            let (weights, states) = (&weights[first..][..ROWS], &mut states[first..][..ROWS]);
            for step in 0..self.steps {
                let offset = self.offset + step * 2 * S::LANES * size_of::<F>();
                let mut sums = [[simd.splat(0.0); 2]; ROWS];
                for run in 0..self.keys.min(KEYS).div_ceil(TICK_KEYS) {
                    ahead.tick();
                    for key in run * TICK_KEYS..(run + 1) * TICK_KEYS {
                        if key == self.keys {
                            break;
                        }
                        // SAFETY: as the caller promises.
                        let values = unsafe { slice_at(self.addresses[key] + offset, 2 * S::LANES) };
                        for row in 0..ROWS {
                            for half in 0..2 {
                                let sum = &mut sums[row][half];
                                *sum = F::half(simd, values, half).mul_add(weights[row][key], *sum);
                            }
                        }
                    }
                }
                for row in 0..ROWS {
                    for half in 0..2 {
                        let lanes = &mut states[row].values[(2 * step + half) * S::LANES..][..S::LANES];
                        (simd.load(lanes) + sums[row][half]).store_slice(lanes);
                    }
                }
            }
        }))
    }
}
