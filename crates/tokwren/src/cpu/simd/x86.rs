//! AVX2 (with FMA and F16C), and the AVX-512 of Ice Lake and Zen 4.

use std::arch::{asm, x86_64::*};

use bytemuck::{cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use fearless_simd::{Avx2, Avx512, f32x8, f32x16, i16x16, i32x8, i32x16, u8x32, u8x64, u16x8, u16x16, u32x8, u32x16};

use super::*;

#[inline(always)]
pub(super) fn prefetch(address: usize) {
    // SAFETY: a prefetch is a hint, which never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
}

/// Hides a sum from the optimiser, which would otherwise regroup a tile's additions until they spill.
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

impl Isa for Avx2 {
    const ROOMY: bool = false;

    #[inline(always)]
    fn widen_f16(self, from: &[f16]) -> f32x8<Self> {
        intrinsics!(self => _mm256_cvtph_ps(pod_read_unaligned(cast_slice(from))))
    }

    #[inline(always)]
    fn narrow_f16(self, values: f32x8<Self>, to: &mut [f16]) {
        let halves: u16x8<Self> = intrinsics!(self => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.into()));
        halves.store_slice(cast_slice_mut(to));
    }

    #[inline(always)]
    fn widen_u16(self, from: &[u16]) -> u32x8<Self> {
        intrinsics!(self => _mm256_cvtepu16_epi32(pod_read_unaligned(cast_slice(from))))
    }

    #[inline(always)]
    fn narrow_u16(self, values: u32x8<Self>, to: &mut [u16]) {
        let (low, high) = values.split();
        low.relaxed_narrow(high).store_slice(to);
    }

    #[inline(always)]
    fn widen_u8(self, from: &[u8]) -> u32x8<Self> {
        intrinsics!(self => _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(pod_read_unaligned(from))))
    }

    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [f32x8<Self>; 4]) -> f32x4<Self> {
        let sums: f32x8<Self> = intrinsics!(self => {
            let (a, b, c, d) = (a.into(), b.into(), c.into(), d.into());
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd))
        });
        let (low, high) = sums.split();
        low + high
    }

    #[inline(always)]
    fn dot_bytes(self, sums: i32x8<Self>, weights: u8x32<Self>, inputs: [i8; 4]) -> i32x8<Self> {
        let inputs = i32x8::splat(self, cast(inputs)).into();
        intrinsics!(self => opaque(_mm256_add_epi16(sums.into(), _mm256_maddubs_epi16(weights.into(), inputs))))
    }

    #[inline(always)]
    fn start_sums(halves: [i16; 2]) -> i32 {
        cast(halves)
    }

    #[inline(always)]
    fn join_sums(self, high: i32x8<Self>, base: i16, low: i32x8<Self>) -> i32x8<Self> {
        high.bitcast::<i16x16<Self>>().pairwise_dot_product(base)
            + low.bitcast::<i16x16<Self>>().pairwise_dot_product(1)
    }
}

impl Isa for Avx512 {
    const ROOMY: bool = true;

    #[inline(always)]
    fn widen_f16(self, from: &[f16]) -> f32x16<Self> {
        intrinsics!(self => _mm512_cvtph_ps(pod_read_unaligned(cast_slice(from))))
    }

    #[inline(always)]
    fn narrow_f16(self, values: f32x16<Self>, to: &mut [f16]) {
        let halves: u16x16<Self> = intrinsics!(self => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.into()));
        halves.store_slice(cast_slice_mut(to));
    }

    #[inline(always)]
    fn widen_u16(self, from: &[u16]) -> u32x16<Self> {
        intrinsics!(self => _mm512_cvtepu16_epi32(pod_read_unaligned(cast_slice(from))))
    }

    #[inline(always)]
    fn narrow_u16(self, values: u32x16<Self>, to: &mut [u16]) {
        let halves: u16x16<Self> = intrinsics!(self => _mm512_cvtepi32_epi16(values.into()));
        halves.store_slice(to);
    }

    #[inline(always)]
    fn widen_u8(self, from: &[u8]) -> u32x16<Self> {
        intrinsics!(self => _mm512_cvtepu8_epi32(pod_read_unaligned(from)))
    }

    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [f32x16<Self>; 4]) -> f32x4<Self> {
        let sums: f32x16<Self> = intrinsics!(self => {
            let (a, b, c, d) = (a.into(), b.into(), c.into(), d.into());
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd))
        });
        let (low, high) = sums.split();
        let (low, high) = (low + high).split();
        low + high
    }

    /// In two stages, since a Xeon's first cache has too few reads in flight to cover the latency of its memory.
    #[inline(always)]
    fn prefetch_run(address: usize, bytes: usize, _: usize) {
        const TO_SECOND_CACHE: usize = 2048;
        const TO_FIRST_CACHE: usize = 256;
        for line in (0..bytes.div_ceil(CACHE_LINE)).map(|line| address + line * CACHE_LINE) {
            // SAFETY: a prefetch is a hint, which never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(line + TO_SECOND_CACHE)) };
            prefetch(line + TO_FIRST_CACHE);
        }
    }

    /// This permute reads six bits of each byte, and the table repeats, so the nibble needs no mask.
    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: u8x64<Self>) -> u8x64<Self> {
        intrinsics!(self => _mm512_permutexvar_epi8(bytes.into(), _mm512_broadcast_i32x4(cast(table))))
    }

    #[inline(always)]
    fn dot_bytes(self, sums: i32x16<Self>, weights: u8x64<Self>, inputs: [i8; 4]) -> i32x16<Self> {
        intrinsics!(self => _mm512_dpbusd_epi32(sums.into(), weights.into(), _mm512_set1_epi32(cast(inputs))))
    }
}
