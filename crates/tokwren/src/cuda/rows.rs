//! Launches embedding and RMS norm.

use super::{
    Cuda,
    driver::Grid,
    launch::{Tensor, constants},
};
use crate::{Result, ops::plans::RowsPlan};

#[repr(C)]
struct Args {
    x: Tensor,
    ids: Tensor,
    out: Tensor,
    gain: usize,
    entries: u32,
    width: u32,
    epsilon: f32,
    scale: f32,
}

pub(super) unsafe fn run(cuda: &Cuda, plan: &RowsPlan) -> Result<()> {
    let (gain, width) = (plan.norm.map(|norm| norm.gain), plan.out.shape()[1]);
    let threads = (width / 4).next_power_of_two().clamp(128, 1024);
    let args = Args {
        x: plan.x.into(),
        ids: plan.ids.into(),
        out: plan.out.into(),
        gain: gain.map_or(0, |gain| gain.address),
        entries: plan.x.shape()[0] as u32,
        width: width as u32,
        epsilon: plan.norm.map_or(0.0, |norm| norm.epsilon),
        scale: plan.scale,
    };
    let constants = constants!(X: plan.x.dtype, Out: plan.out.dtype, Gain: gain, THREADS: threads);
    // SAFETY: the arguments are those of a validated plan.
    unsafe { cuda.launch("rows", constants, Grid::new(plan.out.shape()[0], threads), &args) }
}
