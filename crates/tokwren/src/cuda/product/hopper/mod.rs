//! Configures the product kernels of sm_90a. The top of `multiply.cu` explains units and the ring, and `patches` has
//! the kernel for dense products with fewer results.

mod cost;
mod patch_cost;
mod patches;
mod tour;

use self::{
    patches::{Patching, Sizes},
    tour::{Dense, Division},
};
use super::{
    call::{Args, Tour},
    decoders,
    operands::{OPERAND_BYTES, Operands},
    routing::Routed,
    tile::{TILE_COLUMNS, TILE_ROWS},
};
use crate::{
    Result,
    cuda::runtime::{
        BoxSize, Constants, Device, Grid, Kernel, Launch, Matrices, Runtime, TensorMap, WARPGROUP_ROWS,
        WARPGROUP_THREADS, WGMMA_ALIGNMENT, WithMaps, constants,
    },
    layout::{Axis, RawView},
    ops::plans::ProductPlan,
    workspace::Scratch,
};

const KERNEL: Kernel = Kernel { name: "product_hopper", file: "product/hopper/multiply.cu" };

const CONSUMERS: usize = 2;
const UNIT_ROWS: usize = CONSUMERS * WARPGROUP_ROWS;
/// The most slots in a group, which is as wide as a wgmma can be.
const WIDEST: usize = 256;
/// The members whose results a warp writes at a time.
const RUN_MEMBERS: usize = 32;
/// Of one slot in one stage.
const INPUT_ROW_BYTES: usize = TILE_COLUMNS * OPERAND_BYTES;
const MOST_STAGES: usize = 24;
/// The barriers, and what is skipped to align them.
const FIXED_BYTES: usize = 2 * WGMMA_ALIGNMENT;

/// Each block may leave the sums of two portions.
fn partial_bytes(blocks: usize, group_size: usize) -> usize {
    2 * blocks * UNIT_ROWS * group_size.next_multiple_of(RUN_MEMBERS) * size_of::<f32>()
}

pub fn scratch_bytes(device: &Device, tokens: usize) -> usize {
    if !device.has_wgmma() {
        return 0;
    }
    Scratch::room(&[partial_bytes(device.sms, tokens.min(WIDEST))])
}

/// What the choice of a configuration knows of a product.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    operands: Operands,
    /// The weights come by bulk copies, and the tensor cores read them where they land.
    is_bulk: bool,
}

impl Shape {
    fn of(device: &Device, plan: &ProductPlan) -> Self {
        Self { operands: Operands::of(plan), is_bulk: weight_rows(device, plan).is_some() }
    }

    /// A loop exists at every multiple of this many slots. With more loops that decode, ptxas runs out of registers.
    fn width_step(self) -> usize {
        if self.is_bulk { 16 } else { 32 }
    }

    fn width(self, group_size: usize) -> usize {
        group_size.next_multiple_of(self.width_step())
    }

    /// Of one stage.
    fn weight_bytes(self) -> usize {
        UNIT_ROWS / TILE_ROWS * self.operands.decoder.tile_bytes()
    }

    fn stage_bytes(self, group_size: usize) -> usize {
        self.weight_bytes() + self.width(group_size) * INPUT_ROW_BYTES
    }

    fn fitting_stages(self, device: &Device, group_size: usize) -> usize {
        (device.shared_bytes - FIXED_BYTES) / self.stage_bytes(group_size)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Hopper {
    Units(Division),
    Patches(Patching),
}

impl Hopper {
    /// Whether the kernel can run a product, and has room for a ring of its widest groups.
    pub fn suits(device: &Device, plan: &ProductPlan) -> bool {
        const LEAST_STAGES: usize = 3;
        let shape = Shape::of(device, plan);
        let has_room = shape.fitting_stages(device, WIDEST) >= LEAST_STAGES;
        device.has_wgmma() && device.allows("hopper") && shape.operands.x_parts == 1 && has_room
    }

    pub fn dense(device: &Device, plan: &ProductPlan) -> Self {
        let dense = Dense { shape: Shape::of(device, plan), tokens: plan.tokens() };
        let division = device.memo.answer(dense, || dense.divide(device));
        Self::patches_within(device, plan, cost::cycles(dense, &division)).unwrap_or(Self::Units(division))
    }

    /// Patches for a dense product, if they suit it and would take fewer cycles than these.
    pub fn patches_within(device: &Device, plan: &ProductPlan, cycles: usize) -> Option<Self> {
        if !device.allows("patches") {
            return None;
        }
        let sizes = Sizes::of(plan)?;
        let way = device.memo.answer(sizes, || Patching::cheapest(device, sizes))?;
        (patch_cost::cycles(device, sizes, way) < cycles).then_some(Self::Patches(way))
    }

    /// Groups vary, so they have room for twice as many slots as a typical one. A loop is only as wide as its group.
    pub fn experts(device: &Device, plan: &ProductPlan, typical_slots: usize) -> Self {
        /// Packed weights leave L2 the time to serve each block its own inputs, and single blocks balance better.
        const UNSHARED_PACKED_SLOTS: usize = 192;
        let shares = plan.weights.plain().is_some() || typical_slots > UNSHARED_PACKED_SLOTS;
        let group_size = (2 * typical_slots).next_multiple_of(RUN_MEMBERS).min(WIDEST);
        let cluster = if shares { tour::cluster_for(device, typical_slots) } else { 1 };
        Self::Units(Division { group_size, cluster, workers: device.sms / cluster, tour: Tour::default() })
    }

    pub fn group_size(self) -> usize {
        match self {
            Self::Units(division) => division.group_size,
            Self::Patches(patching) => patching.tokens,
        }
    }

    /// Whether the kernel can read activations that are aligned operands from where they are.
    pub fn reaches_inputs(plan: &ProductPlan) -> bool {
        inputs(&plan.x).can_be_mapped()
    }

    /// # Safety
    /// `shared` and `args` must be those of this validated plan, whose activations the kernel reaches.
    pub unsafe fn run(self, runtime: &Runtime, call: Call, scratch: &mut Scratch) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                Self::Units(division) => division.run(runtime, call, scratch),
                Self::Patches(patching) => patching.run(runtime, call),
            }
        }
    }
}

impl Division {
    /// # Safety
    /// As for [`Hopper::run`].
    unsafe fn run(self, runtime: &Runtime, call: Call, scratch: &mut Scratch) -> Result<()> {
        let Call { plan, routed, shared, args } = call;
        let is_grouped = routed.is_some();
        let Division { group_size, cluster, workers, tour } = self;
        let device = &runtime.device;
        let blocks = workers * cluster;
        let shape = Shape::of(device, plan);
        let stages = shape.fitting_stages(device, group_size).min(device.tuned("hopper.stages", MOST_STAGES));

        let mut maps = [TensorMap::default(); 2];
        if let Some(weights) = weight_rows(device, plan) {
            maps[0] = TensorMap::new(runtime, &weights, UNIT_BOX)?;
        }
        // An expert's group may be far smaller than the largest.
        let box_rows = if is_grouped { RUN_MEMBERS } else { group_size } / cluster;
        maps[1] = TensorMap::new(runtime, &inputs(&plan.x), BoxSize::rows(box_rows))?;

        let read_once = !is_grouped && cluster == 1 && device.allows("read_once");
        let constants = constants! {
            ..decoders::constants(shared, &plan.weights.storage, plan.weights.columns, read_once),
            CLUSTER: cluster,
            BULK_WEIGHTS: shape.is_bulk,
            MOST_STAGES: MOST_STAGES,
            WIDEST: WIDEST,
            SORTED_OUTPUTS: routed.is_some_and(|routed| routed.sorted_outputs),
            WIDTH_STEP: shape.width_step(),
        };
        let shared_bytes = FIXED_BYTES + stages * shape.stage_bytes(group_size);
        let grid = Grid { shared_bytes, cluster, ..Grid::new(blocks, (1 + CONSUMERS) * WARPGROUP_THREADS) };
        let partial_bytes = if is_grouped { 0 } else { partial_bytes(blocks, group_size) };
        let args = args.with_partials(partial_bytes, scratch).with_tour(Tour {
            ring_stages: stages as u32,
            box_rows: box_rows as u32,
            ..tour
        });
        // SAFETY: as the caller promises, and the maps are those of the plan's views.
        unsafe { runtime.launch(Launch { kernel: &KERNEL, constants, grid }, &WithMaps { args, maps }) }
    }
}

/// A product, as every kernel is told of it.
pub struct Call<'a> {
    pub plan: &'a ProductPlan,
    pub routed: Option<&'a Routed<'a>>,
    pub shared: Constants,
    pub args: Args,
}

/// Sorted inputs are contiguous, and those of a dense product have one slot.
fn inputs(x: &RawView) -> Matrices {
    let (tokens, slots) = (x.axis(0), x.axis(1));
    let rows = if slots.size == 1 { tokens } else { Axis { size: tokens.size * slots.size, ..slots } };
    Matrices { address: x.address, outer: Axis::ONE, inner: Axis::ONE, rows, columns: x.shape()[2] }
}

/// A unit's tiles, each as its even rows and then its odd ones.
const UNIT_BOX: BoxSize = BoxSize { outer: UNIT_ROWS / TILE_ROWS, inner: 2, rows: TILE_ROWS / 2 };

/// The rows of all experts, if they are operands that a [`UNIT_BOX`] can take. Its place along the inner axis is its
/// first row. The axes overlap, so they do not bound it: the kernel keeps it within the weights.
fn weight_rows(device: &Device, plan: &ProductPlan) -> Option<Matrices> {
    let view = plan.weights.plain()?;
    let (experts, rows) = (view.axis(0), view.axis(1));
    let matrices = Matrices {
        address: view.address,
        outer: Axis { size: UNIT_BOX.outer, stride: TILE_ROWS * rows.stride },
        inner: Axis { size: experts.size * rows.size, stride: rows.stride },
        rows: Axis { size: UNIT_BOX.rows, stride: UNIT_BOX.inner * rows.stride },
        columns: plan.weights.columns,
    };
    let are_operands = view.dtype == Operands::of(plan).dtype;
    let experts_follow_on = experts.size == 1 || experts.stride == rows.size * rows.stride;
    let has_whole_pairs = rows.size >= UNIT_ROWS && rows.size.is_multiple_of(2);
    let suits = are_operands && experts_follow_on && has_whole_pairs && device.allows("hopper.bulk");
    (suits && matrices.can_be_mapped()).then_some(matrices)
}
