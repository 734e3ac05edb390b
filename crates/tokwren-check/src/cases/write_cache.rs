//! Cache writes and rotation.

use anyhow::Result;
use fastrand::Rng;
use tokwren::{Backend, Buffer, DType, ops};

use crate::{
    device::{
        layout::Layout,
        operands::{Inputs, Outputs, row_major},
        placed::Placed,
    },
    host::{
        array::{Array, Arrays},
        random::{one_in, pick, pick_float},
    },
    problems::{
        Problem,
        attention::{Attention, PAGE, Shape},
        cache::{Cache, CacheShape},
        rotation::Rotate,
        solve::workspace_for,
        write_cache::{Halves, WriteCache},
    },
    suite::Suite,
};

/// Tables for all of a head or half of it, and positions of which a few lie outside them.
fn rotation_inputs(rng: &mut Rng, tokens: usize, dim: usize) -> Arrays {
    const POSITIONS: usize = 50;
    const FREQUENCY_RATIO: f64 = 0.8;
    let pairs = pick(rng, &[dim / 2, dim / 2, dim / 4]);
    let angle = |index: usize| {
        let position = index / pairs;
        let pair = index % pairs;
        position as f64 * FREQUENCY_RATIO.powi(pair as i32)
    };
    Arrays::from([
        ("cos", Array::from_fn(DType::F32, &[POSITIONS, pairs], |index| angle(index).cos())),
        ("sin", Array::from_fn(DType::F32, &[POSITIONS, pairs], |index| angle(index).sin())),
        ("positions", Array::from_fn(DType::I32, &[tokens], |_| rng.i32(-1..POSITIONS as i32 + 2).into())),
    ])
}

fn random_rotation(rng: &mut Rng) -> Rotate {
    let tokens = rng.usize(1..30);
    let heads = rng.usize(1..9);
    let dim = pick(rng, &[7, 64, 256]);
    let dtype = pick_float(rng);
    Rotate {
        inputs: rotation_inputs(rng, tokens, dim),
        x: Array::normal(rng, dtype, &[tokens, heads, dim], 1.0),
        interleaved: rng.bool(),
    }
}

/// A distinct slot for each token. A few may be out of range.
fn random_slots(rng: &mut Rng, tokens: usize, cache: CacheShape) -> Array {
    let count = (cache.pages * cache.slots) as i32;
    let mut slots: Vec<i32> = (-2..count + 2).chain([i32::MIN, i32::MAX]).collect();
    rng.shuffle(&mut slots);
    Array::ints(&slots[..tokens])
}

fn random_write(rng: &mut Rng, dims: &[usize]) -> WriteCache {
    const LEAST_SLOTS: usize = 40;
    /// Large enough that some values saturate in 8 bits.
    const SPREAD: f64 = 100.0;
    let dtype = pick_float(rng);
    let stored = pick(rng, &[DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2]);
    let tokens = rng.usize(1..20);
    let heads = rng.usize(1..4);
    let dim = pick(rng, dims);
    let page = pick(rng, &[1, 16, 37]);
    let shape = CacheShape { pages: LEAST_SLOTS.div_ceil(page), heads, slots: page, dim };

    let mut inputs = Arrays::from([("slots", random_slots(rng, tokens, shape))]);
    let rotates = rng.bool();
    if rotates {
        inputs.extend(rotation_inputs(rng, tokens, dim));
    }
    for (new, scale) in [("k_new", "k_scale"), ("v_new", "v_scale")] {
        inputs.insert(new, Array::normal(rng, dtype, &[tokens, heads, dim], SPREAD));
        if matches!(stored, DType::E4M3 | DType::E5M2) {
            let count = pick(rng, &[1, heads]);
            inputs.insert(scale, Array::from_fn(DType::F32, &[count], |_| 0.1 + rng.f64()));
        }
    }

    let k_shape = if rng.bool() { shape.key_packed(dtype) } else { shape.plain() };
    let cache = Cache::normal(rng, stored, &k_shape, shape);
    let mut queries = None;
    if rotates && rng.bool() {
        queries = Some(Array::normal(rng, dtype, &[tokens, 3 * heads, dim], 1.0));
    }
    WriteCache { inputs, cache, queries, interleaved: rng.bool() }
}

/// Most keys and queries have a norm.
fn random_normed_write(rng: &mut Rng) -> WriteCache {
    let mut problem = random_write(rng, &[8, 40, 128, 256]);
    let dim = problem.cache.shape().dim;
    let has_queries = problem.queries.is_some();
    for (name, is_possible) in [("query_gain", has_queries), ("key_gain", true)] {
        if is_possible && !one_in(rng, 5) {
            let dtype = pick_float(rng);
            problem.inputs.insert(name, Array::normal(rng, dtype, &[dim], 1.0));
        }
    }
    problem
}

/// The heads of a write with every norm, and a rotation.
#[derive(Clone, Copy)]
struct Heads {
    q_heads: usize,
    kv_heads: usize,
    dim: usize,
    v_dim: usize,
}

fn normed_write(rng: &mut Rng, Heads { q_heads, kv_heads, dim, v_dim }: Heads, stored: DType) -> WriteCache {
    const TOKENS: usize = 9;
    let keys = CacheShape { pages: 2, heads: kv_heads, slots: PAGE, dim };
    let mut inputs = rotation_inputs(rng, TOKENS, dim);
    inputs.insert("slots", random_slots(rng, TOKENS, keys));
    inputs.insert("k_new", Array::normal(rng, DType::BF16, &[TOKENS, kv_heads, dim], 5.0));
    inputs.insert("v_new", Array::normal(rng, DType::BF16, &[TOKENS, kv_heads, v_dim], 5.0));
    for (name, size) in [("query_gain", dim), ("key_gain", dim), ("value_gain", v_dim)] {
        inputs.insert(name, Array::normal(rng, DType::BF16, &[size], 1.0));
    }
    WriteCache {
        inputs,
        cache: Cache::normal(rng, stored, &keys.plain(), CacheShape { dim: v_dim, ..keys }),
        queries: Some(Array::normal(rng, DType::BF16, &[TOKENS, q_heads, dim], 1.0)),
        interleaved: rng.bool(),
    }
}

fn random_unequal_write(rng: &mut Rng) -> WriteCache {
    let (dim, v_dim) = pick(rng, &[(192, 128), (8, 264), (512, 24)]);
    let stored = pick(rng, &[DType::F32, DType::F16, DType::E5M2]);
    let mut problem = normed_write(rng, Heads { q_heads: 3, kv_heads: 2, dim, v_dim }, stored);
    if rng.bool() {
        problem.inputs.swap_remove("value_gain");
    }
    problem
}

/// One view is both `k_new` and `v_new`.
fn keys_as_values<B: Backend>(backend: &B, rng: &mut Rng) -> Result<()> {
    let mut problem = normed_write(rng, Heads { q_heads: 3, kv_heads: 2, dim: 512, v_dim: 512 }, DType::BF16);
    problem.inputs["v_new"] = problem.inputs["k_new"].clone();
    let inputs = Inputs::place(backend, &problem.inputs, row_major, rng)?;
    let mut outputs = Outputs::place(backend, &problem.outputs(), row_major, rng)?;
    let mut views = outputs.views();
    let halves = Halves { v_new: inputs.get("k_new"), k: views.take("k"), v: views.take("v") };
    backend.write_cache(problem.op(&inputs, halves, views.optional("queries")))?;
    problem.verify(&outputs.fetch(backend)?)
}

/// The values and the keys are the two parts of each row of one buffer, as latent attention reads them.
fn latent_rows<B: Backend>(backend: &B, rng: &mut Rng, stored: DType) -> Result<()> {
    const LATENT: usize = 512;
    const ROTARY: usize = 64;
    let mut problem = normed_write(rng, Heads { q_heads: 5, kv_heads: 1, dim: ROTARY, v_dim: LATENT }, stored);
    problem.inputs.swap_remove("query_gain");
    problem.inputs.swap_remove("key_gain");
    let before = Array::normal(rng, stored, &CacheShape { dim: LATENT + ROTARY, ..problem.cache.shape() }.plain(), 1.0);
    let parts = |rows: &Array| Cache { k: rows.columns(LATENT..LATENT + ROTARY), v: rows.columns(0..LATENT) };
    problem.cache = parts(&before);

    let inputs = Inputs::place(backend, &problem.inputs, row_major, rng)?;
    let mut rows = Placed::new(backend, &before, Layout::RowMajor, rng)?;
    let mut queries = Placed::new(backend, &problem.outputs()["queries"], Layout::RowMajor, rng)?;
    let (v, k) = rows.view_mut().split(3, LATENT)?;
    let halves = Halves { v_new: inputs.get("v_new"), k, v };
    backend.write_cache(problem.op(&inputs, halves, Some(queries.view_mut())))?;

    let Cache { k, v } = parts(&rows.fetch(backend)?);
    problem.verify(&Arrays::from([("k", k), ("v", v), ("queries", queries.fetch(backend)?)]))
}

/// Every f16, so every tie, subnormal, overflow and NaN.
fn every_f16(stored: DType) -> WriteCache {
    const DIM: usize = 256;
    const TOKENS: usize = (1 << u16::BITS) / DIM;
    let bytes = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let new = Array::from_bytes(DType::F16, &[TOKENS, 1, DIM], bytes);
    let slots = Array::from_fn(DType::I32, &[TOKENS], |token| token as f64);
    let shape = CacheShape { pages: TOKENS / PAGE, heads: 1, slots: PAGE, dim: DIM }.plain();
    WriteCache {
        inputs: Arrays::from([("k_new", new.clone()), ("v_new", new), ("slots", slots)]),
        cache: Cache { k: Array::filled(stored, &shape, 0.0), v: Array::filled(stored, &shape, 1.0) },
        queries: None,
        interleaved: false,
    }
}

/// The bits of i64 slots. Those out of range would land in the cache if they were cut to 32 bits, or to 31.
fn wide_slots(rng: &mut Rng) -> WriteCache {
    const SLOTS: [i64; 9] = [17, -1, (1 << 32) + 3, 0, (1 << 31) + 4, i64::MIN + 5, 31, 32, 6 - (1 << 32)];
    let mut problem = normed_write(rng, Heads { q_heads: 1, kv_heads: 2, dim: 64, v_dim: 64 }, DType::BF16);
    let bytes = SLOTS.into_iter().flat_map(i64::to_le_bytes).collect();
    problem.inputs["slots"] = Array::from_bytes(DType::U64, &[SLOTS.len()], bytes);
    problem
}

/// Writes and then reads the last page of a cache of more than 2³² elements.
fn far_page<B: Backend>(backend: &B, rng: &mut Rng) -> Result<()> {
    const DIM: usize = 64;
    /// Each page has a head of K, and then one of V.
    const HALVES: usize = 2;
    const PAGES: usize = (1 << 32) / (HALVES * PAGE * DIM) + 3;
    const LAST_PAGE: usize = PAGES - 1;
    let shape = Shape { cache: DType::E4M3, q_heads: 4, kv_heads: 1, dim: DIM, ..Shape::decode(&[PAGE]) };
    let problem = Attention::new(rng, &shape);

    // The problem's one page of K and V becomes the new tokens.
    let mut arrays = problem.inputs.clone();
    for name in ["k", "v"] {
        arrays.insert(name, Array::new(DType::BF16, &[PAGE, 1, DIM], problem.inputs[name].values()));
    }
    arrays.insert("slots", Array::from_fn(DType::I32, &[PAGE], |slot| (LAST_PAGE * PAGE + slot) as f64));
    arrays.insert("page_table", Array::filled(DType::I32, &[1, 1], LAST_PAGE as f64));
    let inputs = Inputs::place(backend, &arrays, row_major, rng)?;
    let mut outputs = Outputs::place(backend, &problem.outputs(), row_major, rng)?;
    let mut cache = Buffer::zeros(backend, DType::E4M3, &[PAGES, HALVES, PAGE, DIM])?;
    let (mut k, mut v) = cache.view_mut().split(1, 1)?;

    let write = ops::WriteCache::new(inputs.get("k"), inputs.get("v"), k.reborrow(), v.reborrow(), inputs.get("slots"));
    backend.write_cache(write)?;
    let read = ops::Attention::new(inputs.get("q"), k.view(), v.view(), outputs.views().take("out"));
    backend.attention(read.page_table(inputs.get("page_table")), &mut workspace_for(backend, &problem)?)?;
    problem.verify(&outputs.fetch(backend)?)
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for stored in [DType::E4M3, DType::E5M2, DType::BF16] {
        suite.case(format!("write_cache/every-f16-into-{stored}"), move |_| every_f16(stored));
    }
    suite.custom("write_cache/page-past-four-billion-elements", far_page);
    suite.case("write_cache/slots-of-64-bits", wide_slots);
    suite.random("write_cache", 16, |rng| random_write(rng, &[8, 64, 96]));
    suite.random("write_cache/normed", 24, random_normed_write);
    suite.random("write_cache/unequal", 4, random_unequal_write);
    suite.case("write_cache/queries-alone", |rng| {
        normed_write(rng, Heads { q_heads: 3, kv_heads: 0, dim: 256, v_dim: 256 }, DType::BF16)
    });
    suite.case("write_cache/many-narrow-heads", |rng| {
        normed_write(rng, Heads { q_heads: 37, kv_heads: 9, dim: 64, v_dim: 64 }, DType::BF16)
    });
    suite.custom("write_cache/keys-as-values", keys_as_values);
    for stored in [DType::BF16, DType::E4M3] {
        suite
            .custom(format!("write_cache/latent-rows-{stored}"), move |backend, rng| latent_rows(backend, rng, stored));
    }
    suite.random("rotate", 6, random_rotation);
    suite.case("rotate/heads-of-512", |rng| Rotate {
        inputs: rotation_inputs(rng, 5, 512),
        x: Array::normal(rng, DType::BF16, &[5, 3, 512], 1.0),
        interleaved: false,
    });
}
