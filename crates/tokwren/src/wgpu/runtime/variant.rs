//! What tells one compiled form of a kernel from another, and the WGSL that declares it.

use super::{
    accessors, args,
    binding::BoundTensor,
    kernel::{Constant, Kernel},
    tensor::Form,
};

pub const FIRST_TENSOR_BINDING: u32 = args::BUFFER_BINDING + 1;

/// A kernel without its grid, its memory and the values of its arguments.
#[derive(PartialEq, Eq, Hash)]
pub struct Variant {
    pub name: &'static str,
    pub includes: Vec<&'static str>,
    pub constants: Vec<(&'static str, Constant)>,
    pub args: Vec<Field>,
    pub tensors: Vec<Form>,
    /// Of the device.
    pub most_immediate_bytes: usize,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Field {
    pub name: &'static str,
    pub wgsl_type: &'static str,
}

impl Variant {
    pub fn of(kernel: &Kernel, tensors: &[BoundTensor], most_immediate_bytes: usize) -> Self {
        Self {
            name: kernel.name,
            includes: kernel.includes.clone(),
            constants: kernel.constants.clone(),
            args: kernel.args.iter().map(|&(name, argument)| Field { name, wgsl_type: argument.wgsl_type }).collect(),
            tensors: tensors.iter().map(|tensor| tensor.form).collect(),
            most_immediate_bytes,
        }
    }

    pub fn declarations(&self) -> String {
        let mut text = String::new();
        for (name, value) in &self.constants {
            text += &format!("const {name} = {value};\n");
        }
        text += &args::declare(self);
        let mut binding = FIRST_TENSOR_BINDING as usize;
        for tensor in &self.tensors {
            text += &accessors::declare(tensor, binding);
            binding += tensor.bindings();
        }
        text
    }
}
