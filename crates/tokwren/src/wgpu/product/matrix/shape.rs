//! How a product on matrices is cut into tiles, and a tile into steps.

use crate::{
    DType,
    ops::plans::ProductPlan,
    wgpu::{
        product::groups::all_slots,
        runtime::{
            Device, Matrices,
            matrices::{FRAGMENT, THREADS},
        },
    },
};

/// Those of a workgroup. With few and large shares, they load the fewest fragments, and a core has room for a second
/// workgroup, which multiplies while the first decodes.
pub const SUBGROUPS: usize = 4;
/// The rows of a tile whose steps are in one part.
const MOST_ROWS: usize = 128;
/// The columns of a step that a subgroup takes.
const LONG_PART: usize = 64;
/// Each is another shader to compile.
const GROUP_SIZES: [usize; 7] = [8, 16, 32, 48, 64, 96, 128];
/// The most members that a subgroup sums.
const SUBGROUP_MEMBERS: usize = 64;
const MOST_MEMBERS: usize = 2 * SUBGROUP_MEMBERS;
/// Groups are made smaller for the sake of more tiles, but not below this.
const LEAST_CUT_GROUP: usize = 32;

/// As in `fragments.wgsl`.
const OPERAND_GAP: usize = 8;
/// Enough workgroup memory for all but the operands: the stored sums, and what is known of the rows.
const OTHER_BYTES: usize = 6 << 10;
/// A GPU with no more workgroup memory than this, as Apple's, has few registers too.
const SMALL_MEMORY: usize = 32 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub threads: usize,
    pub group_size: usize,
    /// A step's columns are in this many parts, each with its own subgroups. The more there are, the fewer rows a tile
    /// has.
    pub parts: usize,
    pub part_columns: usize,
}

impl Shape {
    pub fn choose(device: &Device, matrices: Matrices, plan: &ProductPlan, group_size: usize) -> Self {
        let mut shape = Self::in_one_part(device, matrices, group_size);
        let most_parts = most_parts(group_size).min(device.tuned("matrix.parts", SUBGROUPS));
        while tiles(plan, group_size) * shape.parts < filling_tiles(device, group_size) {
            let finer = Self { parts: 2 * shape.parts, ..shape };
            if finer.parts > most_parts || !finer.fits(device) {
                break;
            }
            shape = finer;
        }
        shape
    }

    fn in_one_part(device: &Device, matrices: Matrices, group_size: usize) -> Self {
        let threads = THREADS * SUBGROUPS / matrices.subgroups;
        // With more threads, a short step would not have a quad of rows for each team to load.
        let is_short = is_small(device) && threads < THREADS;
        let part_columns = if is_short { LONG_PART / 2 } else { LONG_PART };
        Self { threads, group_size, parts: 1, part_columns }
    }

    pub fn rows(self) -> usize {
        MOST_ROWS / self.parts
    }

    pub fn step_columns(self) -> usize {
        self.parts * self.part_columns
    }

    /// The subgroups that share a tile's members out among them.
    pub fn member_shares(self) -> usize {
        self.group_size.div_ceil(SUBGROUP_MEMBERS)
    }

    /// A small group is summed so quickly that one step's loads would not keep the memory busy.
    pub fn held_steps(self) -> usize {
        if self.group_size <= FRAGMENT { 2 } else { 1 }
    }

    fn fits(self, device: &Device) -> bool {
        let operands = (self.rows() + self.group_size) * (self.step_columns() + OPERAND_GAP);
        operands * DType::F16.size() + OTHER_BYTES <= device.workgroup_bytes
    }
}

/// The most slots in a group. A larger one decodes each weight for more slots, and a smaller one makes more tiles.
pub fn group_size(device: &Device, matrices: Matrices, plan: &ProductPlan) -> usize {
    let per_expert = all_slots(plan).div_ceil(plan.weights.experts);
    // Routing is uneven, and an expert with one slot more than a group takes two. This is two standard deviations.
    let spare = if plan.weights.experts > 1 { (4 * per_expert).isqrt() } else { 0 };
    let mut size = size_for(per_expert + spare, most_members(device, matrices));
    while size > LEAST_CUT_GROUP && tiles(plan, size) * most_parts(size) < filling_tiles(device, size) {
        size = size_for(per_expert + spare, size.next_power_of_two() / 2);
    }
    size_for(device.tuned("matrix.group", size), MOST_MEMBERS)
}

fn most_members(device: &Device, matrices: Matrices) -> usize {
    let most = if is_small(device) { SUBGROUP_MEMBERS } else { MOST_MEMBERS };
    let fits = |&size: &usize| size <= most && Shape::in_one_part(device, matrices, size).fits(device);
    GROUP_SIZES.into_iter().rfind(fits).unwrap_or(LEAST_CUT_GROUP)
}

/// A thread holds its share of a step's inputs in registers.
fn most_parts(group_size: usize) -> usize {
    (MOST_MEMBERS / group_size.next_power_of_two()).min(SUBGROUPS)
}

/// The least size that holds some slots in as few groups as groups of `most` do.
fn size_for(slots: usize, most: usize) -> usize {
    let even_share = slots.div_ceil(slots.div_ceil(most).max(1));
    GROUP_SIZES.into_iter().find(|&size| size >= even_share).unwrap_or(most)
}

fn is_small(device: &Device) -> bool {
    device.workgroup_bytes <= SMALL_MEMORY
}

/// Of [`MOST_ROWS`], if the slots are spread evenly over the experts.
fn tiles(plan: &ProductPlan, group_size: usize) -> usize {
    let slots = all_slots(plan);
    let groups = slots.div_ceil(group_size).max(plan.weights.experts.min(slots));
    groups * plan.weights.rows.div_ceil(MOST_ROWS)
}

/// About how many tiles keep a large GPU busy. A core holds more of those with small groups.
fn filling_tiles(device: &Device, group_size: usize) -> usize {
    let filling = if group_size <= FRAGMENT { device.workgroups() / 2 } else { device.workgroups() / 10 };
    device.tuned("matrix.filling", filling)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wgpu::{
        product::tests::plan,
        runtime::{QUAD, VALUES},
    };

    fn assert_sound(device: &Device, matrices: Matrices, plan: &ProductPlan) {
        let shape = Shape::choose(device, matrices, plan, group_size(device, matrices, plan));
        assert!(shape.fits(device), "{shape:?} in {} bytes", device.workgroup_bytes);
        assert!(shape.parts * shape.member_shares() <= SUBGROUPS, "{shape:?}");
        let teams = shape.threads * VALUES / shape.step_columns();
        assert!(shape.rows().is_multiple_of(teams * QUAD), "{shape:?}");
    }

    #[test]
    fn every_shape_fits_its_device_and_has_work_for_every_team() {
        for kib in [32, 40, 48, 64] {
            for subgroups in [4, 8] {
                let matrices = Matrices { side: FRAGMENT, subgroups };
                let device = Device::imagined(kib << 10, Some(matrices));
                for tokens in 1..600 {
                    for (experts, rows) in [(1, 40), (1, 4096), (1, 200_000), (32, 5760)] {
                        assert_sound(&device, matrices, &plan(tokens, experts, rows));
                    }
                }
            }
        }
    }
}
