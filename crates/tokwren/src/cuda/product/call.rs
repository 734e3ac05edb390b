//! The arguments and constants that the product kernels share.

use super::{
    decoders,
    operands::Operands,
    routing::{Routed, Routes},
};
use crate::{
    cuda::{
        attention::heads::{self, Heads},
        rows::SwiGlu,
        runtime::{Constants, Tensor, constants, twin},
    },
    ops::plans::{CacheWritePlan, ProductPlan},
    workspace::Scratch,
};

/// What a product has besides its plan.
pub enum Extra<'a> {
    Nothing,
    Groups(Routed<'a>),
    CacheWrite(&'a CacheWritePlan),
}

impl Extra<'_> {
    pub fn routed(&self) -> Option<&Routed<'_>> {
        match self {
            Self::Groups(routed) => Some(routed),
            Self::Nothing | Self::CacheWrite(_) => None,
        }
    }

    fn cache_write(&self) -> Option<&CacheWritePlan> {
        match self {
            Self::CacheWrite(write) => Some(write),
            Self::Nothing | Self::Groups(_) => None,
        }
    }
}

twin! {
    /// Scratch for blocks that split the columns among them.
    pub struct Splits {
        partials: usize,
        arrivals: usize,
    }
}

twin! {
    /// `Tour` of `call.cuh`.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Tour {
        pub whole_units: u32,
        pub lined_units: u32,
        pub share: u32,
        pub span: u32,
        pub band: u32,
        pub ring_stages: u32,
        pub box_rows: u32,
    }
}

twin! {
    /// `Patches` of `call.cuh`.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Patches {
        pub tokens: u32,
        pub rows: u32,
        pub row_bits: u32,
        pub token_bits: u32,
        pub split_bits: u32,
        pub ring_stages: u32,
        pub read_once: u32,
    }
}

twin! {
    /// `Args` of `call.cuh`.
    pub struct Args {
        weights: Tensor<2>,
        x: Tensor<2>,
        tokens: u32,
        gain: usize,
        bias: Tensor<1>,
        out: Tensor<2>,
        routes: Routes,
        heads: Heads,
        rows: u32,
        experts: u32,
        top_k: u32,
        group_size: u32,
        early: u32,
        list_strays: u32,
        epsilon: f32,
        scale: f32,
        swiglu: SwiGlu,
        soft_cap: f32,
        splits: Splits,
        tour: Tour,
        patches: Patches,
    }
}

impl Args {
    pub fn new(plan: &ProductPlan, group_size: usize, extra: &Extra) -> Self {
        let routed = extra.routed();
        let early = match routed {
            Some(routed) => routed.settled,
            None => plan.weights.settled,
        };
        Self {
            weights: decoders::tensor(&plan.weights.storage),
            x: plan.x.into(),
            tokens: plan.tokens() as u32,
            gain: plan.norm.map_or(0, |norm| norm.gain.address),
            bias: plan.bias.into(),
            out: plan.out.into(),
            routes: routed.map(Routed::routes).unwrap_or_default(),
            heads: extra.cache_write().map(Heads::of).unwrap_or_default(),
            rows: plan.weights.rows as u32,
            experts: plan.weights.experts as u32,
            top_k: plan.slots() as u32,
            group_size: group_size as u32,
            early: early.into(),
            list_strays: routed.is_some_and(Routed::leaves_strays_to_product).into(),
            epsilon: plan.norm.map_or(0.0, |norm| norm.epsilon),
            scale: plan.scale,
            swiglu: SwiGlu::of(plan.swiglu),
            soft_cap: plan.soft_cap.unwrap_or_default(),
            splits: Splits { partials: 0, arrivals: 0 },
            tour: Tour::default(),
            patches: Patches::default(),
        }
    }

    pub fn with_partials(self, bytes: usize, scratch: &mut Scratch) -> Self {
        Self { splits: Splits { partials: scratch.take(bytes), arrivals: scratch.counters }, ..self }
    }

    pub fn with_tour(self, tour: Tour) -> Self {
        Self { tour, ..self }
    }

    pub fn with_patches(self, patches: Patches) -> Self {
        Self { patches, ..self }
    }
}

/// The constants of `call.cuh` and `epilogue.cuh`, after those of the headers that they include.
pub fn constants(plan: &ProductPlan, operands: Operands, extra: &Extra) -> Constants {
    let included = operands.constants(plan);
    let included = Routed::constants(included, extra.routed());
    let included = heads::constants(included, extra.cache_write());
    let included = SwiGlu::constants(included, plan.swiglu);
    constants! {
        ..included,
        Bias: plan.bias,
        Out: plan.out.dtype,
        SWIGLU: plan.swiglu.is_some(),
        CAPPED: plan.soft_cap.is_some(),
        ACCUMULATE: plan.accumulate,
        OUT_PAIRED: plan.out.vector_width() >= 2,
        HEAD_DIM: extra.cache_write().map_or(0, |write| write.dim),
    }
}
