//! Merging attention outputs.

use anyhow::ensure;
use tokwren::{Backend, DType, Result, ops};

use super::{Arrays, Call, Problem};
use crate::{
    array::Array,
    compare::{self, Sum, Tolerance},
};

pub struct Merge {
    inputs: Arrays,
    out: DType,
}

impl Merge {
    pub fn new(outputs: Array, lses: Array, out: DType) -> Self {
        Self { inputs: Arrays::from([("outputs", outputs), ("lses", lses)]), out }
    }
}

impl Problem for Merge {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn outputs(&self) -> Vec<Array> {
        let shape = &self.inputs["outputs"].shape;
        vec![Array::poisoned(self.out, &shape[1..]), Array::poisoned(DType::F32, &shape[1..3])]
    }

    fn run<B: Backend>(&self, Call { backend, inputs, mut outputs, .. }: Call<B>) -> Result<()> {
        backend.merge_attention(
            ops::MergeAttention::new(inputs.get("outputs"), inputs.get("lses"), outputs.take()).lse(outputs.take()),
        )
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let (values, lses, rows, dim) =
            (&self.inputs["outputs"], &self.inputs["lses"], outputs[1].len(), outputs[0].width());
        (0..rows).try_for_each(|row| {
            let parts = || (row..lses.len()).step_by(rows).filter(|&part| lses.get(part) != f64::NEG_INFINITY);
            let most = parts().map(|part| lses.get(part)).fold(f64::MIN, f64::max);
            let (actual, lse) =
                (outputs[1].get(row), most + parts().map(|part| (lses.get(part) - most).exp()).sum::<f64>().ln());
            ensure!(
                compare::near(actual, lse, 1e-5 * (1.0 + lse.abs())),
                "the LSE of row {row} is {actual}, expected {lse}"
            );
            let value = |i| Sum::of(parts().map(|part| (lses.get(part) - lse).exp() * values.get(part * dim + i)));
            compare::row(Tolerance::ORDINARY.of([self.out]), &outputs[0], row, &(0..dim).map(value).collect::<Vec<_>>())
        })
    }
}
