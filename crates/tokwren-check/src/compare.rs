//! The contract's tolerances.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use tokwren::DType;

use crate::array::Array;

/// A reference value, and the root of the sum of squares of the terms that were added to make it.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub value: f64,
    pub terms: f64,
}

impl Sum {
    pub fn exact(value: f64) -> Self {
        Self { value, terms: 0.0 }
    }

    pub fn of(terms: impl IntoIterator<Item = f64>) -> Self {
        let (value, squares) =
            terms.into_iter().fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
        Self { value, terms: f64::sqrt(squares) }
    }

    pub fn plus(self, other: Self) -> Self {
        Self { value: self.value + other.value, terms: self.terms.hypot(other.terms) }
    }

    pub fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, terms: self.terms * factor.abs() }
    }
}

/// t for f32, f16 and bf16.
#[derive(Clone, Copy)]
pub struct Tolerance([f64; 3]);

impl Tolerance {
    pub const ORDINARY: Self = Self([1e-4, 2e-3, 1e-2]);
    pub const EXPERTS: Self = Self([1e-3, 4e-3, 2e-2]);

    /// t for the coarsest of `dtypes`.
    pub fn of(self, dtypes: impl IntoIterator<Item = DType>) -> f64 {
        let column =
            |dtype| [DType::F16, DType::BF16].iter().position(|&known| known == dtype).map_or(0, |index| index + 1);
        self.0[dtypes.into_iter().map(column).max().unwrap_or(0)]
    }
}

/// The distance between `value` and the next number of `dtype`.
fn last_place(dtype: DType, value: f64) -> f64 {
    let (mantissa_bits, least_exponent) = match dtype {
        DType::F16 => (10.0, -14.0),
        DType::BF16 => (7.0, -126.0),
        _ => (23.0, -126.0),
    };
    (value.abs().log2().floor().max(least_exponent) - mantissa_bits).exp2()
}

/// Whether `actual` is within `allowed` of `reference`, or is the same NaN or infinity.
pub fn near(actual: f64, reference: f64, allowed: f64) -> bool {
    actual == reference
        || (actual.is_nan() && reference.is_nan())
        || (reference.is_finite() && (actual - reference).abs() <= allowed)
}

/// Checks every element of a row: |error| ≤ t·(|reference| + rms of the row + its terms) + `floor`.
pub fn row_above(floor: f64, t: f64, out: &Array, row: usize, reference: &[Sum]) -> Result<()> {
    let finite = reference.iter().map(|sum| sum.value).filter(|value| value.is_finite());
    let rms = Sum::of(finite).terms / (reference.len() as f64).sqrt();
    for (column, (actual, &Sum { value, terms })) in out.row(row).into_iter().zip(reference).enumerate() {
        let allowed = t * (value.abs() + rms + terms) + floor;
        ensure!(
            near(actual, value, allowed),
            "row {row}, column {column}: got {actual:e}, expected {value:e} ± {allowed:.1e}"
        );
    }
    Ok(())
}

/// [`row_above`] the smallest subnormal of the output's dtype.
pub fn row(t: f64, out: &Array, row: usize, reference: &[Sum]) -> Result<()> {
    row_above(last_place(out.dtype, 0.0), t, out, row, reference)
}

/// Whether a probability above 1e-30 is within a relative 2e-5 in f32, or one last place in 16 bits.
pub fn near_probability(dtype: DType, actual: f64, reference: f64) -> bool {
    let allowed = match reference {
        0.0 => 0.0,
        ..1e-30 => 1e-30,
        _ if dtype == DType::F32 => 2e-5 * reference,
        _ => last_place(dtype, reference),
    };
    near(actual, reference, allowed)
}

/// Checks all of `rows`, or an even sample with the first and the last if they would take long at `cost` steps each.
pub fn sampled(rows: usize, cost: usize, check: impl Fn(usize) -> Result<()> + Send + Sync) -> Result<()> {
    let count = rows.min((40_000_000 / cost.max(1)).max(2));
    let row = |index: usize| index * (rows - 1) / (count - 1).max(1);
    (0..count).into_par_iter().find_map_first(|index| check(row(index)).err()).map_or(Ok(()), Err)
}
