//! Launches `stream.wgsl`, and sizes the teams of every kernel that includes `team.wgsl`.

use super::{call::Call, decoders::OCTET};
use crate::wgpu::runtime::{Device, Kernel, LEAST_THREADS, USUAL_SUBGROUP, VALUES};

/// The threads of a workgroup, unless a single team has more.
pub const THREADS: usize = 128;
/// A team needs a lane for each member of its group, to write that one's results.
const LEAST_LANES: usize = 8;

/// The threads that share an octet. Few waste less on adding up their sums, if there are rows to keep a GPU busy.
pub fn lanes(device: &Device, call: Call) -> usize {
    let weights = &call.plan.weights;
    let teams = call.groups.count * weights.rows.div_ceil(OCTET);
    let filling_threads = device.tuned("stream.fill", call.piece.decoder.fill) * device.workgroups();
    // Each member adds to a thread's registers, and to the sums that a team must add up.
    let wanted = filling_threads.div_ceil(teams * call.groups.size).max(USUAL_SUBGROUP);
    let useful = weights.columns.div_ceil(VALUES);
    wanted.min(useful).next_power_of_two().clamp(LEAST_LANES, LEAST_THREADS)
}

pub fn kernel(device: &Device, call: Call) -> Kernel {
    over_adjacent_octets("product/stream", device, call)
}

/// A kernel whose workgroups each take one group, with a team to each of some adjacent octets.
pub fn over_adjacent_octets(name: &'static str, device: &Device, call: Call) -> Kernel {
    let lanes = lanes(device, call);
    let threads = lanes.max(THREADS);
    let teams = threads / lanes;
    let workgroups = call.groups.count * call.piece.rows.len().div_ceil(OCTET * teams);
    call.declare(Kernel::new(name, workgroups, threads).constant("LANES", lanes))
}
