//! Chooses how the decode kernel divides a call. The top of `attend.cu` explains units, tiles, teams and partials. Start
//! at [`Decode::choose`], which takes the rules above it in turn.

use crate::{
    cuda::{
        attention::{
            call::Sharing,
            shape::{Shape, TILE_KEYS},
        },
        runtime::{Device, KIB},
    },
    ops::plans::AttentionPlan,
    workspace::Scratch,
};

/// A warp has room for one of these two numbers of rows.
const FEW_ROWS: usize = 8;
pub const MANY_ROWS: usize = 16;
const MOST_BLOCKS_PER_SM: usize = 8;
/// A block leaves a partial for a unit that it starts, and for one that it joins.
const BLOCK_PARTIALS: usize = 2;

/// `sizeof(Partial)` of `partial.cuh`.
fn partial_bytes(rows: usize, dim: usize, eight_bit: bool) -> usize {
    const BANKS: usize = 32;
    const STATISTICS: usize = 2;
    let padding = if eight_bit { 16 } else { 8 };
    rows * (dim.next_multiple_of(BANKS) + padding + STATISTICS) * size_of::<f32>()
}

fn most_blocks(device: &Device) -> usize {
    (device.sms * MOST_BLOCKS_PER_SM).min(Scratch::COUNTERS)
}

/// Blocks with larger units have more warps, and so are fewer.
pub fn scratch_bytes(device: &Device, dim: usize) -> usize {
    let largest_partial = partial_bytes(MANY_ROWS, dim, true);
    Scratch::room(&[most_blocks(device) * BLOCK_PARTIALS * largest_partial])
}

/// Whether the line of work fits an i32, however the tokens fall into sequences and however long those are.
pub fn line_fits(device: &Device, plan: &AttentionPlan) -> bool {
    let most_units = (plan.tokens * plan.ratio + FEW_ROWS * plan.sequences) * plan.kv_heads / FEW_ROWS;
    // The rest covers a unit's own cost, and rounding up to the splits.
    let heaviest_unit = plan.capacity / TILE_KEYS + 2 * most_blocks(device);
    most_units * heaviest_unit <= i32::MAX as usize
}

/// Of a unit. Past two warps' rows Hopper's kernel is faster, and a team lacks the registers for wide heads.
pub fn most_rows(dim: usize) -> usize {
    const MOST_TEAM_DIM: usize = 128;
    if dim <= MOST_TEAM_DIM { 2 * MANY_ROWS } else { MANY_ROWS }
}

/// Every unit reads its keys, so larger units read less.
fn large_unit_rows(shape: &Shape) -> usize {
    if shape.batch_invariant { MANY_ROWS } else { shape.rows.next_power_of_two().clamp(FEW_ROWS, most_rows(shape.dim)) }
}

/// Whether a call's time goes on merging more than on reading. Small units spread that over more blocks.
pub fn is_small(device: &Device, shape: &Shape) -> bool {
    const MOST_KIB_PER_SM: usize = 352;
    const MOST_UNITS_PER_SM: usize = 2;
    let units = shape.sequences * shape.kv_heads * shape.rows.div_ceil(FEW_ROWS);
    let bytes = units * shape.tiles() * shape.tile_bytes();
    let has_few_bytes = bytes <= device.sms * device.tuned("decode.small_kib", MOST_KIB_PER_SM) * KIB;
    has_few_bytes && units <= device.sms * MOST_UNITS_PER_SM && !shape.batch_invariant
}

/// With many units, small blocks hide the pause between one unit and the next behind each other.
fn blocks_per_sm(device: &Device, shape: &Shape, units: usize) -> usize {
    const SHORT_UNIT_TILES: usize = 8;
    if shape.batch_invariant {
        return 1;
    }
    let many_and_short = units >= MOST_BLOCKS_PER_SM * device.sms && shape.tiles() <= SHORT_UNIT_TILES;
    let most = if many_and_short { MOST_BLOCKS_PER_SM } else { MOST_BLOCKS_PER_SM / 2 };
    units.div_ceil(device.sms).next_power_of_two().min(most)
}

/// The rings of copies on one SM.
struct Rings {
    /// The warps on the SM, each of which copies a tile for every stage.
    sm_warps: usize,
    stages: usize,
}

impl Rings {
    fn choose(device: &Device, shape: &Shape) -> Self {
        /// Enough in flight to cover memory's latency. More only makes some SMs finish later than others.
        const IN_FLIGHT_KIB: usize = 72;
        /// Large tiles may take this much before warps are given up.
        const TOLERATED_BYTES: usize = 136 * KIB;
        const MOST_WARPS: usize = 8;
        const LEAST_STAGES: usize = 2;
        const MOST_STAGES: usize = 6;
        let sm_bytes = MOST_BLOCKS_PER_SM * device.shared_for(MOST_BLOCKS_PER_SM);
        let in_flight = (device.tuned("decode.kib", IN_FLIGHT_KIB) * KIB).min(sm_bytes);
        let most_bytes = in_flight.max(TOLERATED_BYTES).min(sm_bytes);
        let fitting_warps = (most_bytes / (LEAST_STAGES * shape.tile_bytes())).max(1);
        let sm_warps = device.tuned("decode.sm_warps", MOST_WARPS).min(1 << fitting_warps.ilog2());
        let stages = (in_flight / (sm_warps * shape.tile_bytes())).clamp(LEAST_STAGES, MOST_STAGES);
        Self { sm_warps, stages }
    }
}

/// The most tiles that a block takes whole. Merging across blocks takes about as long as an SM needs to read them.
fn unsplit_tiles(shape: &Shape, blocks_per_sm: usize) -> usize {
    const MERGE_BYTES: usize = 128 * KIB;
    if shape.batch_invariant { i32::MAX as usize } else { MERGE_BYTES / (shape.tile_bytes() * blocks_per_sm) }
}

/// With n splits, each block reads 1/n of a unit, and then one block reads n partials. So past about the square root
/// of a unit's size over a partial's, more splits cost more than they save.
fn splits_for_one_merger(shape: &Shape, rows: usize) -> usize {
    let unit_bytes = shape.tiles() * shape.tile_bytes();
    (2 * unit_bytes / partial_bytes(rows, shape.dim, false)).isqrt().max(1)
}

/// Whether one block would take longer to merge a unit's partials than a second launch, whose blocks share that.
fn needs_join(device: &Device, shape: &Shape, rows: usize, splits: usize) -> bool {
    const MOST_MERGED_KIB: usize = 64;
    let merged_bytes = splits * rows.min(shape.rows) * shape.dim * size_of::<f32>();
    splits > 1 && merged_bytes > device.tuned("decode.merged_kib", MOST_MERGED_KIB) * KIB
}

/// How many blocks there are, and how many of them share a unit if all sequences are alike.
struct Spread {
    blocks: usize,
    splits: usize,
}

impl Spread {
    /// `room` is the blocks that the GPU holds at once. If equal sequences fill a grid exactly, no share straddles two
    /// units, which is worth idling a quarter of that room.
    fn choose(device: &Device, units: usize, room: usize, useful_splits: usize) -> Self {
        let splits = device.tuned("decode.splits", (room / units.max(1)).clamp(1, useful_splits));
        let units_per_block = units.div_ceil(room).max(1);
        let exact = (units * splits).div_ceil(units_per_block);
        let nearly_fills = 4 * exact >= 3 * room;
        if nearly_fills || splits == useful_splits {
            Self { blocks: exact.clamp(1, room), splits }
        } else {
            Self { blocks: room, splits: 1 }
        }
    }
}

/// The blocks of a cluster that takes a whole unit in the place of its splits, or 1. A cluster merges sooner than blocks
/// that meet in the workspace, which pays while each warp has few tiles.
fn cluster_blocks(device: &Device, shape: &Shape, units: usize, splits: usize, warps: usize) -> usize {
    const MOST_TURNS: usize = 3;
    // A cluster needs SMs that lie side by side, so not all can be counted on.
    let sms_of_unit = device.sms / (2 * units.max(1));
    let blocks = 1 << splits.min(device.largest_cluster).min(sms_of_unit).max(1).ilog2();
    if shape.sequences == 1 && shape.tiles() <= MOST_TURNS * blocks * warps { blocks } else { 1 }
}

#[derive(Debug)]
pub struct Decode {
    pub(super) rows: usize,
    /// Of a block.
    pub(super) teams: usize,
    pub(super) stages: usize,
    pub(super) partial_bytes: usize,
    /// A team's ring, which later holds its partial.
    pub(super) team_bytes: usize,
    pub(super) blocks_per_sm: usize,
    pub(super) blocks: usize,
    /// The blocks that take each unit instead, if the sequence is lone and this is more than 1.
    pub(super) cluster: usize,
    pub(super) units: usize,
    /// Otherwise, a second launch merges the units that are split.
    pub(super) joins: bool,
    pub sharing: Sharing,
}

impl Decode {
    pub fn choose(device: &Device, shape: &Shape) -> Self {
        let in_large_units = Self::with_rows(device, shape, large_unit_rows(shape));
        if !is_small(device, shape) {
            return in_large_units;
        }
        // A cluster merges soonest of all, and may have room only for a few units.
        let in_small_units = Self::with_rows(device, shape, FEW_ROWS);
        if in_small_units.cluster == 1 && in_large_units.cluster > 1 { in_large_units } else { in_small_units }
    }

    fn with_rows(device: &Device, shape: &Shape, wanted_rows: usize) -> Self {
        let Rings { sm_warps, stages } = Rings::choose(device, shape);
        let rows = device.tuned("decode.rows", wanted_rows).min(sm_warps * MANY_ROWS);
        let units = shape.sequences * shape.kv_heads * shape.rows.div_ceil(rows);

        let team_warps = rows.div_ceil(MANY_ROWS);
        let sm_teams = sm_warps / team_warps;
        let blocks_per_sm = device.tuned("decode.blocks_per_sm", blocks_per_sm(device, shape, units)).min(sm_teams);
        let teams = sm_teams / blocks_per_sm;
        let warps = teams * team_warps;
        let partial_bytes = partial_bytes(rows, shape.dim, shape.is_eight_bit());
        let team_bytes = (stages * team_warps * shape.tile_bytes()).max(partial_bytes);

        let unsplit = unsplit_tiles(shape, blocks_per_sm);
        // Each warp should have a tile.
        let most_splits = if shape.tiles() <= unsplit { 1 } else { shape.tiles().div_ceil(warps) };
        let room = (device.sms * blocks_per_sm).min(most_blocks(device));
        let merged = Spread::choose(device, units, room, most_splits.min(splits_for_one_merger(shape, rows)));
        let joins = needs_join(device, shape, rows, merged.splits.max(merged.blocks / units.max(1)));
        // In a cluster, a block also has a partial of its own.
        let fits_cluster = teams * team_bytes + partial_bytes <= device.shared_for(blocks_per_sm);
        let cluster = if fits_cluster { cluster_blocks(device, shape, units, merged.splits, warps) } else { 1 };
        let Spread { blocks, splits } = if joins { Spread::choose(device, units, room, most_splits) } else { merged };

        // Starting a unit costs about half a filling of the rings. The units of one sequence need no such weighing.
        let unit_cost = if shape.sequences == 1 { 0 } else { device.tuned("decode.unit_cost", warps * stages / 2) };
        let sharing = Sharing { splits: splits as u32, unsplit: unsplit as u32, unit_cost: unit_cost as u32 };
        Self { rows, teams, stages, partial_bytes, team_bytes, blocks_per_sm, blocks, cluster, units, joins, sharing }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn every_configuration_fits_its_device() {
        for device in [80, 90, 120].map(Device::typical) {
            for shape in Shape::of_every_kind() {
                let decode = Decode::choose(&device, &shape);
                assert!(decode.teams * decode.team_bytes <= device.shared_bytes, "{shape:?} {decode:?}");
                let partials_bytes = decode.blocks * BLOCK_PARTIALS * decode.partial_bytes;
                assert!(partials_bytes <= scratch_bytes(&device, shape.dim), "{shape:?} {decode:?}");
                assert!((1..=most_blocks(&device)).contains(&decode.blocks), "{shape:?} {decode:?}");
            }
        }
    }

    fn gpt_oss_on_an_h100(sequences: usize, keys: usize) -> Decode {
        let cache = DType::BF16;
        let shape = Shape { dim: 64, cache, sequences, kv_heads: 8, rows: 8, keys, batch_invariant: false };
        Decode::choose(&Device::typical(90), &shape)
    }

    #[test]
    fn only_one_short_sequence_takes_clusters() {
        let cluster = |sequences, keys| gpt_oss_on_an_h100(sequences, keys).cluster;
        assert_eq!(cluster(1, 1024), 8);
        assert_eq!(cluster(1, 128), 1);
        assert_eq!(cluster(1, 1 << 17), 1);
        assert_eq!(cluster(2, 1024), 1);
    }

    #[test]
    fn only_large_merges_take_a_launch() {
        let joins = |kv_heads, rows, dim| {
            let cache = DType::BF16;
            let shape = Shape { dim, cache, sequences: 1, kv_heads, rows, keys: 1 << 15, batch_invariant: false };
            Decode::choose(&Device::typical(90), &shape).joins
        };
        assert!(!joins(8, 4, 128));
        assert!(joins(8, 32, 128));
        assert!(joins(1, 8, 256));
    }

    #[test]
    fn only_long_contexts_are_split() {
        let blocks = |sequences, keys| gpt_oss_on_an_h100(sequences, keys).blocks;
        assert_eq!(blocks(1, 128), 8);
        assert_eq!(blocks(1, 1 << 17), 128);
        assert_eq!(blocks(16, 4096), 128);
    }
}
