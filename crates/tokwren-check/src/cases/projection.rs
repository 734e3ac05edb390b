//! The dense products of a decode step: the one that goes on into a cache, a router's, and those of a batch.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, Buffer, DType, Download, Error, Weights, Workspace, ops};

use super::product::random_tokens;
use crate::{
    array::{Array, FLOATS, pick},
    matrix::Matrix,
    problems::{product::Product, projection::Projection},
    suite::Suite,
};

/// A product as the engine has them: from a normalised f32 stream, with a bias.
fn from_stream(rng: &mut Rng, weights: Option<DType>, [tokens, rows, columns]: [usize; 3]) -> Product {
    let x = Array::normal(rng, DType::F32, &[tokens, columns], 3.0);
    let product =
        Product { round_to: DType::BF16, ..Product::new(x, Matrix::random(rng, weights, [1, rows, columns])) };
    product
        .with("gain", Array::normal(rng, DType::BF16, &[columns], 1.0))
        .with("bias", Array::normal(rng, DType::BF16, &[rows], 1.0))
}

fn projection(rng: &mut Rng, tokens: usize, columns: usize) -> Projection {
    let (kv_heads, dim, page) = (rng.usize(1..3), pick(rng, &[8, 24, 64]), pick(rng, &[1, 16]));
    let (rows, pages) = ((rng.usize(0..4) + 2) * kv_heads * dim, tokens.div_ceil(page) + 2);
    let (weights, out) = (pick(rng, &[Some(DType::BF16), Some(DType::BF16), None]), pick(rng, &FLOATS));
    let mut slots: Vec<_> = (-1..=(pages * page) as i32).collect();
    rng.shuffle(&mut slots);
    let mut product =
        Product { out, scale: pick(rng, &[1.0, 0.5]), ..from_stream(rng, weights, [tokens, rows, columns]) }
            .with("slots", Array::ints(&slots[..tokens]));
    if rng.usize(..6) > 0 {
        let pairs = pick(rng, &[dim / 2, dim / 4]);
        let angles = Array::normal(rng, DType::F32, &[50, pairs], 3.0);
        product = product
            .with("cos", angles.map(|_, angle| angle.cos()))
            .with("sin", angles.map(|_, angle| angle.sin()))
            .with("positions", Array::from_fn(DType::I32, &[tokens], |_| rng.i32(0..50).into()));
    }
    let (dtype, chunk) = (pick(rng, &[out, out, DType::E4M3]), 16 / out.size());
    let (plain, packed) = ([pages, kv_heads, page, dim], [pages, kv_heads, dim / chunk, page, chunk]);
    let k_shape = pick(rng, &[&plain[..], &plain, &packed]);
    let cache = [k_shape, &plain].map(|shape| Array::normal(rng, dtype, shape, 1.0));
    Projection { product, cache, interleaved: rng.usize(..4) > 0 }
}

fn refuses_partial_heads<B: Backend>(backend: &B, _: &mut Rng) -> anyhow::Result<()> {
    let zeros = |dtype, shape: &[usize]| Buffer::zeros(backend, dtype, shape);
    let (x, weights, slots) = (zeros(DType::F32, &[1, 8])?, zeros(DType::F32, &[20, 8])?, zeros(DType::I32, &[1])?);
    let (mut out, mut cache) = (zeros(DType::F32, &[1, 20])?, zeros(DType::F32, &[2, 1, 4, 8])?);
    let (weights, (k, v)) = (Weights::borrow(weights.view())?, cache.view_mut().split(0, 1)?);
    let op = ops::Product::dense(x.view(), &weights, out.view_mut()).write_cache(k, v, slots.view(), None);
    let workspace = &mut Workspace::new(backend, &[op.need()])?;
    let result = backend.product(op, workspace);
    ensure!(matches!(&result, Err(Error::Invalid { message, .. }) if message.contains("20 columns")), "{result:?}");
    Ok(())
}

fn downloads_keep_their_moment<B: Backend>(backend: &B, _: &mut Rng) -> anyhow::Result<()> {
    let (mut ids, mut download) = (Buffer::from_slice(backend, &[1i32, 2], &[2])?, Download::new(backend, 8)?);
    download.start(ids.view())?;
    backend.write(&[3i32, 4], ids.view_mut())?;
    let mut read = [0i32; 2];
    download.wait(&mut read)?;
    ensure!(read == [1, 2], "the download holds {read:?}");
    ensure!(download.wait(&mut [0i32; 3]).is_err(), "a slice of the wrong size was accepted");
    Ok(())
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    for shape @ [tokens, rows, columns] in [[1, 32, 2880], [32, 32, 2880], [5, 127, 1000], [3, 1, 512]] {
        suite.case(format!("product/router-{tokens}x{rows}x{columns}"), move |rng| {
            let weights = if rows == 127 { DType::F32 } else { DType::BF16 };
            from_stream(rng, Some(weights), shape)
        });
    }
    for shape @ [tokens, rows, columns] in [[9, 301, 1000], [32, 5120, 320], [33, 2882, 1032], [64, 8000, 72]] {
        suite.case(format!("product/batch-{tokens}x{rows}x{columns}"), move |rng| {
            let residual = Some(Array::normal(rng, DType::F32, &[tokens, rows], 1.0));
            Product { residual, ..from_stream(rng, Some(DType::BF16), shape) }
        });
    }
    suite.case("product/batch-f16-swiglu", |rng| {
        let x = Array::normal(rng, DType::F16, &[20, 200], 1.0);
        Product {
            swiglu: Some(ops::SwiGlu::SILU),
            ..Product::new(x, Matrix::random(rng, Some(DType::F16), [1, 1100, 200]))
        }
    });
    suite.random("product/into-cache", 24, |rng| {
        let (tokens, columns) = (random_tokens(rng), pick(rng, &[96, 96, 576]));
        projection(rng, tokens, columns)
    });
    suite.custom("refusal/product-into-partial-heads", refuses_partial_heads);
    suite.custom("replay/downloads-keep-their-moment", downloads_keep_their_moment);
}
