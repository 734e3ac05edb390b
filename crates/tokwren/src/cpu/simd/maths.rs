//! Transcendental functions of a vector.

use super::*;

/// eˣ for x ≤ 0, within a relative 4e-7. It is 0 below −87, and NaN stays NaN.
#[inline(always)]
pub(crate) fn exp<S: Isa>(simd: S, x: V<S>) -> V<S> {
    // Adding this leaves round(x / ln 2) + 127 in the low bits, ready to become an exponent.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    // The high part has few bits, so its product with n is exact even without FMA.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = rounded - ROUND;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    // The polynomial of degree five with the least relative error over |r| ≤ ln 2 / 2, which is 1e-7.
    let mut series = simd.splat(0.008_290_229);
    for coefficient in [0.041_898_392, 0.166_676_4, 0.499_991_45, 0.999_999_7, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    x.simd_lt(-87.0).select(simd.splat(0.0), series * V::<S>::from_bits(rounded.to_bits() << 23))
}

#[inline(always)]
pub(crate) fn sigmoid<S: Isa>(simd: S, x: V<S>) -> V<S> {
    let small = exp(simd, -x.abs());
    x.simd_lt(0.0).select(small, simd.splat(1.0)) / (small + 1.0)
}

/// tanh x, within a relative 2e-6.
#[inline(always)]
pub(crate) fn tanh<S: Isa>(simd: S, x: V<S>) -> V<S> {
    let (small, square) = (exp(simd, x.abs() * -2.0), x * x);
    let far = ((-small + 1.0) / (small + 1.0)).copysign(x);
    // Near zero the subtraction above cancels.
    let near = x * square.mul_add(-17.0 / 315.0, 2.0 / 15.0).mul_add(square, -1.0 / 3.0).mul_add(square, 1.0);
    square.simd_lt(0.04).select(near, far)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worst_error(function: impl Fn(f32) -> f32, exact: fn(f64) -> f64, from: f32, to: f32) -> f64 {
        let inputs = (0..200_000).map(|i| from + (to - from) * i as f32 / 200_000.0);
        inputs.map(|x| (f64::from(function(x)) / exact(x.into()) - 1.0).abs()).fold(0.0, f64::max)
    }

    #[test]
    fn exp_and_tanh_keep_their_stated_bounds() {
        for level in Level::available() {
            let exp = |x| vectorize!(level, simd => exp(simd, simd.splat(x))[0]);
            let tanh = |x| vectorize!(level, simd => tanh(simd, simd.splat(x))[0]);
            assert!(worst_error(exp, f64::exp, -87.0, 0.0) < 4e-7);
            assert!(worst_error(tanh, f64::tanh, -12.0, 12.0) < 2e-6);
            assert_eq!([exp(0.0), exp(f32::NEG_INFINITY), tanh(f32::INFINITY)], [1.0, 0.0, 1.0]);
            assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
        }
    }
}
