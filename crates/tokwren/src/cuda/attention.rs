//! Launches attention: the decode kernel for sequences with few queries, and the prefill kernel for the others.

use super::{
    Cuda,
    device::Device,
    driver::Grid,
    launch::{Tensor, constants},
};
use crate::{DType, Result, ops::plans::AttentionPlan, workspace::Scratch};

const TILE_KEYS: usize = 16;
/// The most rows that a sequence may have for each KV head, and still be decoded.
const DECODE_ROWS: usize = 64;
const MOST_BLOCKS_PER_SM: usize = 8;

#[repr(C)]
struct Args {
    lengths: Tensor,
    query_offsets: Tensor,
    starts: Tensor,
    query_positions: Tensor,
    page_table: Tensor<2>,
    q: Tensor<2>,
    cache: [Tensor<4>; 2],
    out: Tensor<2>,
    lse: Tensor<2>,
    sinks: Tensor,
    slopes: Tensor,
    cache_scales: [Tensor; 2],
    partials: usize,
    arrivals: usize,
    tokens: u32,
    sequences: u32,
    kv_heads: u32,
    pages: u32,
    capacity: u32,
    window: u32,
    queries: u32,
    most_queries: u32,
    splits: u32,
    unsplit: u32,
    unit_cost: u32,
    scale: f32,
    soft_cap: f32,
}

/// What the host knows of a call's work.
#[derive(Clone, Copy, Debug)]
struct Shape {
    dim: usize,
    cache: DType,
    sequences: usize,
    kv_heads: usize,
    /// Of a typical decoded sequence, for each KV head.
    rows: usize,
    /// The most that a sequence can see.
    keys: usize,
    batch_invariant: bool,
}

impl Shape {
    /// `TILE_BYTES` of `attention_tile.cuh`.
    fn tile_bytes(&self) -> usize {
        let key_bytes = (self.dim * self.cache.size()).next_multiple_of(if self.cache == DType::F32 { 64 } else { 32 });
        2 * TILE_KEYS * if key_bytes.is_multiple_of(64) { key_bytes } else { key_bytes + 16 }
    }
}

/// `sizeof(Partial)` of `attention_decode.cu`.
fn partial_bytes(rows: usize, dim: usize, eight_bit: bool) -> usize {
    rows * 4 * (dim.next_multiple_of(32) + if eight_bit { 16 } else { 8 } + 2)
}

fn most_blocks(device: &Device) -> usize {
    (device.sms * MOST_BLOCKS_PER_SM).min(Scratch::COUNTERS)
}

pub(super) fn scratch_bytes(device: &Device, dim: usize) -> usize {
    Scratch::room(&[2 * most_blocks(device) * partial_bytes(16, dim, true)])
}

#[derive(Debug)]
struct Decode {
    rows: usize,
    warps: usize,
    stages: usize,
    warp_bytes: usize,
    blocks_per_sm: usize,
    blocks: usize,
    splits: usize,
    unsplit: usize,
    unit_cost: usize,
}

impl Decode {
    fn choose(device: &Device, shape: &Shape) -> Self {
        let (tile_bytes, tiles) = (shape.tile_bytes(), shape.keys.div_ceil(TILE_KEYS));
        // Units of 8 rows read the keys again for each, but a call that small waits on its merges, which they spread.
        let small =
            shape.sequences * shape.kv_heads * tiles * tile_bytes * shape.rows.div_ceil(8) <= device.sms * (192 << 10);
        let rows =
            device.tuned("decode.rows", if (shape.rows <= 8 || small) && !shape.batch_invariant { 8 } else { 16 });
        let units = shape.sequences * shape.kv_heads * shape.rows.div_ceil(rows);

        // With many units, small blocks hide the pause between one unit and the next behind each other.
        let most = if tiles <= 8 && units >= MOST_BLOCKS_PER_SM * device.sms { MOST_BLOCKS_PER_SM } else { 4 };
        let wanted = if shape.batch_invariant { 1 } else { units.div_ceil(device.sms).next_power_of_two().min(most) };
        let room_for_rings = MOST_BLOCKS_PER_SM * device.shared_for(MOST_BLOCKS_PER_SM);
        // Enough bytes in flight to cover memory's latency. More only makes some SMs finish later than others.
        let in_flight = (device.tuned("decode.kib", 72) << 10).min(room_for_rings);
        let most_warps = device.tuned("decode.sm_warps", 8);
        let fit = (in_flight.max(136 << 10).min(room_for_rings) / (2 * tile_bytes)).max(1);
        let sm_warps = most_warps.min(1 << fit.ilog2());
        let stages = (in_flight / (sm_warps * tile_bytes)).clamp(2, 6);
        let warp_bytes = (stages * tile_bytes).max(partial_bytes(rows, shape.dim, shape.cache.size() == 1));
        let blocks_per_sm = device.tuned("decode.blocks_per_sm", wanted).min(sm_warps);
        let (warps, room) = (sm_warps / blocks_per_sm, (device.sms * blocks_per_sm).min(most_blocks(device)));

        // Merging across blocks takes about as long as an SM needs for this many tiles.
        let unsplit =
            if shape.batch_invariant { i32::MAX as usize } else { (128 << 10) / (tile_bytes * blocks_per_sm) };
        // One block reads all of a unit's partials, so past the square root more splits cost more than they save.
        let balanced = (2 * tiles * tile_bytes / partial_bytes(rows, shape.dim, false)).isqrt().max(1);
        let useful = if tiles <= unsplit { 1 } else { tiles.div_ceil(warps).min(balanced) };
        // A grid that equal sequences fill exactly spares blocks a second unit, which is worth a few idle SMs.
        let splits = device.tuned("decode.splits", (room / units.max(1)).clamp(1, useful));
        let exact = (units * splits).div_ceil(units.div_ceil(room).max(1));
        let (blocks, splits) =
            if 4 * exact >= 3 * room || splits == useful { (exact.clamp(1, room), splits) } else { (room, 1) };
        let unit_cost = if shape.sequences == 1 { 0 } else { device.tuned("decode.unit_cost", warps * stages / 2) };
        Self { rows, warps, stages, warp_bytes, blocks_per_sm, blocks, splits, unsplit, unit_cost }
    }
}

#[derive(Debug)]
struct Prefill {
    warp_rows: usize,
    tiles: usize,
    stages: usize,
    shared_bytes: usize,
}

impl Prefill {
    const WARPS: usize = 4;

    fn choose(device: &Device, shape: &Shape) -> Self {
        // Two products for each operand halve the reads of shared memory, where registers allow it.
        let warp_rows =
            device.tuned("prefill.rows", if shape.dim <= 96 && shape.cache != DType::F32 { 32 } else { 16 });
        let tiles = device.tuned(
            "prefill.tiles",
            [4, 2].into_iter().find(|tiles| tiles * shape.tile_bytes() <= 32 << 10).unwrap_or(1),
        );
        let stages = device.tuned("prefill.stages", (device.shared_for(2) / (tiles * shape.tile_bytes())).clamp(2, 3));
        Self { warp_rows, tiles, stages, shared_bytes: stages * tiles * shape.tile_bytes() }
    }
}

pub(super) unsafe fn run(cuda: &Cuda, plan: &AttentionPlan, mut scratch: Scratch) -> Result<()> {
    let &AttentionPlan {
        q, out, k, v, options, tokens, sequences, kv_heads, ratio, dim, capacity, max_queries, ..
    } = plan;
    let (device, ragged, most_queries) =
        (&cuda.device, options.query_offsets.is_some(), (DECODE_ROWS / ratio).clamp(1, 16));
    // The decode kernel is right for any number of queries, as long as its line of work fits an i32.
    let longest_line =
        (tokens * ratio + 8 * sequences) * kv_heads / 8 * (capacity / TILE_KEYS + 2 * most_blocks(device));
    let prefill = max_queries > most_queries || (ragged && longest_line > i32::MAX as usize);
    let decode = ragged || !prefill;

    let (queries, window) = (
        if max_queries > most_queries { 1 } else { max_queries },
        options.window.filter(|_| options.query_positions.is_none()),
    );
    let keys = window.map_or(capacity, |window| capacity.min(window + most_queries + TILE_KEYS));
    let shape = Shape {
        dim,
        cache: k.view.dtype,
        sequences,
        kv_heads,
        rows: queries * ratio,
        keys,
        batch_invariant: options.batch_invariant,
    };
    let config = Decode::choose(device, &shape);
    let [pages, _, slots, _] = k.shape();
    let args = Args {
        lengths: options.lengths.into(),
        query_offsets: options.query_offsets.into(),
        starts: options.starts.into(),
        query_positions: options.query_positions.into(),
        page_table: options.page_table.into(),
        q: q.into(),
        cache: [k.view.into(), v.view.into()],
        out: out.into(),
        lse: options.lse.into(),
        sinks: options.sinks.into(),
        slopes: options.alibi_slopes.into(),
        cache_scales: [k.scale.into(), v.scale.into()],
        partials: scratch.take(scratch_bytes(device, dim)),
        arrivals: scratch.counters,
        tokens: tokens as u32,
        sequences: sequences as u32,
        kv_heads: kv_heads as u32,
        pages: pages.min(i32::MAX as usize) as u32,
        capacity: capacity as u32,
        window: options.window.unwrap_or(0) as u32,
        queries: max_queries as u32,
        most_queries: if prefill { most_queries } else { tokens } as u32,
        splits: config.splits as u32,
        unsplit: config.unsplit as u32,
        unit_cost: config.unit_cost as u32,
        scale: plan.scale,
        soft_cap: options.soft_cap.unwrap_or(0.0),
    };
    let shared = constants! {
        Q: q.dtype,
        Cache: shape.cache,
        Out: out.dtype,
        Sink: options.sinks,
        Slope: options.alibi_slopes,
        DIM: dim,
        RATIO: ratio,
        PAGE: if options.page_table.is_some() { slots } else { 0 },
        KEY_CHUNK: k.view.shape()[4],
        SLOTS_ADJACENT: [k, v].iter().all(|half| half.view.strides[2] == half.view.shape()[4]),
        COPY_BYTES: k.view.vector_width().min(v.view.vector_width()) * shape.cache.size(),
        ROWS_ALIGNED: q.vector_width() >= 2 && out.vector_width() >= 4,
        SOFT_CAP: options.soft_cap.is_some(),
        ALIBI: options.alibi_slopes.is_some(),
    };

    if prefill {
        let Prefill { warp_rows, tiles, stages, shared_bytes } = Prefill::choose(device, &shape);
        // Each sequence has at most one block that is not full.
        let row_tiles = tokens * ratio / (Prefill::WARPS * warp_rows) + sequences.min(tokens / most_queries);
        let grid = Grid { shared_bytes, ..Grid::new((row_tiles * kv_heads).max(1), 32 * Prefill::WARPS) };
        let blocks_per_sm = device.tuned("prefill.blocks_per_sm", 2);
        let constants = constants! {
            ..shared.clone(),
            READ_ONCE: false,
            WARP_ROWS: warp_rows,
            TILES: tiles,
            STAGES: stages,
            SHARED_BYTES: shared_bytes,
            BLOCKS_PER_SM: blocks_per_sm,
        };
        // SAFETY: the arguments are those of a validated plan.
        unsafe { cuda.launch("attention_prefill", constants, grid, &args)? };
    }
    if decode {
        let Decode { rows, warps, stages, warp_bytes, blocks_per_sm, blocks, .. } = config;
        let grid = Grid {
            shared_bytes: device.shared_to_fit_only(blocks_per_sm, warps * warp_bytes),
            ..Grid::new(blocks, 32 * warps)
        };
        let constants = constants! {
            ..shared,
            ROWS: rows,
            READ_ONCE: device.tuned("read_once", 1),
            WARPS: warps,
            STAGES: stages,
            WARP_BYTES: warp_bytes,
            PARTIAL_BYTES: partial_bytes(rows, dim, shape.cache.size() == 1),
            MERGE_BATCH: if blocks_per_sm == 1 { 16usize } else { 8 },
            GUESS: device.has_dependent_launch() && device.tuned("decode.guess", 1) == 1,
            BLOCKS_PER_SM: blocks_per_sm,
        };
        // SAFETY: as above, and the scratch has two partials and a counter for each block.
        unsafe { cuda.launch("attention_decode", constants, grid, &args)? };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(sequences: usize, keys: usize) -> Shape {
        Shape { dim: 64, cache: DType::BF16, sequences, kv_heads: 8, rows: 8, keys, batch_invariant: false }
    }

    #[test]
    fn every_configuration_fits_its_device() {
        for device in [80, 90, 120].map(Device::typical) {
            for (dim, cache) in
                (8..=256).step_by(8).flat_map(|dim| [DType::F32, DType::F16, DType::E4M3].map(|cache| (dim, cache)))
            {
                for (sequences, rows) in [(0, 1), (1, 1), (3, 64), (40, 16), (5000, 4)] {
                    let shape = Shape { dim, cache, rows, ..shape(sequences, 4096) };
                    let decode = Decode::choose(&device, &shape);
                    assert!(decode.warps * decode.warp_bytes <= device.shared_bytes, "{shape:?} {decode:?}");
                    assert!((1..=most_blocks(&device)).contains(&decode.blocks), "{shape:?} {decode:?}");
                    assert!(Prefill::choose(&device, &shape).shared_bytes <= device.shared_bytes, "{shape:?}");
                }
            }
        }
    }

    #[test]
    fn only_long_contexts_are_split() {
        let blocks = |sequences, keys| Decode::choose(&Device::typical(90), &shape(sequences, keys)).blocks;
        assert_eq!([blocks(1, 128), blocks(1, 1 << 17), blocks(16, 4096)], [8, 128, 128]);
    }
}
