//! What every integer format comes down to. For weight `i` of a block, in group `g = i / group`:
//!
//! `weight = scale · factors[g] · value(codes[i]) − min · min_factors[g]`
//!
//! Each of the two products is exact in f32, so a weight is rounded once.

use half::f16;

/// A block of one group, whose factors are 1.
pub(crate) const SMALL_BLOCK: usize = 32;
/// A block of several groups.
pub(crate) const LARGE_BLOCK: usize = 256;
const MOST_GROUPS: usize = 16;

/// The values of [`Values::Table`]. They lie closer together near zero, where most weights are.
pub(crate) const TABLE: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Values {
    /// The code minus `zero`.
    Linear { zero: u8 },
    /// An entry of [`TABLE`].
    Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Coding {
    /// Of a code: 2 to 6, or 8.
    pub bits: usize,
    pub values: Values,
    /// [`SMALL_BLOCK`] or [`LARGE_BLOCK`].
    pub block: usize,
    /// The weights that share their factors: 16 or 32.
    pub group: usize,
    /// If not, `min` is zero. If so, the values are linear from zero.
    pub has_mins: bool,
}

impl Coding {
    /// The bits that a back end keeps for a code. Two more widths would not be worth their kernels.
    pub const fn held_bits(self) -> usize {
        if self.bits < 4 { 4 } else { self.bits }
    }

    pub const fn value(self, code: u8) -> i8 {
        match self.values {
            Values::Linear { zero } => code.wrapping_sub(zero) as i8,
            Values::Table => TABLE[code as usize],
        }
    }
}

/// The two floats of a block.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub scale: f16,
    pub min: f16,
}

impl Header {
    /// The larger magnitude, or NaN if either is.
    pub(super) fn largest(self) -> f16 {
        const MAGNITUDE: u16 = 0x7fff;
        f16::from_bits(u16::max(self.scale.to_bits() & MAGNITUDE, self.min.to_bits() & MAGNITUDE))
    }
}

/// A block with a byte for each code and factor. A small block uses only the first 32 codes.
pub(crate) struct Block {
    pub header: Header,
    pub codes: [u8; LARGE_BLOCK],
    pub factors: [i8; MOST_GROUPS],
    /// At most 63.
    pub min_factors: [u8; MOST_GROUPS],
}

impl Block {
    /// Its factors are 1, as a small block's must stay.
    pub const ZEROS: Self = Self {
        header: Header { scale: f16::ZERO, min: f16::ZERO },
        codes: [0; LARGE_BLOCK],
        factors: [1; MOST_GROUPS],
        min_factors: [1; MOST_GROUPS],
    };

    pub fn decode(&self, coding: Coding, weights: &mut [f32]) {
        let groups = weights.chunks_exact_mut(coding.group).zip(self.codes.chunks_exact(coding.group));
        for (group, (weights, codes)) in groups.enumerate() {
            let weight_of = self.weights_in(coding, group);
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = weight_of(code);
            }
        }
    }

    /// The largest magnitude. Values rise with their codes, so it is at the least or the greatest code of some group.
    #[cfg(feature = "wgpu")]
    pub fn largest_weight(&self, coding: Coding) -> f32 {
        let mut largest = 0.0_f32;
        for (group, codes) in self.codes[..coding.block].chunks_exact(coding.group).enumerate() {
            let weight_of = self.weights_in(coding, group);
            let least = codes.iter().copied().fold(u8::MAX, u8::min);
            let greatest = codes.iter().copied().fold(0, u8::max);
            largest = largest.max(weight_of(least).abs()).max(weight_of(greatest).abs());
        }
        largest
    }

    /// The weight for each code, in one group.
    fn weights_in(&self, coding: Coding, group: usize) -> impl Fn(u8) -> f32 {
        let scale = self.header.scale.to_f32() * f32::from(self.factors[group]);
        let min = self.header.min.to_f32() * f32::from(self.min_factors[group]);
        move |code| scale * f32::from(coding.value(code)) - min
    }
}

/// Where a block's second f16 is, in bytes, and what is done with it.
#[derive(Clone, Copy)]
pub(super) enum Min {
    None,
    Subtracted { at: usize },
    Added { at: usize },
}

/// A format's block, as a file holds it. Its fields are bytes, so it may lie anywhere.
pub(super) trait Stored: bytemuck::Pod {
    const NAME: &str;
    const CODING: Coding;
    /// Where its f16 scale is, in bytes.
    const SCALE_AT: usize;
    const MIN: Min;

    /// Writes its codes, and the factors that it has.
    fn unpack(&self, to: &mut Block);
}

/// A [`Stored`] type as a value.
pub(crate) struct Spec {
    pub name: &'static str,
    pub coding: Coding,
    pub block_bytes: usize,
    scale_at: usize,
    min: Min,
    unpack: fn(&[u8], &mut Block),
}

impl Spec {
    pub(super) const fn of<S: Stored>() -> Self {
        Self {
            name: S::NAME,
            coding: S::CODING,
            block_bytes: size_of::<S>(),
            scale_at: S::SCALE_AT,
            min: S::MIN,
            unpack: |bytes, to| bytemuck::from_bytes::<S>(bytes).unpack(to),
        }
    }

    #[inline]
    pub fn header(&self, bytes: &[u8]) -> Header {
        let float = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let min = match self.min {
            Min::None => f16::ZERO,
            Min::Subtracted { at } => float(at),
            Min::Added { at } => -float(at),
        };
        Header { scale: float(self.scale_at), min }
    }

    pub fn set_header(&self, bytes: &mut [u8], header: Header) {
        let mut set = |at: usize, float: f16| bytes[at..at + size_of::<f16>()].copy_from_slice(&float.to_le_bytes());
        set(self.scale_at, header.scale);
        match self.min {
            Min::None => {}
            Min::Subtracted { at } => set(at, header.min),
            Min::Added { at } => set(at, -header.min),
        }
    }

    /// `to` must begin as [`Block::ZEROS`], and may then take any number of this format's blocks.
    #[inline]
    pub(super) fn unpack(&self, bytes: &[u8], to: &mut Block) {
        to.header = self.header(bytes);
        (self.unpack)(bytes, to);
    }

    pub fn decode(&self, bytes: &[u8], weights: &mut [f32]) {
        let mut block = Block::ZEROS;
        self.unpack(bytes, &mut block);
        block.decode(self.coding, weights);
    }
}

/// Spreads fields of `BITS` to a byte each. Each run of `RUN` bytes gives all of its lowest fields first, then all of
/// the next, and so on.
#[inline(always)]
pub(super) fn fields<const BITS: usize, const RUN: usize>(bytes: &[u8], to: &mut [u8]) {
    for_each_field::<BITS, RUN>(bytes, to, |to, field| *to = field);
}

/// Spreads fields in the same way, and puts each above the `low_bits` that are there.
#[inline(always)]
pub(super) fn high_fields<const BITS: usize, const RUN: usize>(bytes: &[u8], low_bits: usize, to: &mut [u8]) {
    for_each_field::<BITS, RUN>(bytes, to, |to, field| *to |= field << low_bits);
}

#[inline(always)]
fn for_each_field<const BITS: usize, const RUN: usize>(bytes: &[u8], to: &mut [u8], put: impl Fn(&mut u8, u8)) {
    let per_byte = u8::BITS as usize / BITS;
    for (run, to) in bytes.as_chunks::<RUN>().0.iter().zip(to.as_chunks_mut::<RUN>().0.chunks_exact_mut(per_byte)) {
        for (place, to) in to.iter_mut().enumerate() {
            for (to, byte) in to.iter_mut().zip(run) {
                put(to, byte >> (place * BITS) & ((1 << BITS) - 1));
            }
        }
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use super::*;
    use crate::formats::{Decoder, Format};

    #[test]
    fn the_largest_weight_is_that_of_the_decoded_block() {
        for format in Format::ALL {
            let Decoder::Integers(spec) = format.decoder() else { continue };
            for seed in 0..20_usize {
                let mixed = |index: usize| ((index + 1) * (2 * seed + 1) * 40_503) >> 7;
                let block = Block {
                    header: Header { scale: f16::from_f32(-0.3), min: f16::from_f32(seed as f32) },
                    codes: std::array::from_fn(|index| (mixed(index) % (1 << spec.coding.bits)) as u8),
                    factors: std::array::from_fn(|index| mixed(index) as i8),
                    min_factors: std::array::from_fn(|index| (mixed(index) % 64) as u8),
                };
                let mut weights = vec![0.0_f32; spec.coding.block];
                block.decode(spec.coding, &mut weights);
                let largest = weights.into_iter().map(f32::abs).fold(0.0, f32::max);
                assert_eq!(block.largest_weight(spec.coding), largest, "{format}");
            }
        }
    }
}
