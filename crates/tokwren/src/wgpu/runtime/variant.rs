//! What tells one compiled form of a kernel from another, and the WGSL that declares it.

use super::{
    accessors,
    binding::BoundTensor,
    kernel::{Constant, Kernel},
    tensor::Form,
};

/// Binding 0 is `args`.
const FIRST_TENSOR_BINDING: usize = 1;

/// A kernel without its grid, its memory and the values of its arguments.
#[derive(PartialEq, Eq, Hash)]
pub struct Variant {
    pub name: &'static str,
    pub includes: Vec<&'static str>,
    pub constants: Vec<(&'static str, Constant)>,
    pub args: Vec<Field>,
    pub tensors: Vec<Form>,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Field {
    pub name: &'static str,
    wgsl_type: &'static str,
}

impl Variant {
    pub fn of(kernel: &Kernel, tensors: &[BoundTensor]) -> Self {
        Self {
            name: kernel.name,
            includes: kernel.includes.clone(),
            constants: kernel.constants.clone(),
            args: kernel.args.iter().map(|&(name, argument)| Field { name, wgsl_type: argument.wgsl_type }).collect(),
            tensors: tensors.iter().map(|tensor| tensor.form).collect(),
        }
    }

    pub fn declarations(&self) -> String {
        let mut text = String::new();
        for (name, value) in &self.constants {
            text += &format!("const {name} = {value};\n");
        }
        text += &self.args_struct();
        let mut binding = FIRST_TENSOR_BINDING;
        for tensor in &self.tensors {
            text += &accessors::declare(tensor, binding);
            binding += tensor.bindings();
        }
        text
    }

    /// The type of `args`, in the order of [`args_bytes`](super::binding::args_bytes).
    fn args_struct(&self) -> String {
        let mut fields = String::new();
        for tensor in &self.tensors {
            fields += &format!("  {}: Layout,\n", tensor.name);
        }
        for Field { name, wgsl_type } in &self.args {
            fields += &format!("  {name}: {wgsl_type},\n");
        }
        format!("\nstruct Args {{\n{fields}}}\n")
    }
}
