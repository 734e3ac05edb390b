//! Attention, and writing its cache. docs/kernels/attention.md has the design.
//!
//! `decode` takes the sequences with few queries. `hopper` takes the others where it can, and `prefill` elsewhere.
//! `wide` takes the whole of a call whose heads none of those can: see [`wide::is_needed`]. `latent` takes
//! latent attention from it where it can.

mod call;
mod decode;
mod division;
pub mod heads;
mod hopper;
mod latent;
pub mod merge;
mod prefill;
mod shape;
mod wide;
pub mod write_cache;

use self::{
    call::{Args, Merging},
    decode::Decode,
    division::Division,
    hopper::Hopper,
    latent::Latent,
    prefill::Prefill,
    shape::LARGEST_HEAD,
};
use super::runtime::{Device, Runtime};
use crate::{Result, ops::plans::AttentionPlan, workspace::Scratch};

pub fn scratch_bytes(device: &Device, dim: usize) -> usize {
    usual_scratch_bytes(device, dim.min(LARGEST_HEAD)).max(wide::schedule::scratch_bytes(device, dim))
}

/// The kernels of a call use it one after the other.
fn usual_scratch_bytes(device: &Device, dim: usize) -> usize {
    decode::scratch_bytes(device, dim).max(hopper::scratch_bytes(device, dim))
}

pub unsafe fn run(runtime: &Runtime, plan: &AttentionPlan, mut scratch: Scratch) -> Result<()> {
    let device = &runtime.device;
    if let Some(latent) = Latent::choose(device, plan) {
        // SAFETY: the plan is validated, and the scratch is as large as any kernel needs.
        return unsafe { latent.run(runtime, plan, scratch) };
    }
    if wide::is_needed(device, plan) {
        // SAFETY: the plan is validated, and the scratch is as large as any kernel needs.
        return unsafe { wide::run(runtime, plan, scratch) };
    }
    let hopper = Hopper::choose(device, plan.q.dtype, plan.dim);
    let division = Division::choose(device, plan, hopper.is_some());
    let decode = Decode::choose(device, &division.decoded);
    let merging = Merging { partials: scratch.take(usual_scratch_bytes(device, plan.dim)), arrivals: scratch.counters };
    let args = Args::new(plan, division.most_queries, decode.sharing, merging);
    if division.prefills {
        // SAFETY: the arguments are those of a validated plan, and the scratch is as large as any kernel needs.
        unsafe {
            match hopper {
                Some(hopper) => hopper.run(runtime, plan, &args)?,
                None => {
                    let prefill = Prefill::choose(device, &division.decoded);
                    runtime.launch(prefill.launch(device, plan, division.most_queries), &args)?;
                }
            }
        }
    }
    if division.decodes {
        // SAFETY: as above.
        unsafe { decode.run(runtime, plan, &args)? };
    }
    Ok(())
}
