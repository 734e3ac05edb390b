//! The choice of instruction set, and the vector maths that kernels share.
//!
//! Kernels are generic over [`Simd`] and `#[inline(always)]`, so that each is compiled inside [`vectorize`] with the
//! level's target features.

pub(crate) use fearless_simd::prelude::*;
use fearless_simd::{Fallback, f32x8, u32x8};

use crate::{Error, Result};

/// The vector that kernels compute in.
pub(crate) type V<S> = f32x8<S>;
pub(crate) const LANES: usize = 8;

/// An instruction set, with the proof that this processor has it.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Portable(Fallback),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
}

impl Level {
    /// What this processor has, best first.
    fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx2().map(Self::Avx2),
            Some(Self::Portable(Fallback::new())),
        ];
        levels.into_iter().flatten().collect()
    }

    /// The best level, or the one that `TOKWREN_SIMD` names.
    pub fn choose() -> Result<Self> {
        let levels = Self::available();
        let Ok(name) = std::env::var("TOKWREN_SIMD") else { return Ok(levels[0]) };
        levels.iter().copied().find(|level| level.name() == name).ok_or_else(|| {
            let names: Vec<_> = levels.iter().map(|level| level.name()).collect();
            Error::NoDevice(format!("TOKWREN_SIMD is {name:?}, but this processor has {}", names.join(" and ")))
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the level's token, and its instructions enabled.
macro_rules! vectorize {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            $crate::cpu::simd::Level::Portable($simd) => fearless_simd::Simd::vectorize($simd, || $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Level::Avx2($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use vectorize;

/// `values` as whole vectors' worth of lanes.
#[inline(always)]
pub(crate) fn vectors(values: &[f32]) -> &[[f32; LANES]] {
    values.as_chunks().0
}

#[inline(always)]
pub(crate) fn vectors_mut(values: &mut [f32]) -> &mut [[f32; LANES]] {
    values.as_chunks_mut().0
}

/// eˣ for x ≤ 0, within a relative 4e-7. It is 0 below −87, and NaN stays NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: V<S>) -> V<S> {
    // Adding this leaves round(x / ln 2) + 127 in the low bits, ready to become an exponent.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    // The high part has few bits, so its product with n is exact even without FMA.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = rounded - ROUND;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let mut series = V::splat(simd, 1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    let power: V<S> = (rounded.bitcast::<u32x8<S>>() << 23).bitcast();
    x.simd_lt(-87.0).select(V::splat(simd, 0.0), series * power)
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(simd: S, x: V<S>) -> V<S> {
    let small = exp(simd, -x.abs());
    x.simd_lt(0.0).select(small, V::splat(simd, 1.0)) / (small + 1.0)
}

/// tanh x, within a relative 2e-6.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: V<S>) -> V<S> {
    let (small, square) = (exp(simd, x.abs() * -2.0), x * x);
    let far = ((-small + 1.0) / (small + 1.0)).copysign(x);
    // Near zero the subtraction above cancels.
    let near = x * square.mul_add(-17.0 / 315.0, 2.0 / 15.0).mul_add(square, -1.0 / 3.0).mul_add(square, 1.0);
    square.simd_lt(0.04).select(near, far)
}

/// The largest of `values`, a whole number of vectors, and at least `f32::MIN`. NaN may be passed over.
#[inline(always)]
pub(crate) fn largest<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut most = V::splat(simd, f32::MIN);
    for &lanes in vectors(values) {
        most = V::load_array(simd, lanes).max(most);
    }
    most.reduce_max()
}

/// The sum of each of eight vectors, as one vector.
#[inline(always)]
pub(crate) fn sum_each<S: Simd>(simd: S, sums: [V<S>; LANES]) -> V<S> {
    // Halves first: after that, no shuffle has to cross the middle of a register.
    let mut quads = [fearless_simd::f32x4::splat(simd, 0.0); LANES];
    for (quad, sum) in quads.iter_mut().zip(sums) {
        let (low, high) = sum.split();
        *quad = low + high;
    }
    for count in [4, 2] {
        for index in 0..count {
            let (a, b) = (quads[2 * index], quads[2 * index + 1]);
            quads[index] = a.unzip_low(b) + a.unzip_high(b);
        }
    }
    quads[0].combine(quads[1])
}

/// Asks for a cache line that will be read soon. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, which never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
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
            let exp = |x| vectorize!(level, simd => exp(simd, V::splat(simd, x))[0]);
            let tanh = |x| vectorize!(level, simd => tanh(simd, V::splat(simd, x))[0]);
            assert!(worst_error(exp, f64::exp, -87.0, 0.0) < 4e-7);
            assert!(worst_error(tanh, f64::tanh, -12.0, 12.0) < 2e-6);
            assert_eq!([exp(0.0), exp(f32::NEG_INFINITY), tanh(f32::INFINITY)], [1.0, 0.0, 1.0]);
            assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
        }
    }
}
