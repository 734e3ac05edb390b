//! Configures the dense product kernel for tens of tokens.

use super::{operands::OPERAND_BYTES, tile::TILE_COLUMNS};
use crate::cuda::runtime::{Constants, Device, Grid, Kernel, Launch, constants};

const KERNEL: Kernel = Kernel { name: "product_strips", file: "product/strips.cu" };

const STRIP_ROWS: usize = 8;
const TILE_TOKENS: usize = 16;

const MOST_TOKENS: usize = 64;
const MOST_STRIPS: usize = 8;
/// A warp has registers for the sums of this many strips times tiles of tokens.
const MOST_FRAGMENTS: usize = 24;

const LEAST_STAGES: usize = 2;
const MOST_STAGES: usize = 4;
/// Of each row, asked for before the inputs are ready. More would only compete with the kernel before.
const EARLY_TILES: usize = 12;

#[derive(Clone, Copy, Debug)]
pub struct Strips {
    strips: usize,
    token_tiles: usize,
    blocks: usize,
    warps: usize,
    stages: usize,
    ring_bytes: usize,
}

impl Strips {
    /// `None` if one block for each SM has no room for the sums.
    pub fn choose(device: &Device, tokens: usize, rows: usize) -> Option<Self> {
        let strips = rows.div_ceil(STRIP_ROWS * device.sms);
        let token_tiles = tokens.div_ceil(TILE_TOKENS);
        if tokens > MOST_TOKENS || strips > MOST_STRIPS || strips * token_tiles > MOST_FRAGMENTS {
            return None;
        }
        let blocks = rows.div_ceil(STRIP_ROWS * strips);
        let warp_stage_bytes = (STRIP_ROWS * strips + TILE_TOKENS * token_tiles) * TILE_COLUMNS * OPERAND_BYTES;
        // As many warps as have room for a ring each.
        for warps in [device.tuned("strips.warps", 8), 4, 2] {
            let stage_bytes = warps * warp_stage_bytes;
            let stages = (device.shared_bytes / stage_bytes).min(device.tuned("strips.stages", MOST_STAGES));
            if stages >= LEAST_STAGES {
                return Some(Self { strips, token_tiles, blocks, warps, stages, ring_bytes: stages * stage_bytes });
            }
        }
        None
    }

    /// About how long a block takes to copy its weights and all activations, unless memory bounds it.
    pub fn copying_cycles(&self, columns: usize) -> usize {
        const SM_BYTES_PER_CYCLE: usize = 60;
        (STRIP_ROWS * self.strips + TILE_TOKENS * self.token_tiles) * columns * OPERAND_BYTES / SM_BYTES_PER_CYCLE
    }

    pub fn launch(&self, device: &Device, shared: Constants) -> Launch {
        let constants = constants! {
            ..shared,
            STRIPS: self.strips,
            TOKEN_TILES: self.token_tiles,
            WARPS: self.warps,
            STAGES: self.stages,
            RING_BYTES: self.ring_bytes,
            EARLY_TILES: device.tuned("strips.early", EARLY_TILES),
            READ_ONCE: device.allows("read_once"),
        };
        let shared_bytes = device.shared_to_fit_only(1, self.ring_bytes);
        Launch { kernel: &KERNEL, constants, grid: Grid { shared_bytes, ..Grid::of_warps(self.blocks, self.warps) } }
    }
}
