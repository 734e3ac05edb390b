//! A wgpu device and its queue, with their failures as errors: left alone, wgpu panics on some and hides others.

use pollster::block_on;
use wgpu::{DeviceType, ErrorFilter, Features, InstanceDescriptor, InstanceFlags};

use super::{device::Device, tensor::WIDEST};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
}

impl Gpu {
    /// The fastest adapter, with all of its limits.
    pub fn open(allow_software: bool) -> Result<Self> {
        let descriptor =
            InstanceDescriptor { flags: InstanceFlags::empty(), ..InstanceDescriptor::new_without_display_handle() };
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::from_env().unwrap_or(wgpu::PowerPreference::HighPerformance),
            ..Default::default()
        };
        let adapter = block_on(wgpu::Instance::new(descriptor.with_env()).request_adapter(&options))
            .ok()
            .filter(|adapter| allow_software || adapter.get_info().device_type != DeviceType::Cpu)
            .ok_or_else(|| Error::NoDevice("wgpu is not available: no GPU has a Metal or Vulkan driver".into()))?;
        let (device, queue) = block_on(adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features() & Features::SUBGROUP,
            required_limits: adapter.limits(),
            ..Default::default()
        }))
        .map_err(|error| Error::Device(format!("wgpu could not open {}: {error}", adapter.get_info().name)))?;
        Ok(Self { device, queue })
    }

    /// The result of `work`, or what wgpu raises during it, as `describe` puts it.
    pub fn catching<T>(&self, work: impl FnOnce() -> T, describe: impl FnOnce(wgpu::Error) -> Error) -> Result<T> {
        let scopes = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let result = work();
        let raised = scopes.into_iter().rev().fold(None, |first, scope| first.or(block_on(scope.pop())));
        if self.device.as_core().is_some_and(|device| !device.is_valid()) {
            return Err(Error::Device("the wgpu device was lost".into()));
        }
        raised.map_or(Ok(result), |error| Err(describe(error)))
    }

    pub fn checked<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.catching(work, failure)
    }

    pub fn buffer(&self, device: &Device, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let (size, most) = (bytes.max(1).next_multiple_of(WIDEST), device.buffer_bytes);
        if size > most {
            return Err(Error::DeviceLimit { what: "out of memory: one buffer".into(), bytes: size, most });
        }
        let descriptor = wgpu::BufferDescriptor { label: None, size: size as u64, usage, mapped_at_creation: false };
        self.catching(
            || self.device.create_buffer(&descriptor),
            |error| match error {
                wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory { bytes },
                other => failure(other),
            },
        )
    }

    /// Submits any queued writes, and marks the end of all work so far.
    pub fn mark(&self) -> Result<u64> {
        self.checked(|| self.queue.as_core()?.submit(&[]))?.ok_or_else(|| failure("the queue took no submission"))
    }

    /// Goes to wgpu's core, since the public `poll` panics if the device is lost meanwhile.
    pub fn wait_for(&self, mark: u64) -> Result<()> {
        let until = wgpu::wgt::PollType::Wait { submission_index: Some(mark), timeout: None };
        self.checked(|| self.device.as_core().map(|device| device.poll(until)).transpose())?.map(drop).map_err(failure)
    }

    pub fn wait(&self) -> Result<()> {
        self.wait_for(self.mark()?)
    }
}

pub(super) fn failure(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("wgpu failed: {}", error.to_string().trim_end()))
}
