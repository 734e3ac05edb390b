//! Attention, the merging of its outputs, and the writing of its cache.
//!
//! Sequences with many queries go in `tiles`, and `attend` takes the others token by token. If it may cut contexts into
//! chunks, it leaves a part for each, and `join` joins them.

mod attend;
mod call;
mod join;
mod layout;
pub mod merge;
mod parts;
mod shape;
mod tiles;
pub mod write_cache;

use self::{parts::Parts, shape::Shape, tiles::Tiles};
use crate::{
    Result,
    ops::plans::AttentionPlan,
    wgpu::runtime::{Device, Kernel},
    workspace::Scratch,
};

pub use self::{layout::key_run, parts::scratch_bytes};

pub fn kernels(device: &Device, plan: &AttentionPlan, scratch: &mut Scratch) -> Result<Vec<Kernel>> {
    let tiles = Tiles::choose(device, plan);
    let mut kernels = Vec::from_iter(tiles.map(|tiles| tiles.kernel(plan)));
    let sequences_are_alike = plan.options.query_offsets.is_none();
    if tiles.is_some() && sequences_are_alike {
        return Ok(kernels);
    }

    let shape = Shape::choose(device, plan);
    let parts = if shape.chunks > 0 { Some(Parts::take(plan, &shape, scratch)?) } else { None };
    kernels.push(attend::kernel(plan, &shape, parts, tiles.map(|tiles| tiles.least_queries)));
    kernels.extend(parts.map(|parts| join::kernel(plan, parts)));
    Ok(kernels)
}
