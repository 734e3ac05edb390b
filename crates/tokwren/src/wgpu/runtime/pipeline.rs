//! Compiles each variant of a kernel once, when it is first launched.

use std::{collections::HashMap, sync::Mutex};

use wgpu::BufferBindingType;

use super::{
    args::{BUFFER_BINDING, Split},
    gpu::Gpu,
    shader,
    variant::{FIRST_TENSOR_BINDING, Variant},
};
use crate::{Error, Result, lock::lock};

#[derive(Clone)]
pub struct Pipeline {
    /// Tells it from the back end's others.
    pub number: usize,
    pub compiled: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines(Mutex<HashMap<Variant, Pipeline>>);

impl Pipelines {
    pub fn get(&self, gpu: &Gpu, variant: Variant) -> Result<Pipeline> {
        if let Some(pipeline) = lock(&self.0).get(&variant) {
            return Ok(pipeline.clone());
        }
        let failed = |log| Error::Compile { kernel: variant.name.into(), log };
        let source = shader::assemble(&variant).map_err(failed)?;
        let layout = gpu.checked(|| bind_group_layout(&gpu.device, &variant))?;
        let work = || compile(&gpu.device, &variant, &layout, source);
        let compiled = gpu.catching(work, |error| failed(error.to_string()))?;
        let mut pipelines = lock(&self.0);
        let number = pipelines.len();
        Ok(pipelines.entry(variant).or_insert(Pipeline { number, compiled, layout }).clone())
    }
}

/// The bindings are any buffer of `args`, those of each tensor, and the tally's baton.
fn bind_group_layout(device: &wgpu::Device, variant: &Variant) -> wgpu::BindGroupLayout {
    let mut types = Vec::new();
    for tensor in &variant.tensors {
        let storage = BufferBindingType::Storage { read_only: !tensor.writable };
        types.extend(std::iter::repeat_n(storage, tensor.bindings()));
    }
    types.push(BufferBindingType::Storage { read_only: false });
    let buffer_of_args = (Split::of(variant).buffered > 0).then_some((BUFFER_BINDING, BufferBindingType::Uniform));

    let mut entries = Vec::new();
    for (binding, ty) in buffer_of_args.into_iter().chain((FIRST_TENSOR_BINDING..).zip(types)) {
        entries.push(wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        });
    }
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
}

fn compile(
    device: &wgpu::Device,
    variant: &Variant,
    layout: &wgpu::BindGroupLayout,
    source: String,
) -> wgpu::ComputePipeline {
    let label = Some(variant.name);
    let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
    // SAFETY: kernels run only on validated plans and check each index that they read from the device, their loops
    // are bounded by their arguments, and they divide by no zero.
    let module = unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) };

    let immediate_size = Split::of(variant).immediate_bytes() as u32;
    let layouts = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(layout)], immediate_size, label };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&device.create_pipeline_layout(&layouts)),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    })
}
