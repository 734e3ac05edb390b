//! Cache writes and rotation.

use anyhow::ensure;
use tokwren::{Backend, DType, Result, ops};

use super::{Arrays, Call, Inputs, Problem, attention::Attention};
use crate::{
    array::{Array, rounded},
    compare::{self, Sum, Tolerance},
};

/// A cache write, a rotation of queries, or both.
pub struct WriteCache {
    pub inputs: Arrays,
    /// What K and V hold beforehand.
    pub cache: Option<[Array; 2]>,
    pub queries: Option<Array>,
    pub interleaved: bool,
}

/// The rotation that the inputs describe, if any.
pub fn rotation<B: Backend>(inputs: &Inputs<B>, interleaved: bool) -> Option<ops::Rotation<'_, B>> {
    let rotation =
        inputs.optional("positions").map(|at| ops::Rotation::new(inputs.get("cos"), inputs.get("sin"), at))?;
    Some(if interleaved { rotation.interleaved() } else { rotation })
}

/// One head of a token, after that rotation. Each of its values is a term of the result.
pub fn rotated(inputs: &Arrays, interleaved: bool, token: usize, head: &[Sum]) -> Vec<Sum> {
    let mut result = head.to_vec();
    let Some(positions) = inputs.get("positions") else { return result };
    let (position, pairs) = (positions.int(token) as usize, inputs["cos"].width());
    for pair in 0..pairs {
        let [cos, sin] = [&inputs["cos"], &inputs["sin"]]
            .map(|table| if position < table.shape[0] { table.get(position * pairs + pair) } else { f64::NAN });
        let (i, j) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
        let [a, b] = [head[i], head[j]].map(|x| Sum { terms: x.terms.hypot(x.value), ..x });
        (result[i], result[j]) = (a.times(cos).plus(b.times(-sin)), b.times(cos).plus(a.times(sin)));
    }
    result
}

impl WriteCache {
    fn rotated(&self, token: usize, head: Vec<f64>) -> Vec<Sum> {
        rotated(&self.inputs, self.interleaved, token, &head.into_iter().map(Sum::exact).collect::<Vec<_>>())
    }

    fn verify_half(&self, [new, scale]: [&str; 2], before: &Array, after: &Array) -> anyhow::Result<()> {
        let (values, slots) = (&self.inputs[new], before.shape[before.shape.len() - 2]);
        // Each element must lie between these two, both rounded.
        let mut bounds: Vec<_> = (0..before.len()).map(|index| [before.get(index); 2]).collect();
        for row in 0..values.len() / values.width() {
            let (token, head) = (row / values.shape[1], row % values.shape[1]);
            let slot = self.inputs["slots"].int(token) as usize;
            let scale = self.inputs.get(scale).map_or(1.0, |scale| scale.get(head % scale.len()));
            let stored = if new == "k_new" {
                self.rotated(token, values.row(row))
            } else {
                values.row(row).into_iter().map(Sum::exact).collect()
            };
            for (dimension, sum) in stored.into_iter().enumerate().filter(|_| slot < before.shape[0] * slots) {
                let slack = if scale == 1.0 && sum.terms == 0.0 { 0.0 } else { 1e-6 * (sum.value.abs() + sum.terms) };
                let index = Attention::index_in(before, (slot / slots, slot % slots), head, dimension);
                bounds[index] = [-slack, slack].map(|slack| rounded(before.dtype, (sum.value + slack) / scale));
            }
        }
        bounds.into_iter().enumerate().try_for_each(|(index, [low, high])| {
            let actual = after.get(index);
            let within = (low..=high).contains(&actual) || (low.is_nan() && actual.is_nan());
            ensure!(within, "element {index} of the cache for {new} is {actual}, expected {low} to {high}");
            Ok(())
        })
    }
}

impl Problem for WriteCache {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn outputs(&self) -> Vec<Array> {
        self.cache.iter().flatten().chain(&self.queries).cloned().collect()
    }

    fn run<B: Backend>(&self, Call { backend, inputs, mut outputs, .. }: Call<B>) -> Result<()> {
        let rotation = rotation(inputs, self.interleaved);
        if self.cache.is_none() {
            return rotation.map_or(Ok(()), |rotation| backend.rotate(outputs.take(), rotation));
        }
        let op = ops::WriteCache::new(
            inputs.get("k_new"),
            inputs.get("v_new"),
            outputs.take(),
            outputs.take(),
            inputs.get("slots"),
        )
        .k_scale(inputs.optional("k_scale"))
        .v_scale(inputs.optional("v_scale"));
        backend.write_cache(match rotation {
            Some(rotation) => op.rotate(rotation, outputs.optional()),
            None => op,
        })
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        if let Some([k, v]) = &self.cache {
            self.verify_half(["k_new", "k_scale"], k, &outputs[0])?;
            self.verify_half(["v_new", "v_scale"], v, &outputs[1])?;
        }
        let (Some(queries), Some(out)) = (&self.queries, outputs.last()) else { return Ok(()) };
        let t = Tolerance::ORDINARY.of([queries.dtype, DType::F32]);
        (0..queries.len() / queries.width())
            .try_for_each(|row| compare::row(t, out, row, &self.rotated(row / queries.shape[1], queries.row(row))))
    }
}
