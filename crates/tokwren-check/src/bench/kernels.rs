//! The benchmark families of single ops: a case's fields, its problem, and the bytes that it must move.

use std::time::Instant;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Deserialize;
use serde_json::{Value, from_value};
use tokwren::{Backend, DType, ops::limits};

use super::{
    Measured,
    timing::{measure, median},
};
use crate::{
    array::{Array, normal},
    matrix::Matrix,
    placed::Layout,
    problems::{
        Arrays, Problem,
        attention::{self, Attention},
        moe::{self, Moe},
        product::Product,
        sample::{Sample, Settings},
        softmax::Softmax,
        top_k::TopK,
    },
};

const LOGIT_SPREAD: f64 = 3.0;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Type {
    Float32,
    Float16,
    #[default]
    Bfloat16,
    E4m3,
    E5m2,
}

impl Type {
    fn dtype(self) -> DType {
        [DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2][self as usize]
    }
}

/// Refuses sizes that are zero, or that would take minutes to set up, before anything is allocated.
pub(super) fn plausible(sizes: &[usize]) -> Result<()> {
    const MOST: usize = 1 << 34;
    let product = sizes.iter().fold(1usize, |product, &size| product.saturating_mul(size));
    ensure!((1..=MOST).contains(&product), "the sizes {sizes:?} must be positive, with a product of at most {MOST}");
    Ok(())
}

fn plain<B: Backend>(backend: &B, problem: &impl Problem, bytes: usize) -> Result<Measured> {
    measure(backend, problem, bytes, |_| Layout::RowMajor, |_| Arrays::new())
}

pub(super) fn attention<B: Backend>(backend: &B, fields: Value) -> Result<Measured> {
    #[derive(Clone, Copy, Default, Deserialize, PartialEq)]
    #[serde(rename_all = "kebab-case")]
    enum Cache {
        #[default]
        HeadMajor,
        TokenMajor,
        KeyPacked,
        Contiguous,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Case {
        batch: usize,
        context: usize,
        q_heads: usize,
        kv_heads: usize,
        head_dim: usize,
        ragged: bool,
        queries: Option<usize>,
        prompt: Option<usize>,
        layout: Cache,
        dtype: Type,
        kv_dtype: Option<Type>,
        window: Option<usize>,
        soft_cap: Option<f32>,
        sinks: bool,
        alibi: bool,
        batch_invariant: bool,
    }
    let (case, rng): (Case, _) = (from_value(fields)?, &mut Rng::with_seed(0));
    let Case { batch, context, q_heads, kv_heads, head_dim: dim, window, soft_cap, batch_invariant, .. } = case;
    let (queries, prompt) = (case.queries.unwrap_or(1), case.prompt.unwrap_or(0));
    ensure!(batch < limits::SEQUENCES, "batch is {batch}, and the limit is {}", limits::SEQUENCES);
    plausible(&[batch.max(prompt.min(1)), context.max(prompt), kv_heads, dim])?;
    plausible(&[batch.saturating_mul(queries).saturating_add(prompt), q_heads, dim])?;
    let decoding = (0..batch).map(|index| (if case.ragged { context / (index + 1) } else { context }, queries));
    let shape = attention::Shape {
        dtype: case.dtype.dtype(),
        cache: case.kv_dtype.unwrap_or(case.dtype).dtype(),
        page: (case.layout != Cache::Contiguous).then_some(16),
        key_packed: case.layout == Cache::KeyPacked,
        sequences: decoding.chain(case.prompt.map(|tokens| (tokens, tokens))).collect(),
        ..attention::Shape::decode(q_heads, kv_heads, dim, &[])
    };
    let mut problem = Attention { window, soft_cap, batch_invariant, ..Attention::new(rng, &shape) };
    problem.inputs.extend(case.sinks.then(|| ("sinks", Array::normal(rng, DType::BF16, &[q_heads], 1.0))));
    problem.inputs.extend(
        case.alibi.then(|| ("alibi_slopes", Array::from_fn(DType::F32, &[q_heads], |head| 0.01 / (head + 1) as f64))),
    );

    let keys = shape
        .sequences
        .iter()
        .map(|&(length, queries)| window.map_or(length, |window| length.min(window.saturating_add(queries) - 1)));
    let bytes = 2
        * dim
        * (keys.sum::<usize>() * kv_heads * shape.cache.size() + problem.tokens() * q_heads * shape.dtype.size());
    let layout = |name: &str| {
        if case.layout == Cache::TokenMajor && matches!(name, "k" | "v") { Layout::Swapped } else { Layout::RowMajor }
    };
    measure(backend, &problem, bytes, layout, |_| Arrays::new())
}

pub(super) fn moe<B: Backend>(backend: &B, fields: Value) -> Result<Measured> {
    let (skewed, rng) = (fields["skewed"] == true, &mut Rng::with_seed(0));
    let shape @ moe::Shape { tokens, experts, top_k, hidden, intermediate } = from_value(fields)?;
    plausible(&[experts, hidden, intermediate, 2])?;
    plausible(&[tokens, top_k, hidden.max(intermediate).max(experts)])?;
    ensure!(
        hidden.is_multiple_of(32) && intermediate.is_multiple_of(32),
        "hidden and intermediate must be multiples of 32"
    );
    let routing = |rng: &mut Rng| match skewed {
        false => Arrays::from([("logits", Array::normal(rng, DType::F32, &[tokens, experts], 1.0))]),
        // No top-k can put half of all slots on one expert, so the ids are given.
        true => Arrays::from([
            ("ids", Array::from_fn(DType::I32, &[tokens, top_k], |slot| (slot % 2 * rng.usize(..experts)) as f64)),
            ("weights", Array::from_fn(DType::F32, &[tokens, top_k], |_| rng.f64())),
        ]),
    };
    let mut problem = Moe::new(rng, shape, DType::BF16, None);
    problem.inputs.extend(routing(rng));
    let missed = match skewed {
        false => (experts as f64) * (1.0 - top_k as f64 / experts as f64).powi(tokens as i32),
        true => (experts - 1) as f64 * (1.0 - 1.0 / experts as f64).powi((tokens * top_k / 2) as i32),
    };
    let bytes = (experts as f64 - missed) * (3 * hidden * intermediate * 17 / 32) as f64;
    measure(backend, &problem, bytes as usize, |_| Layout::RowMajor, routing)
}

pub(super) fn dense<B: Backend>(backend: &B, fields: Value) -> Result<Measured> {
    #[derive(Deserialize)]
    struct Case {
        tokens: usize,
        rows: usize,
        columns: usize,
    }
    let (Case { tokens, rows, columns }, rng) = (from_value(fields)?, &mut Rng::with_seed(0));
    [[rows, columns], [tokens, rows], [tokens, columns]].iter().try_for_each(|sizes| plausible(sizes))?;
    let problem = Product::new(
        Array::normal(rng, DType::BF16, &[tokens, columns], 1.0),
        Matrix::random(rng, Some(DType::BF16), [1, rows, columns]),
    );
    plain(backend, &problem, 2 * (rows * columns + tokens * (rows + columns)))
}

/// Packing MXFP4 weights for the back end, and bringing them there.
pub(super) fn pack<B: Backend>(backend: &B, fields: Value) -> Result<Measured> {
    #[derive(Deserialize)]
    struct Case {
        shape: [usize; 3],
    }
    let Case { shape } = from_value(fields)?;
    plausible(&shape)?;
    let matrix = Matrix::random(&mut Rng::with_seed(0), None, shape);
    let time = |_| {
        let started = Instant::now();
        matrix.upload(backend).map(|_weights| started.elapsed().as_secs_f64() * 1e6)
    };
    let us = median((0..5).map(time).collect::<Result<_, _>>()?);
    Ok(Measured { us, bytes: shape.iter().product::<usize>() * 17 / 32, ..Measured::default() })
}

pub(super) fn softmax<B: Backend>(backend: &B, fields: Value) -> Result<Measured> {
    #[derive(Deserialize)]
    struct Case {
        dtype: Type,
        shape: [usize; 3],
    }
    let Case { dtype, shape } = from_value(fields)?;
    plausible(&shape)?;
    let x = Array::normal(&mut Rng::with_seed(0), dtype.dtype(), &shape, LOGIT_SPREAD);
    let bytes = 2 * x.len() * x.dtype.size();
    plain(backend, &Softmax::new(x, 1), bytes)
}

/// The fields that describe rows of logits.
#[derive(Deserialize)]
struct Logits {
    dtype: Type,
    rows: usize,
    columns: usize,
    order: Option<Order>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Ascending,
    Descending,
    Equal,
}

impl Logits {
    fn make(&self, rng: &mut Rng) -> Result<Array> {
        let (dtype, shape) = (self.dtype.dtype(), [self.rows, self.columns]);
        plausible(&shape)?;
        let Some(order) = self.order else { return Ok(Array::normal(rng, dtype, &shape, LOGIT_SPREAD)) };
        let mut row: Vec<_> = (0..self.columns).map(|_| LOGIT_SPREAD * normal(rng)).collect();
        match order {
            Order::Ascending => row.sort_by(f64::total_cmp),
            Order::Descending => row.sort_by(|a, b| b.total_cmp(a)),
            Order::Equal => row.truncate(1),
        }
        Ok(Array::new(dtype, &shape, row))
    }
}

pub(super) fn top_k<B: Backend>(backend: &B, fields: Value) -> Result<Measured> {
    #[derive(Deserialize)]
    struct Case {
        #[serde(flatten)]
        logits: Logits,
        k: usize,
    }
    let Case { logits, k } = from_value(fields)?;
    plausible(&[logits.rows, k])?;
    let bytes = logits.rows * (logits.columns.saturating_mul(logits.dtype.dtype().size()) + 8 * k);
    plain(backend, &TopK::new(logits.make(&mut Rng::with_seed(0))?, k), bytes)
}

pub(super) fn sample<B: Backend>(backend: &B, fields: Value) -> Result<Measured> {
    let (logits, settings, rng): (Logits, Settings, _) =
        (from_value(fields.clone())?, from_value(fields)?, &mut Rng::with_seed(0));
    let array = logits.make(rng)?;
    let bytes = array.len() * array.dtype.size();
    // How long top-p takes depends on the draw.
    let seeds =
        |rng: &mut Rng| Arrays::from([("seeds", Array::from_fn(DType::U64, &[logits.rows], |_| rng.u32(..).into()))]);
    measure(backend, &Sample::new(rng, array, vec![settings]), bytes, |_| Layout::RowMajor, seeds)
}
