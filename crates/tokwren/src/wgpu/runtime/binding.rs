//! Finds where a kernel's tensors lie, and tells its shader.

use super::{
    args::Layout,
    device::Device,
    kernel::Kernel,
    memory::Buffers,
    sizes::{WIDEST, WORD},
    tensor::{Form, Tensor},
};
use crate::{Error, Result};

/// A part of a buffer.
#[derive(Clone)]
pub struct Binding {
    pub buffer: wgpu::Buffer,
    pub offset: usize,
    pub bytes: usize,
}

impl Binding {
    pub fn resource(&self) -> wgpu::BindingResource<'_> {
        wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.buffer,
            offset: self.offset as u64,
            size: wgpu::BufferSize::new(self.bytes as u64),
        })
    }
}

pub struct BoundTensor {
    pub form: Form,
    /// None if the tensor is absent or empty.
    binding: Option<Binding>,
    pub layout: Layout,
}

pub fn bind_tensors(device: &Device, buffers: &Buffers, kernel: &Kernel) -> Result<Vec<BoundTensor>> {
    let mut tensors = Vec::new();
    for tensor in &kernel.tensors {
        tensors.push(bind(device, buffers, kernel, tensor)?);
    }
    if kernel.loads_ahead {
        tensors.iter_mut().for_each(|tensor| tensor.form.writable = true);
    } else {
        mark_writable(&mut tensors);
    }
    Ok(tensors)
}

/// A binding starts at the alignment before a tensor's first element, and ends after its last.
fn bind(device: &Device, buffers: &Buffers, kernel: &Kernel, tensor: &Tensor) -> Result<BoundTensor> {
    let form = tensor.form();
    let Some(view) = tensor.bound() else {
        return Ok(BoundTensor { form, binding: None, layout: Layout::default() });
    };
    let reach = view.reach() * view.dtype.size();
    let place = buffers.locate(view.address, reach)?;
    let skipped = place.offset % device.alignment;
    let bytes = (skipped + reach).next_multiple_of(WIDEST);
    if bytes > device.binding_bytes {
        let what = format!("the binding of {} in {}", tensor.name, kernel.name);
        return Err(Error::DeviceLimit { what, bytes, most: device.binding_bytes });
    }
    let layout = Layout {
        strides: std::array::from_fn(|axis| view.strides[axis] as u32),
        offset: (skipped / view.dtype.size()) as u32,
        last_word: (bytes / WORD - 1) as u32,
    };
    let binding = Binding { buffer: place.buffer, offset: place.offset - skipped, bytes };
    Ok(BoundTensor { form, binding: Some(binding), layout })
}

/// wgpu lets no dispatch bind a buffer both ways, so an input that shares one with an output is writable too.
fn mark_writable(tensors: &mut [BoundTensor]) {
    let mut written = Vec::new();
    for tensor in tensors.iter().filter(|tensor| tensor.form.is_output) {
        if let Some(binding) = &tensor.binding {
            written.push(binding.buffer.clone());
        }
    }
    for tensor in tensors {
        if let Some(binding) = &tensor.binding {
            tensor.form.writable = written.contains(&binding.buffer);
        }
    }
}

/// The tensors' bindings, in the order of their numbers.
pub fn storage_bindings(tensors: &[BoundTensor]) -> Vec<Binding> {
    let mut bindings = Vec::new();
    for tensor in tensors {
        if let Some(binding) = &tensor.binding {
            bindings.extend(std::iter::repeat_n(binding.clone(), tensor.form.bindings()));
        }
    }
    bindings
}
