//! What every op stands on. A launcher describes a [`Kernel`], and [`Runtime::launch`] takes it through these steps:
//!
//! 1. `binding` finds where each of its tensors lies in `memory`, once `aliasing` has found its outputs exclusive.
//!    `args` packs that with the kernel's arguments.
//! 2. `variant` is all that its shader depends on. If that is new, `shader` puts the text together for `pipeline`.
//! 3. `step` gives the kernels of an op, or of a whole recording, their bind groups.
//! 4. `queue` submits as many of them at a time as `pace` allows, and `tally` counts what the device finishes.

mod accessors;
mod adapter;
mod aliasing;
mod args;
mod binding;
#[cfg(not(target_vendor = "apple"))]
mod compute_queue;
mod copy;
mod device;
mod free;
mod gpu;
mod grid;
mod kernel;
mod landing;
pub mod matrices;
mod memory;
mod pace;
mod pieces;
mod pipeline;
mod preprocess;
mod probe;
mod queue;
mod shader;
mod sizes;
mod step;
mod tally;
mod tensor;
mod variant;

use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

pub use self::{
    adapter::{open_any, open_hardware},
    device::{Device, LEAST_THREADS, USUAL_SUBGROUP},
    free::free_bytes,
    gpu::Gpu,
    kernel::{Constant, Kernel},
    matrices::Matrices,
    memory::Allocation,
    pieces::pieces,
    sizes::{QUAD, STAGED_BYTES, VALUES, VECTOR_BYTES, WIDEST, WORD},
    step::Step,
    tensor::Access,
};
use self::{
    args::Args, grid::Grid, landing::Staging, memory::Buffers, pipeline::Pipelines, queue::Queue, step::Launch,
    variant::Variant,
};
use crate::{Error, Result, download::Landing, lock::lock, recorder::Recorder};

pub struct Runtime {
    pub device: Device,
    pub buffers: Buffers,
    queue: Arc<Queue>,
    /// Where the tally lands when nothing else is read.
    receipt: Mutex<Staging>,
    pipelines: Pipelines,
    recorder: Recorder<Launch>,
}

impl Runtime {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let device = Device::query(&gpu.device)?;
        Self::with_limits(gpu, device)
    }

    fn with_limits(gpu: Gpu, device: Device) -> Result<Self> {
        let queue = Arc::new(Queue::new(gpu, &device)?);
        let buffers = Buffers::default();
        let receipt = Mutex::new(Staging::new(&queue, &device, &buffers, 0)?);
        let mut runtime =
            Self { device, buffers, queue, receipt, pipelines: Pipelines::default(), recorder: Recorder::default() };
        if !runtime.subgroups_work()? {
            runtime.device.subgroup = None;
        }
        if !runtime.matrices_work()? {
            runtime.device.matrices = None;
        }
        Ok(runtime)
    }

    fn subgroups_work(&self) -> Result<bool> {
        if self.device.subgroup.is_none() {
            return Ok(false);
        }
        for threads in probe::workgroup_sizes(&self.device) {
            if !self.all_agree(threads, |address| probe::kernel(threads, address))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn matrices_work(&self) -> Result<bool> {
        let Some(matrices) = self.device.matrices else { return Ok(false) };
        if self.device.subgroup.is_none() {
            return Ok(false);
        }
        match self.all_agree(matrices::THREADS, |address| matrices.probe(address)) {
            // An adapter may list matrices that its compiler does not take.
            Err(Error::Compile { .. }) => Ok(false),
            other => other,
        }
    }

    /// Runs a probe, which is given the address at which each of its threads writes a word.
    fn all_agree(&self, threads: usize, probe: impl FnOnce(usize) -> Result<Kernel>) -> Result<bool> {
        let (_memory, address) = self.allocate(threads * WORD)?;
        self.launch(vec![probe(address)?])?;
        let mut agreed = vec![0u32; threads];
        self.read(address, bytemuck::cast_slice_mut(&mut agreed))?;
        Ok(!agreed.contains(&0))
    }

    pub fn gpu(&self) -> &Gpu {
        &self.queue.gpu
    }

    /// Submits an op's kernels, or adds them to the step that is being recorded. If one is refused, none runs.
    pub fn launch(&self, kernels: Vec<Kernel>) -> Result<()> {
        aliasing::check(&self.buffers, &kernels)?;
        let mut launches = Vec::new();
        for kernel in kernels {
            launches.push(self.prepare(kernel)?);
        }
        if let Some(recorded) = &mut *self.recorder.recorded() {
            recorded.extend(launches);
            return Ok(());
        }
        Step::new(&self.queue, &self.device, launches)?.run(&self.queue, &self.device)
    }

    /// What `step` launches, which does not run yet.
    pub fn record(&self, step: impl FnOnce() -> Result<()>) -> Result<Step> {
        let launches = self.recorder.record(step)?;
        Step::new(&self.queue, &self.device, launches)
    }

    pub fn replay(&self, step: &mut Step) -> Result<()> {
        step.run(&self.queue, &self.device)?;
        step.encode_next(&self.queue, &self.device)
    }

    /// Waits for all work so far, and checks that none was abandoned.
    pub fn synchronize(&self) -> Result<()> {
        lock(&self.receipt).confirm()
    }

    fn prepare(&self, kernel: Kernel) -> Result<Launch> {
        let grid = Grid::fold(&self.device, &kernel)?;
        let kernel = shader::with_entry_point(kernel, &self.device, grid);
        let tensors = binding::bind_tensors(&self.device, &self.buffers, &kernel)?;
        let variant = Variant::of(&kernel, &tensors, self.device.immediate_bytes());
        let args = Args::new(&variant, &kernel, &tensors);
        let pipeline = self.pipelines.get(self.gpu(), variant)?;
        let mut storage = binding::storage_bindings(&tensors);
        storage.push(self.queue.tally.baton.clone());
        Ok(Launch { pipeline, args, storage, grid, depth: kernel.depth })
    }
}

/// Memory and transfers.
impl Runtime {
    /// Zeroed memory, and its address.
    pub fn allocate(&self, bytes: usize) -> Result<(Allocation, usize)> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        Ok(self.buffers.register(self.gpu().buffer(&self.device, bytes, usage)?))
    }

    pub fn copy(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.launch(copy::kernels(&self.device, from, to, bytes)?)
    }

    /// wgpu writes only whole words, so the odd bytes at either end go another way.
    pub fn upload(&self, from: &[u8], to: usize) -> Result<()> {
        let to_boundary = to.next_multiple_of(WORD) - to;
        let (head, rest) = from.split_at(to_boundary.min(from.len()));
        let (body, tail) = rest.split_at(rest.len() / WORD * WORD);
        self.upload_words(body, to + head.len())?;
        self.upload_odd_bytes(head, to)?;
        self.upload_odd_bytes(tail, to + head.len() + body.len())
    }

    fn upload_words(&self, from: &[u8], to: usize) -> Result<()> {
        for (index, piece) in from.chunks(STAGED_BYTES).enumerate() {
            // The host holds a piece until the device has taken it.
            if index > 0 {
                self.synchronize()?;
            }
            let place = self.buffers.locate(to + index * STAGED_BYTES, piece.len())?;
            self.queue.upload(piece, &place.buffer, place.offset)?;
        }
        Ok(())
    }

    /// Less than a word goes into a buffer of its own, and a kernel copies it from there.
    fn upload_odd_bytes(&self, from: &[u8], to: usize) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let mut word = [0; WORD];
        word[..from.len()].copy_from_slice(from);
        let (_memory, address) = self.allocate(WORD)?;
        self.upload_words(&word, address)?;
        self.copy(address, to, from.len())
    }

    /// Room for reads of up to `bytes`.
    pub fn staging(&self, bytes: usize) -> Result<Staging> {
        Staging::new(&self.queue, &self.device, &self.buffers, bytes)
    }

    pub fn read(&self, from: usize, to: &mut [u8]) -> Result<()> {
        let mut staging = self.staging(to.len().min(STAGED_BYTES))?;
        for (index, piece) in to.chunks_mut(STAGED_BYTES).enumerate() {
            staging.request(from + index * STAGED_BYTES, piece.len())?;
            staging.wait(piece)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
