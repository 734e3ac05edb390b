//! Configures the product kernel for large groups of slots.

use super::{
    device::Device,
    driver::Grid,
    launch::{Constants, constants},
    pack::TILE_COLUMNS,
    product::Operands,
};

#[derive(Debug)]
pub(super) struct Tiled {
    group_size: usize,
    warps: usize,
    warp_tiles: usize,
    stages: usize,
    shared_bytes: usize,
    blocks_per_sm: usize,
}

impl Tiled {
    pub fn choose(device: &Device, operands: Operands, group_size: usize, row_tiles_in_all: usize) -> Self {
        let config = |(warps, warp_tiles, blocks_per_sm)| {
            let (warps, warp_tiles) =
                (device.tuned("tiled.warps", warps), device.tuned("tiled.warp_tiles", warp_tiles));
            let blocks_per_sm = device.tuned("tiled.blocks_per_sm", blocks_per_sm);
            let stage_bytes =
                operands.x_parts * group_size * 2 * TILE_COLUMNS + warps * warp_tiles * operands.weight_tile_bytes;
            let other_bytes = 8 * group_size + 1024;
            let stages =
                ((device.shared_for(blocks_per_sm) - other_bytes) / stage_bytes).min(device.tuned("tiled.stages", 6));
            Self {
                group_size,
                warps,
                warp_tiles,
                stages,
                shared_bytes: stages * stage_bytes + other_bytes,
                blocks_per_sm,
            }
        };
        // The largest block that has a deep enough pipeline, and leaves no SM idle.
        let suits = |config: &Self| {
            config.stages >= 3 + usize::from(device.has_wgmma())
                && row_tiles_in_all >= config.warps * config.warp_tiles * device.sms
        };
        let smallest = config((4, 1, 1));
        [(4, 2, 2), (8, 2, 1), (8, 1, 1), (4, 1, 2)].into_iter().map(config).find(suits).unwrap_or(smallest)
    }

    pub fn launch(&self, device: &Device, groups: usize, row_tiles: usize) -> (Constants, Grid) {
        let constants = constants! {
            GROUP: self.group_size,
            READ_ONCE: false,
            WARPS: self.warps,
            WARP_TILES: self.warp_tiles,
            STAGES: self.stages,
            SHARED_BYTES: self.shared_bytes,
            WGMMA_PRODUCTS: device.has_wgmma() && self.stages >= 3,
            BLOCKS_PER_SM: self.blocks_per_sm,
        };
        let blocks = groups * row_tiles.div_ceil(self.warps * self.warp_tiles);
        (constants, Grid { shared_bytes: self.shared_bytes, ..Grid::new(blocks, 32 * self.warps) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_configuration_fits_its_device() {
        for (device, operands) in Operands::on_every_device() {
            for config in [1, 1000, 1 << 20].map(|row_tiles| Tiled::choose(&device, operands, 64, row_tiles)) {
                assert!(config.stages >= 2 && config.shared_bytes <= device.shared_bytes, "{operands:?} {config:?}");
            }
        }
    }
}
