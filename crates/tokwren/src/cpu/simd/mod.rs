//! The choice of instruction set, and what kernels need of one.
//!
//! Kernels are written once, generic over [`Isa`], in vectors of one register. Code gets a level's instructions by
//! being inlined into [`vectorize`], so a kernel is `#[inline(always)]` or opens a `vectorize` of its own.

/// Calls intrinsics, and gives their result the type of a vector.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($simd:ident => $body:expr) => {{
        // SAFETY: the token proves that the processor has its level's instructions, and these touch no memory.
        let register = unsafe { $body };
        register.simd_into($simd)
    }};
}

#[cfg(target_arch = "aarch64")]
mod arm;
mod maths;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use fearless_simd::prelude::*;
use fearless_simd::{Fallback, f32x4};
use half::f16;

pub(crate) use self::maths::{exp, sigmoid, tanh};
use crate::{Error, Result};

/// A register of f32.
pub(crate) type V<S> = <S as Simd>::f32s;
/// A whole number of vectors at every level.
pub(crate) const MOST_LANES: usize = 16;
pub(crate) const CACHE_LINE: usize = 64;

/// An instruction set: the portable operations of [`Simd`], and those that it lacks. Slices hold one vector's worth.
pub(crate) trait Isa: Simd {
    const LANES: usize = Self::f32s::LEN;
    /// Whether there are 32 vector registers, which hold twice the tile that 16 do.
    const ROOMY: bool;

    fn widen_f16(self, from: &[f16]) -> V<Self>;
    fn narrow_f16(self, values: V<Self>, to: &mut [f16]);
    fn widen_u16(self, from: &[u16]) -> Self::u32s;
    /// The values must fit.
    fn narrow_u16(self, values: Self::u32s, to: &mut [u16]);
    fn widen_u8(self, from: &[u8]) -> Self::u32s;

    /// The sum of each of four vectors.
    fn sum_each(self, vectors: [V<Self>; 4]) -> f32x4<Self>;

    /// The entry of `table` that the low nibble of each byte names.
    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: Self::u8s) -> Self::u8s {
        Self::u8s::block_splat(table.simd_into(self)).swizzle_dyn_within_blocks(bytes & 15)
    }

    /// Adds to each lane of `sums` the products of its four `weights`, all below 128, with four `inputs`.
    ///
    /// A lane may be kept as two wrapping 16-bit halves: one for the first two products, and one for the last two.
    fn dot_bytes(self, sums: Self::i32s, weights: Self::u8s, inputs: [i8; 4]) -> Self::i32s;

    /// The lane from which [`Self::dot_bytes`] starts, if its halves are to start from these.
    #[inline(always)]
    fn start_sums(halves: [i16; 2]) -> i32 {
        i32::from(halves[0]) + i32::from(halves[1])
    }

    /// `high · base + low`, of two results of [`Self::dot_bytes`] whose halves ended within 16 bits.
    #[inline(always)]
    fn join_sums(self, high: Self::i32s, base: i16, low: Self::i32s) -> Self::i32s {
        high * i32::from(base) + low
    }

    /// Prefetches for a run of memory that is being read `bytes` at a time, and has got to `address`. `ahead` is the
    /// distance that suits the kernel if lines go straight to the first cache.
    #[inline(always)]
    fn prefetch_run(address: usize, bytes: usize, ahead: usize) {
        prefetch_bytes(address + ahead, bytes);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> V<Self> {
        V::<Self>::splat(self, value)
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> V<Self> {
        V::<Self>::from_slice(self, from)
    }

    /// 0, 1, 2 and so on.
    #[inline(always)]
    fn lane_numbers(self) -> V<Self> {
        self.load(&[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.][..Self::LANES])
    }
}

/// One of the [`Isa`]s, with the proof that this processor has it.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Portable(Fallback),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    /// Only with the dot-product extension.
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
}

impl Level {
    /// What this processor has, best first.
    pub(super) fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx512().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            arm::detect().map(Self::Neon),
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
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }
}

/// Evaluates `$body` with a level's instructions enabled: the level of the token `$simd`, or else `$level`, whose
/// token `$simd` is then bound to.
macro_rules! vectorize {
    ($simd:ident => $body:expr) => {
        fearless_simd::Simd::vectorize(
            $simd,
            #[inline(always)]
            move || $body,
        )
    };
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            $crate::cpu::simd::Level::Portable($simd) => vectorize!($simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Level::Avx2($simd) => vectorize!($simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Level::Avx512($simd) => vectorize!($simd => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Level::Neon($simd) => vectorize!($simd => $body),
        }
    };
}
pub(crate) use vectorize;

/// Covers `0..$count` with register tiles, each of the first size that fits: evaluates `$body` with `$first` bound to
/// a tile's start, and the constant `$size` to its size.
macro_rules! for_tiles {
    ($first:ident in $count:expr, $size:ident in [$($each:literal $(if $allowed:expr)?),+] => $body:expr) => {{
        let mut $first = 0;
        while $first < $count {
            $(if $(const { $allowed } &&)? $count - $first >= $each {
                const $size: usize = $each;
                $body;
                $first += $size;
                continue;
            })+
        }
    }};
}
pub(crate) use for_tiles;

/// Asks for a cache line that will be used soon. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch(address);
    #[cfg(target_arch = "aarch64")]
    arm::prefetch(address);
    let _ = address;
}

/// Asks for as many cache lines as `bytes` fill, from the one at `address` on.
#[inline(always)]
pub(crate) fn prefetch_bytes(address: usize, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch(address + line * CACHE_LINE);
    }
}
