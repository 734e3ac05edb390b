//! Bringing a GPU back to its full speed, which it leaves while the host loads weights or compiles kernels.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokwren::Backend;

const TIME_TO_FULL_SPEED: Duration = Duration::from_millis(300);

/// Through Vulkan, an idle H100's clock falls to a third.
pub fn slows_when_idle(backend: &impl Backend) -> bool {
    backend.name() == "wgpu"
}

/// Repeats `work`, whose kernels must be compiled already.
pub fn keep_busy<T>(mut work: impl FnMut() -> Result<T>) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < TIME_TO_FULL_SPEED {
        work()?;
    }
    Ok(())
}
