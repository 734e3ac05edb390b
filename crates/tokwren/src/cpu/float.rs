//! The three stored float types, for kernels that convert them in registers.

use half::{bf16, f16};

use super::simd::*;

pub(crate) trait Float: bytemuck::Pod {
    /// Whether [`Self::half`] gives the even values and then the odd ones.
    const UNZIPS: bool = false;

    /// One vector's worth.
    fn widen<S: Isa>(simd: S, from: &[Self]) -> V<S>;
    fn narrow<S: Isa>(simd: S, values: V<S>, to: &mut [Self]);

    /// The first or second half of two vectors' worth, in whichever order is the cheapest.
    #[inline(always)]
    fn half<S: Isa>(simd: S, from: &[Self], half: usize) -> V<S> {
        Self::widen(simd, &from[half * S::LANES..][..S::LANES])
    }

    /// Puts whole pairs of vectors in the order of [`Self::half`].
    #[inline(always)]
    fn arrange<S: Isa>(simd: S, values: &mut [f32]) {
        for pair in values.chunks_exact_mut(2 * S::LANES).filter(|_| Self::UNZIPS) {
            let (first, second) = pair.split_at_mut(S::LANES);
            let (even, odd) = simd.load(first).deinterleave(simd.load(second));
            even.store_slice(first);
            odd.store_slice(second);
        }
    }

    /// Undoes [`Self::arrange`].
    #[inline(always)]
    fn restore<S: Isa>(simd: S, values: &mut [f32]) {
        for pair in values.chunks_exact_mut(2 * S::LANES).filter(|_| Self::UNZIPS) {
            let (even, odd) = pair.split_at_mut(S::LANES);
            let (first, second) = simd.load(even).interleave(simd.load(odd));
            first.store_slice(even);
            second.store_slice(odd);
        }
    }

    /// The last vector's worth of `from`. If there is less than that, zeros follow it.
    #[inline(always)]
    fn widen_last<S: Isa>(simd: S, from: &[Self]) -> V<S> {
        let mut padded = [Self::zeroed(); MOST_LANES];
        let last = match from.len().checked_sub(S::LANES) {
            Some(first) => &from[first..],
            None => {
                padded[..from.len()].copy_from_slice(from);
                &padded
            }
        };
        Self::widen(simd, &last[..S::LANES])
    }

    /// Writes the lanes that [`Self::widen_last`] reads.
    #[inline(always)]
    fn narrow_last<S: Isa>(simd: S, values: V<S>, to: &mut [Self]) {
        if let Some(first) = to.len().checked_sub(S::LANES) {
            return Self::narrow(simd, values, &mut to[first..][..S::LANES]);
        }
        let padded = &mut [Self::zeroed(); MOST_LANES][..S::LANES];
        Self::narrow(simd, values, padded);
        to.copy_from_slice(&padded[..to.len()]);
    }

    #[inline(always)]
    fn widen_all<S: Isa>(simd: S, from: &[Self], to: &mut [f32]) {
        for (from, to) in from.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
            Self::widen(simd, from).store_slice(to);
        }
        if !to.len().is_multiple_of(S::LANES) {
            f32::narrow_last(simd, Self::widen_last(simd, from), to);
        }
    }

    #[inline(always)]
    fn narrow_all<S: Isa>(simd: S, from: &[f32], to: &mut [Self]) {
        for (from, to) in from.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
            Self::narrow(simd, simd.load(from), to);
        }
        if !to.len().is_multiple_of(S::LANES) {
            Self::narrow_last(simd, f32::widen_last(simd, from), to);
        }
    }
}

impl Float for f32 {
    #[inline(always)]
    fn widen<S: Isa>(simd: S, from: &[f32]) -> V<S> {
        simd.load(from)
    }

    #[inline(always)]
    fn narrow<S: Isa>(_: S, values: V<S>, to: &mut [f32]) {
        values.store_slice(to);
    }
}

impl Float for f16 {
    #[inline(always)]
    fn widen<S: Isa>(simd: S, from: &[f16]) -> V<S> {
        simd.widen_f16(from)
    }

    #[inline(always)]
    fn narrow<S: Isa>(simd: S, values: V<S>, to: &mut [f16]) {
        simd.narrow_f16(values, to);
    }
}

impl Float for bf16 {
    const UNZIPS: bool = true;

    #[inline(always)]
    fn widen<S: Isa>(simd: S, from: &[bf16]) -> V<S> {
        (simd.widen_u16(bytemuck::cast_slice(from)) << 16).bitcast()
    }

    #[inline(always)]
    fn narrow<S: Isa>(simd: S, values: V<S>, to: &mut [bf16]) {
        let bits = values.to_bits();
        let nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        simd.narrow_u16(values.is_nan().select(S::u32s::splat(simd, 0x7fc0), nearest), bytemuck::cast_slice_mut(to));
    }

    /// One shift or one mask.
    #[inline(always)]
    fn half<S: Isa>(simd: S, from: &[bf16], half: usize) -> V<S> {
        let pairs: S::u32s = S::u16s::from_slice(simd, bytemuck::cast_slice(from)).bitcast();
        if half == 0 { pairs << 16 } else { pairs & 0xffff_0000 }.bitcast()
    }
}

/// Evaluates `$body` with `$float` naming the type of a float dtype.
macro_rules! with_float {
    ($dtype:expr, $float:ident => $body:expr) => {
        match $dtype {
            $crate::DType::BF16 => {
                type $float = half::bf16;
                $body
            }
            $crate::DType::F16 => {
                type $float = half::f16;
                $body
            }
            _ => {
                type $float = f32;
                $body
            }
        }
    };
}
pub(crate) use with_float;
