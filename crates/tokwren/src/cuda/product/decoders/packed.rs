//! What the layouts of all packed formats share, as `packed.cuh` describes it. A line is the tiles of 16 rows.

use rayon::prelude::*;

use crate::{
    Result,
    cuda::{
        product::tile::{TILE_COLUMNS, TILE_ROWS},
        runtime::{Constant, Constants, WARP_LANES, constants},
    },
    formats::{Shape, zeroed},
};

/// Four lanes share each pair of rows.
pub const PAIRS: usize = TILE_ROWS / 2;
pub const PAIR_LANES: usize = WARP_LANES / PAIRS;
/// A step is the columns of one operand. A lane has two columns in each half of it.
pub const STEP_COLUMNS: usize = 16;
pub const STEPS: usize = TILE_COLUMNS / STEP_COLUMNS;
/// The words of a tile that has one for each lane and step.
pub const PLANE_WORDS: usize = WARP_LANES * STEPS;

/// Where a lane has its word for a step, within a plane.
pub const fn place(pair: usize, lane: usize, step: usize) -> usize {
    (pair * PAIR_LANES + lane) * STEPS + step
}

/// The first of a lane's two columns in the left half of a step (0), or the right (1).
pub const fn column(lane: usize, half: usize) -> usize {
    half * STEP_COLUMNS / 2 + 2 * lane
}

/// Deals a step of a pair of rows whose codes are bytes to two planes, one for each half of the step.
pub fn deal_bytes(even: &[u8; STEP_COLUMNS], odd: &[u8; STEP_COLUMNS], pair: usize, step: usize, tile: &mut [u32]) {
    for half in 0..2 {
        for lane in 0..PAIR_LANES {
            let first = column(lane, half);
            let bytes = [even[first], odd[first], even[first + 1], odd[first + 1]];
            tile[half * PLANE_WORDS + place(pair, lane, step)] = u32::from_le_bytes(bytes);
        }
    }
}

/// The sizes of a format's parts. Each is a multiple of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Of a tile, as is the next.
    pub code_bytes: usize,
    pub own_scale_bytes: usize,
    /// Of a span.
    pub shared_scale_bytes: usize,
    pub span_tiles: usize,
}

/// One line's part of the packed weights, zeroed, and where its weights are.
pub struct Line<'a> {
    pub expert: usize,
    pub first_row: usize,
    pub codes: &'a mut [u32],
    pub scales: &'a mut [u8],
}

impl Layout {
    /// What a tile takes in shared memory.
    pub const fn tile_bytes(self) -> usize {
        self.code_bytes + self.own_scale_bytes + self.shared_scale_bytes
    }

    pub const fn code_words(self) -> usize {
        self.code_bytes / size_of::<u32>()
    }

    const fn span_scale_bytes(self) -> usize {
        self.span_tiles * self.own_scale_bytes + self.shared_scale_bytes
    }

    /// Where a tile's own scales begin, among those of its line.
    pub const fn own_scales_at(self, tile: usize) -> usize {
        tile / self.span_tiles * self.span_scale_bytes() + tile % self.span_tiles * self.own_scale_bytes
    }

    /// The same for those that it shares.
    pub const fn shared_scales_at(self, tile: usize) -> usize {
        tile / self.span_tiles * self.span_scale_bytes() + self.span_tiles * self.own_scale_bytes
    }

    pub fn constants(self, earlier: Constants, header: &'static str) -> Constants {
        constants! {
            ..earlier,
            DECODER: Constant::Header(header),
            CODE_BYTES: self.code_bytes,
            OWN_SCALE_BYTES: self.own_scale_bytes,
            SHARED_SCALE_BYTES: self.shared_scale_bytes,
            SPAN_TILES: self.span_tiles,
        }
    }

    pub fn bytes(self, Shape { experts, rows, columns }: Shape) -> usize {
        let tiles = experts * rows.div_ceil(TILE_ROWS) * columns.div_ceil(TILE_COLUMNS);
        tiles * self.code_bytes + tiles / self.span_tiles * self.span_scale_bytes()
    }

    /// Has `fill` pack each line, and calls `write` with the offset and bytes of each piece of the result. Each thread
    /// packs and writes pieces of its own.
    pub fn pack(
        self,
        shape: Shape,
        fill: impl Fn(Line) + Sync,
        write: impl Fn(usize, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        /// A piece is still in the core's cache when it is written.
        const PIECE_BYTES: usize = 1 << 20;
        let expert_lines = shape.rows.div_ceil(TILE_ROWS);
        let lines = shape.experts * expert_lines;
        let line_tiles = shape.columns.div_ceil(TILE_COLUMNS);
        let line_code_words = line_tiles * self.code_words();
        let line_code_bytes = line_tiles * self.code_bytes;
        let line_scale_bytes = line_tiles / self.span_tiles * self.span_scale_bytes();
        let piece_lines = (PIECE_BYTES / line_code_bytes).max(1);

        (0..lines).into_par_iter().step_by(piece_lines).try_for_each(|first_line| {
            let count = piece_lines.min(lines - first_line);
            let mut codes: Vec<u32> = zeroed(count * line_code_words)?;
            let mut scales: Vec<u8> = zeroed(count * line_scale_bytes)?;
            let parts = codes.chunks_mut(line_code_words).zip(scales.chunks_mut(line_scale_bytes));
            for (line, (codes, scales)) in (first_line..).zip(parts) {
                fill(Line { expert: line / expert_lines, first_row: line % expert_lines * TILE_ROWS, codes, scales });
            }
            write(first_line * line_code_bytes, bytemuck::cast_slice(&codes))?;
            write(lines * line_code_bytes + first_line * line_scale_bytes, &scales)
        })
    }
}
