//! Launches sampling.

use super::{Cuda, launch::Tensor, top_k};
use crate::{
    Result,
    ops::{
        limits::TOP_K,
        plans::{SamplePlan, Setting},
    },
};

#[repr(C)]
struct PerRow<T>(Tensor, T);

impl<T> From<Setting<T>> for PerRow<T> {
    fn from(setting: Setting<T>) -> Self {
        Self(setting.each.into(), setting.all)
    }
}

#[repr(C)]
struct Args {
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    out: Tensor,
    temperature: PerRow<f32>,
    top_p: PerRow<f32>,
    min_p: PerRow<f32>,
    top_k: PerRow<i32>,
    columns: u32,
}

pub(super) unsafe fn run(cuda: &Cuda, plan: &SamplePlan) -> Result<()> {
    let args = Args {
        logits: plan.logits.into(),
        seeds: plan.seeds.into(),
        positions: plan.positions.into(),
        out: plan.out.into(),
        temperature: plan.temperature.into(),
        top_p: plan.top_p.into(),
        min_p: plan.min_p.into(),
        top_k: plan.top_k.into(),
        columns: plan.logits.shape()[1] as u32,
    };
    let most_k = plan.top_k.each.map_or((plan.top_k.all as usize).min(TOP_K), |_| TOP_K);
    let (constants, grid) = top_k::selection(&cuda.device, &plan.logits, most_k);
    // SAFETY: the arguments are those of a validated plan.
    unsafe { cuda.launch("sample", constants, grid, &args) }
}
