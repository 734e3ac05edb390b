//! The same cases for every format of quantised weights.

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use half::f16;
use tokwren::{Backend, DType, Format, Weights};

use super::{
    moe,
    product::{self, Kind},
    projection,
};
use crate::{
    host::{
        array::Array,
        matrix::{Matrix, MatrixShape, Stored, WeightFormat, blocks::Blocks},
        random::normal,
    },
    problems::{
        look_up::LookUp,
        moe::{Moe, Shape},
        product::{DenseShape, Product},
    },
    suite::Suite,
};

/// An odd number of blocks, which ends within any tile. It is at least `least`.
fn odd_columns(format: WeightFormat, least: usize) -> usize {
    let multiple = format.column_multiple();
    (least.div_ceil(multiple) | 1) * multiple
}

/// Every row, and an id past each end.
fn look_up(rng: &mut Rng, format: WeightFormat, out: DType) -> LookUp {
    const ROWS: usize = 37;
    let table = Matrix::random(rng, format, MatrixShape::dense(ROWS, odd_columns(format, 600)));
    let mut ids: Vec<i32> = (-1..=ROWS as i32).collect();
    rng.shuffle(&mut ids);
    LookUp::new(table, Array::ints(&ids), out)
}

/// A product as the engine has them, with a residual.
fn layer(rng: &mut Rng, format: WeightFormat, shape: DenseShape) -> Product {
    let residual = Array::normal(rng, DType::F32, &[shape.tokens, shape.rows], 1.0);
    Product { residual: Some(residual), ..projection::from_stream(rng, shape, format) }
}

/// A kernel may multiply the codes as they are and subtract their offset later, which cancels worst on such inputs.
fn inputs_of_one_sign(rng: &mut Rng, format: WeightFormat, tokens: usize, dtype: DType) -> Product {
    let columns = odd_columns(format, 4096);
    let x = Array::from_fn(dtype, &[tokens, columns], |_| 1.0 + rng.f64());
    Product { out: DType::F32, ..Product::new(x, Matrix::random(rng, format, MatrixShape::dense(48, columns))) }
}

/// Weights of this `spread` have scales at one end of f16's range.
fn extreme_scales(rng: &mut Rng, format: WeightFormat, tokens: usize, spread: f64) -> Product {
    let columns = odd_columns(format, 512);
    let x = Array::normal(rng, DType::F16, &[tokens, columns], 1.0);
    let weights = Matrix::with_spread(rng, format, MatrixShape::dense(40, columns), spread);
    Product { out: DType::F32, ..Product::new(x, weights) }
}

/// Rows whose sizes span all those scales. Each size has a block of columns to itself, which a token picks out: the
/// others' results would hide its errors.
fn uneven_rows(rng: &mut Rng, format: Format) -> Product {
    const SPREADS: [f64; 5] = [2e-4, 2e-2, 2.0, 2e2, 2e4];
    let block = format.block_weights();
    let shape = MatrixShape::dense(43, SPREADS.len() * block);
    let mut bytes = Vec::new();
    for row in 0..shape.rows {
        let size = row % SPREADS.len();
        let mut blocks = vec![vec![0; format.bytes(block)]; SPREADS.len()];
        blocks[size] = Blocks::random(rng, format, 1, block, SPREADS[size]).bytes;
        bytes.extend(blocks.concat());
    }
    let x = Array::from_fn(DType::F16, &[70, shape.columns], |index| {
        let picked_size = index / shape.columns % SPREADS.len();
        if index % shape.columns / block == picked_size { normal(rng) } else { 0.0 }
    });
    let weights = Matrix { shape, stored: Stored::Blocks(Blocks { format, bytes }) };
    Product { out: DType::F32, ..Product::new(x, weights) }
}

/// Every other row is zeros under a large scale. The format's blocks must begin with that, and code zero as zero.
fn zeros_with_a_scale(rng: &mut Rng, format: Format) -> Product {
    let shape = MatrixShape::dense(20, format.block_weights());
    let mut blocks = Blocks::random(rng, format, shape.rows, shape.columns, 1.0);
    for block in blocks.bytes.chunks_exact_mut(format.bytes(shape.columns)).step_by(2) {
        block.fill(0);
        block[..size_of::<f16>()].copy_from_slice(&f16::MAX.to_le_bytes());
    }
    let x = Array::normal(rng, DType::F16, &[70, shape.columns], 1.0);
    Product::new(x, Matrix { shape, stored: Stored::Blocks(blocks) })
}

fn stays_small<B: Backend>(backend: &B, rng: &mut Rng, format: Format) -> Result<()> {
    let is_widened = [Format::Q4_1, Format::Q3K, Format::Q2K].contains(&format);
    let most_growth = if is_widened { 2.0 } else { 1.08 };
    for least_columns in [768, 2880] {
        let columns = usize::next_multiple_of(least_columns, format.column_multiple());
        let shape = MatrixShape { experts: 2, rows: 192, columns };
        let bytes = Matrix::random(rng, WeightFormat::Blocks(format), shape).upload(backend)?.bytes();
        let growth = bytes as f64 / (shape.experts * shape.rows * format.bytes(columns)) as f64;
        ensure!(growth <= most_growth, "rows of {columns} weights take {growth:.3} times the file's bytes");
    }
    Ok(())
}

fn refuses_bad_blocks<B: Backend>(backend: &B, format: Format) -> Result<()> {
    let refuses = |columns: usize, blocks: &[u8], cause: &str| {
        let Err(error) = Weights::from_blocks(backend, format, &[1, columns], blocks) else {
            bail!("weights were taken, though {cause:?} was expected");
        };
        ensure!(error.to_string().contains(cause), "{cause:?} is not in: {error}");
        Ok(())
    };
    let columns = format.block_weights();
    let zeros = vec![0; format.bytes(columns)];
    refuses(columns, &zeros[1..], "bytes")?;
    refuses(columns - 1, &zeros, "multiple")?;
    // Every format's scale is then NaN.
    refuses(columns, &vec![u8::MAX; zeros.len()], "row 0, block 0")
}

fn add_format<B: Backend>(suite: &mut Suite<B>, blocks: Format) {
    let format = WeightFormat::Blocks(blocks);
    let name = |case: &str| format!("formats/{format}/{case}");
    suite.custom(name("stays-small"), move |backend, rng| stays_small(backend, rng, blocks)).launches_no_kernel();
    suite.custom(name("bad-blocks"), move |backend, _| refuses_bad_blocks(backend, blocks)).launches_no_kernel();
    for out in [DType::F32, DType::BF16] {
        suite.case(name(&format!("embedding-{out}")), move |rng| look_up(rng, format, out));
    }
    for (tokens, rows, least_columns) in
        [(1, 2100, 1000), (1, 50, 9000), (14, 203, 4200), (30, 300, 4200), (150, 300, 700), (70, 530, 700)]
    {
        let shape = DenseShape { tokens, rows, columns: odd_columns(format, least_columns) };
        suite.case(name(&format!("layer-{tokens}x{rows}")), move |rng| layer(rng, format, shape));
    }
    for (tokens, dtype) in [(2, DType::F32), (2, DType::F16), (70, DType::BF16)] {
        suite.case(name(&format!("one-sign-{tokens}-{dtype}")), move |rng| {
            inputs_of_one_sign(rng, format, tokens, dtype)
        });
    }
    for tokens in [2, 70] {
        suite.case(name(&format!("tiny-scales-{tokens}")), move |rng| extreme_scales(rng, format, tokens, 2e-4));
        suite.case(name(&format!("huge-scales-{tokens}")), move |rng| extreme_scales(rng, format, tokens, 2e4));
    }
    suite.case(name("uneven-rows"), move |rng| uneven_rows(rng, blocks));
    suite.case(name("nan-token"), move |rng| product::nan_token(rng, 5, format));
    suite.case(name("experts-1-token"), move |rng| {
        let shape = Shape { tokens: 1, experts: 8, top_k: 4, hidden: 512, intermediate: 256 };
        Moe::new(rng, shape, DType::BF16, format)
    });
    suite.random(&name("dense"), 2, move |rng| product::random(rng, Kind::Dense, &[format]));
    suite.random(&name("experts"), 4, move |rng| product::random(rng, Kind::Experts, &[format]));
    suite.random(&name("into-cache"), 1, move |rng| projection::random(rng, &[format]));
    suite.random(&name("moe"), 1, move |rng| moe::random(rng, &[format]));
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for &format in Format::ALL {
        add_format(suite, format);
    }
    for format in [Format::Q8_0, Format::Q4_1] {
        suite.case(format!("formats/{format}/zeros-with-a-scale"), move |rng| zeros_with_a_scale(rng, format));
    }
    // Enough weights that a GPU's matrices pay for so few tokens.
    for (format, tokens) in [(WeightFormat::Blocks(Format::Q4K), 7), (WeightFormat::BF16, 13)] {
        let shape = DenseShape { tokens, rows: 2900, columns: odd_columns(format, 4100) };
        suite.case(format!("formats/{format}/few-tokens-many-weights"), move |rng| layer(rng, format, shape));
    }
    suite.case("formats/bf16/embedding-f32", |rng| look_up(rng, WeightFormat::BF16, DType::F32));
}
