//! Lists the kernels of products.

use super::{
    call::Call,
    groups::Groups,
    matrix::{
        self,
        narrow::{self, Narrowed},
    },
    path::{Method, Path},
    pieces, sort_slots, stream, tiled,
};
use crate::{
    Result,
    layout::RawView,
    ops::plans::ProductPlan,
    wgpu::runtime::{Device, Kernel},
    workspace::Scratch,
};

/// For products of the same slots, one with each of these numbers of columns.
pub fn scratch_bytes(device: &Device, slots: usize, columns: &[usize]) -> usize {
    let mut bytes = sort_slots::scratch_bytes(slots);
    if device.matrices.is_some() {
        bytes += columns.iter().map(|&columns| narrow::scratch_bytes(slots, columns)).sum::<usize>();
    }
    bytes
}

/// The kernels of products that have the same slots and precision, one after another. `ids` has each slot's expert.
pub fn kernels(
    device: &Device,
    plans: &[ProductPlan],
    ids: Option<RawView>,
    scratch: &mut Scratch,
) -> Result<Vec<Kernel>> {
    let first = &plans[0];
    let path = Path::choose(device, first);
    let mut kernels = Vec::new();
    let mut groups = Groups::adjacent(first, path.group_size, ids);
    if let Some(ids) = ids
        && groups.size > 1
    {
        groups = sort_slots::groups_by_expert(first, groups.size, scratch)?;
        kernels.push(sort_slots::kernel(first, ids, groups));
    }
    for plan in plans {
        let pieces = pieces::split(device, &plan.weights)?;
        let calls = pieces.iter().map(|piece| Call { plan, piece, groups });
        match path.method {
            Method::Stream => kernels.extend(calls.map(|call| stream::kernel(device, call))),
            Method::Tiled => kernels.extend(calls.map(tiled::kernel)),
            Method::Matrix(matrices) => {
                let narrowed = Narrowed::take(plan, scratch)?;
                kernels.push(narrow::kernel(plan, narrowed));
                kernels.extend(calls.map(|call| matrix::kernel(device, matrices, call, narrowed)));
            }
        }
    }
    Ok(kernels)
}
