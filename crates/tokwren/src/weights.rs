//! The weights of dense and expert products.

use std::marker::PhantomData;

use crate::{
    Backend, DType, Result, View,
    error::require,
    mxfp4::{BLOCK, Tensors},
    ops::{check::Check, limits},
    view::RawView,
};

const OP: &str = "weights";
const PACKED_ALIGNMENT: usize = 64;

/// How a [`Matrix`] is stored.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Format {
    /// Row-major f32, f16 or bf16, as `[experts, rows, columns]`.
    Plain(RawView),
    /// MXFP4 in the back end's own layout.
    Packed { address: usize, largest_scale: u8 },
}

/// What a kernel knows of [`Weights`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub experts: usize,
    pub rows: usize,
    pub columns: usize,
    pub format: Format,
    /// No queued work can still be writing it, so a kernel may load it before the one before it has ended.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub settled: bool,
}

impl Matrix {
    /// The weights, unless they are packed.
    pub fn plain(&self) -> Option<RawView> {
        match self.format {
            Format::Plain(raw) => Some(raw),
            Format::Packed { .. } => None,
        }
    }
}

/// An immutable matrix `[rows, columns]`, or a stack of them `[experts, rows, columns]`. Rows are outputs.
///
/// For SwiGLU, row `2i` is a gate and row `2i + 1` its up projection.
pub struct Weights<'a, B: Backend> {
    pub(crate) matrix: Matrix,
    _owned: Option<B::Memory>,
    _borrowed: PhantomData<View<'a, B>>,
}

fn stacked(shape: &[usize]) -> Result<[usize; 3]> {
    require!(OP, matches!(shape.len(), 2 | 3), "shape {shape:?} is not [rows, columns] or [experts, rows, columns]");
    let experts = if shape.len() == 3 { shape[0] } else { 1 };
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    require!(OP, experts > 0 && columns > 0, "shape {shape:?} has no experts or no columns");
    Check(OP).limit("experts", experts, limits::EXPERTS)?;
    Check(OP).limit("rows", rows, limits::ROWS)?;
    Check(OP).limit("columns", columns, limits::INPUTS)?;
    Ok([experts, rows, columns])
}

impl<'a, B: Backend> Weights<'a, B> {
    fn new([experts, rows, columns]: [usize; 3], format: Format, owned: Option<B::Memory>) -> Self {
        let matrix = Matrix { experts, rows, columns, format, settled: owned.is_some() };
        Self { matrix, _owned: owned, _borrowed: PhantomData }
    }

    /// Uses f32, f16 or bf16 weights where they lie.
    ///
    /// Owned weights are a little faster on CUDA, where a product starts to load them before the op before it ends.
    pub fn borrow(view: View<'a, B>) -> Result<Self> {
        let (raw, shape) = (view.raw, stacked(view.shape())?);
        Check(OP).rows("view", &raw, DType::FLOATS)?;
        let raw = if raw.shape().len() == 3 { raw } else { raw.with_axes(&[(1, 0), raw.axis(0), raw.axis(1)]) };
        Ok(Self::new(shape, Format::Plain(raw), None))
    }

    /// Takes row-major f32, f16 or bf16 weights from the host. The CPU keeps `bytes`, which may be a mapped file.
    pub fn from_bytes(
        backend: &B,
        dtype: DType,
        shape: &[usize],
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let shape = stacked(shape)?;
        let mut raw = RawView::contiguous(0, dtype, &shape)?;
        Check(OP).dtype("bytes", &raw, DType::FLOATS)?;
        let (memory, address) = backend.adopt(Box::new(bytes), raw.bytes())?;
        raw.address = address;
        Ok(Self::new(shape, Format::Plain(raw), Some(memory)))
    }

    /// Packs [MXFP4](crate::mxfp4) `blocks` and `scales` into the back end's own layout, still 4.25 bits a weight.
    ///
    /// `shape` counts weights, and its columns are a multiple of 32. A scale that is NaN (255), or that makes a weight
    /// overflow f32, is refused.
    pub fn from_mxfp4(backend: &B, shape: &[usize], blocks: &[u8], scales: &[u8]) -> Result<Self> {
        let tensors = Tensors::new(OP, stacked(shape)?, blocks, scales)?;
        let (memory, address) = backend.pack(tensors)?;
        Ok(Self::new(tensors.shape, Format::Packed { address, largest_scale: tensors.largest_scale }, Some(memory)))
    }

    /// The bytes of packed weights, and a tag that describes them. With a copy of the bytes, the caller can own them.
    ///
    /// Both hold only for this back end in this process: the layout is no format to save.
    pub fn packed(&self) -> Option<(View<'_, B>, u32)> {
        let Format::Packed { address, largest_scale } = self.matrix.format else { return None };
        Some((View::new(RawView::contiguous(address, DType::U8, &[self.bytes()]).ok()?), largest_scale.into()))
    }

    /// Uses what [`Self::packed`] gave for weights of this `shape`, where it lies: contiguous, and aligned to 64 bytes.
    pub fn borrow_packed(shape: &[usize], bytes: View<'a, B>, tag: u32) -> Result<Self> {
        let (shape @ [_, _, columns], address) = (stacked(shape)?, bytes.raw.address);
        require!(OP, columns.is_multiple_of(BLOCK), "rows of {columns} weights are not a multiple of {BLOCK}");
        require!(OP, tag < u8::MAX.into(), "tag {tag} is not one that packed weights have");
        Check(OP).array("bytes", &bytes.raw, &[DType::U8], &[B::packed_bytes(shape)])?;
        Check(OP).rows("bytes", &bytes.raw, &[DType::U8])?;
        require!(OP, address.is_multiple_of(PACKED_ALIGNMENT), "bytes is not aligned to {PACKED_ALIGNMENT}");
        Ok(Self::new(shape, Format::Packed { address, largest_scale: tag as u8 }, None))
    }

    /// A copy in memory of its own, made without leaving the device. Borrowed weights must be contiguous.
    pub fn duplicate(&self, backend: &B) -> Result<Weights<'static, B>> {
        let mut format = self.matrix.format;
        let address = match &mut format {
            Format::Plain(raw) => {
                require!(OP, raw.is_contiguous(), "only contiguous weights can be duplicated");
                &mut raw.address
            }
            Format::Packed { address, .. } => address,
        };
        let (memory, copy) = backend.allocate_weights(self.bytes())?;
        // SAFETY: both ranges have `bytes` bytes, and the second is new.
        unsafe { backend.copy_bytes(std::mem::replace(address, copy), copy, self.bytes())? };
        backend.synchronize()?;
        Ok(Weights::new(self.shape(), format, Some(memory)))
    }

    /// `[experts, rows, columns]`. A single matrix is one expert.
    pub fn shape(&self) -> [usize; 3] {
        [self.matrix.experts, self.matrix.rows, self.matrix.columns]
    }

    /// The memory that the weights take.
    pub fn bytes(&self) -> usize {
        self.matrix.plain().map_or_else(|| B::packed_bytes(self.shape()), |raw| raw.bytes())
    }

    /// The weights as `[experts, rows, columns]`, unless they are packed. A tied embedding reads them this way.
    pub fn view(&self) -> Option<View<'_, B>> {
        self.matrix.plain().map(View::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, Cpu, ViewMut, Workspace, ops::Product};

    #[test]
    fn packed_bytes_work_from_the_callers_memory() -> Result<()> {
        let (cpu, shape, mut out) = (Cpu::with_threads(1)?, [3, 32], [0f32; 3]);
        let weights = Weights::from_mxfp4(&cpu, &shape, &[0x22; 48], &[127, 128, 130])?;
        let ((bytes, tag), size) = (weights.packed().unwrap(), weights.bytes());
        let mut own = Buffer::zeros(&cpu, DType::U8, &[size + 1])?;
        cpu.copy(bytes, own.view_mut().narrow(0, 0..size)?)?;
        drop(weights);

        let borrow = |range, tag| Weights::borrow_packed(&shape, own.view().narrow(0, range)?, tag);
        let (x, weights) = (View::from_slice(&[1f32; 32], &[1, 32])?, borrow(0..size, tag)?);
        let op = Product::dense(x, &weights, ViewMut::from_mut_slice(&mut out, &[1, 3])?);
        let mut workspace = Workspace::new(&cpu, &[op.need()])?;
        cpu.product(op, &mut workspace)?;
        assert_eq!(out.map(f32::round), [32.0, 64.0, 256.0]);
        for (range, tag, cause) in [(0..size - 1, tag, "shape"), (1..size + 1, tag, "aligned"), (0..size, 255, "tag")] {
            assert!(borrow(range, tag).err().unwrap().to_string().contains(cause));
        }
        Ok(())
    }
}
