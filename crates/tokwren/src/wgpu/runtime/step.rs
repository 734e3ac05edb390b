//! Dispatches that run in order: those of an op, or of a recorded step. They are one submission if they fit in one.

use std::slice;

use wgpu::{BindGroupEntry, BufferUsages};

use super::{
    binding::Binding,
    device::Device,
    gpu::Gpu,
    grid::Grid,
    pace::{Load, Part, Position},
    pipeline::Pipeline,
    queue::Queue,
    sizes::WORD,
};
use crate::Result;

/// A compiled kernel, with its memory found.
#[derive(Clone)]
pub struct Launch {
    pub pipeline: Pipeline,
    /// The contents of the uniform buffer `args`, whose last word is `first_column`.
    pub args: Vec<u8>,
    /// The bindings that follow `args`.
    pub storage: Vec<Binding>,
    pub grid: Grid,
    /// [`Kernel::depth`](super::Kernel::depth).
    pub depth: usize,
}

impl Launch {
    fn load(&self) -> Load {
        Load::new(self.pipeline.number, self.grid.width, self.grid.height, self.depth)
    }

    /// The same, for a dispatch that leaves out the columns of the grid before this one.
    fn starting_at(&self, column: usize) -> Self {
        let mut launch = self.clone();
        launch.args.truncate(self.args.len() - WORD);
        launch.args.extend((column as u32).to_le_bytes());
        launch
    }
}

pub struct Step {
    launches: Vec<Launch>,
    /// For each launch.
    bind_groups: Vec<wgpu::BindGroup>,
    loads: Vec<Load>,
    /// The commands of the whole step, if they are encoded already.
    next: Option<wgpu::CommandBuffer>,
}

impl Step {
    pub(super) fn new(queue: &Queue, device: &Device, launches: Vec<Launch>) -> Result<Self> {
        let bind_groups = bind_groups(queue, device, &launches)?;
        let loads = launches.iter().map(Launch::load).collect();
        Ok(Self { launches, bind_groups, loads, next: None })
    }

    pub(super) fn run(&mut self, queue: &Queue, device: &Device) -> Result<()> {
        let mut batch = queue.batch(&self.loads, Position::default());
        if let Some(commands) = self.next.take()
            && batch.rest.is_none()
        {
            return queue.submit_batch(&batch, commands);
        }
        loop {
            queue.submit_batch(&batch, self.encode(queue, device, &batch.parts)?)?;
            let Some(rest) = batch.rest else { return Ok(()) };
            batch = queue.batch(&self.loads, rest);
        }
    }

    /// wgpu cannot submit commands twice, so a replay encodes the next while the device runs the last.
    pub(super) fn encode_next(&mut self, queue: &Queue, device: &Device) -> Result<()> {
        let batch = queue.batch(&self.loads, Position::default());
        if batch.rest.is_none() {
            self.next = Some(self.encode(queue, device, &batch.parts)?);
        }
        Ok(())
    }

    fn encode(&self, queue: &Queue, device: &Device, parts: &[Part]) -> Result<wgpu::CommandBuffer> {
        let mut bind_groups = Vec::new();
        for part in parts {
            bind_groups.push(self.bind_group(queue, device, part)?);
        }
        queue.gpu.checked(|| {
            let mut encoder = queue.gpu.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (part, bind_group) in parts.iter().zip(&bind_groups) {
                let launch = &self.launches[part.dispatch];
                pass.set_pipeline(&launch.pipeline.compiled);
                pass.set_bind_group(0, bind_group, &[]);
                pass.dispatch_workgroups(part.columns.len() as u32, launch.grid.height as u32, 1);
            }
            queue.tally.end(pass);
            encoder.finish()
        })
    }

    fn bind_group(&self, queue: &Queue, device: &Device, part: &Part) -> Result<wgpu::BindGroup> {
        if part.columns.start == 0 {
            return Ok(self.bind_groups[part.dispatch].clone());
        }
        let launch = self.launches[part.dispatch].starting_at(part.columns.start);
        Ok(bind_groups(queue, device, slice::from_ref(&launch))?.remove(0))
    }
}

fn bind_groups(queue: &Queue, device: &Device, launches: &[Launch]) -> Result<Vec<wgpu::BindGroup>> {
    let all_args = upload_args(queue, device, launches)?;
    let pairs = launches.iter().zip(&all_args);
    queue.gpu.checked(|| pairs.map(|(launch, args)| bind_group(&queue.gpu, launch, args)).collect())
}

/// Puts the arguments of all launches into one buffer, and gives each its part of that.
fn upload_args(queue: &Queue, device: &Device, launches: &[Launch]) -> Result<Vec<Binding>> {
    let room = |launch: &Launch| launch.args.len().next_multiple_of(device.alignment);
    let bytes = launches.iter().map(room).sum();
    let buffer = queue.gpu.buffer(device, bytes, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
    let mut contents = Vec::new();
    let mut parts = Vec::new();
    for launch in launches {
        let part = Binding { buffer: buffer.clone(), offset: contents.len(), bytes: room(launch) };
        contents.extend_from_slice(&launch.args);
        contents.resize(part.offset + part.bytes, 0);
        parts.push(part);
    }
    queue.upload(&contents, &buffer, 0)?;
    Ok(parts)
}

fn bind_group(gpu: &Gpu, launch: &Launch, args: &Binding) -> wgpu::BindGroup {
    let mut entries = Vec::new();
    for (number, binding) in std::iter::once(args).chain(&launch.storage).enumerate() {
        entries.push(BindGroupEntry { binding: number as u32, resource: binding.resource() });
    }
    let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &launch.pipeline.layout, entries: &entries };
    gpu.device.create_bind_group(&descriptor)
}
