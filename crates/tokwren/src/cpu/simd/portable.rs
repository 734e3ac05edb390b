//! Plain Rust, for every other processor.

use fearless_simd::{i16x8, i32x4, u8x16, u16x8, u32x4};

use super::*;

impl Isa for Fallback {
    const ROOMY: bool = false;

    #[inline(always)]
    fn widen_f16(self, from: &[f16]) -> f32x4<Self> {
        f32x4::from_fn(self, |lane| from[lane].to_f32())
    }

    #[inline(always)]
    fn narrow_f16(self, values: f32x4<Self>, to: &mut [f16]) {
        to.copy_from_slice(&values.map(f16::from_f32));
    }

    #[inline(always)]
    fn widen_u16(self, from: &[u16]) -> u32x4<Self> {
        u32x4::from_fn(self, |lane| from[lane].into())
    }

    #[inline(always)]
    fn narrow_u16(self, values: u32x4<Self>, to: &mut [u16]) {
        to.copy_from_slice(&values.map(|value| value as u16));
    }

    #[inline(always)]
    fn widen_u8(self, from: &[u8]) -> u32x4<Self> {
        u32x4::from_fn(self, |lane| from[lane].into())
    }

    #[inline(always)]
    fn sum_each(self, vectors: [f32x4<Self>; 4]) -> f32x4<Self> {
        f32x4::from_fn(self, |lane| vectors[lane].reduce_sum())
    }

    #[inline(always)]
    fn dot_bytes(self, sums: i32x4<Self>, weights: u8x16<Self>, inputs: [i8; 4]) -> i32x4<Self> {
        let (pairs, [a, b, c, d]) = (weights.bitcast::<u16x8<Self>>(), inputs.map(i16::from));
        let (even, odd): (i16x8<Self>, i16x8<Self>) = ((pairs & 255).bitcast(), (pairs >> 8).bitcast());
        let products = even * i16x8::load_array(self, [a, c, a, c, a, c, a, c])
            + odd * i16x8::load_array(self, [b, d, b, d, b, d, b, d]);
        sums + products.pairwise_widening_add()
    }
}
