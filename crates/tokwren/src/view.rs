//! Borrowed, strided windows onto a back end's memory.

use std::{fmt, marker::PhantomData, ops::Range};

use crate::{Backend, Cpu, DType, Element, Result, error::require};

/// The most axes that a view can have.
pub const MAX_RANK: usize = 8;

/// A view without its lifetime and back end: what validation reads and kernels are given.
#[derive(Clone, Copy, Debug)]
pub struct RawView {
    pub(crate) address: usize,
    pub(crate) dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    /// In elements. Zero on an axis of length one or less, so that it cannot spoil an alignment.
    pub(crate) strides: [usize; MAX_RANK],
}

impl RawView {
    fn new(address: usize, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = shape.len();
        require!("view", rank <= MAX_RANK, "shape {shape:?} has {rank} axes, and the limit is {MAX_RANK}");
        require!("view", strides.len() == rank, "shape {shape:?} and strides {strides:?} differ in rank");
        require!("view", address.is_multiple_of(dtype.size()), "address {address:#x} is not aligned for {dtype}");
        let mut view = Self { address, dtype, rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        let (mut elements, mut reach) = (1u128, 1u128);
        for (axis, (&size, &stride)) in shape.iter().zip(strides).enumerate() {
            (view.shape[axis], view.strides[axis]) = (size, if size > 1 { stride } else { 0 });
            elements = elements.saturating_mul(size.max(1) as u128);
            reach = reach.saturating_add(size.saturating_sub(1) as u128 * stride as u128);
        }
        let most = (isize::MAX as usize / dtype.size()) as u128;
        require!("view", elements.max(reach) <= most, "shape {shape:?} with strides {strides:?} is too large");
        Ok(view)
    }

    pub(crate) fn contiguous(address: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides = [1usize; MAX_RANK];
        let rank = shape.len().min(MAX_RANK);
        for axis in (1..rank).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Self::new(address, dtype, shape, &strides[..rank])
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The address of the element at `index`, whose missing axes are zero.
    #[inline(always)]
    pub(crate) fn at<const N: usize>(&self, index: [usize; N]) -> usize {
        self.address + self.dtype.size() * (0..N).map(|axis| index[axis] * self.strides[axis]).sum::<usize>()
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        let packed = |axis: usize| self.shape[axis + 1..].iter().product::<usize>();
        self.len() == 0 || (0..self.rank).all(|axis| self.shape[axis] == 1 || self.strides[axis] == packed(axis))
    }

    /// The same memory with other axes, which the caller knows to lie within it.
    pub(crate) fn with_axes(&self, axes: &[(usize, usize)]) -> Self {
        let mut view = Self { rank: axes.len(), shape: [1; MAX_RANK], strides: [0; MAX_RANK], ..*self };
        for (axis, &(size, stride)) in axes.iter().enumerate() {
            (view.shape[axis], view.strides[axis]) = (size, if size > 1 { stride } else { 0 });
        }
        view
    }

    /// The length and stride of an axis.
    pub(crate) fn axis(&self, axis: usize) -> (usize, usize) {
        (self.shape[axis], self.strides[axis])
    }

    /// Elements from the first to one past the last.
    pub(crate) fn reach(&self) -> usize {
        match self.len() {
            0 => 0,
            _ => 1 + (0..self.rank).map(|axis| (self.shape[axis] - 1) * self.strides[axis]).sum::<usize>(),
        }
    }

    /// Whether each axis steps over everything that the axes of smaller stride reach.
    fn is_disjoint(&self) -> bool {
        let mut axes: [_; MAX_RANK] = std::array::from_fn(|axis| self.axis(axis));
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let mut reach = 1;
        self.len() == 0
            || axes.iter().filter(|&&(size, _)| size > 1).all(|&(size, stride)| {
                let steps_over = stride >= reach;
                reach += (size - 1) * stride;
                steps_over
            })
    }
}

/// Marks a [`View`] that only reads.
#[derive(Clone, Copy, Debug)]
pub enum Shared {}

/// Marks a [`ViewMut`].
#[derive(Debug)]
pub enum Exclusive {}

pub trait Access {
    const EXCLUSIVE: bool;
}

impl Access for Shared {
    const EXCLUSIVE: bool = false;
}

impl Access for Exclusive {
    const EXCLUSIVE: bool = true;
}

/// Memory of back end `B`, with a dtype, a shape and strides in elements. It owns nothing.
pub struct View<'a, B, A = Shared> {
    pub(crate) raw: RawView,
    borrow: PhantomData<(&'a B, A)>,
}

/// A view that an op may write. No two of its elements share memory.
pub type ViewMut<'a, B> = View<'a, B, Exclusive>;

impl<B> Clone for View<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for View<'_, B> {}

impl<B, A> fmt::Debug for View<'_, B, A> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?} with strides {:?}", self.raw.dtype, self.raw.shape(), &self.raw.strides[..self.raw.rank])
    }
}

impl<'a, B: Backend, A: Access> View<'a, B, A> {
    pub(crate) fn new(raw: RawView) -> Self {
        Self { raw, borrow: PhantomData }
    }

    fn checked(raw: RawView) -> Result<Self> {
        let view = Self::new(raw);
        require!("view", !A::EXCLUSIVE || raw.is_disjoint(), "an output may not overlap itself, but {view:?} does");
        Ok(view)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.raw.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.raw.shape()
    }

    /// Keeps `range` of one axis.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let inside = self.shape().get(axis).is_some_and(|&size| range.start <= range.end && range.end <= size);
        require!("narrow", inside, "{range:?} on axis {axis} is outside shape {:?}", self.shape());
        let mut raw = self.raw;
        if !range.is_empty() {
            raw.address += range.start * raw.strides[axis] * raw.dtype.size();
        }
        raw.shape[axis] = range.len();
        Ok(Self::new(RawView::new(raw.address, raw.dtype, raw.shape(), &raw.strides[..raw.rank])?))
    }

    /// Cuts one axis in two, before index `at`.
    pub fn split(self, axis: usize, at: usize) -> Result<(Self, Self)> {
        let size = self.shape().get(axis).copied().unwrap_or_default();
        Ok((Self::new(self.raw).narrow(axis, 0..at)?, self.narrow(axis, at..size)?))
    }

    /// Swaps two axes.
    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        require!("transpose", a.max(b) < self.raw.rank, "shape {:?} has no axis {}", self.shape(), a.max(b));
        self.raw.shape.swap(a, b);
        self.raw.strides.swap(a, b);
        Ok(self)
    }

    /// Gives a contiguous view another shape with as many elements.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let raw = RawView::contiguous(self.raw.address, self.dtype(), shape)?;
        require!("reshape", self.raw.is_contiguous(), "{self:?} is not contiguous");
        let (have, want) = (self.raw.len(), raw.len());
        require!("reshape", have == want, "shape {shape:?} needs {want} elements, but there are {have}");
        Ok(Self::new(raw))
    }

    /// Lays any shape and strides over a contiguous view, starting `offset` elements into it.
    pub fn strided(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        require!("strided", self.raw.is_contiguous(), "{self:?} is not contiguous");
        let mut raw = RawView::new(self.raw.address, self.dtype(), shape, strides)?;
        let (have, want) = (self.raw.len(), offset.saturating_add(raw.reach()));
        require!("strided", want <= have, "shape {shape:?} with strides {strides:?} reaches element {want} of {have}");
        raw.address += offset * raw.dtype.size();
        Self::checked(raw)
    }

    /// Reads the same bits as another dtype of the same size.
    pub fn cast(mut self, dtype: DType) -> Result<Self> {
        require!("cast", dtype.size() == self.dtype().size(), "{} and {dtype} differ in size", self.dtype());
        self.raw.dtype = dtype;
        Ok(self)
    }

    /// A view of foreign memory: a host address on the CPU, a device address on CUDA. wgpu has no addresses, and
    /// imports buffers instead.
    ///
    /// # Safety
    /// Every element must be initialised memory of the back end's device, and stay valid until the ops that are given
    /// the view have finished. Nothing else may write it meanwhile, nor read it if the view is mutable.
    pub unsafe fn from_raw(address: usize, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::checked(RawView::new(address, dtype, shape, strides)?)
    }
}

impl<B: Backend> ViewMut<'_, B> {
    /// Borrows this view for reading.
    pub fn view(&self) -> View<'_, B> {
        View::new(self.raw)
    }

    /// Lends this view to one op, keeping it for later ones.
    pub fn reborrow(&mut self) -> ViewMut<'_, B> {
        View::new(self.raw)
    }
}

impl<'a> View<'a, Cpu> {
    /// A row-major view of a slice that has exactly the elements of `shape`.
    pub fn from_slice<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::new(RawView::contiguous(data.as_ptr().expose_provenance(), T::DTYPE, &[data.len()])?).reshape(shape)
    }
}

impl<'a> ViewMut<'a, Cpu> {
    /// A row-major, mutable view of a slice that has exactly the elements of `shape`.
    pub fn from_mut_slice<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Self::new(RawView::contiguous(data.as_mut_ptr().expose_provenance(), T::DTYPE, &[data.len()])?).reshape(shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal<T: fmt::Debug>(result: Result<T>) -> String {
        result.unwrap_err().to_string()
    }

    #[test]
    fn a_view_cannot_leave_its_slice() {
        let flat = View::from_slice(&[0f32; 12], &[12]).unwrap();
        assert!(flat.strided(1, &[3, 3], &[4, 1]).is_ok());
        assert!(refusal(flat.strided(2, &[3, 3], &[4, 1])).contains("element 13 of 12"));
        assert!(refusal(flat.strided(0, &[3, 3], &[usize::MAX, 1])).contains("too large"));
        assert!(refusal(flat.reshape(&[1 << 40, 1 << 40])).contains("too large"));
        assert!(refusal(flat.reshape(&[1; 9])).contains("limit is 8"));
        assert!(refusal(flat.narrow(0, 4..13)).contains("outside shape [12]"));
        assert!(refusal(flat.split(1, 0)).contains("axis 1"));
        assert!(refusal(flat.cast(DType::U64)).contains("differ in size"));
    }

    #[test]
    fn only_inputs_may_overlap_themselves() {
        let mut data = [0f32; 12];
        for strides in [[0, 1], [2, 1], [1, 1]] {
            assert!(View::from_slice(&data, &[12]).unwrap().strided(0, &[3, 3], &strides).is_ok());
            let flat = ViewMut::from_mut_slice(&mut data, &[12]).unwrap();
            assert!(refusal(flat.strided(0, &[3, 3], &strides)).contains("overlap"));
        }
    }

    #[test]
    fn a_narrowed_view_cannot_regain_its_gaps() {
        let mut data = [0f32; 12];
        let (left, right) = ViewMut::from_mut_slice(&mut data, &[3, 4]).unwrap().split(1, 1).unwrap();
        assert_eq!(right.raw.address - left.raw.address, 4);
        assert!(refusal(left.reshape(&[3])).contains("not contiguous"));
        assert!(refusal(right.strided(0, &[9], &[1])).contains("not contiguous"));
    }
}
