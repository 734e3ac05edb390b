//! Arrays in a back end's memory, with guard bytes around them and in every gap.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, Buffer, DType, Result, View, ViewMut};

use crate::array::Array;

/// Guards are NaN in every float dtype, so that a stray read shows as well as a stray write.
const GUARD: u8 = 0xff;
const GUARD_BYTES: usize = 256;

/// How an array lies in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    RowMajor,
    /// Row-major but for axes 1 and 2, which swap: token-major, for a cache.
    Swapped,
    /// The outer axes in any order, with gaps that keep rows aligned to 16 bytes.
    Scattered,
    /// The same, with rows at any element.
    Unaligned,
}

impl Layout {
    pub const RANDOM: [Self; 4] = [Self::RowMajor, Self::Scattered, Self::Scattered, Self::Unaligned];

    /// The first element, the strides, and the elements of memory in all.
    fn lay_out(self, array: &Array, rng: &mut Rng) -> (usize, Vec<usize>, usize) {
        let (rank, guard) = (array.shape.len(), GUARD_BYTES / array.dtype.size());
        let unit = match self {
            Self::RowMajor | Self::Swapped => 0,
            Self::Scattered => 16 / array.dtype.size(),
            Self::Unaligned => 1,
        };
        let mut inner_first: Vec<_> = (0..rank).rev().collect();
        if self == Self::Swapped {
            inner_first.swap(rank - 2, rank - 3);
        } else if unit > 0 {
            rng.shuffle(&mut inner_first[1..]);
        }
        // Indices, unlike rows of values, may be strided along their last axis too.
        let spaced = unit > 0 && rank == 1 && matches!(array.dtype, DType::I32 | DType::U64);
        let (mut strides, mut reach) = (vec![0; rank], if spaced { rng.usize(1..3) } else { 1 });
        for axis in inner_first {
            strides[axis] = reach;
            reach = (reach * array.shape[axis].max(1)).next_multiple_of(unit.max(1)) + unit * rng.usize(..3);
        }
        let offset = guard + unit * rng.usize(..4);
        (offset, strides, offset + reach + guard)
    }
}

pub struct Placed<B: Backend> {
    buffer: Buffer<B>,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
    /// Values lie in memory in their own order, with no gaps.
    in_order: bool,
}

impl<B: Backend> Placed<B> {
    pub fn new(backend: &B, array: &Array, layout: Layout, rng: &mut Rng) -> Result<Self> {
        let ((offset, strides, elements), size) = (layout.lay_out(array, rng), array.dtype.size());
        let buffer = Buffer::zeros(backend, array.dtype, &[elements])?;
        let mut placed =
            Self { buffer, offset, shape: array.shape.clone(), strides, in_order: layout == Layout::RowMajor };
        if !placed.in_order {
            let mut bytes = vec![GUARD; elements * size];
            for (index, place) in placed.places().enumerate() {
                bytes[place * size..][..size].copy_from_slice(array.stored(index));
            }
            backend.write(&bytes, placed.buffer.view_mut())?;
            return Ok(placed);
        }
        let (before, rest) = placed.buffer.view_mut().split(0, offset)?;
        let (mut values, after) = rest.split(0, array.len())?;
        for guard in [before, after] {
            backend.write(&vec![GUARD; guard.shape()[0] * size], guard)?;
        }
        // A repeating array is uploaded once and then doubled, which keeps gigabytes quick.
        let mut done = (array.bytes.len() / size).min(array.len());
        backend.write(&array.bytes[..done * size], values.reborrow().narrow(0, 0..done)?)?;
        while done < array.len() {
            let ((from, to), more) = (values.reborrow().split(0, done)?, done.min(array.len() - done));
            backend.copy(from.view().narrow(0, 0..more)?, to.narrow(0, 0..more)?)?;
            done += more;
        }
        Ok(placed)
    }

    /// Where each value lies, in row-major order.
    fn places(&self) -> impl Iterator<Item = usize> {
        let (&width, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        (0..outer.iter().product()).flat_map(move |mut row: usize| {
            let mut first = self.offset;
            for (size, stride) in outer.iter().zip(&self.strides).rev() {
                (first, row) = (first + row % size * stride, row / size);
            }
            (0..width).map(move |column| first + column * self.strides[outer.len()])
        })
    }

    pub fn duplicate(&self, backend: &B) -> Result<Self> {
        let whole = self.buffer.view();
        let mut buffer = Buffer::zeros(backend, whole.dtype(), whole.shape())?;
        backend.copy(whole, buffer.view_mut())?;
        Ok(Self { buffer, shape: self.shape.clone(), strides: self.strides.clone(), ..*self })
    }

    pub fn view(&self) -> View<'_, B> {
        self.buffer
            .view()
            .strided(self.offset, &self.shape, &self.strides)
            .expect("the buffer was sized for this layout")
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        self.buffer.view_mut().strided(self.offset, &self.shape, &self.strides).expect("the layout has no overlap")
    }

    /// The values, if every guard byte is intact.
    pub fn fetch(&self, backend: &B) -> anyhow::Result<Array> {
        let (whole, len) = (self.buffer.view(), self.shape.iter().product::<usize>());
        let (dtype, size) = (whole.dtype(), whole.dtype().size());
        let mut memory = vec![0; whole.shape()[0] * size];
        backend.read(whole, &mut memory)?;
        let mut bytes = Vec::new();
        if self.in_order {
            bytes = memory.split_off(self.offset * size);
            memory.extend(bytes.split_off(len * size));
        } else {
            for place in self.places() {
                bytes.extend(&memory[place * size..][..size]);
                memory[place * size..][..size].fill(GUARD);
            }
        }
        ensure!(
            memory.iter().all(|&byte| byte == GUARD),
            "a guard byte of an output of shape {:?} was overwritten",
            self.shape
        );
        Ok(Array { dtype, shape: self.shape.clone(), bytes: bytes.into() })
    }
}
