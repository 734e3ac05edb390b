//! Tensors on the host, and the rearrangements that loading needs.

use std::{ops::Range, sync::Arc};

use rayon::prelude::*;
use tokwren::DType;

use crate::{Result, error::require};

/// Where a model's tensors come from, by transformers' names.
pub(crate) trait Source {
    fn has(&self, name: &str) -> bool;

    /// A tensor that must have this shape.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor>;
}

/// Row-major values, in a mapped file or in memory of their own.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Tensor {
    fn as_ref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl Tensor {
    pub fn within(
        owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
        range: Range<usize>,
        dtype: DType,
        shape: &[usize],
    ) -> Self {
        Self { dtype, shape: shape.to_vec(), owner, range }
    }

    pub fn new(bytes: Vec<u8>, dtype: DType, shape: &[usize]) -> Self {
        let range = 0..bytes.len();
        Self::within(Arc::new(bytes), range, dtype, shape)
    }

    /// Joins tensors along their first axis.
    pub fn stack(parts: &[Self]) -> Result<Self> {
        let (dtype, mut shape) = (parts[0].dtype, parts[0].shape.clone());
        require!(
            Checkpoint,
            parts.iter().all(|part| part.dtype == dtype),
            "projections that are used together differ in dtype"
        );
        shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        Ok(Self::new(parts.iter().map(Self::as_ref).collect::<Vec<_>>().concat(), dtype, &shape))
    }

    /// Within each run of `rows` along an axis, puts the first half and the second in pairs: gates with their ups, or
    /// the dimensions of a head that rotate together.
    pub fn pair_halves(&self, axis: usize, rows: usize) -> Self {
        let row_bytes = self.shape[axis + 1..].iter().product::<usize>() * self.dtype.size();
        let (from, mut bytes) = (self.as_ref(), vec![0; self.range.len()]);
        bytes.par_chunks_mut(row_bytes).enumerate().with_min_len(256).for_each(|(index, row)| {
            let source = index / rows * rows + index % 2 * (rows / 2) + index % rows / 2;
            row.copy_from_slice(&from[source * row_bytes..][..row_bytes]);
        });
        Self::new(bytes, self.dtype, &self.shape)
    }

    /// Swaps the last two of three axes.
    pub fn transposed(&self) -> Self {
        // Columns that move together, so that whole cache lines are read.
        const BAND: usize = 32;
        let (size, rows, columns) = (self.dtype.size(), self.shape[1], self.shape[2]);
        let (matrix_bytes, mut bytes) = (rows * columns * size, vec![0; self.range.len()]);
        bytes.par_chunks_mut(matrix_bytes).zip(self.as_ref().par_chunks(matrix_bytes)).for_each(|(to, from)| {
            for (band, to) in to.chunks_mut(BAND * rows * size).enumerate() {
                for (row, from) in from.chunks(columns * size).enumerate() {
                    for (to, value) in to.chunks_mut(rows * size).zip(from[band * BAND * size..].chunks(size)) {
                        to[row * size..][..size].copy_from_slice(value);
                    }
                }
            }
        });
        Self::new(bytes, self.dtype, &[self.shape[0], columns, rows])
    }
}
