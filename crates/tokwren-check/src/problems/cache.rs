//! Cache writes and rotation.

use anyhow::ensure;
use tokwren::{Backend, DType, Result, ops};

use super::{Arrays, Call, Problem, attention::Attention};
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

impl WriteCache {
    fn rotated(&self, token: usize, head: Vec<f64>) -> Vec<Sum> {
        let mut result: Vec<_> = head.iter().copied().map(Sum::exact).collect();
        let Some(positions) = self.inputs.get("positions") else { return result };
        let (position, pairs) = (positions.int(token) as usize, self.inputs["cos"].width());
        for pair in 0..pairs {
            let tables = [&self.inputs["cos"], &self.inputs["sin"]];
            let [cos, sin] = tables
                .map(|table| if position < table.shape[0] { table.get(position * pairs + pair) } else { f64::NAN });
            let (i, j) = if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            (result[i], result[j]) =
                (Sum::of([head[i] * cos, -head[j] * sin]), Sum::of([head[j] * cos, head[i] * sin]));
        }
        result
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
        let rotation = inputs
            .optional("positions")
            .map(|positions| ops::Rotation::new(inputs.get("cos"), inputs.get("sin"), positions));
        let rotation = rotation.map(|rotation| if self.interleaved { rotation.interleaved() } else { rotation });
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
