//! What the choice of a kernel's configuration may depend on: the device's limits, and overrides for tuning.

use std::ops::RangeInclusive;

use super::tensor::WIDEST;
use crate::{Error, Result, tuning::Overrides};

/// Kernels are written for these, which every desktop and Apple GPU has.
pub(super) const LEAST_THREADS: usize = 256;
const LEAST_WORKGROUP_BYTES: u32 = 32 << 10;
const LEAST_BINDINGS: u32 = 20;

#[derive(Clone, Debug)]
pub(super) struct Device {
    /// The sizes that a subgroup may have, if there are any.
    pub subgroup: Option<RangeInclusive<usize>>,
    pub most_threads: usize,
    /// The most workgroups along one axis of a grid.
    pub grid_width: usize,
    pub buffer_bytes: usize,
    /// Below 2 GiB, so that a shader's offsets fit in an i32.
    pub binding_bytes: usize,
    /// What the offset of any binding is a multiple of.
    pub alignment: usize,
    overrides: Overrides,
}

impl Device {
    pub fn query(device: &wgpu::Device) -> Result<Self> {
        let (limits, info) = (device.limits(), device.adapter_info());
        let most_threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        for (name, have, want) in [
            ("max_compute_invocations_per_workgroup", most_threads, LEAST_THREADS as u32),
            ("max_compute_workgroup_storage_size", limits.max_compute_workgroup_storage_size, LEAST_WORKGROUP_BYTES),
            ("max_storage_buffers_per_shader_stage", limits.max_storage_buffers_per_shader_stage, LEAST_BINDINGS),
        ] {
            if have < want {
                return Err(Error::Device(format!("{name} is {have} on {}, and {want} is needed", info.name)));
            }
        }
        let alignment = limits.min_storage_buffer_offset_alignment.max(limits.min_uniform_buffer_offset_alignment);
        let sizes = info.subgroup_min_size as usize..=info.subgroup_max_size as usize;
        Self {
            subgroup: device.features().contains(wgpu::Features::SUBGROUP).then_some(sizes),
            most_threads: most_threads as usize,
            grid_width: limits.max_compute_workgroups_per_dimension as usize,
            buffer_bytes: limits.max_buffer_size as usize,
            binding_bytes: (limits.max_storage_buffer_binding_size as usize).min(i32::MAX as usize - 255),
            alignment: WIDEST.max(alignment as usize),
            overrides: Overrides::default(),
        }
        .overridden()
    }

    /// Applies `TOKWREN_WGPU`, a list such as `subgroup=0,attention.threads=64`.
    fn overridden(mut self) -> Result<Self> {
        self.overrides = Overrides::read("TOKWREN_WGPU")?;
        let least = self.tuned("subgroup", usize::MAX);
        self.subgroup = self.subgroup.filter(|_| least > 0).map(|sizes| least.min(*sizes.start())..=*sizes.end());
        Ok(self)
    }

    /// A chosen value, unless it is overridden by `name`.
    pub fn tuned(&self, name: &str, chosen: usize) -> usize {
        self.overrides.get(name).unwrap_or(chosen)
    }

    /// Enough workgroups for the largest GPUs to even out their load. wgpu does not tell how many cores there are.
    pub fn workgroups(&self) -> usize {
        self.tuned("workgroups", 2048).max(1)
    }

    /// The most bytes that are sure to fit in one binding, wherever they start.
    pub fn piece_bytes(&self) -> usize {
        self.binding_bytes - 2 * self.alignment
    }
}
