//! Chooses a product's kernel, and the most slots in a group.

use std::slice;

use super::{
    decoders::Decoder,
    hopper::Hopper,
    narrow::Narrow,
    operands::{OPERAND_BYTES, Operands, x_is_aligned},
    stream::{self, Stream},
    strips::Strips,
    tiled,
};
use crate::{
    cuda::runtime::{Device, VECTOR_BYTES},
    ops::plans::{CacheWritePlan, ProductPlan},
    weights::Storage,
};

/// Up to this many tokens, a dense product waits on its weights more than on the tensor cores.
const STREAMED_TOKENS: usize = 16;
/// Packed weights are so few bytes that giving every SM all the activations costs too much sooner.
const STREAMED_PACKED_TOKENS: usize = 8;
/// From this many tokens on, 16-bit weights are better read in strips.
const STRIPS_TOKENS: usize = 9;
/// For the slots of a typical expert. Some experts have more.
const STREAMED_SLOTS: usize = 12;
/// Up to this many slots of a typical expert, sorting its inputs costs more than Hopper's kernel gains.
const FEW_PLAIN_SLOTS: usize = 48;

/// The two products of a layer share their groups, and so their regime.
#[derive(Clone, Copy, Debug)]
pub enum Regime {
    Narrow(Narrow),
    Strips(Strips),
    Stream { group_size: usize },
    Tiled { group_size: usize },
    Hopper(Hopper),
}

impl Regime {
    pub fn dense(device: &Device, plan: &ProductPlan) -> Self {
        let tokens = plan.tokens();
        let plans = slice::from_ref(plan);
        if reads_plainly(plan)
            && let Some(narrow) = Narrow::choose(device, tokens, plan.weights.shape())
        {
            return Self::Narrow(narrow);
        }
        let stream = Self::dense_stream(device, plan);
        let strips = Self::strips(device, plan);
        // Every SM of the stream kernel reads all activations before it can begin, and keeps them beside its rings.
        let leaves_room = 2 * tokens.next_power_of_two() * plan.weights.columns * OPERAND_BYTES <= device.shared_bytes;
        let has_few_tokens = tokens < device.tuned("strips.tokens", STRIPS_TOKENS);
        // Few rows make too few strips to fill the card.
        let prefers_stream = has_few_tokens && (leaves_room || has_few_rows(device, plan));
        if let Some(regime) = if prefers_stream { stream.or(strips) } else { strips.or(stream) } {
            return regime.or_patches(device, plan);
        }
        if suits_hopper(device, plans, tokens, 0) {
            return Self::Hopper(Hopper::dense(device, plan));
        }
        Self::tiled(device, plans, tokens, false)
    }

    /// For products that have the same slots and experts.
    pub fn experts(device: &Device, plans: &[ProductPlan]) -> Self {
        let plan = &plans[0];
        let typical_slots = (plan.tokens() * plan.slots()).div_ceil(plan.weights.experts);
        let streams = typical_slots <= device.tuned("stream.typical", STREAMED_SLOTS);
        if streams && let Some(group_size) = largest_streamed_group(device, plans) {
            return Self::Stream { group_size };
        }
        if suits_hopper(device, plans, typical_slots, FEW_PLAIN_SLOTS) {
            return Self::Hopper(Hopper::experts(device, plan, typical_slots));
        }
        Self::tiled(device, plans, typical_slots, true)
    }

    /// Strips and streams read one side many times. With few rows and much work for each, patches are quicker.
    fn or_patches(self, device: &Device, plan: &ProductPlan) -> Self {
        /// Up to this many rows, as a router has, streaming them for each group costs little.
        const FEW_ROWS: usize = 128;
        let cycles = match self {
            // That leaves out its start, which makes up for the cache write that patches would need.
            Self::Strips(strips) => strips.copying_cycles(plan.weights.columns),
            Self::Stream { .. } if plan.tokens() > STREAMED_TOKENS && plan.weights.rows > FEW_ROWS => usize::MAX,
            _ => return self,
        };
        if !suits_hopper(device, slice::from_ref(plan), plan.tokens(), 0) {
            return self;
        }
        Hopper::patches_within(device, plan, cycles).map_or(self, Self::Hopper)
    }

    fn dense_stream(device: &Device, plan: &ProductPlan) -> Option<Self> {
        let tokens = plan.tokens();
        let most_streamed = match plan.weights.storage {
            Storage::Plain(_) => STREAMED_TOKENS,
            Storage::Packed(_) => STREAMED_PACKED_TOKENS,
        };
        if tokens > device.tuned("stream.typical", most_streamed) && !has_few_rows(device, plan) {
            return None;
        }
        let largest = largest_streamed_group(device, slice::from_ref(plan))?;
        let groups = tokens.div_ceil(largest);
        // Each group decodes the weights again.
        let is_cheap = groups == 1 || (has_few_rows(device, plan) && largest >= stream::OCTET);
        is_cheap.then_some(Self::Stream { group_size: tokens.div_ceil(groups) })
    }

    fn strips(device: &Device, plan: &ProductPlan) -> Option<Self> {
        let operands = Operands::of(plan);
        let are_operands = operands.decoder == Decoder::Plain(operands.dtype) && operands.x_parts == 1;
        if !are_operands || !reads_plainly(plan) || !device.allows("strips") {
            return None;
        }
        Strips::choose(device, plan.tokens(), plan.weights.rows).map(Self::Strips)
    }

    fn tiled(device: &Device, plans: &[ProductPlan], typical_slots: usize, varies: bool) -> Self {
        let sizes = plans.iter().map(|plan| tiled::group_size(Operands::of(plan), typical_slots, varies));
        let group_size = sizes.min().unwrap_or(tiled::GROUP);
        Self::Tiled { group_size: device.tuned("tiled.group", group_size) }
    }

    pub fn group_size(self) -> usize {
        match self {
            Self::Narrow(_) | Self::Strips(_) => 1,
            Self::Stream { group_size } | Self::Tiled { group_size } => group_size,
            Self::Hopper(hopper) => hopper.group_size(),
        }
    }

    /// Whether the kernel can rotate its results and put them in a cache. A lane holds two adjacent rows.
    pub fn can_write_cache(self, plan: &ProductPlan, write: &CacheWritePlan) -> bool {
        let adjacent_pairs = write.rotation.is_none_or(|rotation| rotation.interleaved);
        adjacent_pairs
            && write.v_dim == write.dim
            && plan.swiglu.is_none()
            && !plan.accumulate
            && !matches!(self, Self::Tiled { .. } | Self::Hopper(_))
    }

    /// Whether an expert product needs its inputs in the order of the list of slots.
    pub fn sorts_inputs(self) -> bool {
        matches!(self, Self::Hopper(_))
    }

    /// Whether the product before can leave a product's inputs in that order, ready to be read.
    pub fn takes_sorted(self, plan: &ProductPlan) -> bool {
        self.sorts_inputs() && !self.needs_prepared(plan, Operands::of(plan))
    }

    /// Whether the activations must become operands in a launch of their own.
    pub fn needs_prepared(self, plan: &ProductPlan, operands: Operands) -> bool {
        /// Every block of the stream kernel converts its own activations, which beats a launch only for a few tokens.
        const CONVERTED_TOKENS: usize = 4;
        let converted = plan.x.dtype != operands.dtype || plan.norm.is_some();
        match self {
            Self::Narrow(_) => false,
            Self::Strips(_) => converted,
            Self::Stream { .. } => converted && operands.x_parts == 1 && plan.tokens() > CONVERTED_TOKENS,
            Self::Tiled { .. } => converted || !x_is_aligned(plan) || operands.padded_columns != plan.weights.columns,
            Self::Hopper(_) => converted || !x_is_aligned(plan) || !Hopper::reaches_inputs(plan),
        }
    }
}

/// For small groups of packed weights the time goes into decoding, and the tiled kernel has more warps to do it.
fn suits_hopper(device: &Device, plans: &[ProductPlan], typical_slots: usize, few_plain_slots: usize) -> bool {
    const FEW_PACKED_SLOTS: usize = 80;
    plans.iter().all(|plan| {
        let few_slots = if plan.weights.plain().is_some() { few_plain_slots } else { FEW_PACKED_SLOTS };
        typical_slots > device.tuned("hopper.few", few_slots) && Hopper::suits(device, plan)
    })
}

/// Two kernels read weights for themselves, with no decoder. They need those plain, and both sides aligned.
fn reads_plainly(plan: &ProductPlan) -> bool {
    plan.weights.plain().is_some_and(|weights| weights.row_alignment() == VECTOR_BYTES) && x_is_aligned(plan)
}

/// Whether the weights are as few as a router's. Streaming them again for each group beats a grid of very few tiles.
fn has_few_rows(device: &Device, plan: &ProductPlan) -> bool {
    const MOST_ROWS: usize = 512;
    const MOST_OUTPUTS: usize = 1 << 18;
    plan.weights.rows <= device.tuned("stream.rows", MOST_ROWS) && plan.tokens() * plan.weights.rows <= MOST_OUTPUTS
}

/// The largest group for which the stream kernel has room in all of `plans`, unless that is far smaller than wanted.
fn largest_streamed_group(device: &Device, plans: &[ProductPlan]) -> Option<usize> {
    /// The times that a wanted group's weights may be read.
    const MOST_READS: usize = 4;
    let wanted = device.tuned("stream.group", plans[0].tokens().min(stream::LARGEST_GROUP));
    let fits = |&size: &usize| plans.iter().all(|plan| Stream::choose(device, Operands::of(plan), size).is_some());
    (wanted.div_ceil(MOST_READS)..=wanted).rfind(fits)
}
