//! The host's side of `schedule.cuh`: how many items a call may have, and the joining of its split units.

use super::footprint::{MOST_BLOCKS_PER_SM, MOST_ROWS, partial_bytes};
use crate::{
    Result,
    cuda::{
        attention::{
            call::{self, Args, Merging},
            shape::{Shape, TILE_KEYS},
        },
        runtime::{Constants, Device, Grid, Kernel, Launch, Runtime, constants},
    },
    ops::plans::AttentionPlan,
    workspace::Scratch,
};

const JOIN: Kernel = Kernel { name: "attention_wide_join", file: "attention/wide/join.cu" };

/// It also holds one partial of twice the rows for each SM.
pub fn scratch_bytes(device: &Device, value_dim: usize) -> usize {
    Scratch::room(&[device.sms * MOST_BLOCKS_PER_SM * partial_bytes(MOST_ROWS, value_dim)])
}

pub struct Schedule {
    /// The most in a unit.
    rows: usize,
    /// The most units that the call can have, however its tokens fall into sequences.
    most_units: usize,
    /// A part of this many tiles is not cut further.
    short_part: usize,
    /// The most parts that split units have together. Zero if none can be split.
    most_parts: usize,
}

impl Schedule {
    pub fn new(device: &Device, plan: &AttentionPlan, rows: usize, blocks_per_sm: usize) -> Self {
        /// A partial is as large as two or three tiles, and is both written and read.
        const SHORT_PART: usize = 4;
        let units_per_kv_head = match plan.options.query_offsets {
            // Each sequence has at most one unit that is not full.
            Some(_) => plan.tokens * plan.ratio / rows + plan.sequences.min(plan.tokens),
            None => plan.sequences * (plan.max_queries * plan.ratio).div_ceil(rows),
        };
        let most_units = units_per_kv_head * plan.kv_heads;
        let short_part = device.tuned("wide.share", SHORT_PART);
        let parts_per_unit = Shape::of(plan, plan.max_queries).tiles() / short_part;
        let may_split = parts_per_unit > 1 && !plan.options.batch_invariant;
        let room = device.sms * blocks_per_sm;
        // Twice as many as are wanted, since the kernel rounds a share up and a unit's parts down.
        let most_parts = if may_split { room.min(2 * most_units * parts_per_unit) } else { 0 };
        Self { rows, most_units, short_part, most_parts }
    }

    pub fn blocks(&self, plan: &AttentionPlan) -> usize {
        // The units of one sequence are all split, or none is.
        if plan.sequences == 1 { self.most_parts.max(self.most_units) } else { self.most_parts + self.most_units }
    }

    /// Whether a sequence has only one unit. Otherwise the others find its keys in L2.
    pub fn reads_once(&self, device: &Device, plan: &AttentionPlan) -> bool {
        plan.max_queries == 1 && plan.ratio <= self.rows && device.allows("read_once")
    }

    pub fn args(&self, device: &Device, plan: &AttentionPlan, mut scratch: Scratch) -> Args {
        let merging = Merging { partials: scratch.take(scratch_bytes(device, plan.v_dim)), arrivals: 0 };
        Args::for_wide(plan, self.most_parts, merging)
    }

    /// The constants of `call.cuh`, `item.cuh` and `schedule.cuh`.
    pub fn constants(&self, plan: &AttentionPlan) -> Constants {
        constants! {
            ..call::constants(plan),
            ROWS: self.rows,
            PARTIAL_BYTES: partial_bytes(self.rows, plan.v_dim),
            KEYS_PER_TILE: TILE_KEYS,
            SHORT_PART: self.short_part,
        }
    }

    /// Merges the parts of split units, if there may be any.
    ///
    /// # Safety
    /// `args` must be from [`Self::args`], and the last launch must have left its partials there.
    pub unsafe fn join(&self, runtime: &Runtime, plan: &AttentionPlan, args: &Args) -> Result<()> {
        /// The partials that a thread has in flight. More would make the code longer than a short join can afford.
        const BATCH: usize = 4;
        const FEW_PARTS: usize = 64;
        /// However few the parts are, the whole GPU shares their rows.
        const BLOCKS_PER_SM: usize = 2;
        if self.most_parts == 0 {
            return Ok(());
        }
        let warps = if self.most_parts <= FEW_PARTS { 8 } else { 16 };
        let constants = constants!(..self.constants(plan), WARPS: warps, BATCH: BATCH);
        let blocks_y = (BLOCKS_PER_SM * runtime.device.sms / self.most_parts).max(1);
        let grid = Grid { blocks_y, needs_l1: true, ..Grid::of_warps(self.most_parts, warps) };
        let launch = Launch { kernel: &JOIN, constants, grid };
        // SAFETY: as the caller promises.
        unsafe { runtime.launch(launch, args) }
    }
}
