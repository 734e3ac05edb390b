//! PyTorch's tensors as the library's views.

use std::{fmt, ops::Range, slice};

use pyo3::{exceptions::PyTypeError, intern, prelude::*};
use tokwren::{Backend, DType, MAX_RANK, View, ViewMut};

use crate::{
    Result,
    dlpack::{self, Exchange},
    invalid,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Where a tensor's elements are, in a form that needs no GIL.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub name: &'static str,
    pub device: Device,
    address: usize,
    dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Tensor {
    /// Describes argument `name` of `op`.
    pub fn new(op: &'static str, name: &'static str, object: &Bound<PyAny>) -> Result<Self> {
        const DTYPES: &str = "float32, float16 or bfloat16 for values, and int32 for indices";
        let py = object.py();
        let wrong = |problem: String| PyTypeError::new_err(format!("{op}: {name} {problem}"));
        let not_plain = || wrong("is not a dense tensor in the memory of the CPU or of a CUDA device".into());
        let Some(found) = Exchange::get(py)?.describe(object).map_err(|_| not_plain())? else {
            return Err(wrong(format!("is of type {}, expected a tensor", object.get_type().name()?)).into());
        };
        let rank = found.rank as usize;
        if rank > MAX_RANK {
            return Err(invalid(op, format!("{name} has {rank} axes, and the limit is {MAX_RANK}")));
        }
        let [shape, strides] = [found.shape, found.strides].map(|values| {
            // SAFETY: each array has `rank` values, and Python has not run since it gave them.
            std::array::from_fn(|axis| if axis < rank { unsafe { *values.add(axis) } } else { 1 })
        });
        let device = match found.device_type {
            dlpack::CPU => Device::Cpu,
            dlpack::CUDA => Device::Cuda(found.device_id as usize),
            _ => return Err(not_plain().into()),
        };
        let address = match found.data.expose_provenance() {
            // An empty tensor's address is null, which not even an empty slice may have.
            _ if shape.contains(&0) => 256,
            0 => return Err(not_plain().into()),
            data => data + found.byte_offset as usize,
        };
        // DLPack cannot say that values are yet to be negated, as in the imaginary part of a conjugate. Asking is slow,
        // and such a part has no contiguous axis.
        if !strides[..rank].contains(&1) && object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(wrong("is a negated view; call resolve_neg() on it".into()).into());
        }
        match found.dtype(name == "seeds") {
            Some(dtype) => Ok(Self { name, device, address, dtype, rank, shape, strides }),
            None => Err(wrong(format!("is {}, expected {DTYPES}", object.getattr("dtype")?)).into()),
        }
    }

    /// The addresses from the first element to the last.
    fn span(&self) -> Range<usize> {
        let last = |(size, stride): (&usize, &usize)| Some(size.checked_sub(1)? * stride);
        let last: Option<usize> = self.shape.iter().zip(&self.strides).map(last).sum();
        last.map_or(0..0, |last| self.address..self.address + (last + 1) * self.dtype.size())
    }

    /// # Safety
    /// `B` must run on the tensor's device, and the tensor must outlive the view.
    pub unsafe fn view<'a, B: Backend>(&self) -> tokwren::Result<View<'a, B>> {
        // SAFETY: as the caller promises. PyTorch reuses memory only in the order of the stream that the op joins.
        unsafe { View::from_raw(self.address, self.dtype, &self.shape[..self.rank], &self.strides[..self.rank]) }
    }

    /// # Safety
    /// As for [`Self::view`], and no other view in use may overlap this one.
    pub unsafe fn view_mut<'a, B: Backend>(&self) -> tokwren::Result<ViewMut<'a, B>> {
        // SAFETY: as above.
        unsafe { View::from_raw(self.address, self.dtype, &self.shape[..self.rank], &self.strides[..self.rank]) }
    }

    /// The contents of a flat tensor of bytes on the CPU.
    pub fn bytes<'a>(op: &'static str, name: &'static str, object: &'a Bound<PyAny>) -> Result<&'a [u8]> {
        let Self { device, dtype, rank, address, shape, strides, .. } = Self::new(op, name, object)?;
        if (device, dtype, rank) != (Device::Cpu, DType::U8, 1) || shape[0] > 1 && strides[0] != 1 {
            return Err(invalid(op, format!("{name} is {dtype} on {device}, expected contiguous u8 on the CPU")));
        }
        // SAFETY: the tensor has that many bytes in a row, and is borrowed for as long as the slice.
        Ok(unsafe { slice::from_raw_parts(std::ptr::with_exposed_provenance(address), shape[0]) })
    }
}

/// The device of a call, if its tensors are all there and none that it writes lies within one that it reads.
pub fn check_together(op: &'static str, reads: &[Option<&Tensor>], writes: &[Option<&Tensor>]) -> Result<Device> {
    let mut all = reads.iter().chain(writes).flatten();
    let Some(first) = all.next() else { return Ok(Device::Cpu) };
    if let Some(Tensor { name, device, .. }) = all.find(|tensor| tensor.device != first.device) {
        return Err(invalid(op, format!("{name} is on {device}, but {} is on {}", first.name, first.device)));
    }
    for (index, written) in writes.iter().flatten().enumerate() {
        let span = written.span();
        // Keys and values may interleave, so only their starts are compared.
        let same = |other: &&&Tensor| other.address == written.address && !span.is_empty();
        let twin = writes.iter().flatten().take(index).find(same);
        let meets = |other: Range<usize>| span.start < other.end && other.start < span.end;
        if let Some(other) = twin.or(reads.iter().flatten().find(|read| meets(read.span()))) {
            return Err(invalid(op, format!("{} is written, so it may not overlap {}", written.name, other.name)));
        }
    }
    Ok(first.device)
}
