//! Dense and expert products.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, DType, ops::SwiGlu};

use crate::{
    array::{Array, FLOATS, pick},
    matrix::Matrix,
    placed::Layout,
    problems::{product::Product, solve},
    suite::Suite,
};

/// Each scale up to `largest` is a row, with those of the 16 codes that it keeps finite. One token picks one code.
fn every_scale_and_code(largest: u8, dtype: DType, row: u8) -> Product {
    let limit = if row > 252 { 4 + 2 * (254 - row) } else { 8 };
    let code = |code: u8| if code % 8 < limit { code } else { 0 };
    // A second row is zero but for its scale, which decides how all scales are unpacked.
    let blocks = (0..32).map(|byte| if byte < 8 { code(2 * byte) | code(2 * byte + 1) << 4 } else { 0 }).collect();
    let x = Array::from_fn(dtype, &[16, 32], |index| f64::from(index / 32 == index % 32));
    Product {
        out: DType::F32,
        ..Product::new(x, Matrix::Mxfp4 { shape: [1, 2, 32], blocks, scales: vec![row, largest] })
    }
}

/// Tokens that take each regime: one, a few, tens, and a prompt.
pub(super) fn random_tokens(rng: &mut Rng) -> usize {
    let most = pick(rng, &[1, 8, 40, 400]);
    rng.usize(most / 4 + 1..=most)
}

fn random(rng: &mut Rng, grouped: bool) -> Product {
    let weights =
        pick(rng, &[None, None, None, Some(DType::BF16), Some(DType::BF16), Some(DType::F16), Some(DType::F32)]);
    let columns = if weights.is_none() || rng.bool() { 32 * rng.usize(1..24) } else { rng.usize(1..500) };
    let swiglu = pick(rng, &[None, None, Some(SwiGlu::SILU), Some(SwiGlu::GPT_OSS)]);
    let (rows, tokens, slots) =
        (rng.usize(1..200) << usize::from(swiglu.is_some()), random_tokens(rng), rng.usize(1..5));
    let [x, out, bias, gain, round_to] = [(); 5].map(|()| pick(rng, &FLOATS));
    let experts = if grouped { pick(rng, &[1, 3, 12]) } else { 1 };

    let x_shape = if grouped && rng.bool() { vec![tokens, slots, columns] } else { vec![tokens, columns] };
    let mut problem =
        Product::new(Array::normal(rng, x, &x_shape, 3.0), Matrix::random(rng, weights, [experts, rows, columns]));
    problem = Product {
        swiglu,
        out,
        round_to: pick(rng, &[DType::F32, round_to]),
        scale: pick(rng, &[1.0, -0.22]),
        ..problem
    };
    if grouped {
        problem =
            problem.with("ids", Array::from_fn(DType::I32, &[tokens, slots], |_| rng.i32(-1..=experts as i32).into()));
    }
    if rng.bool() {
        problem = problem.with("bias", Array::normal(rng, bias, &[experts, rows][usize::from(!grouped)..], 1.0));
    }
    if rng.usize(..3) == 0 {
        problem = problem.with("gain", Array::normal(rng, gain, &[columns], 1.0));
    }
    Product { residual: (rng.usize(..3) == 0).then(|| Array::normal(rng, out, &problem.out_shape(), 1.0)), ..problem }
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    for (largest, dtype) in [(128, DType::BF16), (254, DType::BF16), (254, DType::F32)] {
        suite.custom(format!("product/every-code-and-scale-to-{largest}-{dtype}"), move |backend, rng| {
            let layout = [Layout::RowMajor];
            (0..=largest).try_for_each(|scale| {
                solve(backend, &every_scale_and_code(largest, dtype, scale), &layout, rng).map(drop)
            })
        });
    }
    suite.known(
        "product/sum-past-the-range-of-f16",
        |_| {
            let sixes = Matrix::Mxfp4 { shape: [1, 1, 32], blocks: vec![0x77; 16], scales: vec![127] };
            Product { out: DType::F32, ..Product::new(Array::filled(DType::F16, &[1, 32], 400.0), sixes) }
        },
        |_| 76_800.0,
    );
    // Integer activations are split into digits, whose sums are largest when all weights are ±6 and all inputs alike.
    suite.case("product/mxfp4-largest-integer-sums", |_| {
        let blocks = [0x77, 0xff, 0xf7].into_iter().flat_map(|codes| [codes; 16]).collect();
        let value = |token: usize, column| if column == 0 { 127.0 } else { [127.0, 126.499, 125.501][token % 3] };
        let x = Array::from_fn(DType::F32, &[6, 32], |i| value(i / 32, i % 32) * if i < 96 { 1.0 } else { -1.0 });
        Product::new(x, Matrix::Mxfp4 { shape: [1, 3, 32], blocks, scales: vec![127; 3] })
    });
    for (columns, tokens) in
        [32, 96, 512, 2880].into_iter().flat_map(|columns| [1, 13, 200].map(|tokens| (columns, tokens)))
    {
        suite.case(format!("product/mxfp4-{columns}-columns-{tokens}-tokens"), move |rng| {
            Product::new(
                Array::normal(rng, DType::BF16, &[tokens, columns], 1.0),
                Matrix::random(rng, None, [3, 77, columns]),
            )
            .with("ids", Array::from_fn(DType::I32, &[tokens, 2], |_| rng.i32(0..3).into()))
        });
    }
    for (name, [tokens, rows, columns]) in [
        ("many-rows", [3, 50_001, 64]),
        ("many-columns", [6, 40, 70_000]),
        ("prompt", [700, 9000, 128]),
        ("no-tokens", [0, 8, 8]),
    ] {
        for weights in [DType::BF16, DType::F16] {
            suite.case(format!("product/{name}-{weights}"), move |rng| {
                Product::new(
                    Array::normal(rng, weights, &[tokens, columns], 1.0),
                    Matrix::random(rng, Some(weights), [1, rows, columns]),
                )
            });
        }
    }
    for (tokens, weights) in [(5, None), (150, None), (5, Some(DType::BF16))] {
        suite.case(
            format!("product/nan-token-among-{tokens}-{}", weights.map_or("mxfp4".into(), |dtype| dtype.to_string())),
            move |rng| {
                let x = Array::normal(rng, DType::F32, &[tokens, 96], 1.0)
                    .map(|index, x| if index == 100 { f64::NAN } else { x });
                Product { swiglu: Some(SwiGlu::GPT_OSS), ..Product::new(x, Matrix::random(rng, weights, [1, 40, 96])) }
            },
        );
    }
    suite.custom("product/packed-weights-stay-small", |backend, rng| {
        let bytes = Matrix::random(rng, None, [2, 2880, 2880]).upload(backend)?.bytes();
        ensure!(bytes == 2 * 2880 * 2880 * 17 / 32, "the weights take {bytes} bytes");
        Ok(())
    });
    suite.random("product/dense", 24, |rng| random(rng, false));
    suite.random("product/experts", 24, |rng| random(rng, true));
}
