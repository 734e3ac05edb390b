//! How a launcher describes a kernel. Its WGSL declarations are made from the same description as its arguments, so
//! the two cannot disagree.

use std::fmt;

use super::tensor::{Access, Tensor};
use crate::layout::RawView;

/// A value that a shader is compiled for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Constant {
    Count(usize),
    Flag(bool),
    List(&'static [i8]),
}

impl From<usize> for Constant {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<bool> for Constant {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

/// As a WGSL literal.
impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}u"),
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::List(numbers) => {
                let numbers: Vec<_> = numbers.iter().map(|number| format!("{number}i")).collect();
                write!(f, "array({})", numbers.join(", "))
            }
        }
    }
}

/// A value that a shader is given when it runs.
#[derive(Clone, Copy)]
pub struct Argument {
    pub wgsl_type: &'static str,
    pub bits: u32,
}

impl From<usize> for Argument {
    fn from(count: usize) -> Self {
        Self { wgsl_type: "u32", bits: count.try_into().unwrap_or(u32::MAX) }
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self { wgsl_type: "f32", bits: value.to_bits() }
    }
}

/// Arguments are words, so it is 0 or 1.
impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        Self::from(usize::from(flag))
    }
}

/// One dispatch, in which each thread calls the function `run` of a WGSL file with its workgroup's index.
///
/// Its workgroups may be spread over several submissions, so none may wait for another.
///
/// The comment that opens that file, or one that it includes, must list each constant, argument and tensor.
pub struct Kernel {
    /// The file, as `sources.rs` names it.
    pub name: &'static str,
    pub workgroups: usize,
    /// A power of two.
    pub threads: usize,
    pub depth: usize,
    pub loads_ahead: bool,
    pub includes: Vec<&'static str>,
    pub constants: Vec<(&'static str, Constant)>,
    pub args: Vec<(&'static str, Argument)>,
    pub tensors: Vec<Tensor>,
}

impl Kernel {
    pub fn new(name: &'static str, workgroups: usize, threads: usize) -> Self {
        Self {
            name,
            workgroups,
            threads,
            depth: threads,
            loads_ahead: false,
            includes: Vec::new(),
            constants: Vec::new(),
            args: Vec::new(),
            tensors: Vec::new(),
        }
    }

    /// What a workgroup's time grows with, such as the columns or the keys that it goes through. Submissions are sized
    /// by it. A kernel whose workgroups are all short need not say.
    pub fn depth(mut self, depth: usize) -> Self {
        self.depth = depth;
        self
    }

    /// For a kernel whose loads must go out before a barrier, though they are used after it. NVIDIA's compiler moves a
    /// load of read-only memory down to its first use, so all inputs are then bound as writable.
    pub fn loading_ahead(mut self) -> Self {
        self.loads_ahead = true;
        self
    }

    /// One more file, where the shader cannot name it because the launcher chooses among several.
    pub fn include(mut self, name: &'static str) -> Self {
        self.includes.push(name);
        self
    }

    pub fn constant(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.constants.push((name, value.into()));
        self
    }

    /// A field of `args`.
    pub fn arg(mut self, name: &'static str, value: impl Into<Argument>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// A tensor whose rows are read `width` elements at a time, from their start.
    pub fn input(self, name: &'static str, view: impl Into<Option<RawView>>, width: usize) -> Self {
        self.tensor(name, view, width, Access::Read)
    }

    /// A tensor whose rows are written `width` elements at a time, which must be whole words.
    pub fn output(self, name: &'static str, view: impl Into<Option<RawView>>, width: usize) -> Self {
        self.tensor(name, view, width, Access::Write)
    }

    pub fn tensor(
        mut self,
        name: &'static str,
        view: impl Into<Option<RawView>>,
        width: usize,
        access: Access,
    ) -> Self {
        self.tensors.push(Tensor { name, view: view.into(), width, access });
        self
    }
}
