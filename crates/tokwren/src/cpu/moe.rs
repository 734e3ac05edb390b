//! The expert layer: route, group, two products through scratch, and a weighted sum of each token's slots.

use super::{
    Cpu, VALUES_PER_TASK,
    product::{self, Groups, row_bytes},
    simd::*,
    top_k,
};
use crate::{
    DType, Result,
    ops::plans::{MoePlan, ProductPlan, RoutingPlan},
    view::RawView,
    workspace::Scratch,
};

pub(super) fn scratch_bytes(slots: usize, hidden: usize, intermediate: usize) -> usize {
    let per_slot = [4, 4, 4 * intermediate, 4 * hidden, row_bytes(hidden), row_bytes(intermediate)];
    Groups::scratch_bytes(slots) + Scratch::room(&per_slot.map(|bytes| slots * bytes))
}

#[inline(always)]
unsafe fn combine<S: Simd>(simd: S, plan: &MoePlan, down: &ProductPlan, [ids, weights]: [&RawView; 2], token: usize) {
    const PIECE: usize = 256;
    for first in (0..down.weights.rows).step_by(PIECE) {
        let sums = &mut [0.0; PIECE][..PIECE.min(down.weights.rows - first)];
        // SAFETY: the plan is validated, and this task alone writes the token.
        unsafe {
            for slot in 0..plan.slots {
                if (ids.get::<i32, 2>([token, slot]) as usize) < down.weights.experts {
                    let weight = weights.float([token, slot]);
                    down.out.values([token, slot]).skip(first).fold_into(simd, sums, |sum, y| sum + weight * y);
                }
            }
            plan.out.values([token]).skip(first).finish(simd, sums, plan.scale, plan.accumulate);
        }
    }
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &MoePlan, mut scratch: Scratch) -> Result<()> {
    let [gate_up, down] = plan.products([DType::F32; 2], |bytes| scratch.take(bytes))?;
    // SAFETY: every plan here comes from the validated one, and what they write is our scratch.
    unsafe {
        let (ids, weights) = match plan.routing {
            RoutingPlan::Chosen { ids, weights } => (ids, weights),
            RoutingPlan::Logits { logits, .. } => {
                let router = plan.router(logits, |bytes| scratch.take(bytes))?;
                top_k::run(cpu, &router);
                (router.ids, router.probabilities)
            }
        };
        let groups = Groups::new(&gate_up, Some(ids), &mut scratch);
        product::run(cpu, &gate_up, &groups, &mut scratch);
        product::run(cpu, &down, &groups, &mut scratch);
        cpu.pool.for_ranges(plan.tokens, VALUES_PER_TASK / down.weights.rows, &|_, tokens| {
            vectorize!(cpu.level, simd => for token in tokens { combine(simd, plan, &down, [&ids, &weights], token) });
        });
    }
    Ok(())
}
