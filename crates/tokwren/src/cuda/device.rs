//! What the choice of a kernel's configuration may depend on: the device's limits, and overrides for tuning.

use cudarc::driver::sys::CUdevice_attribute::*;

use super::driver::Stream;
use crate::{Error, Result, tuning::Overrides};

/// The shared memory that the system keeps for each block.
const RESERVED_SHARED: usize = 1024;

#[derive(Clone, Debug)]
pub(super) struct Device {
    /// The compute capability that kernels are compiled for, such as 90.
    pub arch: usize,
    /// Kernels are PTX for the driver to finish, because `arch` is older than the device.
    pub ptx: bool,
    pub sms: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    overrides: Overrides,
}

impl Device {
    /// A typical device of an architecture.
    pub fn typical(arch: usize) -> Self {
        let (sms, shared_kib) = match arch {
            80 => (108, 163),
            90 => (132, 227),
            _ => (82, 99),
        };
        Self { arch, ptx: false, sms, shared_bytes: shared_kib << 10, overrides: Overrides::default() }
    }

    pub fn query(stream: &Stream) -> Result<Self> {
        let major = stream.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = stream.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < 8 {
            let reason = format!("the GPU has compute capability {major}.{minor}, and 8.0 or later is needed");
            return Err(Error::NoDevice(format!("CUDA is not available: {reason}")));
        }
        Ok(Self {
            sms: stream.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: stream.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            ..Self::typical(10 * major + minor)
        })
    }

    /// Applies `TOKWREN_CUDA`, a list such as `arch=80,sms=82,shared_kib=99,decode.stages=4`.
    pub fn overridden(mut self) -> Result<Self> {
        self.overrides = Overrides::read("TOKWREN_CUDA")?;
        let arch = self.tuned("arch", self.arch).clamp(80, self.arch);
        (self.ptx, self.arch) = (arch < self.arch, arch);
        self.sms = self.tuned("sms", self.sms).clamp(1, self.sms);
        self.shared_bytes = (self.tuned("shared_kib", 1024).clamp(99, 1024) << 10).min(self.shared_bytes);
        Ok(self)
    }

    /// A chosen value, unless it is overridden by `name`.
    pub fn tuned(&self, name: &str, chosen: usize) -> usize {
        self.overrides.get(name).unwrap_or(chosen)
    }

    /// The shared memory that each block can have, if an SM is to hold this many.
    pub fn shared_for(&self, blocks_per_sm: usize) -> usize {
        (self.shared_bytes + RESERVED_SHARED) / blocks_per_sm - RESERVED_SHARED
    }

    /// At least `bytes` of shared memory, and so much that an SM cannot hold more blocks than these.
    ///
    /// A grid with an equal share for each block needs that. Under dependent launch its blocks are placed as room comes
    /// free, so with room to spare they would pile up on the SMs that finish first.
    pub fn shared_to_fit_only(&self, blocks_per_sm: usize, bytes: usize) -> usize {
        bytes.max(self.shared_for(blocks_per_sm + 1) + 256)
    }

    pub fn has_dependent_launch(&self) -> bool {
        self.arch >= 90 && self.tuned("dependent_launch", 1) == 1
    }

    pub fn has_wgmma(&self) -> bool {
        self.arch == 90 && !self.ptx
    }

    /// The most blocks in a cluster.
    pub fn largest_cluster(&self) -> usize {
        let supported = match self.arch {
            ..90 => 1,
            90 => 16,
            _ => 8,
        };
        self.tuned("cluster", supported).clamp(1, supported)
    }

    /// The name that NVRTC knows the target by.
    pub fn target(&self) -> String {
        format!("{}_{}{}", if self.ptx { "compute" } else { "sm" }, self.arch, if self.has_wgmma() { "a" } else { "" })
    }
}
