//! About how long a dense product takes, divided in some way. The constants are fitted to an H100.

use super::{
    INPUT_ROW_BYTES,
    tour::{Dense, Division},
};
use crate::cuda::product::call::Tour;

pub const MEMORY_BYTES_PER_CYCLE: usize = 1800;
const L2_BYTES_PER_CYCLE: usize = 3900;
const SM_BYTES_PER_CYCLE: usize = 52;
/// To launch, fill the ring and end. It matters only beside the cost of patches.
const FIXED_CYCLES: usize = 8000;
/// To write one slot's results.
const WRITE_CYCLES: usize = 12;

pub fn cycles(dense: Dense, division: &Division) -> usize {
    let Division { group_size, cluster, workers, tour } = *division;
    let waves = tour.whole_units as usize / workers;
    let has_line = tour.lined_units > 0;
    let stages = waves * dense.stages() + if has_line { tour.share as usize } else { 0 };
    let writing = (waves + usize::from(has_line)) * group_size * WRITE_CYCLES;

    let multiplying = stages * stage_cycles(dense, division);
    let reading = (dense.weight_bytes() + dense.input_bytes()) / MEMORY_BYTES_PER_CYCLE;
    let blocks = (tour.whole_units + tour.lined_units) as usize * cluster;
    let fetching = blocks * dense.stages() * fetched_bytes(dense, division) / L2_BYTES_PER_CYCLE;
    let joining = if has_line { join_cycles(dense, division) } else { 0 };
    FIXED_CYCLES + overlapped([multiplying, reading, fetching]) + writing + joining
}

/// A little more than the longest, and the more so the closer another comes to it.
pub fn overlapped(cycles: [usize; 3]) -> usize {
    let fourth_powers: f64 = cycles.iter().map(|&cycles| (cycles as f64).powi(4)).sum();
    fourth_powers.sqrt().sqrt() as usize
}

/// What a block asks of L2 for a stage.
fn fetched_bytes(dense: Dense, division: &Division) -> usize {
    dense.shape.weight_bytes() + division.group_size * INPUT_ROW_BYTES / division.cluster
}

/// The longest of its products, its decoding and its copies.
fn stage_cycles(dense: Dense, division: &Division) -> usize {
    const CYCLES_PER_SLOT: usize = 4;
    const DECODE_CYCLES: usize = 500;
    const HANDOVER_CYCLES: usize = 24;
    let multiplying = dense.shape.width(division.group_size) * CYCLES_PER_SLOT;
    let decoding = if dense.shape.is_bulk { 0 } else { DECODE_CYCLES };
    let copying = fetched_bytes(dense, division) / SM_BYTES_PER_CYCLE;
    multiplying.max(decoding).max(copying) + HANDOVER_CYCLES
}

/// A worker leaves the sums of each of its portions, and the last of a team reads them all.
fn join_cycles(dense: Dense, division: &Division) -> usize {
    /// A fence and an atomic.
    const ARRIVAL_CYCLES: usize = 2400;
    /// For each slot of a portion.
    const LEAVE_CYCLES: usize = 18;
    const READ_CYCLES: usize = 10;
    let Tour { share, span, .. } = division.tour;
    if share as usize >= dense.stages() {
        return 0;
    }
    let straddles = usize::from(!span.is_multiple_of(share));
    let others = span.div_ceil(share) as usize + straddles - 1;
    let slots = dense.shape.width(division.group_size);
    (1 + straddles) * (ARRIVAL_CYCLES + slots * LEAVE_CYCLES) + others * slots * READ_CYCLES
}
