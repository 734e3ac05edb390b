//! A kernel's tensors, and the way in which its shader gets at each.

use crate::{DType, layout::RawView};

/// What a shader does with a tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Reads at multiples of the width from the start of a row.
    Read,
    /// Reads at any index.
    ReadAnywhere,
    /// Reads only at indices that are multiples of the width, so past both ends of a row that is not aligned.
    ReadAligned,
    Write,
}

#[derive(Clone, Copy)]
pub struct Tensor {
    pub name: &'static str,
    pub view: Option<RawView>,
    /// The elements in one access.
    pub width: usize,
    pub access: Access,
}

/// What a tensor's binding is an array of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Elements {
    /// There is no binding, since the tensor is absent or empty.
    Nothing,
    /// Whole accesses.
    Vectors,
    /// Words, from which an access is pieced together.
    Words,
}

/// All that a shader's text depends on, of one tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Form {
    pub name: &'static str,
    pub given: bool,
    pub dtype: DType,
    pub width: usize,
    pub elements: Elements,
    pub axes: usize,
    /// Whether the last axis is contiguous.
    pub has_unit_stride: bool,
    pub is_output: bool,
    /// True of some inputs too: wgpu lets no dispatch bind one buffer both ways.
    pub writable: bool,
}

impl RawView {
    /// The sizes of the first axes, for a launcher to name.
    pub(in crate::wgpu) fn sizes<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|axis| self.axis(axis).size)
    }

    /// Whether all rows are whole, aligned vectors of `width` elements.
    pub(in crate::wgpu) fn has_vectors_of(&self, width: usize) -> bool {
        let last = self.shape().len() - 1;
        let first_is_aligned = (self.address / self.dtype.size()).is_multiple_of(width);
        let rest_are_aligned = self.strides[..last].iter().all(|stride| stride.is_multiple_of(width));
        first_is_aligned && rest_are_aligned && self.shape()[last].is_multiple_of(width)
    }
}

impl Tensor {
    /// The view, if there is anything to bind.
    pub fn bound(&self) -> Option<RawView> {
        self.view.filter(|view| view.len() > 0)
    }

    pub fn form(&self) -> Form {
        let is_output = self.access == Access::Write;
        let axes = self.view.map_or(0, |view| view.shape().len());
        Form {
            name: self.name,
            given: self.view.is_some(),
            dtype: self.view.map_or(DType::F32, |view| view.dtype),
            width: self.width,
            elements: self.elements(),
            axes,
            has_unit_stride: self.view.is_some_and(|view| view.strides[..axes].last() == Some(&1)),
            is_output,
            writable: is_output,
        }
    }

    fn elements(&self) -> Elements {
        let Some(view) = self.bound() else { return Elements::Nothing };
        let by_vectors = match self.access {
            // Single values go by words, which keeps any index within the binding.
            Access::Read => self.width > 1 && view.has_vectors_of(self.width),
            Access::ReadAnywhere => false,
            Access::ReadAligned => true,
            Access::Write => view.has_vectors_of(self.width),
        };
        if by_vectors { Elements::Vectors } else { Elements::Words }
    }
}

impl Form {
    /// How many times the tensor is bound.
    pub fn bindings(&self) -> usize {
        match self.elements {
            Elements::Nothing => 0,
            // Once as vectors, for the accesses that happen to be aligned, and once as atomic words.
            Elements::Words if self.is_output => 2,
            Elements::Words | Elements::Vectors => 1,
        }
    }
}
