//! What the choice of a kernel's configuration may depend on: the device's limits, and overrides for tuning.

use super::{matrices::Matrices, sizes::WIDEST};
use crate::{Error, Result, tuning::Overrides};

/// Kernels are written for these, which every desktop and Apple GPU has.
pub const LEAST_THREADS: usize = 256;
const LEAST_WORKGROUP_BYTES: u32 = 32 << 10;
const LEAST_BINDINGS: u32 = 21;

/// The size of a subgroup on NVIDIA's and Apple's GPUs. Kernels are tuned for it, and are right for any.
pub const USUAL_SUBGROUP: usize = 32;

/// Below 2 GiB, so that a shader's offsets fit in an i32.
const MOST_BINDING_BYTES: usize = (1 << 31) - 256;

/// Enough for the largest GPUs to even out their load. wgpu does not tell how many cores there are.
const FILLING_WORKGROUPS: usize = 2048;

/// The variable that holds overrides, as a list such as `subgroup=0,attention.threads=64`.
pub const OVERRIDES: &str = "TOKWREN_WGPU";

/// The sizes that a subgroup may have.
#[derive(Clone, Copy, Debug)]
pub struct Subgroup {
    pub least: usize,
    pub most: usize,
}

#[derive(Clone, Debug)]
pub struct Device {
    pub subgroup: Option<Subgroup>,
    pub matrices: Option<Matrices>,
    pub most_threads: usize,
    pub workgroup_bytes: usize,
    /// The most workgroups along one axis of a grid.
    pub grid_width: usize,
    pub buffer_bytes: usize,
    pub binding_bytes: usize,
    /// What the offset of any binding is a multiple of.
    pub alignment: usize,
    /// Zero on a device without immediates.
    most_immediate_bytes: usize,
    overrides: Overrides,
}

impl Device {
    pub fn query(device: &wgpu::Device) -> Result<Self> {
        check_limits(device)?;
        let limits = device.limits();
        let overrides = Overrides::read(OVERRIDES)?;
        let alignment = limits.min_storage_buffer_offset_alignment.max(limits.min_uniform_buffer_offset_alignment);
        let has_immediates = device.features().contains(wgpu::Features::IMMEDIATES);
        Ok(Self {
            subgroup: subgroup(device, &overrides),
            matrices: Matrices::query(device, &overrides),
            most_threads: most_threads(&limits) as usize,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            grid_width: limits.max_compute_workgroups_per_dimension as usize,
            buffer_bytes: limits.max_buffer_size as usize,
            binding_bytes: MOST_BINDING_BYTES.min(limits.max_storage_buffer_binding_size as usize),
            alignment: WIDEST.max(alignment as usize),
            most_immediate_bytes: if has_immediates { limits.max_immediate_size as usize } else { 0 },
            overrides,
        })
    }

    /// A device that may not be at hand, for tests of the launchers' rules.
    #[cfg(test)]
    pub fn imagined(workgroup_bytes: usize, matrices: Option<Matrices>) -> Self {
        Self {
            subgroup: None,
            matrices,
            most_threads: LEAST_THREADS,
            workgroup_bytes,
            grid_width: u16::MAX.into(),
            buffer_bytes: MOST_BINDING_BYTES,
            binding_bytes: MOST_BINDING_BYTES,
            alignment: WIDEST,
            most_immediate_bytes: 0,
            overrides: Overrides::default(),
        }
    }

    /// A chosen value, unless it is overridden by `name`.
    pub fn tuned(&self, name: &str, chosen: usize) -> usize {
        self.overrides.get(name).unwrap_or(chosen)
    }

    /// How many workgroups it takes to fill the GPU.
    pub fn workgroups(&self) -> usize {
        self.tuned("workgroups", FILLING_WORKGROUPS).max(1)
    }

    /// The most bytes of arguments that travel with a dispatch. The override `immediates` lowers it.
    pub fn immediate_bytes(&self) -> usize {
        self.tuned("immediates", usize::MAX).min(self.most_immediate_bytes)
    }

    /// The most bytes that are sure to fit in one binding, which may reach past them at both ends.
    pub fn piece_bytes(&self) -> usize {
        self.binding_bytes - 2 * self.alignment
    }
}

fn most_threads(limits: &wgpu::Limits) -> u32 {
    limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
}

fn check_limits(device: &wgpu::Device) -> Result<()> {
    let check = |name: &str, have: u32, want: u32| {
        if have < want {
            let adapter = device.adapter_info().name;
            return Err(Error::Device(format!("{name} is {have} on {adapter}, and {want} is needed")));
        }
        Ok(())
    };
    let limits = device.limits();
    check("max_compute_invocations_per_workgroup", most_threads(&limits), LEAST_THREADS as u32)?;
    check("max_compute_workgroup_storage_size", limits.max_compute_workgroup_storage_size, LEAST_WORKGROUP_BYTES)?;
    check("max_storage_buffers_per_shader_stage", limits.max_storage_buffers_per_shader_stage, LEAST_BINDINGS)
}

/// The override `subgroup` lowers the least size, and zero does without subgroups.
fn subgroup(device: &wgpu::Device, overrides: &Overrides) -> Option<Subgroup> {
    let allowed = overrides.get("subgroup").unwrap_or(usize::MAX);
    if allowed == 0 || !device.features().contains(wgpu::Features::SUBGROUP) {
        return None;
    }
    let info = device.adapter_info();
    Some(Subgroup { least: allowed.min(info.subgroup_min_size as usize), most: info.subgroup_max_size as usize })
}
