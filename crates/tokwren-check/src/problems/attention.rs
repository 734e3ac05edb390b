//! Attention.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, DType, Need, Result, ops};

use super::{Arrays, Call, Problem};
use crate::{
    array::Array,
    compare::{self, Sum, Tolerance},
};

/// The sizes and layout of an attention problem.
#[derive(Clone)]
pub struct Shape {
    pub dtype: DType,
    pub cache: DType,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    /// Slots in a page, or `None` for a contiguous cache.
    pub page: Option<usize>,
    pub key_packed: bool,
    /// The length and the queries of each sequence.
    pub sequences: Vec<(usize, usize)>,
}

impl Shape {
    /// bf16 in pages of 16, with one query a sequence.
    pub fn decode(q_heads: usize, kv_heads: usize, dim: usize, lengths: &[usize]) -> Self {
        let (dtype, sequences) = (DType::BF16, lengths.iter().map(|&length| (length, 1)).collect());
        Self { dtype, cache: dtype, q_heads, kv_heads, dim, page: Some(16), key_packed: false, sequences }
    }

    pub fn of(self, dtype: DType) -> Self {
        Self { dtype, cache: dtype, ..self }
    }
}

#[derive(Clone)]
pub struct Attention {
    pub inputs: Arrays,
    pub out: DType,
    pub lse: bool,
    pub scale: Option<f32>,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub max_queries: Option<usize>,
    pub batch_invariant: bool,
}

impl Attention {
    /// Standard normal queries and cache, in shuffled pages. Unused entries of the page table are rubbish.
    pub fn new(rng: &mut Rng, shape: &Shape) -> Self {
        let &Shape { dtype, cache, q_heads, kv_heads, dim, page, ref sequences, .. } = shape;
        let (lengths, queries): (Vec<_>, Vec<_>) =
            sequences.iter().map(|&(length, queries)| (length as i32, queries)).unzip();
        let longest = sequences.iter().map(|sequence| sequence.0).max().unwrap_or(0).max(1);
        let mut inputs = Arrays::from([("lengths", Array::ints(&lengths))]);
        let mut cache_shape = vec![sequences.len(), kv_heads, longest, dim];
        if let Some(page) = page {
            let mut ids: Vec<_> = (0..sequences.iter().map(|sequence| sequence.0.div_ceil(page)).sum()).collect();
            rng.shuffle(&mut ids);
            (cache_shape[0], cache_shape[2]) = (ids.len().max(1), page);
            let width = longest.div_ceil(page);
            let entry = |index: usize| match index % width * page < sequences[index / width].0 {
                true => ids.pop().unwrap_or(0) as f64,
                false => [-1.0, i32::MAX.into()][index % 2],
            };
            inputs.insert("page_table", Array::from_fn(DType::I32, &[sequences.len(), width], entry));
        }
        let mut offsets = vec![0];
        queries.iter().for_each(|&count| offsets.push(offsets[offsets.len() - 1] + count as i32));
        if queries.iter().any(|&count| count != queries[0] || count == 0) {
            inputs.insert("query_offsets", Array::ints(&offsets));
        }
        inputs.insert("q", Array::normal(rng, dtype, &[queries.iter().sum(), q_heads, dim], 1.0));
        inputs.insert("v", Array::normal(rng, cache, &cache_shape, 1.0));
        if shape.key_packed {
            let x = 16 / dtype.size();
            cache_shape = vec![cache_shape[0], kv_heads, dim / x, cache_shape[2], x];
        }
        inputs.insert("k", Array::normal(rng, cache, &cache_shape, 1.0));
        let max_queries = queries.into_iter().max();
        Self {
            inputs,
            out: dtype,
            lse: false,
            scale: None,
            window: None,
            soft_cap: None,
            max_queries,
            batch_invariant: false,
        }
    }

    pub fn with(mut self, name: &'static str, array: Array) -> Self {
        self.inputs.insert(name, array);
        self
    }

    pub fn tokens(&self) -> usize {
        self.inputs["q"].shape[0]
    }

    fn sequences(&self) -> usize {
        self.inputs.get("page_table").unwrap_or(&self.inputs["v"]).shape[0]
    }

    fn capacity(&self) -> usize {
        self.inputs["v"].shape[2] * self.inputs.get("page_table").map_or(1, Array::width)
    }

    fn int(&self, name: &str, index: usize) -> Option<i64> {
        self.inputs.get(name).map(|array| array.int(index))
    }

    fn length(&self, sequence: usize) -> i64 {
        self.int("lengths", sequence).map_or(self.capacity() as i64, |length| length.max(0))
    }

    fn tokens_of(&self, sequence: usize) -> std::ops::Range<usize> {
        let offset =
            |index| self.int("query_offsets", index).map_or(index * self.tokens() / self.sequences(), |at| at as usize);
        offset(sequence)..offset(sequence + 1)
    }

    pub fn position(&self, sequence: usize, token: usize) -> i64 {
        self.int("query_positions", token)
            .unwrap_or(self.length(sequence) - (self.tokens_of(sequence).end - token) as i64)
    }

    fn visible(&self, sequence: usize, token: usize) -> std::ops::Range<i64> {
        let (position, start) = (self.position(sequence, token), self.int("starts", sequence).unwrap_or(0).max(0));
        start.max(self.window.map_or(0, |window| position - window as i64 + 1))..self.length(sequence).min(position + 1)
    }

    /// From the first key that any of a sequence's queries sees to just past the last.
    fn reach(&self, sequence: usize) -> std::ops::Range<usize> {
        let seen =
            || self.tokens_of(sequence).map(|token| self.visible(sequence, token)).filter(|keys| !keys.is_empty());
        seen().map(|keys| keys.start).min().unwrap_or(0) as usize
            ..seen().map(|keys| keys.end).max().unwrap_or(0) as usize
    }

    /// The page and slot of a key, if its page is in range.
    fn locate(&self, sequence: usize, key: usize) -> Option<(usize, usize)> {
        let (pages, slots) = (self.inputs["v"].shape[0], self.inputs["v"].shape[2]);
        let Some(table) = self.inputs.get("page_table") else { return Some((sequence, key)) };
        let page = table.int(sequence * table.width() + key / slots) as usize;
        (page < pages).then_some((page, key % slots))
    }

    /// The flat index of a dimension in one half of the cache.
    pub fn index_in(cache: &Array, (page, slot): (usize, usize), head: usize, dimension: usize) -> usize {
        let (chunk, slots) = (cache.width(), cache.shape[cache.shape.len() - 2]);
        let chunks = if cache.shape.len() == 5 { cache.shape[2] } else { 1 };
        (((page * cache.shape[1] + head) * chunks + dimension / chunk) * slots + slot) * chunk + dimension % chunk
    }

    /// Gives the keys within reach `value(key, dimension, what was there)` in half `name` of the cache. Every other
    /// slot becomes NaN.
    pub fn fill(self, name: &'static str, value: impl Fn(usize, usize, f64) -> f64) -> Self {
        let (cache, dim) = (&self.inputs[name], self.inputs["v"].width());
        let mut values = vec![f64::NAN; cache.len()];
        for sequence in 0..self.sequences() {
            for (key, place) in self.reach(sequence).filter_map(|key| Some((key, self.locate(sequence, key)?))) {
                for (head, dimension) in (0..cache.shape[1] * dim).map(|index| (index / dim, index % dim)) {
                    let index = Self::index_in(cache, place, head, dimension);
                    values[index] = value(key, dimension, cache.get(index));
                }
            }
        }
        let filled = Array::new(cache.dtype, &cache.shape, values);
        self.with(name, filled)
    }

    /// Makes NaN of every slot that is out of reach.
    pub fn poisoned(self) -> Self {
        self.fill("k", |_, _, value| value).fill("v", |_, _, value| value)
    }

    /// One row of the output, and its log-sum-exp.
    pub fn reference(&self, token: usize, head: usize) -> (Vec<Sum>, f64) {
        let (q, k, v) = (&self.inputs["q"], &self.inputs["k"], &self.inputs["v"]);
        let (dim, kv_head, query) = (q.width(), head / (q.shape[1] / v.shape[1]), q.row(token * q.shape[1] + head));
        let optional =
            |name, index, absent| self.inputs.get(name).map_or(absent, |array: &Array| array.get(index % array.len()));
        let scale = self.scale.map_or((dim as f64).sqrt().recip(), f64::from) * optional("k_scale", kv_head, 1.0);

        let mut logits = Vec::new();
        if let Some(sequence) = (0..self.sequences()).find(|&sequence| self.tokens_of(sequence).contains(&token)) {
            if self.length(sequence) > self.capacity() as i64
                || self.reach(sequence).any(|key| self.locate(sequence, key).is_none())
            {
                return (vec![Sum::exact(f64::NAN); dim], f64::NAN);
            }
            let (position, slope) = (self.position(sequence, token), optional("alibi_slopes", head, 0.0));
            for (key, place) in
                self.visible(sequence, token).filter_map(|key| Some((key, self.locate(sequence, key as usize)?)))
            {
                let score =
                    scale * (0..dim).map(|i| query[i] * k.get(Self::index_in(k, place, kv_head, i))).sum::<f64>();
                let capped = self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
                logits.push((capped + slope * (key - position) as f64, Self::index_in(v, place, kv_head, 0)));
            }
        }
        let sink = optional("sinks", head, f64::NEG_INFINITY);
        let most = logits.iter().fold(sink.max(f64::MIN), |most, logit| most.max(logit.0));
        let total = logits.iter().map(|logit| (logit.0 - most).exp()).sum::<f64>() + (sink - most).exp();
        let weights: Vec<_> = logits.iter().map(|&(logit, index)| ((logit - most).exp() / total, index)).collect();
        let value = |i| {
            Sum::of(weights.iter().map(|&(weight, index)| weight * v.get(index + i)))
                .times(optional("v_scale", kv_head, 1.0))
        };
        ((0..dim).map(value).collect(), most + total.ln())
    }

    pub fn tolerance(&self) -> f64 {
        Tolerance::ORDINARY.of([self.inputs["q"].dtype, self.out])
    }
}

impl Problem for Attention {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn outputs(&self) -> Vec<Array> {
        let shape = &self.inputs["q"].shape;
        [Array::poisoned(self.out, shape)]
            .into_iter()
            .chain(self.lse.then(|| Array::poisoned(DType::F32, &shape[..2])))
            .collect()
    }

    fn need(&self) -> Option<Need> {
        let shape = &self.inputs["q"].shape;
        Some(Need::Attention { tokens: shape[0], q_heads: shape[1], head_dim: shape[2] })
    }

    fn run<B: Backend>(&self, Call { backend, inputs, mut outputs, workspace, .. }: Call<B>) -> Result<()> {
        let op = ops::Attention::new(inputs.get("q"), inputs.get("k"), inputs.get("v"), outputs.take())
            .lse(outputs.optional())
            .lengths(inputs.optional("lengths"))
            .page_table(inputs.optional("page_table"))
            .query_offsets(inputs.optional("query_offsets"))
            .query_positions(inputs.optional("query_positions"))
            .starts(inputs.optional("starts"))
            .sinks(inputs.optional("sinks"))
            .alibi_slopes(inputs.optional("alibi_slopes"))
            .k_scale(inputs.optional("k_scale"))
            .v_scale(inputs.optional("v_scale"))
            .scale(self.scale)
            .window(self.window)
            .soft_cap(self.soft_cap)
            .max_queries(self.max_queries);
        backend.attention(if self.batch_invariant { op.batch_invariant() } else { op }, workspace)
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        let (heads, dim) = (outputs[0].shape[1], outputs[0].shape[2]);
        compare::sampled(self.tokens() * heads, 4 * self.capacity() * dim, |row| {
            let (values, lse) = self.reference(row / heads, row % heads);
            let actual = outputs.get(1).map_or(lse, |lses| lses.get(row));
            ensure!(
                compare::near(actual, lse, 1e-4 * (1.0 + lse.abs())),
                "the LSE of row {row} is {actual}, expected {lse}"
            );
            compare::row(self.tolerance(), &outputs[0], row, &values)
        })
    }
}
