//! Finding an adapter, and opening a device on it.

use pollster::block_on;
use wgpu::{Adapter, DeviceType, ExperimentalFeatures, Features, InstanceDescriptor, InstanceFlags, PowerPreference};

use super::{device::OVERRIDES, gpu::Gpu, matrices};
use crate::{Error, Result, tuning::Overrides};

/// The fastest GPU.
pub fn open_hardware() -> Result<Gpu> {
    let adapter = fastest()?;
    if adapter.get_info().device_type == DeviceType::Cpu {
        return Err(no_gpu());
    }
    open(&adapter)
}

/// The fastest adapter, even if it runs on the CPU.
pub fn open_any() -> Result<Gpu> {
    open(&fastest()?)
}

fn no_gpu() -> Error {
    Error::NoDevice("wgpu is not available: no GPU has a Metal or Vulkan driver".into())
}

fn fastest() -> Result<Adapter> {
    let descriptor =
        InstanceDescriptor { flags: InstanceFlags::empty(), ..InstanceDescriptor::new_without_display_handle() };
    let instance = wgpu::Instance::new(descriptor.with_env());
    let power_preference = PowerPreference::from_env().unwrap_or(PowerPreference::HighPerformance);
    let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    block_on(instance.request_adapter(&options)).map_err(|_| no_gpu())
}

/// A device with all of the adapter's limits.
fn open(adapter: &Adapter) -> Result<Gpu> {
    let overrides = Overrides::read(OVERRIDES)?;
    let wanted = Features::SUBGROUP | Features::IMMEDIATES | matrices::wanted_features(adapter, &overrides);
    let descriptor = wgpu::DeviceDescriptor {
        required_features: adapter.features() & wanted,
        // SAFETY: the one experiment is cooperative matrices. They are used only in a form that the adapter lists,
        // by whole subgroups, and on workgroup memory within its bounds.
        experimental_features: unsafe { ExperimentalFeatures::enabled() },
        required_limits: adapter.limits(),
        ..Default::default()
    };
    #[cfg(not(target_vendor = "apple"))]
    if overrides.get("compute_queue") != Some(0)
        && let Some((device, queue)) = super::compute_queue::open(adapter, &descriptor)
    {
        return Gpu::new(device, queue);
    }
    match block_on(adapter.request_device(&descriptor)) {
        Ok((device, queue)) => Gpu::new(device, queue),
        Err(error) => Err(Error::Device(format!("wgpu could not open {}: {error}", adapter.get_info().name))),
    }
}
