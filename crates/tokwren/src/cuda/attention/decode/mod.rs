//! Launches attention for sequences with few queries, as `choice` has divided it.

mod choice;

pub use self::choice::{Decode, MANY_ROWS, is_small, line_fits, most_rows, scratch_bytes};
use super::call::{self, Args};
use crate::{
    Result,
    cuda::runtime::{Constants, Device, Grid, Kernel, Launch, Runtime, WARP_LANES, constants},
    ops::plans::AttentionPlan,
};

const ATTEND: Kernel = Kernel { name: "attention_decode", file: "attention/decode/attend.cu" };
const JOIN: Kernel = Kernel { name: "attention_decode_join", file: "attention/decode/join.cu" };

/// Whether a call has one sequence, whose length alone says what its queries see.
fn is_lone(plan: &AttentionPlan) -> bool {
    let options = &plan.options;
    plan.sequences == 1
        && options.query_offsets.is_none()
        && options.starts.is_none()
        && options.query_positions.is_none()
}

impl Decode {
    /// # Safety
    /// `args` must be those of a validated plan, with this one's `sharing` and [`scratch_bytes`] to merge in.
    pub unsafe fn run(&self, runtime: &Runtime, plan: &AttentionPlan, args: &Args) -> Result<()> {
        const JOIN_THREADS: usize = 256;
        let device = &runtime.device;
        let cluster = if is_lone(plan) { self.cluster } else { 1 };
        let joins = self.joins && cluster == 1;
        let unit_blocks = if cluster > 1 { cluster } else { self.sharing.splits as usize };
        let has_unit_rows = cluster > 1 || (is_lone(plan) && self.blocks == self.units * unit_blocks);
        let (blocks_x, blocks_y) = if has_unit_rows { (unit_blocks, self.units) } else { (self.blocks, 1) };
        let grid = Grid { blocks_y, cluster, ..Grid::new(blocks_x, JOIN_THREADS) };
        let of_line = constants! {
            ..call::with_tile_constants(call::constants(plan), plan, device.allows("read_once")),
            ROWS: self.rows,
            PARTIAL_BYTES: self.partial_bytes,
            LONE: has_unit_rows,
            CLUSTER: cluster,
        };
        // SAFETY: as the caller promises.
        unsafe { runtime.launch(self.attend(device, of_line.clone(), grid, joins), args)? };
        if joins {
            let constants = constants!(..of_line, THREADS: JOIN_THREADS);
            // SAFETY: as the caller promises, and the launch above has left its partials.
            unsafe { runtime.launch(Launch { kernel: &JOIN, constants, grid }, args)? };
        }
        Ok(())
    }

    /// `of_line` are the constants of `line.cuh` and `partial.cuh`, and `blocks` has the grid's shape.
    fn attend(&self, device: &Device, of_line: Constants, blocks: Grid, joins: bool) -> Launch {
        // A block that is alone on its SM has the registers to read more partials at once.
        let merge_batch: usize = if self.blocks_per_sm == 1 { 16 } else { 8 };
        let warp_rows = self.rows.min(MANY_ROWS);
        let constants = constants! {
            ..of_line,
            TEAMS: self.teams,
            WARP_ROWS: warp_rows,
            STAGES: self.stages,
            TEAM_BYTES: self.team_bytes,
            MERGE_BATCH: merge_batch,
            JOINED: joins,
            GUESS: device.dependent_launch && device.allows("decode.guess"),
            BLOCKS_PER_SM: self.blocks_per_sm,
        };
        let block_partial_bytes = if blocks.cluster > 1 { self.partial_bytes } else { 0 };
        let shared_bytes = self.teams * self.team_bytes + block_partial_bytes;
        let shared_bytes = device.shared_to_fit_only(self.blocks_per_sm, shared_bytes);
        let threads = self.teams * self.rows / warp_rows * WARP_LANES;
        Launch { kernel: &ATTEND, constants, grid: Grid { threads, shared_bytes, ..blocks } }
    }
}
