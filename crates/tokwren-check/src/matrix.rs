//! Weights on the host, with an MXFP4 decoder of their own.

use fastrand::Rng;
use rayon::prelude::*;
use tokwren::{Backend, DType, Result, Weights};

use crate::array::Array;

/// `[experts, rows, columns]`.
pub enum Matrix {
    Plain(Array),
    Mxfp4 { shape: [usize; 3], blocks: Vec<u8>, scales: Vec<u8> },
}

impl Matrix {
    /// Random weights, of `dtype` or else MXFP4, whose products are about as large as their inputs.
    pub fn random(rng: &mut Rng, dtype: Option<DType>, shape: [usize; 3]) -> Self {
        let spread = (shape[2] as f64).sqrt().recip();
        if let Some(dtype) = dtype {
            return Self::Plain(Array::normal(rng, dtype, &shape, spread));
        }
        let (count, least_scale) = (shape.iter().product::<usize>(), (123.0 + spread.log2()) as u8);
        let mut random = |len, map: &(dyn Fn(u8) -> u8 + Sync)| {
            let (mut bytes, seed) = (vec![0; len], rng.u64(..));
            bytes.par_chunks_mut(1 << 20).enumerate().for_each(|(chunk, bytes)| {
                Rng::with_seed(seed ^ chunk as u64).fill(bytes);
                bytes.iter_mut().for_each(|byte| *byte = map(*byte));
            });
            bytes
        };
        Self::Mxfp4 {
            shape,
            blocks: random(count / 2, &|byte| byte),
            scales: random(count / 32, &|byte| least_scale + byte % 5),
        }
    }

    pub fn shape(&self) -> [usize; 3] {
        match self {
            Self::Plain(array) => [0, 1, 2].map(|axis| array.shape[axis]),
            Self::Mxfp4 { shape, .. } => *shape,
        }
    }

    pub fn row(&self, expert: usize, row: usize) -> Vec<f64> {
        const MAGNITUDES: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        let [_, rows, columns] = self.shape();
        match self {
            Self::Plain(array) => array.row(expert * rows + row),
            Self::Mxfp4 { blocks, scales, .. } => {
                let weight = |index: usize| {
                    let code = usize::from(blocks[index / 2] >> (index % 2 * 4) & 15);
                    let scale = f64::from_bits((u64::from(scales[index / 32]) + 1023 - 127) << 52);
                    MAGNITUDES[code % 8] * if code < 8 { scale } else { -scale }
                };
                ((expert * rows + row) * columns..).take(columns).map(weight).collect()
            }
        }
    }

    pub fn upload<B: Backend>(&self, backend: &B) -> Result<Weights<'static, B>> {
        match self {
            Self::Plain(array) => {
                let len = array.len() * array.dtype.size();
                let mut bytes = array.bytes.repeat(len.div_ceil(array.bytes.len().max(1)));
                bytes.truncate(len);
                Weights::from_bytes(backend, array.dtype, &array.shape, bytes)
            }
            Self::Mxfp4 { shape, blocks, scales } => Weights::from_mxfp4(backend, shape, blocks, scales),
        }
    }
}
