//! Launches the conversion of activations to operands.

use super::{
    operands::{MOST_PARTS, OPERAND_BYTES, Operands, THREAD_COLUMNS},
    routing::Lists,
    tile::TILE_COLUMNS,
};
use crate::{
    Result,
    cuda::runtime::{Grid, Kernel, Launch, Runtime, Tensor, WARP_LANES, constants, twin},
    layout::{Axis, RawView},
    ops::plans::ProductPlan,
    workspace::Scratch,
};

const KERNEL: Kernel = Kernel { name: "product_prepare", file: "product/prepare.cu" };

twin! {
    struct Args {
        x: Tensor<2>,
        gain: usize,
        prepared: usize,
        lists: Lists,
        inputs_per_token: u32,
        slots_per_input: u32,
        epsilon: f32,
    }
}

pub fn scratch_bytes(rows: usize, columns: usize) -> usize {
    Scratch::room(&[rows * MOST_PARTS * columns.next_multiple_of(TILE_COLUMNS) * OPERAND_BYTES])
}

/// Enough for each to have about two loads in flight.
fn threads_for(columns: usize) -> usize {
    const MOST_THREADS: usize = 512;
    (columns / (2 * THREAD_COLUMNS)).next_power_of_two().clamp(WARP_LANES, MOST_THREADS)
}

/// What the product that follows wants.
#[derive(Clone, Copy)]
pub enum Wanted {
    Dense,
    ForExperts,
    /// A row for each slot, at its place in this list.
    Sorted(Lists),
}

/// Writes the plan's activations to scratch as operands, and returns a view of each row's first part.
pub unsafe fn run(runtime: &Runtime, plan: &ProductPlan, wanted: Wanted, scratch: &mut Scratch) -> Result<RawView> {
    let operands = Operands::of(plan);
    let order = if let Wanted::Sorted(lists) = wanted { Some(lists) } else { None };
    let inputs_per_token = plan.x.shape()[1];
    let rows_per_token = if order.is_some() { plan.slots() } else { inputs_per_token };
    let columns = plan.weights.columns;
    let args = Args {
        x: plan.x.into(),
        gain: plan.norm.map_or(0, |norm| norm.gain.address),
        prepared: scratch.take(scratch_bytes(plan.tokens() * rows_per_token, columns)),
        lists: order.unwrap_or_default(),
        inputs_per_token: inputs_per_token as u32,
        slots_per_input: (rows_per_token / inputs_per_token) as u32,
        epsilon: plan.norm.map_or(0.0, |norm| norm.epsilon),
    };
    let threads = threads_for(columns);
    let constants = constants! {
        ..operands.constants(plan),
        THREADS: threads,
        SORTED: order.is_some(),
        DENSE: matches!(wanted, Wanted::Dense),
    };
    let grid = Grid::new(plan.tokens() * inputs_per_token, threads);
    // SAFETY: the arguments are those of a validated plan, and the scratch holds every part of every row.
    unsafe { runtime.launch(Launch { kernel: &KERNEL, constants, grid }, &args)? };

    let shape = [plan.tokens(), rows_per_token, operands.row_length()];
    let whole = RawView::contiguous(args.prepared, operands.dtype, &shape)?;
    Ok(whole.with_axes(&[whole.axis(0), whole.axis(1), Axis::contiguous(columns)]))
}
