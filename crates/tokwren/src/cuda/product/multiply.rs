//! Launches a product in its regime, after whatever must come first: grouping its slots, and preparing its activations.

use super::{
    call::{self, Args, Extra},
    hopper::Call,
    operands::Operands,
    prepare::{self, Wanted},
    regime::Regime,
    routing::{self, Routed, Slots, Source},
    stream::Stream,
    tile::TILE_ROWS,
    tiled::Tiled,
};
use crate::{Result, cuda::runtime::Runtime, ops::plans::ProductPlan, workspace::Scratch};

/// Runs expert products that have the same slots and experts, one after another, over one grouping. Each but
/// the last writes to scratch, for the next alone.
pub unsafe fn run_routed(
    runtime: &Runtime,
    plans: &[ProductPlan],
    source: Source,
    scratch: &mut Scratch,
) -> Result<()> {
    let regime = Regime::experts(&runtime.device, plans);
    let first = &plans[0];
    let slots = Slots {
        tokens: first.tokens(),
        top_k: first.slots(),
        experts: first.weights.experts,
        group_size: regime.group_size(),
    };
    let mut routed = if slots.tokens == 1 && matches!(regime, Regime::Stream { .. }) {
        Routed::one_token(slots, source)
    } else {
        // SAFETY: the source is that of validated plans.
        unsafe { routing::group(runtime, slots, source, scratch)? }
    };
    for (index, plan) in plans.iter().enumerate() {
        routed.sorted_inputs = routed.sorted_outputs;
        routed.sorted_outputs = plans.get(index + 1).is_some_and(|next| regime.takes_sorted(next));
        // SAFETY: the plan is validated, and the groups are those of its slots.
        unsafe { run_after(runtime, plans[..index].last(), plan, regime, Extra::Groups(routed), scratch)? };
        routed.settled = true;
    }
    Ok(())
}

pub unsafe fn run(
    runtime: &Runtime,
    plan: &ProductPlan,
    regime: Regime,
    extra: Extra,
    scratch: &mut Scratch,
) -> Result<()> {
    // SAFETY: the plan is validated.
    unsafe { run_after(runtime, None, plan, regime, extra, scratch) }
}

/// `before` is the product of the same op that has just been launched.
unsafe fn run_after(
    runtime: &Runtime,
    before: Option<&ProductPlan>,
    plan: &ProductPlan,
    regime: Regime,
    mut extra: Extra,
    scratch: &mut Scratch,
) -> Result<()> {
    let device = &runtime.device;
    let operands = Operands::of(plan);
    let mut plan = *plan;
    let wanted = match extra.routed() {
        None => Wanted::Dense,
        Some(routed) if regime.sorts_inputs() && !routed.sorted_inputs => Wanted::Sorted(routed.routes().lists),
        Some(_) => Wanted::ForExperts,
    };
    if matches!(wanted, Wanted::Sorted(_)) || regime.needs_prepared(&plan, operands) {
        // SAFETY: the plan is validated, and any list is that of its slots.
        plan.x = unsafe { prepare::run(runtime, &plan, wanted, scratch)? };
        plan.norm = None;
        if let Extra::Groups(routed) = &mut extra {
            routed.settled = true;
        }
    }

    let row_tiles = plan.weights.rows.div_ceil(TILE_ROWS);
    let groups = match extra.routed() {
        Some(routed) => routed.most_groups,
        None => plan.tokens().div_ceil(regime.group_size()),
    };
    let shared = call::constants(&plan, operands, &extra);
    let mut args = Args::new(&plan, regime.group_size(), &extra);
    let launch = match regime {
        Regime::Narrow(narrow) => narrow.launch(shared, &plan.weights),
        Regime::Strips(strips) => strips.launch(device, shared),
        Regime::Stream { group_size } => {
            let first_product = before.map(Operands::of);
            let beside =
                if plan.tokens() == 1 { Stream::beside(device, operands, groups, first_product) } else { None };
            let stream = beside.or_else(|| Stream::choose(device, operands, group_size));
            let stream = stream.expect("the regime's groups were chosen to fit");
            stream.launch(device, shared, &plan.weights, groups * row_tiles)
        }
        Regime::Tiled { group_size } => {
            let tiled = match extra.routed() {
                Some(_) => Tiled::choose(device, operands, group_size, groups * row_tiles),
                None => Tiled::choose_dense(device, operands, group_size, groups, row_tiles),
            };
            args = args.with_partials(tiled.partial_bytes(&plan.weights, groups), scratch);
            tiled.launch(device, shared, &plan.weights, groups)
        }
        Regime::Hopper(hopper) => {
            // SAFETY: the arguments are those of a validated plan, whose activations were prepared if out of reach.
            return unsafe { hopper.run(runtime, Call { plan: &plan, routed: extra.routed(), shared, args }, scratch) };
        }
    };
    // SAFETY: the arguments are those of a validated plan, or its prepared activations.
    unsafe { runtime.launch(launch, &args) }
}
