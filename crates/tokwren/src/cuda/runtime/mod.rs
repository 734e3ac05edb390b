//! What every launcher stands on: the device, its memory and stream, and compiling and launching kernels.

mod admission;
mod ahead;
mod device;
mod download;
mod driver;
mod function;
mod graph;
mod grid;
mod jit;
mod kernel;
mod memo;
mod memory;
mod nvrtc;
mod nvrtc_search;
mod probe;
mod program;
mod sources;
mod staging;
mod stream;
mod tensor;
mod tensor_map;
mod twin;

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use self::{
    admission::Admission, ahead::Ahead, function::Function, kernel::Variant, nvrtc::Nvrtc, program::Program,
    staging::Staging,
};
pub(super) use self::{
    device::{Device, KIB},
    graph::Graph,
    grid::{Grid, WARP_LANES, WARPGROUP_ROWS, WARPGROUP_THREADS, WGMMA_ALIGNMENT},
    kernel::{Constant, Constants, Kernel, Launch, constants},
    memory::Allocation,
    stream::Stream,
    tensor::{Tensor, VECTOR_BYTES},
    tensor_map::{BOX_COLUMNS, BoxSize, Matrices, TensorMap, WithMaps},
    twin::{Checks, Twin, twin},
};
use crate::{
    Result,
    error::require,
    instance::{Instance, Owner},
    lock::lock,
};

/// A stream, and the kernels that have been loaded for it.
pub struct Runtime {
    pub instance: Instance,
    pub device: Device,
    pub device_name: String,
    /// `None` if kernels are only compiled, as each function then is too.
    stream: Option<Arc<Stream>>,
    staging: Option<Staging>,
    nvrtc: Nvrtc,
    /// Shared with its understudies, from the first on.
    ahead: OnceLock<Arc<Ahead>>,
    /// Its launches only ask for their kernels to be compiled ahead.
    is_understudy: bool,
    functions: Mutex<HashMap<Variant, Option<Function>>>,
    launches: AtomicUsize,
}

impl Runtime {
    pub fn on(stream: Stream) -> Result<Self> {
        let device = Device::query(&stream)?;
        let nvrtc = Nvrtc::load(stream.driver.major)?;
        Self::new(device, nvrtc, Some(stream))
    }

    pub fn compile_only(arch: usize) -> Result<Self> {
        let any_driver = i32::MAX;
        Self::new(Device::typical(arch), Nvrtc::load(any_driver)?, None)
    }

    fn new(device: Device, nvrtc: Nvrtc, stream: Option<Stream>) -> Result<Self> {
        let device = device.overridden()?.for_compiler(&nvrtc.archs());
        let device_name = match &stream {
            Some(stream) => stream.device_name()?,
            None => device.target(),
        };
        let stream = stream.map(Arc::new);
        let mut runtime = Self {
            instance: Instance::fresh(),
            device,
            device_name,
            staging: stream.clone().map(Staging::new),
            stream,
            nvrtc,
            ahead: OnceLock::new(),
            is_understudy: false,
            functions: Mutex::default(),
            launches: AtomicUsize::new(0),
        };
        runtime.limit_clusters()?;
        Ok(runtime)
    }

    /// Asks the driver how large a cluster can be. Parts with fewer SMs side by side, such as the H20 and MIG slices,
    /// allow less than their architecture does.
    fn limit_clusters(&mut self) -> Result<()> {
        if self.device.largest_cluster == 1 {
            return Ok(());
        }
        let Launch { kernel, constants, grid } = probe::launch(self.device.largest_cluster, self.device.shared_bytes);
        let variant = Variant { kernel, constants };
        let Some(function) = self.load(&variant, Checks::of::<probe::Args>(), grid)? else { return Ok(()) };
        // Every kernel can do without clusters.
        self.device.limit_clusters(function.largest_cluster(grid).unwrap_or(1));
        // Unloading it would wait for the stream, which the caller may be capturing.
        lock(&self.functions).insert(variant, Some(function));
        Ok(())
    }

    /// A runtime with no stream, which admits the same memory and chooses the same kernels.
    pub fn understudy(&self) -> Self {
        let ahead = self.ahead.get_or_init(|| {
            // With no device, nothing waits for the kernels.
            let threads = if self.stream.is_some() { ahead::spare_cores() } else { 0 };
            let threads = self.device.tuned("compile.threads", threads);
            Arc::new(Ahead::new(self.nvrtc, self.device.clone(), threads))
        });
        Self {
            instance: self.instance,
            device: self.device.clone(),
            device_name: self.device_name.clone(),
            stream: None,
            staging: None,
            nvrtc: self.nvrtc,
            ahead: OnceLock::from(ahead.clone()),
            is_understudy: true,
            functions: Mutex::default(),
            launches: AtomicUsize::new(0),
        }
    }

    pub fn ahead(&self) -> Option<&Ahead> {
        self.ahead.get().map(Arc::as_ref)
    }

    pub fn owner(&self) -> Owner {
        Owner(Some(self.instance))
    }

    pub fn admit(&self, op: &'static str) -> Admission {
        Admission { op, user: self.owner() }
    }

    pub fn stream(&self) -> Option<&Arc<Stream>> {
        self.stream.as_ref()
    }

    /// Does `work`, unless there is no device.
    pub fn on_stream<T: Default>(&self, work: impl FnOnce(&Arc<Stream>) -> Result<T>) -> Result<T> {
        match &self.stream {
            Some(stream) => work(stream),
            None => Ok(T::default()),
        }
    }

    /// As [`Staging::upload`], unless there is no device.
    ///
    /// # Safety
    /// `to` must have room for all the rows, in device memory.
    pub unsafe fn upload(&self, rows: &[&[u8]], to: usize) -> Result<()> {
        let Some(staging) = &self.staging else { return Ok(()) };
        // SAFETY: as the caller promises.
        unsafe { staging.upload(rows, to) }
    }

    pub fn launches(&self) -> usize {
        self.launches.load(Ordering::Relaxed)
    }

    /// Launches a kernel, compiling it first if it is new. `args` is the twin of its `Args`.
    ///
    /// # Safety
    /// `args` must be valid for what the kernel does with these constants and this grid.
    pub unsafe fn launch<A: Twin>(&self, launch: Launch, args: &A) -> Result<()> {
        const MOST_BLOCKS: usize = i32::MAX as usize;
        let Launch { kernel, constants, grid } = launch;
        let blocks = grid.blocks_x;
        require!(kernel.name, blocks <= MOST_BLOCKS, "the call needs {blocks} blocks, and the limit is {MOST_BLOCKS}");

        let variant = Variant { kernel, constants };
        if self.is_understudy
            && let Some(ahead) = self.ahead()
        {
            ahead.ask_for(variant, Checks::of::<A>);
            return Ok(());
        }

        let mut functions = lock(&self.functions);
        let function = match functions.entry(variant) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let function = self.load(new.key(), Checks::of::<A>(), grid)?;
                new.insert(function)
            }
        };
        self.launches.fetch_add(1, Ordering::Relaxed);
        let Some(function) = function else { return Ok(()) };
        // SAFETY: the kernel has compiled, so it agrees with the layout of `args`. The rest is as the caller promises.
        unsafe { function.launch(grid, self.device.dependent_launch, args) }
    }

    fn load(&self, variant: &Variant, checks: Checks, grid: Grid) -> Result<Option<Function>> {
        let image = match self.ahead().and_then(|ahead| ahead.image(variant)) {
            Some(image) => image,
            None => jit::image(&self.nvrtc, &self.device, &Program::new(variant, checks))?,
        };
        let Some(stream) = &self.stream else { return Ok(None) };
        let function = Function::load(stream, &image, variant.kernel.name)?;
        function.configure(self.device.shared_bytes, grid)?;
        Ok(Some(function))
    }
}
