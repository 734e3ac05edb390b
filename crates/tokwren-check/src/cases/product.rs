//! Dense and expert products.

use fastrand::Rng;
use tokwren::{Backend, DType, ops::SwiGlu};

use crate::{
    host::{
        array::Array,
        matrix::{Matrix, MatrixShape, Stored, WeightFormat},
        random::{normal, one_in, pick, pick_float, token_count},
    },
    problems::product::{DenseShape, Product},
    suite::{Case, Suite},
};

/// Each as often as it should be drawn.
const RANDOM_FORMATS: [WeightFormat; 7] = [
    WeightFormat::Mxfp4,
    WeightFormat::Mxfp4,
    WeightFormat::Mxfp4,
    WeightFormat::BF16,
    WeightFormat::BF16,
    WeightFormat::F16,
    WeightFormat::F32,
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Dense,
    Experts,
}

struct Dtypes {
    x: DType,
    out: DType,
    bias: DType,
    gain: DType,
    round_to: DType,
}

impl Dtypes {
    fn random(rng: &mut Rng) -> Self {
        Self {
            x: pick_float(rng),
            out: pick_float(rng),
            bias: pick_float(rng),
            gain: pick_float(rng),
            round_to: pick_float(rng),
        }
    }
}

/// Whole blocks of quantised weights. Plain ones have whole vectors half of the time.
fn random_columns(rng: &mut Rng, format: WeightFormat) -> usize {
    const WHOLE_VECTORS: usize = 32;
    const MOST_QUANTIZED: usize = 2048;
    if format.is_quantized() {
        format.column_multiple() * rng.usize(1..(MOST_QUANTIZED / format.column_multiple()).min(24))
    } else if rng.bool() {
        WHOLE_VECTORS * rng.usize(1..24)
    } else {
        rng.usize(1..500)
    }
}

pub fn random(rng: &mut Rng, kind: Kind, formats: &[WeightFormat]) -> Product {
    let format = pick(rng, formats);
    let columns = random_columns(rng, format);
    let swiglu = pick(rng, &[None, None, Some(SwiGlu::SILU), Some(SwiGlu::GPT_OSS)]);
    let outputs = rng.usize(1..200);
    let rows = if swiglu.is_some() { 2 * outputs } else { outputs };
    let tokens = token_count(rng);
    let slots = rng.usize(1..5);
    let dtypes = Dtypes::random(rng);
    let experts = if kind == Kind::Experts { pick(rng, &[1, 3, 12]) } else { 1 };

    let has_input_for_each_slot = kind == Kind::Experts && rng.bool();
    let x_shape = if has_input_for_each_slot { vec![tokens, slots, columns] } else { vec![tokens, columns] };
    let x = Array::normal(rng, dtypes.x, &x_shape, 3.0);
    let weights = Matrix::random(rng, format, MatrixShape { experts, rows, columns });
    let mut problem = Product {
        swiglu,
        out: dtypes.out,
        round_to: pick(rng, &[DType::F32, dtypes.round_to]),
        scale: pick(rng, &[1.0, -0.22]),
        ..Product::new(x, weights)
    };

    if kind == Kind::Experts {
        let ids = Array::from_fn(DType::I32, &[tokens, slots], |_| rng.i32(-1..=experts as i32).into());
        problem = problem.with("ids", ids);
    }
    if rng.bool() {
        let bias_shape = if kind == Kind::Experts { vec![experts, rows] } else { vec![rows] };
        problem = problem.with("bias", Array::normal(rng, dtypes.bias, &bias_shape, 1.0));
    }
    if one_in(rng, 3) {
        problem = problem.with("gain", Array::normal(rng, dtypes.gain, &[columns], 1.0));
    }
    if one_in(rng, 3) {
        problem.residual = Some(Array::normal(rng, dtypes.out, &problem.out_shape(), 1.0));
    }
    problem
}

fn random_gelu(rng: &mut Rng, kind: Kind) -> Product {
    loop {
        let problem = random(rng, kind, &RANDOM_FORMATS);
        if problem.swiglu.is_some() {
            return Product { swiglu: Some(SwiGlu::GELU), ..problem };
        }
    }
}

/// The cap is near most results, far above them, or in between.
fn random_capped(rng: &mut Rng, kind: Kind) -> Product {
    Product { soft_cap: Some(pick(rng, &[2.0, 30.0, 1e4])), ..random(rng, kind, &RANDOM_FORMATS) }
}

/// Too many rows for a router, but so few that a GPU splits the columns, in operands that need no second part.
fn random_split(rng: &mut Rng) -> Product {
    let rows = pick(rng, &[528, 530]);
    let shape = DenseShape { tokens: rng.usize(65..300), rows, columns: 8 * rng.usize(100..250) };
    let mut problem = Product::dense(rng, shape, DType::BF16, 1.0, WeightFormat::BF16);
    problem.swiglu = pick(rng, &[None, Some(SwiGlu::SILU)]);
    problem.out = pick_float(rng);
    if rng.bool() {
        problem.residual = Some(Array::normal(rng, problem.out, &problem.out_shape(), 1.0));
    }
    problem.with("bias", Array::normal(rng, DType::F32, &[rows], 1.0))
}

/// 16-bit weights and activations, with so few results that an H100 gives each block one patch of them.
fn random_patches(rng: &mut Rng) -> Product {
    let dtype = pick(rng, &[DType::BF16, DType::F16]);
    let swiglu = pick(rng, &[None, None, Some(SwiGlu::SILU)]);
    let outputs = pick(rng, &[1, 4]) * rng.usize(130..400);
    let rows = if swiglu.is_some() { 2 * outputs } else { outputs };
    let shape = DenseShape { tokens: rng.usize(65..600), rows, columns: pick(rng, &[40, 1000, 4104]) };
    let mut problem = Product::dense(rng, shape, dtype, 1.0, WeightFormat::Plain(dtype));
    problem.swiglu = swiglu;
    problem.out = pick_float(rng);
    if rng.bool() {
        problem.residual = Some(Array::normal(rng, problem.out, &problem.out_shape(), 1.0));
    }
    problem.with("bias", Array::normal(rng, DType::F32, &[rows], 1.0))
}

/// More units than an H100 has SMs, added to an f32 residual or through SwiGLU, with a last unit that is not whole.
fn many_units(rng: &mut Rng, swiglu: Option<SwiGlu>) -> Product {
    let shape = DenseShape { tokens: 1300, rows: 4400, columns: 520 };
    let mut problem = Product { swiglu, ..Product::dense(rng, shape, DType::BF16, 1.0, WeightFormat::BF16) };
    if swiglu.is_none() {
        problem.out = DType::F32;
        problem.residual = Some(Array::normal(rng, problem.out, &problem.out_shape(), 1.0));
    }
    problem
}

/// The second token has a NaN, which must reach no other.
pub fn nan_token(rng: &mut Rng, tokens: usize, format: WeightFormat) -> Product {
    let shape = DenseShape { tokens, rows: 40, columns: 96usize.next_multiple_of(format.column_multiple()) };
    let problem = Product { swiglu: Some(SwiGlu::GPT_OSS), ..Product::dense(rng, shape, DType::F32, 1.0, format) };
    let x = problem.inputs["x"].with_value(shape.columns + 4, f64::NAN);
    problem.with("x", x)
}

/// Tokens and rows of weights from 1e-12 to 1e12, in bf16. Each token picks one size of row out: the others' results
/// would hide that one's errors.
fn uneven_sizes(rng: &mut Rng) -> Product {
    const SIZES: usize = 9;
    const COLUMNS: usize = 8 * SIZES + 5;
    let size = |number: usize| 1e3f64.powi((number % SIZES) as i32 - 4);
    let mut banded = |lines: usize| {
        Array::from_fn(DType::BF16, &[lines, COLUMNS], |index| {
            let line = index / COLUMNS;
            let is_in_band = index % COLUMNS % SIZES == line % SIZES;
            if is_in_band { size(line) * normal(rng) } else { 0.0 }
        })
    };
    let x = banded(70);
    let weights = Matrix { shape: MatrixShape::dense(150, COLUMNS), stored: Stored::Plain(banded(150)) };
    Product { out: DType::F32, ..Product::new(x, weights) }
}

/// Rows of inputs too long for a GPU's block to hold while it norms them.
fn long_normed_rows(rng: &mut Rng) -> Product {
    let shape = DenseShape { tokens: 20, rows: 24, columns: 20_008 };
    let problem = Product { round_to: DType::BF16, ..Product::dense(rng, shape, DType::F32, 1.0, WeightFormat::BF16) };
    problem.with("gain", Array::normal(rng, DType::F32, &[shape.columns], 1.0))
}

/// A case whose inputs and weights are both in `dtype`.
fn add_dense<'a, B: Backend>(suite: &'a mut Suite<B>, name: &str, shape: DenseShape, dtype: DType) -> &'a mut Case<B> {
    let format = WeightFormat::Plain(dtype);
    suite.case(format!("product/{name}-{dtype}"), move |rng| Product::dense(rng, shape, dtype, 1.0, format))
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for dtype in [DType::BF16, DType::F16] {
        add_dense(suite, "many-rows", DenseShape { tokens: 3, rows: 50_001, columns: 64 }, dtype);
        add_dense(suite, "many-columns", DenseShape { tokens: 6, rows: 40, columns: 70_000 }, dtype);
        add_dense(suite, "prompt", DenseShape { tokens: 700, rows: 9000, columns: 128 }, dtype);
        add_dense(suite, "split-few-tokens", DenseShape { tokens: 7, rows: 528, columns: 17_000 }, dtype);
        add_dense(suite, "widest-patches", DenseShape { tokens: 1024, rows: 4600, columns: 320 }, dtype);
        add_dense(suite, "no-tokens", DenseShape { tokens: 0, rows: 8, columns: 8 }, dtype).launches_no_kernel();
    }
    for (tokens, format) in [(5, WeightFormat::Mxfp4), (150, WeightFormat::Mxfp4), (5, WeightFormat::BF16)] {
        suite.case(format!("product/nan-token-among-{tokens}-{format}"), move |rng| nan_token(rng, tokens, format));
    }
    suite.case("product/uneven-sizes", uneven_sizes);
    suite.case("product/long-normed-rows", long_normed_rows);
    suite.case("product/nan-token-among-70-rounded", |rng| Product {
        round_to: DType::BF16,
        ..nan_token(rng, 70, WeightFormat::BF16)
    });
    suite.random("product/dense", 24, |rng| random(rng, Kind::Dense, &RANDOM_FORMATS));
    suite.random("product/split", 6, random_split);
    suite.random("product/patches", 10, random_patches);
    suite.case("product/many-units-residual", |rng| many_units(rng, None));
    suite.case("product/many-units-swiglu", |rng| many_units(rng, Some(SwiGlu::SILU)));
    suite.random("product/experts", 24, |rng| random(rng, Kind::Experts, &RANDOM_FORMATS));
    for (name, kind, count) in [("dense", Kind::Dense, 6), ("experts", Kind::Experts, 2)] {
        suite.random(&format!("product/{name}-gelu"), count, move |rng| random_gelu(rng, kind));
        suite.random(&format!("product/{name}-capped"), count, move |rng| random_capped(rng, kind));
    }
    suite.case("product/nan-token-capped", |rng| Product {
        soft_cap: Some(30.0),
        swiglu: Some(SwiGlu::GELU),
        ..nan_token(rng, 5, WeightFormat::BF16)
    });
}
