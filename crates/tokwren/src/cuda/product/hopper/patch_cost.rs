//! About how long a dense product takes, cut into patches in some way. The constants are fitted to an H200, except for
//! the bandwidth of memory, which is an H100's.

use super::{
    INPUT_ROW_BYTES,
    cost::{MEMORY_BYTES_PER_CYCLE, overlapped},
    patches::{Patching, Sizes},
};
use crate::cuda::runtime::{Device, WARPGROUP_ROWS};

pub fn cycles(device: &Device, sizes: Sizes, way: Patching) -> usize {
    /// More than L2 reads, since SMs that ask for a line together are served together.
    const L2_BYTES_PER_CYCLE: usize = 8500;
    let stages = sizes.column_tiles.div_ceil(way.splits);
    // Weights count half as much again, since they are never in L2 beforehand.
    let fetched_lines = way.tokens / way.row_blocks + way.rows / way.token_blocks * 3 / 2;

    let multiplying = stages * stage_cycles(way);
    let reading = (sizes.tokens + sizes.rows) * sizes.column_tiles * INPUT_ROW_BYTES / MEMORY_BYTES_PER_CYCLE;
    let fetching = way.blocks(sizes) * stages * fetched_lines * INPUT_ROW_BYTES / L2_BYTES_PER_CYCLE;
    start_cycles(device, sizes, way) + overlapped([multiplying, reading, fetching]) + end_cycles(way)
}

/// Blocks that find an idle SM start beside the kernel before, which is taken to be as large. The others start late.
fn start_cycles(device: &Device, sizes: Sizes, way: Patching) -> usize {
    const LEAST_CYCLES: usize = 3100;
    const LATE_CYCLES: usize = 2700;
    const CYCLES_PER_CLUSTER_BLOCK: usize = 100;
    let blocks = way.blocks(sizes);
    let late_blocks = (2 * blocks).saturating_sub(device.sms);
    LEAST_CYCLES + LATE_CYCLES * late_blocks / blocks + CYCLES_PER_CLUSTER_BLOCK * way.cluster()
}

/// The longer of its products and its copies.
fn stage_cycles(way: Patching) -> usize {
    /// For each warpgroup.
    const CYCLES_PER_ROW: usize = 2;
    const SM_BYTES_PER_CYCLE: usize = 80;
    const LEAST_CYCLES: usize = 206;
    const HANDOVER_CYCLES: usize = 24;
    let multiplying = way.tokens.div_ceil(WARPGROUP_ROWS) * way.rows * CYCLES_PER_ROW;
    let copying = (way.tokens + way.rows) * INPUT_ROW_BYTES / SM_BYTES_PER_CYCLE;
    multiplying.max(copying).max(LEAST_CYCLES) + HANDOVER_CYCLES
}

/// A block reads the other splits' sums for its share of the patch, and writes that.
fn end_cycles(way: Patching) -> usize {
    const RESULTS_PER_CYCLE: usize = 7;
    const OTHERS_SUMS_PER_CYCLE: usize = 3;
    const MEETING_CYCLES: usize = 530;
    let share = way.tokens * way.rows / way.splits;
    let joining = if way.splits > 1 { MEETING_CYCLES + share * (way.splits - 1) / OTHERS_SUMS_PER_CYCLE } else { 0 };
    joining + share / RESULTS_PER_CYCLE
}
