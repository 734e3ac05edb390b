//! Launches the rule in chunks, for long runs.

use super::call::{self, Args};
use crate::{
    Result,
    cuda::runtime::{Device, Grid, Kernel, Launch, Runtime, WARP_LANES, constants},
    ops::plans::Rule,
};

const KERNEL: Kernel = Kernel { name: "delta_chunks", file: "delta_rule/chunks.cu" };

const CHUNK: usize = 16;
const HOLDING_WARPS: usize = 2;
const SM_SCHEDULERS: usize = 4;
/// Preparing a chunk is about three times the work of going through one.
const LONGEST_ROUND: usize = 4;
/// A warp holds 16 columns of every row in registers.
const MOST_ROWS: usize = 128;
/// The values of a query or a key that a lane takes together.
const OCTET: usize = 8;

/// The tokens from which a run goes in chunks, if any of this call's can. A shorter one would mostly wait for its
/// first round.
pub fn long_run(device: &Device, plan: &Rule) -> Option<usize> {
    let runs = plan.runs;
    let longest = if runs.offsets.is_some() { runs.tokens } else { runs.tokens / runs.sequences };
    let least = device.tuned("delta.long_run", LONGEST_ROUND * CHUNK).max(1);
    (plan.k_dim <= MOST_ROWS && longest >= least).then_some(least)
}

/// At least the size of `Chunk` in `chunk.cuh`, which checks it.
fn chunk_bytes(plan: &Rule) -> usize {
    const BESIDE_QUERIES_AND_KEYS: usize = 8832;
    2 * CHUNK * plan.k_dim.next_multiple_of(WARP_LANES) * size_of::<f32>() + BESIDE_QUERIES_AND_KEYS
}

pub unsafe fn run(runtime: &Runtime, plan: &Rule, args: &Args) -> Result<()> {
    let device = &runtime.device;
    let chunk_bytes = chunk_bytes(plan);
    let round = LONGEST_ROUND.min(device.shared_bytes / (2 * chunk_bytes));
    // See `chunks.cu`.
    let idle_warps = if HOLDING_WARPS + round > SM_SCHEDULERS { HOLDING_WARPS } else { 0 };
    let constants = constants! {
        ..call::constants(plan),
        WIDTH: plan.qkv.vector_width().min(OCTET),
        ROUND: round,
        IDLE_WARPS: idle_warps,
        CHUNK_BYTES: chunk_bytes,
    };
    // Most runs may be short, so blocks go through several, and there are only enough to fill the card.
    let bands = call::bands(plan);
    let blocks_y = (device.sms / bands).min(plan.runs.sequences).max(1);
    let grid = Grid {
        blocks_y,
        shared_bytes: 2 * round * chunk_bytes,
        ..Grid::of_warps(bands, HOLDING_WARPS + round + idle_warps)
    };
    // SAFETY: the arguments are those of a validated plan.
    unsafe { runtime.launch(Launch { kernel: &KERNEL, constants, grid }, args) }
}
