//! Dispatches that run in order: those of an op, or of a recorded step. They are one submission if they fit in one.

use std::{borrow::Cow, slice};

use wgpu::{BindGroupEntry, BufferUsages};

use super::{
    args::{Args, BUFFER_BINDING},
    binding::Binding,
    device::Device,
    gpu::Gpu,
    grid::Grid,
    pace::{Load, Part, Position},
    pipeline::Pipeline,
    queue::Queue,
    variant::FIRST_TENSOR_BINDING,
};
use crate::Result;

/// A compiled kernel, with its memory found.
#[derive(Clone)]
pub struct Launch {
    pub pipeline: Pipeline,
    /// The last is `first_workgroup`.
    pub args: Args,
    /// The bindings of its tensors, and the baton.
    pub storage: Vec<Binding>,
    pub grid: Grid,
    /// [`Kernel::depth`](super::Kernel::depth).
    pub depth: usize,
}

impl Launch {
    fn load(&self) -> Load {
        Load::new(self.pipeline.number, self.grid, self.depth)
    }

    /// The same, for a dispatch that takes an area of the grid from this workgroup on.
    fn starting_at(&self, workgroup: usize) -> Self {
        let mut launch = self.clone();
        launch.args.set_last(workgroup as u32);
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
        let mut dispatches = Vec::new();
        for part in parts {
            dispatches.push(self.dispatch(queue, device, part)?);
        }
        queue.gpu.checked(|| {
            let mut encoder = queue.gpu.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (part, (launch, bind_group)) in parts.iter().zip(&dispatches) {
                pass.set_pipeline(&launch.pipeline.compiled);
                pass.set_bind_group(0, bind_group, &[]);
                if !launch.args.immediate().is_empty() {
                    pass.set_immediates(0, launch.args.immediate());
                }
                pass.dispatch_workgroups(part.area.columns.len() as u32, part.area.rows.len() as u32, 1);
            }
            queue.tally.end(pass);
            encoder.finish()
        })
    }

    fn dispatch(&self, queue: &Queue, device: &Device, part: &Part) -> Result<(Cow<'_, Launch>, wgpu::BindGroup)> {
        let whole = &self.launches[part.dispatch];
        let first = whole.grid.first_of(&part.area);
        if first == 0 {
            return Ok((Cow::Borrowed(whole), self.bind_groups[part.dispatch].clone()));
        }
        let launch = whole.starting_at(first);
        let bind_group = bind_groups(queue, device, slice::from_ref(&launch))?.remove(0);
        Ok((Cow::Owned(launch), bind_group))
    }
}

fn bind_groups(queue: &Queue, device: &Device, launches: &[Launch]) -> Result<Vec<wgpu::BindGroup>> {
    let all_args = upload_args(queue, device, launches)?;
    let pairs = launches.iter().zip(&all_args);
    queue.gpu.checked(|| pairs.map(|(launch, args)| bind_group(&queue.gpu, launch, args.as_ref())).collect())
}

/// Puts the arguments that are not immediates into one buffer, and gives each launch that has any its part of that.
fn upload_args(queue: &Queue, device: &Device, launches: &[Launch]) -> Result<Vec<Option<Binding>>> {
    let room = |launch: &Launch| launch.args.buffered().len().next_multiple_of(device.alignment);
    let bytes = launches.iter().map(room).sum();
    if bytes == 0 {
        return Ok(vec![None; launches.len()]);
    }
    let buffer = queue.gpu.buffer(device, bytes, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
    let mut contents = Vec::new();
    let mut parts = Vec::new();
    for launch in launches {
        let part = Binding { buffer: buffer.clone(), offset: contents.len(), bytes: room(launch) };
        contents.extend_from_slice(launch.args.buffered());
        contents.resize(part.offset + part.bytes, 0);
        parts.push((part.bytes > 0).then_some(part));
    }
    queue.upload(&contents, &buffer, 0)?;
    Ok(parts)
}

fn bind_group(gpu: &Gpu, launch: &Launch, args: Option<&Binding>) -> wgpu::BindGroup {
    let args = args.map(|args| (BUFFER_BINDING, args));
    let mut entries = Vec::new();
    for (number, binding) in args.into_iter().chain((FIRST_TENSOR_BINDING..).zip(&launch.storage)) {
        entries.push(BindGroupEntry { binding: number, resource: binding.resource() });
    }
    let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &launch.pipeline.layout, entries: &entries };
    gpu.device.create_bind_group(&descriptor)
}
