//! Cooperative matrices: which of an adapter's the kernels can use, and what `fragments.wgsl` takes.

use wgpu::{CooperativeMatrixProperties, CooperativeScalarType, DeviceType, Features};

use super::{
    device::{LEAST_THREADS, USUAL_SUBGROUP},
    kernel::Kernel,
};
use crate::{DType, Result, layout::RawView, tuning::Overrides};

/// A device needs all of these.
const FEATURES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

/// The side of a fragment.
pub const FRAGMENT: usize = 16;
/// Of most kernels that use matrices.
pub const THREADS: usize = LEAST_THREADS;
/// Kernels share their work out among no fewer.
const LEAST_SUBGROUPS: usize = 4;

/// The longest side that the override `matrix` allows, where zero is none. A software adapter has none unless it is
/// asked, since it takes up to minutes to compile a shader with them.
fn longest_side(overrides: &Overrides, device_type: DeviceType) -> usize {
    let usual = if device_type == DeviceType::Cpu { 0 } else { FRAGMENT };
    overrides.get("matrix").unwrap_or(usual)
}

/// What to request of an adapter for them.
pub(super) fn wanted_features(adapter: &wgpu::Adapter, overrides: &Overrides) -> Features {
    let is_allowed = longest_side(overrides, adapter.get_info().device_type) > 0;
    if is_allowed && adapter.features().contains(FEATURES) { FEATURES } else { Features::empty() }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrices {
    /// 8 or 16.
    pub side: usize,
    /// Those of a workgroup that multiply: 4 or 8. If it turns out to have more, the others only load and write.
    pub subgroups: usize,
}

impl Matrices {
    pub(super) fn query(device: &wgpu::Device, overrides: &Overrides) -> Option<Self> {
        if !device.features().contains(FEATURES) {
            return None;
        }
        let offered = device.as_core()?.adapter().cooperative_matrix_properties();
        let info = device.adapter_info();
        // Metal reports every size that any Mac has. Those with matrices have this one, which the probe confirms.
        let is_metal = info.backend == wgpu::Backend::Metal;
        let largest_subgroup = if is_metal { USUAL_SUBGROUP } else { info.subgroup_max_size as usize };
        let largest_subgroup = overrides.get("matrix.subgroup").unwrap_or(largest_subgroup);
        Self::choose(&offered, longest_side(overrides, info.device_type), largest_subgroup)
    }

    fn choose(offered: &[CooperativeMatrixProperties], longest_side: usize, largest_subgroup: usize) -> Option<Self> {
        let subgroups = THREADS / largest_subgroup.max(USUAL_SUBGROUP).next_power_of_two();
        let sides = offered.iter().filter_map(usable_side);
        let side = sides.filter(|&side| side <= longest_side).max()?;
        (subgroups >= LEAST_SUBGROUPS).then_some(Self { side, subgroups })
    }

    /// For a kernel with another number of threads than [`THREADS`].
    pub fn for_threads(self, threads: usize) -> Self {
        Self { subgroups: self.subgroups * threads / THREADS, ..self }
    }

    pub fn declare(self, kernel: Kernel) -> Kernel {
        let form = if self.side == FRAGMENT { "runtime/matrices/whole" } else { "runtime/matrices/quartered" };
        kernel.include(form).constant("SUBGROUPS", self.subgroups)
    }

    /// Launches `probe.wgsl`, which writes a word for each thread, from `address` on.
    pub(super) fn probe(self, address: usize) -> Result<Kernel> {
        let agreed = RawView::contiguous(address, DType::I32, &[THREADS])?;
        let kernel = Kernel::new("runtime/matrices/probe", 1, THREADS).arg("unit", 2f32.powi(-24));
        Ok(self.declare(kernel).output("agreed", agreed, 1))
    }
}

/// WGSL has only square matrices, and the contract wants sums in f32.
fn usable_side(offer: &CooperativeMatrixProperties) -> Option<usize> {
    let is_square = offer.m_size == offer.n_size && offer.n_size == offer.k_size;
    let has_types = offer.ab_type == CooperativeScalarType::F16 && offer.cr_type == CooperativeScalarType::F32;
    let side = offer.m_size as usize;
    let has_form = side == FRAGMENT || side == FRAGMENT / 2;
    (is_square && has_types && has_form).then_some(side)
}

#[cfg(test)]
mod tests {
    use CooperativeScalarType::{F16, F32};

    use super::*;

    fn offer([m_size, n_size, k_size]: [u32; 3], cr_type: CooperativeScalarType) -> CooperativeMatrixProperties {
        CooperativeMatrixProperties { m_size, n_size, k_size, ab_type: F16, cr_type, saturating_accumulation: false }
    }

    #[test]
    fn the_largest_square_with_f32_sums_is_chosen() {
        let unusable = [offer([16, 8, 16], F32), offer([16; 3], F16)];
        assert_eq!(Matrices::choose(&unusable, 16, 32), None);

        let both = [offer([8; 3], F32), offer([16; 3], F32)];
        assert_eq!(Matrices::choose(&both, 16, 32), Some(Matrices { side: 16, subgroups: 8 }));
        assert_eq!(Matrices::choose(&both, 16, 64), Some(Matrices { side: 16, subgroups: 4 }));
        assert_eq!(Matrices::choose(&both, 8, 8), Some(Matrices { side: 8, subgroups: 8 }));
        assert_eq!(Matrices::choose(&both, 0, 32), None);
        assert_eq!(Matrices::choose(&both, 16, 128), None);
    }
}
