//! Launches the grouping of slots whose experts are known.

use super::groups::{Lists, Slots};
use crate::{
    Result,
    cuda::runtime::{Device, Grid, Kernel, Launch, Runtime, Tensor, WARP_LANES, constants, twin},
    layout::RawView,
};

const KERNEL: Kernel = Kernel { name: "group_ids", file: "product/routing/group_ids.cu" };

twin! {
    struct Args {
        ids: Tensor<2>,
        lists: Lists,
        tokens: u32,
        group_size: u32,
        list_strays: u32,
    }
}

/// More for more tokens, while each has room for a count of every expert in the 48 KB of static shared memory.
fn warps_for(slots: Slots) -> usize {
    let wanted = match slots.tokens {
        ..=4 => 4,
        5..=256 => 16,
        _ => 32,
    };
    let fitting = match slots.experts {
        ..=256 => 32,
        257..=512 => 16,
        _ => 8,
    };
    usize::min(wanted, fitting)
}

/// So many that a thread lists about one slot.
fn blocks_for(device: &Device, slots: Slots, warps: usize) -> usize {
    slots.count().div_ceil(warps * WARP_LANES).clamp(1, device.sms)
}

pub unsafe fn run(runtime: &Runtime, slots: Slots, ids: RawView, list_strays: bool, lists: Lists) -> Result<()> {
    let args = Args {
        ids: ids.into(),
        lists,
        tokens: slots.tokens as u32,
        group_size: slots.group_size as u32,
        list_strays: list_strays.into(),
    };
    let warps = warps_for(slots);
    let constants = constants!(EXPERTS: slots.experts, TOP_K: slots.top_k, WARPS: warps);
    let grid = Grid::of_warps(blocks_for(&runtime.device, slots, warps), warps);
    // SAFETY: the arguments are those of a validated plan, and the lists have a group and a place for each slot.
    unsafe { runtime.launch(Launch { kernel: &KERNEL, constants, grid }, &args) }
}
