//! Launches dense and expert products: the stream kernel for small groups of slots, and the tiled one for large.

use super::{
    Cuda,
    device::Device,
    driver::Grid,
    launch::{Constant, Tensor, constants},
    pack::{NARROW_SCALE, TILE_BYTES, TILE_COLUMNS, TILE_ROWS},
    route::Routed,
};
use crate::{
    DType, Result,
    ops::{SwiGlu, plans::ProductPlan},
    view::RawView,
    weights::Format,
    workspace::Scratch,
};

#[repr(C)]
struct Args {
    weights: Tensor<2>,
    x: Tensor<2>,
    gain: usize,
    bias: Tensor,
    out: Tensor<2>,
    prepared: usize,
    groups: usize,
    slots: usize,
    tokens: u32,

    inputs_per_token: u32,
    rows: u32,
    experts: u32,
    group_size: u32,
    early: u32,
    epsilon: f32,
    scale: f32,
    swiglu: [f32; 4],
}

/// How a product's two sides reach the tensor cores.
#[derive(Clone, Copy, Debug)]
struct Operands {
    dtype: DType,
    x_parts: usize,
    padded_columns: usize,
    weight_tile_bytes: usize,
    packed: bool,
}

impl Operands {
    fn of(plan: &ProductPlan) -> Self {
        let plain = plan.weights.plain().map(|weights| weights.dtype);
        // After a norm's gain, values may leave f16's range.
        let f16 = plain == Some(DType::F16) && plan.x.dtype == DType::F16 && plan.norm.is_none();
        Self {
            dtype: if f16 { DType::F16 } else { DType::BF16 },
            x_parts: if f16 || plan.precision == DType::BF16 { 1 } else { 2 },
            padded_columns: plan.weights.columns.next_multiple_of(TILE_COLUMNS),
            weight_tile_bytes: plain.map_or(TILE_BYTES, |dtype| TILE_ROWS * TILE_COLUMNS * dtype.size()),
            packed: plain.is_none(),
        }
    }
}

/// Which kernel, and the most slots in a group. The two products of a layer share their groups, and so this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Regime {
    Stream(usize),
    Tiled(usize),
}

impl Regime {
    pub fn choose(device: &Device, plans: &[ProductPlan], grouped: bool) -> Self {
        let (tokens, matrix) = (plans[0].tokens(), &plans[0].weights);
        let typical = if grouped { (tokens * plans[0].slots()).div_ceil(matrix.experts) } else { tokens };
        // Streaming reads the weights again for each group, which beats a tiled grid that leaves most SMs idle.
        let few_tiles = !grouped
            && matrix.rows.div_ceil(128) * tokens.div_ceil(64) < device.sms / 2
            && tokens * matrix.rows <= 1 << 18;
        let all_fit = |fits: &dyn Fn(Operands) -> bool| plans.iter().map(Operands::of).all(fits);
        if typical <= device.tuned("stream.typical", if grouped { 12 } else { 16 }) || few_tiles {
            let wanted = device.tuned("stream.group", tokens.min(16));
            let fitting = (wanted.div_ceil(4)..=wanted)
                .rfind(|&size| all_fit(&|operands| Stream::choose(device, operands, size).is_some()));
            if let Some(size) = fitting {
                return Self::Stream(if grouped { size } else { tokens.div_ceil(tokens.div_ceil(size)) });
            }
        }
        let wide = typical > 56 && all_fit(&|operands| operands.x_parts == 1 && operands.weight_tile_bytes <= 2048);
        Self::Tiled(device.tuned("tiled.group", if wide { 128 } else { 64 }))
    }

    pub fn group_size(self) -> usize {
        let (Self::Stream(size) | Self::Tiled(size)) = self;
        size
    }
}

#[derive(Debug)]
struct Stream {
    warps: usize,
    stages: usize,
    stage_tiles: usize,
    octets: usize,
    fixed_bytes: usize,
    shared_bytes: usize,
}

impl Stream {
    /// `None` if the group's activations leave no room for weights.
    fn choose(device: &Device, operands: Operands, group_size: usize) -> Option<Self> {
        let Operands { x_parts, padded_columns, weight_tile_bytes, packed, .. } = operands;
        let (octets, input_bytes) = (group_size.div_ceil(8), group_size * (x_parts * padded_columns + 8) * 2);
        // Plain weights cost nothing to multiply, so all that is loaded before the inputs are ready is gained. Packed
        // ones are copied more tiles at a time as the group grows, to leave the issue slots to unpacking and products.
        let (ring_kib, stage_tiles) = match group_size {
            1 => (44, 1),
            ..=8 => (53, 2),
            _ => (70, 4),
        };
        let in_flight =
            if packed { device.tuned("stream.packed_kib", ring_kib) } else { device.tuned("stream.plain_kib", 192) }
                << 10;
        let most_tiles = if packed { device.tuned("stream.stage_tiles", stage_tiles) } else { 1 };
        let choices =
            [device.tuned("stream.warps", 16), 8, 4].into_iter().flat_map(|warps| [(warps, most_tiles), (warps, 1)]);
        choices.into_iter().find_map(|(warps, stage_tiles)| {
            let other_bytes = octets * (warps * 512 + 32 * padded_columns.div_ceil(256));
            let (room, stage_bytes) =
                (device.shared_bytes.checked_sub(input_bytes + other_bytes)?, warps * stage_tiles * weight_tile_bytes);
            let stages = room.min(in_flight) / stage_bytes;
            let fixed_bytes = other_bytes + stages * stage_bytes;
            let shared_bytes = device.shared_to_fit_only(1, fixed_bytes + input_bytes);
            (stages >= 2).then_some(Self { warps, stages, stage_tiles, octets, fixed_bytes, shared_bytes })
        })
    }
}

#[derive(Debug)]
struct Tiled {
    warps: usize,
    warp_tiles: usize,
    stages: usize,
    shared_bytes: usize,
    blocks_per_sm: usize,
}

impl Tiled {
    fn choose(device: &Device, operands: Operands, group_size: usize, row_tiles_in_all: usize) -> Self {
        let config = |(warps, warp_tiles, blocks_per_sm)| {
            let (warps, warp_tiles) =
                (device.tuned("tiled.warps", warps), device.tuned("tiled.warp_tiles", warp_tiles));
            let blocks_per_sm = device.tuned("tiled.blocks_per_sm", blocks_per_sm);
            let stage_bytes =
                operands.x_parts * group_size * 2 * TILE_COLUMNS + warps * warp_tiles * operands.weight_tile_bytes;
            let other_bytes = 8 * group_size + 1024;
            let stages =
                ((device.shared_for(blocks_per_sm) - other_bytes) / stage_bytes).min(device.tuned("tiled.stages", 6));
            Self { warps, warp_tiles, stages, shared_bytes: stages * stage_bytes + other_bytes, blocks_per_sm }
        };
        // The largest block that has a deep enough pipeline, and leaves no SM idle.
        let suits = |config: &Self| {
            config.stages >= 3 + usize::from(device.has_wgmma())
                && row_tiles_in_all >= config.warps * config.warp_tiles * device.sms
        };
        let smallest = config((4, 1, 1));
        [(4, 2, 2), (8, 2, 1), (8, 1, 1), (4, 1, 2)].into_iter().map(config).find(suits).unwrap_or(smallest)
    }
}

pub(super) fn scratch_bytes(rows: usize, inputs: usize) -> usize {
    Scratch::room(&[rows * 2 * inputs.next_multiple_of(TILE_COLUMNS) * 2])
}

fn x_is_aligned(plan: &ProductPlan) -> bool {
    let gain_is_aligned = plan.norm.is_none_or(|norm| norm.gain.row_alignment() == 16);
    plan.x.row_alignment() == 16 && gain_is_aligned && plan.weights.columns.is_multiple_of(8)
}

/// The constants of `product.cuh` and `weights.cuh`.
fn shared_constants(plan: &ProductPlan, operands: Operands, grouped: bool) -> Vec<(&'static str, Constant)> {
    let plain = plan.weights.plain();
    let wide = matches!(plan.weights.format, Format::Packed { largest_scale, .. } if largest_scale > NARROW_SCALE);
    constants! {
        X: plan.x.dtype,
        Gain: plan.norm.map(|norm| norm.gain),
        Bias: plan.bias,
        Out: plan.out.dtype,
        Weight: plain,
        Operand: operands.dtype,
        COLUMNS: plan.weights.columns,
        X_PARTS: operands.x_parts,
        X_ALIGNED: x_is_aligned(plan),
        NORM: plan.norm.is_some(),
        GROUPED: grouped,
        SWIGLU: plan.swiglu.is_some(),
        ACCUMULATE: plan.accumulate,
        OUT_PAIRED: plan.out.vector_width() >= 2,
        PACKED: operands.packed,
        WIDE_SCALES: wide,
        COPY_BYTES: plain.map_or(16, |weights| weights.row_alignment()),
    }
}

fn args(plan: &ProductPlan, group_size: usize, routed: Option<&Routed>, prepared: usize) -> Args {
    let SwiGlu { alpha, low, high, offset } = plan.swiglu.unwrap_or(SwiGlu::SILU);
    Args {
        weights: match plan.weights.format {
            Format::Plain(view) => {
                Tensor { address: view.address, strides: [0, 1].map(|axis| view.strides[axis] * view.dtype.size()) }
            }
            Format::Packed { address, .. } => Tensor { address, strides: [0; 2] },
        },
        x: plan.x.into(),
        gain: plan.norm.map_or(0, |norm| norm.gain.address),
        bias: plan.bias.into(),
        out: plan.out.into(),
        prepared,
        groups: routed.map_or(0, |routed| routed.groups),
        slots: routed.map_or(0, |routed| routed.slots),
        tokens: plan.tokens() as u32,

        inputs_per_token: plan.x.shape()[1] as u32,
        rows: plan.weights.rows as u32,
        experts: plan.weights.experts as u32,
        group_size: group_size as u32,
        early: (plan.weights.settled && routed.is_none_or(|routed| routed.settled)).into(),
        epsilon: plan.norm.map_or(0.0, |norm| norm.epsilon),
        scale: plan.scale,
        swiglu: [alpha, low, high, offset],
    }
}

/// Writes the plan's activations to scratch as operands, and returns their address.
unsafe fn prepare(cuda: &Cuda, plan: &ProductPlan, scratch: &mut Scratch) -> Result<usize> {
    let (rows, columns) = (plan.tokens() * plan.x.shape()[1], plan.weights.columns);
    let (prepared, threads) =
        (scratch.take(scratch_bytes(rows, columns)), (columns / 16).next_power_of_two().clamp(32, 512));
    let constants = constants!(..shared_constants(plan, Operands::of(plan), false), THREADS: threads);
    // SAFETY: the arguments are those of a validated plan, and the scratch holds two parts of every row.
    unsafe { cuda.launch("product_prepare", constants, Grid::new(rows, threads), &args(plan, 1, None, prepared))? };
    Ok(prepared)
}

pub(super) unsafe fn run(
    cuda: &Cuda,
    plan: &ProductPlan,
    regime: Regime,
    mut routed: Option<&mut Routed>,
    scratch: &mut Scratch,
) -> Result<()> {
    let (device, operands, group_size, mut plan) = (&cuda.device, Operands::of(plan), regime.group_size(), *plan);
    let stream = if let Regime::Stream(_) = regime { Stream::choose(device, operands, group_size) } else { None };
    let converted = plan.x.dtype != operands.dtype || plan.norm.is_some();
    // Every block of the stream kernel converts its own activations, which beats a launch only for a few.
    let must_prepare = match stream {
        Some(_) => converted && operands.x_parts == 1 && plan.tokens() > device.tuned("stream.converted", 4),
        None => converted || !x_is_aligned(&plan) || operands.padded_columns != plan.weights.columns,
    };
    if must_prepare {
        // SAFETY: the plan is validated.
        let prepared = unsafe { prepare(cuda, &plan, scratch)? };
        let (inputs, row) = (plan.x.shape()[1], operands.x_parts * operands.padded_columns);
        let x = RawView::contiguous(prepared, operands.dtype, &[plan.tokens(), inputs, row])?;
        plan.x = x.with_axes(&[x.axis(0), x.axis(1), (plan.weights.columns, 1)]);
        plan.norm = None;
        routed.iter_mut().for_each(|routed| routed.settled = true);
    }

    let (shared, args) =
        (shared_constants(&plan, operands, routed.is_some()), args(&plan, group_size, routed.as_deref(), 0));
    let row_tiles = plan.weights.rows.div_ceil(TILE_ROWS);
    let groups = routed.as_ref().map_or(plan.tokens().div_ceil(group_size), |routed| routed.most_groups);
    let (name, constants, grid) = match stream {
        Some(Stream { warps, stages, stage_tiles, octets, fixed_bytes, shared_bytes }) => {
            let grid = Grid { shared_bytes, ..Grid::new(device.sms.min(groups * row_tiles), 32 * warps) };
            let batch = (group_size * operands.padded_columns.div_ceil(256)).div_ceil(warps).min(4);
            let constants = constants! {
                ..shared,
                WARPS: warps,
                STAGES: stages,
                OCTETS: octets,
                STAGE_BATCH: batch,
                FIXED_BYTES: fixed_bytes,
                STAGE_TILES: stage_tiles,
                READ_ONCE: device.tuned("read_once", 1),
            };
            ("product_stream", constants, grid)
        }
        None => {
            let Tiled { warps, warp_tiles, stages, shared_bytes, blocks_per_sm } =
                Tiled::choose(device, operands, group_size, groups * row_tiles);
            let grid = Grid { shared_bytes, ..Grid::new(groups * row_tiles.div_ceil(warps * warp_tiles), 32 * warps) };
            let constants = constants! {
                ..shared,
                GROUP: group_size,
                READ_ONCE: false,
                WARPS: warps,
                WARP_TILES: warp_tiles,
                STAGES: stages,
                SHARED_BYTES: shared_bytes,
                WGMMA_PRODUCTS: device.has_wgmma() && stages >= 3,
                BLOCKS_PER_SM: blocks_per_sm,
            };
            ("product_tiled", constants, grid)
        }
    };
    routed.iter_mut().for_each(|routed| routed.settled = true);
    // SAFETY: the arguments are those of a validated plan, or its prepared activations.
    unsafe { cuda.launch(name, constants, grid, &args) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_configuration_fits_its_device() {
        for device in [80, 90, 120].map(Device::typical) {
            for (weight_tile_bytes, x_parts) in [(544, 1), (544, 2), (2048, 1), (2048, 2), (4096, 2)] {
                for padded_columns in [64, 2880, 14336, 1 << 18] {
                    let operands = Operands {
                        dtype: DType::BF16,
                        x_parts,
                        padded_columns,
                        weight_tile_bytes,
                        packed: weight_tile_bytes == 544,
                    };
                    for config in (1..=16).filter_map(|group_size| Stream::choose(&device, operands, group_size)) {
                        assert!(config.shared_bytes <= device.shared_bytes, "{operands:?} {config:?}");
                    }
                    for row_tiles in [1, 1000, 1 << 20] {
                        let config = Tiled::choose(&device, operands, 64, row_tiles);
                        assert!(
                            config.stages >= 2 && config.shared_bytes <= device.shared_bytes,
                            "{operands:?} {config:?}"
                        );
                    }
                }
            }
        }
    }
}
