//! Configures the attention kernel whose warps divide a head, and the one that joins its parts. The top of `attend.cu`
//! explains items, slices and rings.

mod footprint;
pub mod schedule;

use self::{
    footprint::{Heads, MOST_BLOCKS_PER_SM, MOST_ROWS, OCTET, WARPS, partial_bytes},
    schedule::Schedule,
};
use super::{call, shape::LARGEST_HEAD};
use crate::{
    DType, Result,
    cuda::runtime::{Device, Grid, KIB, Kernel, Launch, Runtime, constants},
    ops::plans::AttentionPlan,
    workspace::Scratch,
};

const ATTEND: Kernel = Kernel { name: "attention_wide", file: "attention/wide/attend.cu" };

/// Room for the kernel's own `__shared__` variables.
const STATIC_BYTES: usize = 128;

/// Whether a call is for this kernel. The override `wide=1` gives it every call.
pub fn is_needed(device: &Device, plan: &AttentionPlan) -> bool {
    let is_usual = plan.dim == plan.v_dim && plan.dim <= LARGEST_HEAD && plan.latent_queries.is_none();
    !is_usual || device.tuned("wide", 0) != 0
}

/// Every unit reads its keys, so a unit has as many rows as registers allow, but no more than a decode step fills.
fn unit_rows(heads: &Heads, ratio: usize, is_decoding: bool) -> usize {
    // The rest are for addresses, the softmax and operands, which in f32 are split in two.
    const ROW_REGISTERS: usize = 216;
    const F32_ROW_REGISTERS: usize = 160;
    let registers = if heads.query == DType::F32 { F32_ROW_REGISTERS } else { ROW_REGISTERS };
    let most = (registers / heads.octet_registers() * OCTET).min(MOST_ROWS);
    if !is_decoding {
        return most;
    }
    let units = ratio.div_ceil(most);
    ratio.div_ceil(units).next_multiple_of(OCTET)
}

#[derive(Debug)]
struct Block {
    rows: usize,
    stages: usize,
    shared_bytes: usize,
    blocks_per_sm: usize,
}

impl Block {
    /// Two blocks hide each other's barriers, if each can still have tiles in flight while it works on one.
    fn choose(device: &Device, heads: &Heads, rows: usize) -> Self {
        const STAGES_TO_SHARE_AN_SM: usize = 3;
        let shared = Self::fitting(device, heads, rows, MOST_BLOCKS_PER_SM);
        let fits = shared.shared_bytes + STATIC_BYTES <= device.shared_for(MOST_BLOCKS_PER_SM);
        if fits && shared.stages >= STAGES_TO_SHARE_AN_SM { shared } else { Self::fitting(device, heads, rows, 1) }
    }

    fn fitting(device: &Device, heads: &Heads, rows: usize, blocks_per_sm: usize) -> Self {
        /// Enough for a block that is alone on its SM to cover memory's latency.
        const IN_FLIGHT_KIB: usize = 72;
        const MOST_STAGES: usize = 6;
        let wanted = (device.tuned("wide.kib", IN_FLIGHT_KIB) * KIB).div_ceil(heads.tile_bytes());
        let room = device.shared_for(blocks_per_sm) - STATIC_BYTES - heads.exchange_bytes(rows);
        let stages = wanted.min(room / heads.tile_bytes()).clamp(1, MOST_STAGES);
        let working_bytes = stages * heads.tile_bytes() + heads.exchange_bytes(rows);
        Self { rows, stages, shared_bytes: working_bytes.max(partial_bytes(rows, heads.value_dim)), blocks_per_sm }
    }
}

struct Wide {
    heads: Heads,
    block: Block,
    schedule: Schedule,
}

impl Wide {
    fn choose(device: &Device, plan: &AttentionPlan) -> Self {
        let heads = Heads::of(plan);
        let is_decoding = plan.max_queries == 1 && !plan.options.batch_invariant;
        let rows = device.tuned("wide.rows", unit_rows(&heads, plan.ratio, is_decoding));
        let block = Block::choose(device, &heads, rows);
        let schedule = Schedule::new(device, plan, block.rows, block.blocks_per_sm);
        Self { heads, block, schedule }
    }

    fn attend(&self, device: &Device, plan: &AttentionPlan) -> Launch {
        let Self { heads, block, schedule } = self;
        let constants = constants! {
            ..call::with_tile_constants(schedule.constants(plan), plan, schedule.reads_once(device, plan)),
            WARPS: WARPS,
            KEY_DIM: heads.key_dim,
            KEY_SLICE: heads.key_slice(),
            VALUE_SLICE: heads.value_slice(),
            LATENT: heads.is_latent,
            STAGES: block.stages,
            SHARED_BYTES: block.shared_bytes,
            BLOCKS_PER_SM: block.blocks_per_sm,
        };
        let shared_bytes = device.shared_to_fit_only(block.blocks_per_sm, block.shared_bytes);
        let grid = Grid { shared_bytes, ..Grid::of_warps(schedule.blocks(plan), WARPS) };
        Launch { kernel: &ATTEND, constants, grid }
    }
}

/// # Safety
/// The plan must be validated, and its views and the scratch borrowed.
pub unsafe fn run(runtime: &Runtime, plan: &AttentionPlan, scratch: Scratch) -> Result<()> {
    let device = &runtime.device;
    let wide = Wide::choose(device, plan);
    let args = wide.schedule.args(device, plan, scratch);
    // SAFETY: the arguments are those of a validated plan, and the scratch has a partial for each part.
    unsafe {
        runtime.launch(wide.attend(device, plan), &args)?;
        wide.schedule.join(runtime, plan, &args)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        DType::{BF16, E4M3, F32},
        ops::limits::{HEAD_DIM, ROTARY},
    };

    fn heads_of_every_kind() -> Vec<Heads> {
        let mut all = Vec::new();
        for (query, cache) in [(F32, F32), (BF16, BF16), (BF16, E4M3)] {
            for key_dim in (8..=HEAD_DIM).step_by(8) {
                for value_dim in (8..=HEAD_DIM).step_by(8) {
                    all.push(Heads { key_dim, value_dim, is_latent: key_dim <= ROTARY, query, cache });
                }
            }
        }
        all
    }

    #[test]
    fn every_configuration_fits_its_device() {
        for device in [80, 90, 120].map(Device::typical) {
            for heads in heads_of_every_kind() {
                for is_decoding in [false, true] {
                    let block = Block::choose(&device, &heads, unit_rows(&heads, 1, is_decoding));
                    let room = device.shared_for(block.blocks_per_sm);
                    assert!(block.rows >= OCTET && block.shared_bytes + STATIC_BYTES <= room, "{heads:?} {block:?}");
                }
            }
        }
    }

    #[test]
    fn a_decode_step_reads_a_latent_as_few_times_as_registers_allow() {
        let heads = Heads { key_dim: 64, value_dim: 512, is_latent: true, query: BF16, cache: BF16 };
        let rows = [5, 16, 20, 40, 128].map(|ratio| unit_rows(&heads, ratio, true));
        assert_eq!(rows, [8, 16, 24, 24, 32]);
    }
}
