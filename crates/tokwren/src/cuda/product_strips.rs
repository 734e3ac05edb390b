//! Configures the dense product kernel for tens of tokens.

use super::{
    device::Device,
    driver::Grid,
    launch::{Constants, constants},
    pack::TILE_COLUMNS,
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Strips {
    strips: usize,
    token_tiles: usize,
    blocks: usize,
    warps: usize,
    stages: usize,
}

impl Strips {
    /// `None` if the stream kernel has room for the activations, or one block for each SM has none for the sums.
    pub fn choose(device: &Device, [tokens, rows, _]: [usize; 3]) -> Option<Self> {
        let (strips, token_tiles) = (rows.div_ceil(8 * device.sms), tokens.div_ceil(16));
        if !(device.tuned("strips.tokens", 9)..=64).contains(&tokens) || strips > 8 || strips * token_tiles > 24 {
            return None;
        }
        [device.tuned("strips.warps", 8), 4, 2].into_iter().find_map(|warps| {
            let single = Self { strips, token_tiles, blocks: rows.div_ceil(8 * strips), warps, stages: 1 };
            let stages = (device.shared_bytes / single.ring_bytes()).min(device.tuned("strips.stages", 4));
            (stages >= 2).then_some(Self { stages, ..single })
        })
    }

    fn ring_bytes(&self) -> usize {
        self.warps * self.stages * (8 * self.strips + 16 * self.token_tiles) * TILE_COLUMNS * 2
    }

    pub fn launch(&self, device: &Device) -> (Constants, Grid) {
        let constants = constants! {
            STRIPS: self.strips,
            TOKEN_TILES: self.token_tiles,
            WARPS: self.warps,
            STAGES: self.stages,
            RING_BYTES: self.ring_bytes(),
            // More than this would only compete with the kernel before.
            EARLY_TILES: device.tuned("strips.early", 12),
            READ_ONCE: device.tuned("read_once", 1),
        };
        let shared_bytes = device.shared_to_fit_only(1, self.ring_bytes());
        (constants, Grid { shared_bytes, ..Grid::new(self.blocks, 32 * self.warps) })
    }
}
