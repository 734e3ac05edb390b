//! Dense and expert products. Each input row is prepared once, in the form that the weights call for, and slots are
//! grouped by expert. A task then multiplies 64 rows of one expert by one group, small enough to stay in cache.

use std::ops::Range;

use half::{bf16, f16};

use super::{Cpu, VALUES_PER_TASK, convert::slice_at_mut, dot, packed, rows::Normed, simd::*};
use crate::{
    DType,
    mxfp4::BLOCK,
    ops::{SwiGlu, limits::EXPERTS, plans::ProductPlan},
    view::RawView,
    weights::Format,
    workspace::Scratch,
};

/// Rows of weights in a task.
pub(super) const ROWS: usize = 64;
/// Slots in a group, at most.
const GROUP: usize = 48;

/// One slot's sums for the rows of a task.
pub(super) type Sums = [f32; ROWS];

#[derive(Clone, Copy)]
struct Group {
    /// One past the last expert, for the slots whose ids are out of range.
    expert: u32,
    first: u32,
    count: u32,
}

/// All slots in the order of their experts, cut into groups.
pub(super) struct Groups<'a> {
    slots: &'a [u32],
    groups: &'a [Group],
}

impl Groups<'_> {
    pub fn scratch_bytes(slots: usize) -> usize {
        Scratch::room(&[slots * size_of::<u32>(), slots * size_of::<Group>()])
    }

    /// # Safety
    /// `ids` must be validated with `plan`, and the scratch must outlive the result.
    pub unsafe fn new(plan: &ProductPlan, ids: Option<RawView>, scratch: &mut Scratch) -> Self {
        let (count, experts) = (plan.tokens() * plan.slots(), plan.weights.experts);
        // SAFETY: the scratch is ours, and any bits are valid in it.
        let (slots, groups): (&mut [u32], &mut [Group]) = unsafe {
            (
                slice_at_mut(scratch.take(count * size_of::<u32>()), count),
                slice_at_mut(scratch.take(count * size_of::<Group>()), count),
            )
        };
        // SAFETY: the ids are i32, one for each slot.
        let id =
            |slot: usize| ids.map_or(0, |ids| unsafe { ids.get::<i32, 2>([slot / plan.slots(), slot % plan.slots()]) });
        let expert = |slot| (id(slot) as usize).min(experts);

        let next = &mut [0u32; EXPERTS + 1][..=experts];
        (0..count).for_each(|slot| next[expert(slot)] += 1);
        let (mut first, mut group_count) = (0, 0);
        for (expert, next) in (0..).zip(&mut *next) {
            let size = std::mem::replace(next, first);
            for taken in (0..size).step_by(GROUP) {
                groups[group_count] = Group { expert, first: first + taken, count: (size - taken).min(GROUP as u32) };
                group_count += 1;
            }
            first += size;
        }
        for slot in 0..count {
            let place = &mut next[expert(slot)];
            slots[*place as usize] = slot as u32;
            *place += 1;
        }
        Self { slots, groups: &groups[..group_count] }
    }
}

/// The bytes of a prepared row. The extra cache line keeps rows of a power of two out of the same cache sets.
pub(super) fn row_bytes(inputs: usize) -> usize {
    inputs.next_multiple_of(dot::STEP) * size_of::<f32>() + 64
}

pub(super) fn scratch_bytes(rows: usize, inputs: usize) -> usize {
    Groups::scratch_bytes(rows) + Scratch::room(&[rows * row_bytes(inputs)])
}

#[inline(always)]
unsafe fn prepare<S: Simd>(simd: S, plan: &ProductPlan, row: usize, to: usize) {
    let (columns, per_token) = (plan.weights.columns, plan.x.shape()[1]);
    // SAFETY: the plan is validated and has this row, and `to` is `row_bytes` of scratch for this task alone.
    unsafe {
        let x = Normed::new(simd, plan.x.values([row / per_token, row % per_token]), columns, plan.norm.as_ref());
        if let Format::Plain(weights) = &plan.weights.format {
            let values = slice_at_mut(to, columns.next_multiple_of(dot::STEP));
            x.load(simd, 0, &mut values[..columns]);
            values[columns..].fill(0.0);
            if weights.dtype == DType::BF16 {
                dot::arrange(simd, values);
            }
        } else {
            let mut values = [0.0; BLOCK];
            for (index, block) in slice_at_mut(to, columns / BLOCK).iter_mut().enumerate() {
                x.load(simd, index * BLOCK, &mut values);
                *block = packed::InputBlock::new(simd, &values);
            }
        }
    }
}

/// Turns pairs of sums into the first half of them.
#[inline(always)]
fn activate<S: Simd>(simd: S, SwiGlu { alpha, low, high, offset }: SwiGlu, sums: &mut Sums) {
    let (sums, low, high) = (vectors_mut(sums), V::splat(simd, low), V::splat(simd, high));
    for index in 0..sums.len() / 2 {
        let (gate, up) = V::load_array(simd, sums[2 * index]).deinterleave(V::load_array(simd, sums[2 * index + 1]));
        // Comparisons let NaN through, which min and max may not.
        let gate = gate.simd_gt(high).select(high, gate);
        let up = up.simd_gt(high).select(high, up.simd_lt(low).select(low, up));
        sums[index] = (gate * sigmoid(simd, gate * alpha) * (up + offset)).to_array();
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd>(simd: S, plan: &ProductPlan, groups: &Groups, prepared: usize, tasks: Range<usize>) {
    let (matrix, per_token, per_group) = (&plan.weights, plan.slots(), plan.weights.rows.div_ceil(ROWS));
    let (mut sums, mut inputs) = ([[0.0; ROWS]; GROUP], [0; GROUP]);
    for task in tasks {
        let (group, first_row) = (groups.groups[task / per_group], task % per_group * ROWS);
        let (expert, slots) = (group.expert as usize, &groups.slots[group.first as usize..][..group.count as usize]);
        for (input, &slot) in inputs.iter_mut().zip(slots) {
            let row = if plan.x.shape()[1] == 1 { slot as usize / per_token } else { slot as usize };
            *input = prepared + row * row_bytes(matrix.columns);
        }
        let (inputs, sums) = (&inputs[..slots.len()], &mut sums[..slots.len()]);
        let (rows, rows_per_output) = (ROWS.min(matrix.rows - first_row), 1 + usize::from(plan.swiglu.is_some()));
        // SAFETY: the plan is validated, the expert is checked, and each slot's rows belong to one task.
        unsafe {
            match &matrix.format {
                _ if expert == matrix.experts => sums.fill([0.0; ROWS]),
                &Format::Packed { address, .. } => {
                    packed::multiply(simd, (address, matrix), expert, first_row, inputs, sums)
                }
                Format::Plain(weights) => match weights.dtype {
                    DType::BF16 => dot::multiply::<S, bf16>(simd, weights, expert, first_row, inputs, sums),
                    DType::F16 => dot::multiply::<S, f16>(simd, weights, expert, first_row, inputs, sums),
                    _ => dot::multiply::<S, f32>(simd, weights, expert, first_row, inputs, sums),
                },
            }
            for (sums, &slot) in sums.iter_mut().zip(slots) {
                if let (Some(bias), true) = (&plan.bias, expert < matrix.experts) {
                    bias.values([expert]).skip(first_row).fold_into(simd, &mut sums[..rows], |sum, bias| sum + bias);
                }
                if let Some(activation) = plan.swiglu {
                    activate(simd, activation, sums);
                }
                let out = plan.out.values([slot as usize / per_token, slot as usize % per_token]);
                let sums = &mut sums[..rows / rows_per_output];
                out.skip(first_row / rows_per_output).finish(simd, sums, plan.scale, plan.accumulate);
            }
        }
    }
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &ProductPlan, groups: &Groups, scratch: &mut Scratch) {
    let (columns, rows) = (plan.weights.columns, plan.tokens() * plan.x.shape()[1]);
    let prepared = scratch.take(rows * row_bytes(columns));
    cpu.pool.for_ranges(rows, VALUES_PER_TASK / columns, &|_, rows| {
        // SAFETY: the plan is validated, and each row has its own part of the scratch.
        vectorize!(cpu.level, simd => unsafe {
            for row in rows {
                prepare(simd, plan, row, prepared + row * row_bytes(columns));
            }
        });
    });
    let tasks = groups.groups.len() * plan.weights.rows.div_ceil(ROWS);
    cpu.pool.for_ranges(tasks, VALUES_PER_TASK / (ROWS * columns), &|_, tasks| {
        // SAFETY: the rows are prepared, and each task is dealt once.
        vectorize!(cpu.level, simd => unsafe { multiply(simd, plan, groups, prepared, tasks) });
    });
}
