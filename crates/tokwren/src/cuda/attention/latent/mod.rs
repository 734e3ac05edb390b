//! Configures latent attention on sm_90a. The top of `attend.cu` explains stages and the warpgroups' roles.

use super::{call, shape::TILE_KEYS, wide::schedule::Schedule};
use crate::{
    DType, Result,
    cuda::runtime::{
        BOX_COLUMNS, BoxSize, Device, Grid, KIB, Kernel, Launch, Matrices, Runtime, TensorMap, WARPGROUP_ROWS,
        WARPGROUP_THREADS, WithMaps, constants,
    },
    ops::plans::{AttentionPlan, CacheLayout},
    workspace::Scratch,
};

const ATTEND: Kernel = Kernel { name: "attention_latent", file: "attention/latent/attend.cu" };

const GATHERERS: usize = 2;
const STAGES: usize = 3;
const STAGE_KEYS: usize = 64;

/// At least `sizeof(Shared)` of `ring.cuh`.
fn shared_bytes(latent_dim: usize) -> usize {
    const PANEL_BYTES: usize = STAGE_KEYS * BOX_COLUMNS * size_of::<u16>();
    /// One step of the latent queries, the barriers, and what the warpgroups tell each other.
    const OTHER_BYTES: usize = 3 * KIB;
    let stage_panels = latent_dim.div_ceil(BOX_COLUMNS).next_multiple_of(GATHERERS) + 1;
    (STAGES * stage_panels + 1) * PANEL_BYTES + OTHER_BYTES
}

/// A half of the cache as a matrix for each page, if a bulk copy can take a tile of it as it is.
fn mappable(plan: &AttentionPlan, half: &CacheLayout, columns: usize) -> Option<Matrices> {
    let view = &half.view;
    let matrices =
        Matrices { address: view.address, outer: view.axis(0), inner: view.axis(1), rows: view.axis(2), columns };
    let has_whole_tiles = plan.options.page_table.is_none() || matrices.rows.size >= TILE_KEYS;
    let is_plain = view.dtype == plan.q.dtype && half.chunk_dims() == columns && half.scale.is_none();
    (has_whole_tiles && is_plain && matrices.can_be_mapped()).then_some(matrices)
}

pub struct Latent {
    rotary_parts: Matrices,
    latents: Matrices,
    query_alignment: usize,
}

impl Latent {
    /// If the call is latent attention, and the device, the types and the cache's layout allow it.
    pub fn choose(device: &Device, plan: &AttentionPlan) -> Option<Self> {
        let latent_queries = plan.latent_queries?;
        if !device.has_wgmma() || plan.q.dtype == DType::F32 || plan.sequences == 0 || !device.allows("latent") {
            return None;
        }
        Some(Self {
            rotary_parts: mappable(plan, &plan.k, plan.dim)?,
            latents: mappable(plan, &plan.v, plan.v_dim)?,
            query_alignment: plan.q.row_alignment().min(latent_queries.row_alignment()),
        })
    }

    /// # Safety
    /// The plan must be validated, and its views and the scratch borrowed.
    pub unsafe fn run(&self, runtime: &Runtime, plan: &AttentionPlan, scratch: Scratch) -> Result<()> {
        let device = &runtime.device;
        let schedule = Schedule::new(device, plan, WARPGROUP_ROWS, 1);
        let tile = BoxSize::rows(TILE_KEYS);
        let maps = [TensorMap::new(runtime, &self.rotary_parts, tile)?, TensorMap::new(runtime, &self.latents, tile)?];
        let call = WithMaps { args: schedule.args(device, plan, scratch), maps };
        // SAFETY: the arguments and the maps are those of a validated plan, and the scratch has a partial for each part.
        unsafe {
            runtime.launch(self.attend(device, plan, &schedule), &call)?;
            schedule.join(runtime, plan, &call.args)
        }
    }

    fn attend(&self, device: &Device, plan: &AttentionPlan, schedule: &Schedule) -> Launch {
        let shared_bytes = shared_bytes(plan.v_dim);
        let constants = constants! {
            ..call::with_tile_constants(schedule.constants(plan), plan, schedule.reads_once(device, plan)),
            ROTARY_DIM: plan.dim,
            SHARED_BYTES: shared_bytes,
            Q_COPY_BYTES: self.query_alignment,
        };
        let threads = (GATHERERS + 1) * WARPGROUP_THREADS;
        Launch { kernel: &ATTEND, constants, grid: Grid { shared_bytes, ..Grid::new(schedule.blocks(plan), threads) } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::limits::HEAD_DIM;

    #[test]
    fn the_largest_latent_fits_an_h100() {
        assert!(shared_bytes(HEAD_DIM) <= Device::typical(90).shared_bytes);
    }
}
