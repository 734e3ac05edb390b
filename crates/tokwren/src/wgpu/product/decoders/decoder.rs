//! What the launchers of products know of weights, whatever their format.

use std::ops::Range;

use crate::{
    layout::RawView,
    wgpu::runtime::{Constant, Kernel},
};

/// Kernels take rows eight at a time.
pub const OCTET: usize = 8;

/// It serves any decoder.
pub const USUAL_OPERANDS: &str = "product/decoders/operands";

/// A [`Decoder::fill`].
pub const USUAL_FILL: usize = 40;

const EXPERT_AXIS: usize = 0;
const ROW_AXIS: usize = 1;

/// A tensor that a decoder's shader reads.
#[derive(Clone, Copy)]
pub struct Input {
    pub name: &'static str,
    /// `[experts, rows or octets, …]`.
    pub view: RawView,
    /// The elements in one access.
    pub width: usize,
}

impl Input {
    pub fn declare(self, kernel: Kernel) -> Kernel {
        kernel.input(self.name, self.view, self.width)
    }
}

/// How the size of each row's weights is learnt, so that they can be fitted to f16 for matrices.
#[derive(Clone, Copy)]
pub enum RowSizes {
    /// It was found when they were packed, and this has its exponent.
    Packed(Input),
    /// It follows from the row's largest scale.
    InScales,
    /// Only the weights themselves tell.
    Unknown,
}

/// Some weights, and the shader that decodes them.
#[derive(Clone)]
pub struct Decoder {
    /// As `sources.rs` names it.
    pub shader: &'static str,
    /// The file that makes them the operands of matrices.
    pub operands: &'static str,
    pub constants: Vec<(&'static str, Constant)>,
    pub inputs: Vec<Input>,
    pub row_sizes: RowSizes,
    /// The rows that one index of the inputs' second axis stands for: one, or an octet.
    pub rows_per_index: usize,
    /// How many streaming threads keep the memory busy, for each of the workgroups that fill the device.
    pub fill: usize,
}

impl Decoder {
    pub fn declare(&self, mut kernel: Kernel) -> Kernel {
        for &(name, value) in &self.constants {
            kernel = kernel.constant(name, value);
        }
        for input in &self.inputs {
            kernel = input.declare(kernel);
        }
        kernel.include(self.shader)
    }

    pub fn of_experts(&self, experts: Range<usize>) -> Self {
        self.narrowed(EXPERT_AXIS, experts)
    }

    /// The rows must start at an octet.
    pub fn of_rows(&self, rows: Range<usize>) -> Self {
        self.narrowed(ROW_AXIS, rows.start / self.rows_per_index..rows.end.div_ceil(self.rows_per_index))
    }

    /// How many experts each input has room for in `bytes`, and at least one.
    pub fn experts_within(&self, bytes: usize) -> usize {
        self.indices_within(EXPERT_AXIS, bytes)
    }

    /// The same, of rows.
    pub fn rows_within(&self, bytes: usize) -> usize {
        self.indices_within(ROW_AXIS, bytes).saturating_mul(self.rows_per_index)
    }

    fn narrowed(&self, axis: usize, range: Range<usize>) -> Self {
        let mut narrowed = self.clone();
        for input in &mut narrowed.inputs {
            input.view = input.view.narrowed(axis, range.clone());
        }
        if let RowSizes::Packed(exponents) = &mut narrowed.row_sizes {
            exponents.view = exponents.view.narrowed(axis, range);
        }
        narrowed
    }

    fn indices_within(&self, axis: usize, bytes: usize) -> usize {
        let mut most = usize::MAX;
        for Input { view, .. } in &self.inputs {
            let room = bytes / view.dtype.size();
            let after_first = room.saturating_sub(view.narrowed(axis, 0..1).reach());
            // Along an axis with no stride, any number fit.
            if let Some(more) = after_first.checked_div(view.strides[axis]) {
                most = most.min(1 + more);
            }
        }
        most
    }
}
