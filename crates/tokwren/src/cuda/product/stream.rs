//! Configures the product kernel for small groups of slots.

use super::{
    decoders::{self, Decoder},
    operands::{OPERAND_BYTES, Operands, THREAD_COLUMNS},
    tile::{TILE_COLUMNS, TILE_ROWS},
};
use crate::{
    cuda::runtime::{Constants, Device, Grid, KIB, Kernel, Launch, WARP_LANES, constants},
    weights::Matrix,
};

const KERNEL: Kernel = Kernel { name: "product_stream", file: "product/stream.cu" };

pub const LARGEST_GROUP: usize = 2 * OCTET;
/// The slots in one operand.
pub const OCTET: usize = 8;
/// The activations that a warp stages at once.
const SPAN: usize = THREAD_COLUMNS * WARP_LANES;
/// The operands after each slot's activations.
const INPUT_PADDING: usize = 8;
/// A warp has registers to stage this many spans together.
const MOST_SPAN_BATCH: usize = 4;
const LEAST_STAGES: usize = 2;
/// What an SM reads in the time that it takes to start on another group.
const REFILL_KIB: usize = 64;

/// How an SM would read its weights, given room.
#[derive(Clone, Copy)]
struct Pipeline {
    warps: usize,
    /// In flight.
    kib: usize,
    /// The tiles that a warp copies at once.
    stage_tiles: usize,
    /// That an SM has the registers for.
    blocks_per_sm: usize,
}

impl Pipeline {
    const USUAL_WARPS: usize = 16;
    /// For one token's experts. Every warp routes the token first, and two such blocks have registers on one SM.
    const ROUTING_WARPS: usize = 12;

    fn new(kib: usize, stage_tiles: usize) -> Self {
        Self { warps: Self::USUAL_WARPS, kib, stage_tiles, blocks_per_sm: 1 }
    }

    /// For a product so small that its time goes into starting. The rings hold a block's whole share and no more, so it
    /// can start beside the kernel before, and leaves room for the next.
    fn for_small_share(device: &Device, operands: Operands, row_tiles_in_all: usize) -> Option<Self> {
        const WARPS: usize = 8;
        const MOST_KIB: usize = 90;
        let tiles = row_tiles_in_all.div_ceil(device.sms) * operands.column_tiles();
        let stages = tiles.div_ceil(WARPS).max(LEAST_STAGES);
        let kib = (stages * WARPS * operands.decoder.tile_bytes()).div_ceil(KIB);
        let is_small = kib <= device.tuned("stream.small_kib", MOST_KIB);
        is_small.then_some(Self { warps: WARPS, kib, stage_tiles: 1, blocks_per_sm: 2 })
    }

    fn wanted(device: &Device, operands: Operands, group_size: usize) -> Self {
        let wanted = match operands.decoder {
            // These cost nothing to multiply, so all that is loaded before the inputs are ready is gained. Fewer warps
            // read fewer and longer runs, which memory serves faster.
            Decoder::Plain(dtype) if dtype == operands.dtype => Self { warps: 8, ..Self::new(192, 1) },
            Decoder::Plain(_) | Decoder::Shifted => Self::new(192, 1),
            Decoder::Packed(_) => Self::for_packed(device, operands, group_size),
        };
        Self {
            warps: device.tuned("stream.warps", wanted.warps),
            kib: device.tuned("stream.kib", wanted.kib),
            stage_tiles: device.tuned("stream.stage_tiles", wanted.stage_tiles),
            ..wanted
        }
    }

    /// Copying more tiles at once leaves the issue slots to unpacking and products. But the activations queue behind a
    /// ring's first filling, and a large ring pays only if the warps then have time to catch up.
    fn for_packed(device: &Device, operands: Operands, group_size: usize) -> Self {
        /// Of one matrix, for each SM.
        const FEW_TILES: usize = 32;
        const SOME_TILES: usize = 256;
        const MANY_TILES: usize = 640;
        let tiles = operands.row_tiles * (operands.padded_columns / TILE_COLUMNS) / device.sms;
        // A byte a weight takes twice as long to read as to unpack. Experts cannot be read before they are chosen.
        let catches_up = operands.decoder.tile_bytes() >= TILE_ROWS * TILE_COLUMNS && !operands.has_experts;
        let for_one_slot = |kib| {
            let usual = Self::new(kib, 1);
            if operands.has_experts { Self { warps: Self::ROUTING_WARPS, blocks_per_sm: 2, ..usual } } else { usual }
        };
        match (group_size, tiles) {
            (_, SOME_TILES..) if catches_up => Self::new(210, 4),
            (1, MANY_TILES..) => Self::new(130, 4),
            (_, MANY_TILES..) => Self::new(80, 4),
            (1, ..FEW_TILES) => for_one_slot(32),
            (1, _) => for_one_slot(44),
            (..=OCTET, _) => Self::new(53, 2),
            _ => Self::new(80, 4),
        }
    }
}

#[derive(Debug)]
pub struct Stream {
    warps: usize,
    stages: usize,
    stage_tiles: usize,
    octets: usize,
    span_batch: usize,
    refill_tiles: usize,
    /// Of `Shared`, without the activations.
    fixed_bytes: usize,
    /// With them.
    used_bytes: usize,
    shared_bytes: usize,
    blocks_per_sm: usize,
}

impl Stream {
    /// `None` if the group's activations leave no room for rings. Groups of similar sizes share a kernel where they can,
    /// so that there are few to compile.
    pub fn choose(device: &Device, operands: Operands, group_size: usize) -> Option<Self> {
        let exact = Self::with_room_for(device, operands, group_size)?;
        let rounded = Self::with_room_for(device, operands, group_size.next_power_of_two());
        Some(rounded.filter(|rounded| rounded.warps == exact.warps).unwrap_or(exact))
    }

    /// What suits one token better than [`Self::choose`], if the product can start beside the kernel before. That may be
    /// its layer's `first_product`, which has the same `groups`.
    pub fn beside(device: &Device, operands: Operands, groups: usize, first_product: Option<Operands>) -> Option<Self> {
        if !device.dependent_launch {
            return None;
        }
        if let Some(pipeline) = Pipeline::for_small_share(device, operands, groups * operands.row_tiles) {
            return Self::fitted(device, operands, 1, pipeline, pipeline.blocks_per_sm);
        }
        // The first has a block on every SM, and leaves room for one more. So these need not be too large to pile up.
        let first = Self::choose(device, first_product?, 1)?;
        let own = Self::choose(device, operands, 1)?;
        let room = device.shared_beside(first.shared_bytes);
        let both_fit = first.blocks_per_sm > 1 && own.blocks_per_sm > 1 && own.used_bytes <= room;
        (both_fit && device.allows("stream.beside")).then_some(Self { shared_bytes: room, ..own })
    }

    /// The most warps that have room for a ring each.
    fn with_room_for(device: &Device, operands: Operands, group_size: usize) -> Option<Self> {
        let wanted = Pipeline::wanted(device, operands, group_size);
        for warps in [wanted.warps, 8, 4] {
            for stage_tiles in [wanted.stage_tiles, wanted.stage_tiles.div_ceil(2), 1] {
                let pipeline = Pipeline { warps, stage_tiles, ..wanted };
                if let Some(stream) = Self::fitted(device, operands, group_size, pipeline, 1) {
                    return Some(stream);
                }
            }
        }
        None
    }

    /// It takes so much shared memory that an SM holds at most `most_blocks`.
    fn fitted(
        device: &Device,
        operands: Operands,
        group_size: usize,
        wanted: Pipeline,
        most_blocks: usize,
    ) -> Option<Self> {
        let warps = wanted.warps;
        let octets = group_size.div_ceil(OCTET);
        let spans = operands.padded_columns.div_ceil(SPAN);
        let input_bytes = group_size * (operands.row_length() + INPUT_PADDING) * OPERAND_BYTES;
        let joined_bytes = warps * octets * WARP_LANES * size_of::<[f32; 4]>();
        let squares_bytes = octets * OCTET * spans * size_of::<f32>();
        let room = device.shared_bytes.checked_sub(input_bytes + joined_bytes + squares_bytes)?;

        let tile_bytes = operands.decoder.tile_bytes();
        let stage_bytes = warps * wanted.stage_tiles * tile_bytes;
        let stages = room.min(wanted.kib * KIB) / stage_bytes;
        if stages < LEAST_STAGES {
            return None;
        }
        let fixed_bytes = stages * stage_bytes + joined_bytes + squares_bytes;
        Some(Self {
            warps,
            stages,
            stage_tiles: wanted.stage_tiles,
            octets,
            span_batch: (group_size * spans).div_ceil(warps).min(MOST_SPAN_BATCH),
            refill_tiles: device.tuned("stream.refill_kib", REFILL_KIB) * KIB / tile_bytes,
            fixed_bytes,
            used_bytes: fixed_bytes + input_bytes,
            shared_bytes: device.shared_to_fit_only(most_blocks, fixed_bytes + input_bytes),
            blocks_per_sm: wanted.blocks_per_sm,
        })
    }

    pub fn launch(&self, device: &Device, shared: Constants, weights: &Matrix, row_tiles_in_all: usize) -> Launch {
        let constants = constants! {
            ..decoders::constants(shared, &weights.storage, weights.columns, device.allows("read_once")),
            WARPS: self.warps,
            STAGES: self.stages,
            STAGE_TILES: self.stage_tiles,
            OCTETS: self.octets,
            SPAN_BATCH: self.span_batch,
            REFILL_TILES: self.refill_tiles,
            FIXED_BYTES: self.fixed_bytes,
            BLOCKS_PER_SM: self.blocks_per_sm,
        };
        let blocks = device.sms.min(row_tiles_in_all);
        let grid = Grid { shared_bytes: self.shared_bytes, ..Grid::of_warps(blocks, self.warps) };
        Launch { kernel: &KERNEL, constants, grid }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Format};

    #[test]
    fn a_tokens_second_product_fits_beside_its_first_only_once() {
        let device = Device::typical(90);
        let decoder = Decoder::Packed(decoders::layout(Format::Mxfp4, 2880));
        let of_rows = |rows: usize| Operands {
            dtype: DType::BF16,
            x_parts: 1,
            padded_columns: 2880,
            row_tiles: rows / TILE_ROWS,
            has_experts: true,
            decoder,
        };
        let first = Stream::choose(&device, of_rows(5760), 1).unwrap();
        let second = Stream::beside(&device, of_rows(2880), 4, Some(of_rows(5760))).unwrap();
        assert!(first.shared_bytes > device.shared_for(2));
        assert_eq!(first.shared_bytes + second.shared_bytes, 2 * device.shared_for(2));
        assert!(Stream::beside(&device, of_rows(2880), 4, Some(of_rows(60_000))).is_none());
    }

    #[test]
    fn every_configuration_fits_its_device() {
        for device in [80, 90, 120].map(Device::typical) {
            for operands in Operands::of_every_kind() {
                let for_groups = (1..=LARGEST_GROUP).filter_map(|size| Stream::choose(&device, operands, size));
                for config in for_groups.chain(Stream::beside(&device, operands, 1, Some(operands))) {
                    assert!(config.shared_bytes <= device.shared_bytes, "{operands:?} {config:?}");
                }
            }
        }
    }
}
