//! What the choice of a kernel's configuration may depend on: the device's limits, and overrides for tuning.

use cudarc::driver::sys::CUdevice_attribute::*;

use super::{
    driver::{Version, unavailable},
    memo::Memo,
    stream::Stream,
};
use crate::{Result, tuning::Overrides};

pub const KIB: usize = 1024;

/// The oldest compute capability that kernels are written for.
const AMPERE: usize = 80;
const HOPPER: usize = 90;

/// The shared memory that the system keeps for each block.
const RESERVED_SHARED: usize = KIB;
/// What a block can have on any supported device.
const LEAST_SHARED_KIB: usize = 99;

#[derive(Clone, Debug)]
pub struct Device {
    /// The compute capability that kernels are compiled for, such as 90.
    pub arch: usize,
    /// Kernels are PTX for the driver to finish, because `arch` is older than the device.
    pub ptx: bool,
    pub sms: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// The most blocks in a cluster: a power of two.
    pub largest_cluster: usize,
    /// A kernel may start before the one before it has ended.
    pub dependent_launch: bool,
    /// Of searches for this device. Nothing above may change once it is in use.
    pub memo: Memo,
    overrides: Overrides,
}

impl Device {
    /// A typical device of an architecture: an A100, an H100, or a consumer card.
    pub fn typical(arch: usize) -> Self {
        let (sms, shared_kib) = match arch {
            AMPERE => (108, 163),
            HOPPER => (132, 227),
            _ => (82, LEAST_SHARED_KIB),
        };
        Self {
            arch,
            ptx: false,
            sms,
            shared_bytes: shared_kib * KIB,
            largest_cluster: largest_cluster_of(arch),
            dependent_launch: arch >= HOPPER,
            memo: Memo::default(),
            overrides: Overrides::default(),
        }
    }

    pub fn query(stream: &Stream) -> Result<Self> {
        let major = stream.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = stream.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let arch = 10 * major + minor;
        if arch < AMPERE {
            return Err(unavailable(format!(
                "the GPU has compute capability {major}.{minor}, and 8.0 or later is needed"
            )));
        }
        Ok(Self {
            sms: stream.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: stream.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            ..Self::typical(arch).for_driver(stream.driver)
        })
    }

    /// Before CUDA 12.3 a graph cannot hold a dependent launch, and the caller may be capturing any launch into one.
    fn for_driver(mut self, driver: Version) -> Self {
        self.dependent_launch &= driver >= Version { major: 12, minor: 3 };
        self
    }

    /// A compiler that does not know the device gives PTX for the newest of `known_archs` that the device can run.
    pub fn for_compiler(self, known_archs: &[usize]) -> Self {
        match known_archs.iter().filter(|&&known| known <= self.arch).max() {
            Some(&newest) => self.lowered_to(newest),
            None => self,
        }
    }

    /// With kernels that use only what `arch` has, if that is older.
    fn lowered_to(mut self, arch: usize) -> Self {
        if arch < self.arch {
            self.arch = arch;
            self.ptx = true;
            self.dependent_launch &= arch >= HOPPER;
            self.limit_clusters(largest_cluster_of(arch));
        }
        self
    }

    pub fn limit_clusters(&mut self, blocks: usize) {
        let power_of_two = 1 << blocks.max(1).ilog2();
        self.largest_cluster = self.largest_cluster.min(power_of_two);
    }

    /// Applies `TOKWREN_CUDA`, a list such as `arch=80,sms=82,shared_kib=99,decode.kib=136`.
    pub fn overridden(mut self) -> Result<Self> {
        self.overrides = Overrides::read("TOKWREN_CUDA")?;
        self.sms = self.tuned("sms", self.sms).clamp(1, self.sms);
        if let Some(kib) = self.overrides.get("shared_kib") {
            self.shared_bytes = kib.max(LEAST_SHARED_KIB).saturating_mul(KIB).min(self.shared_bytes);
        }
        self.limit_clusters(self.tuned("cluster", self.largest_cluster));
        self.dependent_launch &= self.allows("dependent_launch");
        let arch = self.tuned("arch", self.arch).max(AMPERE);
        Ok(self.lowered_to(arch))
    }

    /// A chosen value, unless it is overridden by `name`.
    pub fn tuned(&self, name: &str, chosen: usize) -> usize {
        self.overrides.get(name).unwrap_or(chosen)
    }

    /// True, unless `name` is overridden by zero.
    pub fn allows(&self, name: &str) -> bool {
        self.tuned(name, 1) != 0
    }

    /// The shared memory that each block can have, if an SM is to hold this many.
    pub fn shared_for(&self, blocks_per_sm: usize) -> usize {
        (self.shared_bytes + RESERVED_SHARED) / blocks_per_sm - RESERVED_SHARED
    }

    /// The shared memory that a block can have, on an SM where another has `bytes`.
    pub fn shared_beside(&self, bytes: usize) -> usize {
        self.shared_bytes.saturating_sub(bytes + RESERVED_SHARED)
    }

    /// How many blocks with this much shared memory an SM surely holds.
    pub fn blocks_with_shared(&self, bytes: usize) -> usize {
        self.shared_bytes / (bytes + RESERVED_SHARED)
    }

    /// At least `bytes` of shared memory, and so much that an SM cannot hold more blocks than these.
    ///
    /// A grid with an equal share for each block needs that. Under dependent launch its blocks are placed as room comes
    /// free, so with room to spare they would pile up on the SMs that finish first.
    pub fn shared_to_fit_only(&self, blocks_per_sm: usize, bytes: usize) -> usize {
        const MARGIN: usize = 256;
        bytes.max(self.shared_for(blocks_per_sm + 1) + MARGIN)
    }

    pub fn has_wgmma(&self) -> bool {
        self.arch == HOPPER && !self.ptx
    }

    /// The name that NVRTC knows the target by.
    pub fn target(&self) -> String {
        let arch = self.arch;
        if self.ptx {
            format!("compute_{arch}")
        } else if self.has_wgmma() {
            format!("sm_{arch}a")
        } else {
            format!("sm_{arch}")
        }
    }
}

/// The most that any device of an architecture is asked for. Beyond 8 a cluster is not portable.
fn largest_cluster_of(arch: usize) -> usize {
    match arch {
        ..HOPPER => 1,
        HOPPER => 16,
        _ => 8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_the_compiler_does_not_know_gets_ptx_for_an_older_one() {
        let target = |arch| Device::typical(arch).for_compiler(&[75, 80, 86, 89, 90]).target();
        assert_eq!(target(89), "sm_89");
        assert_eq!(target(90), "sm_90a");
        assert_eq!(target(87), "compute_86");
        assert_eq!(target(120), "compute_90");
    }

    #[test]
    fn ptx_uses_only_what_both_architectures_have() {
        let as_hopper = Device::typical(120).for_compiler(&[80, 90]);
        assert!(!as_hopper.has_wgmma() && as_hopper.dependent_launch);
        assert_eq!(as_hopper.largest_cluster, 8);
        let as_ampere = Device::typical(90).for_compiler(&[80]);
        assert!(!as_ampere.has_wgmma() && !as_ampere.dependent_launch);
        assert_eq!(as_ampere.largest_cluster, 1);
    }

    #[test]
    fn dependent_launch_needs_a_driver_that_can_capture_it() {
        let has_it = |major, minor| Device::typical(90).for_driver(Version { major, minor }).dependent_launch;
        assert!(!has_it(12, 2));
        assert!(has_it(12, 3));
        assert!(has_it(13, 0));
    }

    #[test]
    fn a_cluster_is_a_power_of_two_within_the_drivers_limit() {
        for (allowed, expected) in [(0, 1), (7, 4), (10, 8), (16, 16), (32, 16)] {
            let mut device = Device::typical(90);
            device.limit_clusters(allowed);
            assert_eq!(device.largest_cluster, expected);
        }
    }
}
