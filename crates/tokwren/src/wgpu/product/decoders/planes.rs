//! The layout of all quantised weights, which `planes.wgsl` reads.
//!
//! A format is some planes, one after another: codes, scales and so on. A plane has an entry of one, two or four bytes
//! for every so many columns of a row. Rows are padded with zeros to whole octets, and the entries of an octet's rows
//! lie side by side. So one load gets them all, and neighbouring threads load neighbouring bytes.
//!
//! Eight entries of four bytes are too many for a load, so such a plane has each octet in two parts, of four rows each.
//! A plane is `[experts, octets, parts, entries of a row, rows of a part]`.

use rayon::prelude::*;

use super::decoder::{Decoder, Input, OCTET, RowSizes, USUAL_FILL, USUAL_OPERANDS};
use crate::{
    DType, Result,
    formats::Shape,
    layout::RawView,
    wgpu::runtime::{STAGED_BYTES, VECTOR_BYTES, WORD, pieces},
};

#[derive(Clone, Copy)]
pub struct Plane {
    /// Of its tensor in the shader.
    pub name: &'static str,
    /// The columns that an entry is for.
    pub columns: usize,
    /// Zero where a format does without the plane, which then reads as zeros.
    pub entry_bytes: usize,
}

/// The last plane of every format whose scales do not tell how large its weights are. It has a signed byte for each
/// row, whose weights are divided by two to that power on matrices.
pub const EXPONENTS: Plane = Plane { name: "exponents", columns: usize::MAX, entry_bytes: 1 };

/// The entry of [`EXPONENTS`] for a row with this largest magnitude, as `fitting_exponent` of `scaling.wgsl` gives it.
pub fn exponent_entry(largest: f32) -> u32 {
    const MANTISSA_BITS: u32 = 23;
    const BIAS: i32 = 127;
    const FITTED: i32 = 14;
    const LEAST: i32 = -126;
    // Zeros may have any scale, which the least exponent would make infinite.
    if largest == 0.0 {
        return 0;
    }
    let exponent = (largest.to_bits() >> MANTISSA_BITS) as i32 - BIAS;
    (exponent - FITTED).max(LEAST) as u32
}

impl Plane {
    fn part_rows(&self) -> usize {
        OCTET.min(VECTOR_BYTES / self.entry_bytes.max(1))
    }

    fn load_bytes(&self) -> usize {
        self.part_rows() * self.entry_bytes
    }

    fn part_bytes(&self, shape: Shape) -> usize {
        shape.columns.div_ceil(self.columns) * self.load_bytes()
    }

    fn parts(&self) -> usize {
        OCTET / self.part_rows()
    }

    fn octet_bytes(&self, shape: Shape) -> usize {
        self.parts() * self.part_bytes(shape)
    }

    fn bytes(&self, shape: Shape) -> usize {
        all_octets(shape) * self.octet_bytes(shape)
    }

    /// Puts one row's entries among those of its octet.
    fn place_row(&self, shape: Shape, row: usize, entries: &[u32], octet: &mut [u8]) {
        let part = row / self.part_rows();
        let part_bytes = self.part_bytes(shape);
        let room = &mut octet[part * part_bytes..][..part_bytes];
        let in_part = row % self.part_rows();
        match self.entry_bytes {
            0 => {}
            1 => spread::<1>(entries, in_part, self.part_rows(), room),
            2 => spread::<2>(entries, in_part, self.part_rows(), room),
            _ => spread::<WORD>(entries, in_part, self.part_rows(), room),
        }
    }
}

/// Writes the low bytes of each entry to every `step`th place, from `first` on.
fn spread<const BYTES: usize>(entries: &[u32], first: usize, step: usize, room: &mut [u8]) {
    let (places, _) = room.as_chunks_mut::<BYTES>();
    for (load, entry) in places.chunks_exact_mut(step).zip(entries) {
        load[first].copy_from_slice(&entry.to_le_bytes()[..BYTES]);
    }
}

fn octets_per_expert(shape: Shape) -> usize {
    shape.rows.div_ceil(OCTET)
}

fn all_octets(shape: Shape) -> usize {
    shape.experts * octets_per_expert(shape)
}

pub fn packed_bytes(planes: &[Plane], shape: Shape) -> usize {
    planes.iter().map(|plane| plane.bytes(shape)).sum()
}

/// A decoder with no constants, of weights that were packed at `address`. Each plane is a tensor of words.
pub fn decoder(shader: &'static str, planes: &[Plane], shape: Shape, mut address: usize) -> Result<Decoder> {
    let mut inputs = Vec::new();
    for plane in planes {
        let words = [shape.experts, octets_per_expert(shape), plane.parts(), plane.part_bytes(shape) / WORD];
        let view = RawView::contiguous(address, DType::I32, &words)?;
        inputs.push(Input { name: plane.name, view, width: plane.load_bytes() / WORD });
        address += plane.bytes(shape);
    }
    let exponents = inputs.pop_if(|input| input.name == EXPONENTS.name);
    let row_sizes = exponents.map_or(RowSizes::InScales, RowSizes::Packed);
    // A token's experts are faster with twice the threads of a dense matrix.
    let fill = if shape.experts > 1 { 2 * USUAL_FILL } else { USUAL_FILL };
    Ok(Decoder {
        shader,
        operands: USUAL_OPERANDS,
        constants: Vec::new(),
        inputs,
        row_sizes,
        rows_per_index: OCTET,
        fill,
    })
}

/// Packs a bounded number of bytes at a time, and gives `write` each piece with its offset.
///
/// `push_row` takes an expert and a row, which may be padding, and adds that row's entries to a list for each plane.
pub fn pack<const N: usize>(
    planes: [Plane; N],
    shape: Shape,
    push_row: impl Fn(usize, usize, &mut [Vec<u32>; N]) + Sync,
    mut write: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let octet_bytes = planes.map(|plane| plane.octet_bytes(shape));
    let mut staged = [const { Vec::new() }; N];
    for octets in pieces(all_octets(shape), STAGED_BYTES / octet_bytes.iter().sum::<usize>()) {
        let rooms = rooms(&mut staged, octet_bytes, octets.len());
        rooms.into_par_iter().zip(octets.clone()).for_each(|(room, octet)| {
            pack_octet(&planes, shape, &push_row, octet, room);
        });
        for (index, bytes) in staged.iter().enumerate() {
            if !bytes.is_empty() {
                let plane_start = packed_bytes(&planes[..index], shape);
                write(plane_start + octets.start * octet_bytes[index], bytes)?;
            }
        }
    }
    Ok(())
}

/// Sizes each plane's memory for some octets, and gives each of those its share of every plane.
fn rooms<const N: usize>(staged: &mut [Vec<u8>; N], octet_bytes: [usize; N], octets: usize) -> Vec<[&mut [u8]; N]> {
    let mut rooms: Vec<[&mut [u8]; N]> = (0..octets).map(|_| std::array::from_fn(|_| Default::default())).collect();
    for (plane, bytes) in staged.iter_mut().enumerate() {
        bytes.resize(octets * octet_bytes[plane], 0);
        for (room, share) in rooms.iter_mut().zip(bytes.chunks_exact_mut(octet_bytes[plane].max(1))) {
            room[plane] = share;
        }
    }
    rooms
}

/// `octet` counts through all experts.
fn pack_octet<const N: usize>(
    planes: &[Plane; N],
    shape: Shape,
    push_row: impl Fn(usize, usize, &mut [Vec<u32>; N]),
    octet: usize,
    room: [&mut [u8]; N],
) {
    let expert = octet / octets_per_expert(shape);
    let first_row = octet % octets_per_expert(shape) * OCTET;
    let mut entries = planes.map(|plane| Vec::with_capacity(shape.columns.div_ceil(plane.columns)));
    for row in 0..OCTET {
        push_row(expert, first_row + row, &mut entries);
        for (index, plane) in planes.iter().enumerate() {
            plane.place_row(shape, row, &entries[index], room[index]);
            entries[index].clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exponent_fits_a_signed_byte_and_brings_its_row_just_within_f16() {
        for largest in [1e-33, 0.02, 1.0, 1.999, 65_504.0, f32::MAX] {
            let exponent = exponent_entry(largest) as i8;
            let fitted = f64::from(largest) / 2_f64.powi(exponent.into());
            assert!((16_384.0..32_768.0).contains(&fitted), "{largest} becomes {fitted}");
        }
        assert_eq!(exponent_entry(1e-44) as i8, -126);
        assert_eq!(exponent_entry(0.0), 0);
    }
}
