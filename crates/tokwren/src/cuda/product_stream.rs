//! Configures the product kernel for small groups of slots.

use super::{
    device::Device,
    driver::Grid,
    launch::{Constants, constants},
    product::Operands,
};

#[derive(Debug)]
pub(super) struct Stream {
    warps: usize,
    stages: usize,
    stage_tiles: usize,
    octets: usize,
    stage_batch: usize,
    refill_tiles: usize,
    fixed_bytes: usize,
    shared_bytes: usize,
}

impl Stream {
    /// `None` if the group's activations leave no room for weights.
    pub fn choose(device: &Device, operands: Operands, group_size: usize) -> Option<Self> {
        let Operands { x_parts, padded_columns, weight_tile_bytes, packed, .. } = operands;
        let (octets, input_bytes) = (group_size.div_ceil(8), group_size * (x_parts * padded_columns + 8) * 2);
        // Plain weights cost nothing to multiply, so all that is loaded before the inputs are ready is gained. Packed
        // ones are copied more tiles at a time as the group grows, to leave the issue slots to unpacking and products.
        let (ring_kib, stage_tiles) = match group_size {
            1 => (44, 1),
            ..=8 => (53, 2),
            _ => (70, 4),
        };
        let in_flight =
            if packed { device.tuned("stream.packed_kib", ring_kib) } else { device.tuned("stream.plain_kib", 192) }
                << 10;
        // What an SM reads in the time that it takes to start on another group.
        let refill_tiles = (device.tuned("stream.refill_kib", 64) << 10) / weight_tile_bytes;
        let most_tiles = if packed { device.tuned("stream.stage_tiles", stage_tiles) } else { 1 };
        let choices =
            [device.tuned("stream.warps", 16), 8, 4].into_iter().flat_map(|warps| [(warps, most_tiles), (warps, 1)]);
        choices.into_iter().find_map(|(warps, stage_tiles)| {
            let other_bytes = octets * (warps * 512 + 32 * padded_columns.div_ceil(256));
            let (room, stage_bytes) =
                (device.shared_bytes.checked_sub(input_bytes + other_bytes)?, warps * stage_tiles * weight_tile_bytes);
            let stages = room.min(in_flight) / stage_bytes;
            let fixed_bytes = other_bytes + stages * stage_bytes;
            let shared_bytes = device.shared_to_fit_only(1, fixed_bytes + input_bytes);
            let stage_batch = (group_size * padded_columns.div_ceil(256)).div_ceil(warps).min(4);
            (stages >= 2).then_some(Self {
                warps,
                stages,
                stage_tiles,
                octets,
                stage_batch,
                refill_tiles,
                fixed_bytes,
                shared_bytes,
            })
        })
    }

    pub fn launch(&self, device: &Device, row_tiles_in_all: usize) -> (Constants, Grid) {
        let constants = constants! {
            WARPS: self.warps,
            STAGES: self.stages,
            OCTETS: self.octets,
            STAGE_BATCH: self.stage_batch,
            FIXED_BYTES: self.fixed_bytes,
            STAGE_TILES: self.stage_tiles,
            REFILL_TILES: self.refill_tiles,
            READ_ONCE: device.tuned("read_once", 1),
        };
        let blocks = device.sms.min(row_tiles_in_all);
        (constants, Grid { shared_bytes: self.shared_bytes, ..Grid::new(blocks, 32 * self.warps) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_configuration_fits_its_device() {
        for (device, operands) in Operands::on_every_device() {
            for config in (1..=16).filter_map(|group_size| Stream::choose(&device, operands, group_size)) {
                assert!(config.shared_bytes <= device.shared_bytes, "{operands:?} {config:?}");
            }
        }
    }
}
