//! Cache writes and rotation.

use fastrand::Rng;
use tokwren::{Backend, Buffer, DType, Workspace, ops};

use crate::{
    array::{Array, FLOATS, pick},
    placed::{Layout, Placed},
    problems::{
        Arrays, Inputs, Problem,
        attention::{Attention, Shape},
        cache::WriteCache,
    },
    suite::Suite,
};

/// Tables for 50 positions, and positions of which a few lie outside them.
fn rotation(rng: &mut Rng, tokens: usize, dim: usize) -> Arrays {
    let pairs = pick(rng, &[dim / 2, dim / 2, dim / 4]);
    let table = |wave: fn(f64) -> f64| {
        Array::from_fn(DType::F32, &[50, pairs], |index| {
            wave((index / pairs) as f64 * 0.8f64.powi((index % pairs) as i32))
        })
    };
    let positions = Array::from_fn(DType::I32, &[tokens], |_| rng.i32(-1..52).into());
    Arrays::from([("cos", table(f64::cos)), ("sin", table(f64::sin)), ("positions", positions)])
}

fn random_rotation(rng: &mut Rng) -> WriteCache {
    let (shape, dtype) = ([rng.usize(1..30), rng.usize(1..9), pick(rng, &[7, 64, 256])], pick(rng, &FLOATS));
    WriteCache {
        inputs: rotation(rng, shape[0], shape[2]),
        cache: None,
        queries: Some(Array::normal(rng, dtype, &shape, 1.0)),
        interleaved: rng.bool(),
    }
}

fn random_write(rng: &mut Rng) -> WriteCache {
    let (dtype, stored) =
        (pick(rng, &FLOATS), pick(rng, &[DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2]));
    let (tokens, heads, dim, slots) =
        (rng.usize(1..20), rng.usize(1..4), pick(rng, &[8, 64, 96]), pick(rng, &[1, 16, 37]));
    let (pages, x) = (40usize.div_ceil(slots), 16 / dtype.size());
    let mut places: Vec<_> = (-2..(pages * slots) as i32 + 2).chain([i32::MIN, i32::MAX]).collect();
    rng.shuffle(&mut places);

    let rotated = rng.bool();
    let mut inputs = if rotated { rotation(rng, tokens, dim) } else { Arrays::new() };
    inputs.insert("slots", Array::ints(&places[..tokens]));
    for [new, scale] in [["k_new", "k_scale"], ["v_new", "v_scale"]] {
        inputs.insert(new, Array::normal(rng, dtype, &[tokens, heads, dim], 100.0));
        if stored.size() == 1 {
            inputs.insert(scale, Array::from_fn(DType::F32, &[pick(rng, &[1, heads])], |_| 0.1 + rng.f64()));
        }
    }
    let (plain, packed) = ([pages, heads, slots, dim], [pages, heads, dim / x, slots, x]);
    let cache =
        [if rng.bool() { &packed[..] } else { &plain }, &plain].map(|shape| Array::normal(rng, stored, shape, 1.0));
    let queries = (rotated && rng.bool()).then(|| Array::normal(rng, dtype, &[tokens, 3 * heads, dim], 1.0));
    WriteCache { inputs, cache: Some(cache), queries, interleaved: rng.bool() }
}

/// Every f16, so every tie, subnormal, overflow and NaN.
fn every_value(stored: DType) -> WriteCache {
    let bits: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let new = Array { dtype: DType::F16, shape: vec![256, 1, 256], bytes: bits.into() };
    let inputs = Arrays::from([
        ("k_new", new.clone()),
        ("v_new", new),
        ("slots", Array::from_fn(DType::I32, &[256], |slot| slot as f64)),
    ]);
    WriteCache {
        inputs,
        cache: Some([0.0, 1.0].map(|value| Array::filled(stored, &[16, 1, 16, 256], value))),
        queries: None,
        interleaved: false,
    }
}

/// Writes and then reads the last page of a cache of more than 2³² elements.
fn far_page<B: Backend>(backend: &B, rng: &mut Rng) -> anyhow::Result<()> {
    const PAGES: usize = (1 << 32) / (2 * 16 * 64) + 3;
    let problem = Attention::new(rng, &Shape { cache: DType::E4M3, ..Shape::decode(4, 1, 64, &[16]) });
    let mut arrays = problem.inputs.clone();
    for name in ["k", "v"] {
        arrays.insert(name, Array::from_fn(DType::BF16, &[16, 1, 64], |index| problem.inputs[name].get(index)));
    }
    arrays.insert("slots", Array::from_fn(DType::I32, &[16], |slot| (16 * (PAGES - 1) + slot) as f64));
    arrays.insert("page_table", Array::filled(DType::I32, &[1, 1], (PAGES - 1) as f64));
    let inputs = Inputs::place(backend, &arrays, |_, _| Layout::RowMajor, rng)?;
    let mut out = Placed::new(backend, &problem.outputs()[0], Layout::RowMajor, rng)?;
    let mut cache = Buffer::zeros(backend, DType::E4M3, &[PAGES, 2, 16, 64])?;

    let (mut k, mut v) = cache.view_mut().split(1, 1)?;
    backend.write_cache(ops::WriteCache::new(
        inputs.get("k"),
        inputs.get("v"),
        k.reborrow(),
        v.reborrow(),
        inputs.get("slots"),
    ))?;
    let op =
        ops::Attention::new(inputs.get("q"), k.view(), v.view(), out.view_mut()).page_table(inputs.get("page_table"));
    backend.attention(op, &mut Workspace::new(backend, problem.need().as_slice())?)?;
    problem.verify(&[out.fetch(backend)?])
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    for stored in [DType::E4M3, DType::E5M2, DType::BF16] {
        suite.case(format!("write_cache/every-f16-into-{stored}"), move |_| every_value(stored));
    }
    suite.custom("write_cache/page-past-four-billion-elements", far_page);
    suite.random("write_cache", 16, random_write);
    suite.random("rotate", 6, random_rotation);
}
