//! A dense product that goes on into a cache.

use anyhow::ensure;
use tokwren::{Backend, DType, Need, Result, ops};

use super::{
    Arrays, Call, Problem,
    attention::Attention,
    cache::{rotated, rotation},
    product::{Product, reference},
    rows::normed,
};
use crate::{
    array::Array,
    compare::{self, Sum, Tolerance},
    matrix::Matrix,
};

pub struct Projection {
    /// Its inputs also have the slots, and any rotation.
    pub product: Product,
    /// What K and V hold beforehand.
    pub cache: [Array; 2],
    pub interleaved: bool,
}

impl Problem for Projection {
    fn inputs(&self) -> &Arrays {
        self.product.inputs()
    }

    fn matrices(&self) -> &[Matrix] {
        self.product.matrices()
    }

    fn outputs(&self) -> Vec<Array> {
        [self.product.outputs(), self.cache.to_vec()].concat()
    }

    fn need(&self) -> Option<Need> {
        self.product.need()
    }

    fn run<B: Backend>(&self, Call { backend, inputs, weights, mut outputs, workspace }: Call<B>) -> Result<()> {
        let op = self.product.with_options(ops::Product::dense(inputs.get("x"), &weights[0], outputs.take()), inputs);
        let rotation = rotation(inputs, self.interleaved);
        backend.product(op.write_cache(outputs.take(), outputs.take(), inputs.get("slots"), rotation), workspace)
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let (Product { inputs, weights: [weights], round_to, scale, .. }, out) = (&self.product, &outputs[0]);
        let [pages, kv_heads, slots, dim] = [0, 1, 2, 3].map(|axis| self.cache[1].shape[axis]);
        let (x, q_heads) = (&inputs["x"], out.width() / dim - 2 * kv_heads);
        let tolerance = if let Matrix::Plain(_) = weights { Tolerance::ORDINARY } else { Tolerance::EXPERTS };
        let t = tolerance.of([x.dtype, *round_to, out.dtype]);
        let mut written = self.cache.each_ref().map(|half| vec![false; half.len()]);
        for token in 0..x.shape[0] {
            let sums = reference(weights, 0, &normed(inputs, x.row(token)), inputs.get("bias"), None);
            let slot = inputs["slots"].int(token) as usize;
            for (head, sums) in sums.chunks(dim).enumerate().filter(|&(head, _)| head < q_heads || slot < pages * slots)
            {
                let mut sums: Vec<Sum> = sums.iter().map(|sum| sum.times((*scale).into())).collect();
                if head < q_heads + kv_heads {
                    sums = rotated(inputs, self.interleaved, token, &sums);
                }
                let (actual, t): (Vec<_>, _) = if let Some(index) = head.checked_sub(q_heads) {
                    let (half, place) = (index / kv_heads, (slot / slots, slot % slots));
                    let cache = &outputs[1 + half];
                    let indices = (0..dim).map(|i| Attention::index_in(cache, place, index % kv_heads, i));
                    let values = indices.inspect(|&i| written[half][i] = true).map(|i| cache.get(i)).collect();
                    // Eight bits are within a sixteenth.
                    (values, if cache.dtype.size() == 1 { t + 0.0625 } else { t.max(tolerance.of([cache.dtype])) })
                } else {
                    (out.row(token)[head * dim..][..dim].to_vec(), t)
                };
                compare::row(t, &Array::new(DType::F32, &[1, dim], actual), 0, &sums)
                    .map_err(|error| error.context(format!("head {head} of token {token}")))?;
            }
        }
        for ((before, after), written) in self.cache.iter().zip(&outputs[1..]).zip(written) {
            let kept = |index| written[index] || before.stored(index) == after.stored(index);
            ensure!((0..before.len()).all(kept), "the cache changed outside the tokens' slots");
        }
        Ok(())
    }
}
