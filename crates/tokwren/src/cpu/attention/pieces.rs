//! Cutting a call into pieces. A tile has several only when it is long beside a thread's share of all the work.

use std::ops::Range;

use super::call::{Call, Sequence};

/// Rows in a tile, at most.
pub(super) const ROWS: usize = 16;
/// KV heads in a task, at most.
pub(super) const SPAN: usize = 8;
/// Keys in a block.
pub(super) const KEYS: usize = 32;
const PIECES_PER_THREAD: usize = 4;
const LEAST_PIECE: usize = 256;

/// Some of the keys that a tile sees.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub sequence: Sequence,
    pub first_row: usize,
    pub rows: usize,
    /// Empty if the sequence is broken.
    pub keys: (usize, usize),
    /// 1 if the sequence's outputs are NaN.
    pub broken: usize,
    /// Which piece of how many.
    pub rank: (usize, usize),
    /// Where the states of a tile with several pieces begin.
    pub first_state: usize,
}

/// The most tasks that split tiles make: each piece of theirs holds at least half of a full piece's keys.
pub(super) fn split_tasks(threads: usize) -> usize {
    2 * PIECES_PER_THREAD * threads
}

impl Call<'_> {
    /// The rows of each of a sequence's tiles, and the keys that the tile sees.
    fn tiles(self, sequence: Sequence) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let rows = sequence.queries * self.ratio;
        (0..rows).step_by(ROWS).map(move |first| {
            let end = rows.min(first + ROWS);
            (first..end, self.visible(&sequence, first / self.ratio..end.div_ceil(self.ratio)))
        })
    }

    /// The KV heads of a task, as many as leave every thread some tasks, and the most keys of a piece.
    fn task_size(self, threads: usize) -> (usize, usize) {
        let lengths = self.sequences().flat_map(|sequence| self.tiles(sequence)).map(|(_, keys)| keys.len());
        let (work, longest) = lengths.fold((0usize, 1), |(work, most), len| (work.saturating_add(len), len.max(most)));
        let whole = self.options.batch_invariant || threads == 1;
        let most_pieces = work / if whole { longest } else { longest.min(LEAST_PIECE) };
        let times_heads = |count: usize, span| count.saturating_mul(self.kv_heads.div_ceil(span));
        let enough = |&span: &usize| threads == 1 || times_heads(most_pieces, span) >= 2 * threads;
        let span = [SPAN, SPAN / 2, SPAN / 4].into_iter().find(enough).unwrap_or(1);
        let share = times_heads(work, span).div_ceil(PIECES_PER_THREAD * threads);
        (span, if whole { usize::MAX } else { share.max(LEAST_PIECE) })
    }

    /// Fills the first of `pieces`, and returns those, with the KV heads of a task.
    pub fn divide(self, threads: usize, pieces: &mut [Piece]) -> (&[Piece], usize) {
        let ((span, longest), mut count, mut first_state) = (self.task_size(threads), 0, 0);
        for sequence in self.sequences() {
            let broken = usize::from(self.is_broken(&sequence));
            for (rows, keys) in self.tiles(sequence) {
                let (first_row, rows, len) = (rows.start, rows.len(), if broken == 1 { 0 } else { keys.len() });
                let parts = len.div_ceil(longest).max(1);
                let cut = |part: usize| keys.start + len.min((len * part / parts).next_multiple_of(KEYS));
                for part in 0..parts {
                    let (keys, rank) = ((cut(part), cut(part + 1)), (part, parts));
                    pieces[count] = Piece { sequence, first_row, rows, keys, broken, rank, first_state };
                    count += 1;
                }
                first_state += if parts > 1 { parts * self.kv_heads * rows } else { 0 };
            }
        }
        (&pieces[..count], span)
    }

    /// The query (within its sequence) and head of each row of a tile.
    #[inline(always)]
    pub fn rows(self, piece: &Piece, kv_head: usize) -> impl Iterator<Item = (usize, usize)> {
        let ratio = self.ratio;
        (piece.first_row..piece.first_row + piece.rows).map(move |row| (row / ratio, kv_head * ratio + row % ratio))
    }
}
