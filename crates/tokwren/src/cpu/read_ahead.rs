//! Reading weights while there is nothing else to do. Between two products of a step lie barriers and small ops, which
//! leave memory idle. A recorded step's dense weights are known, so a helper that is waiting brings its own share of
//! the next matrix into its cache.
//!
//! All of this is a hint: an address that is stale or torn costs time, and nothing more.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::simd::CACHE_LINE;

/// The most that a helper reads of a matrix, which must stay in its second cache.
const MOST_BYTES: usize = 256 << 10;
/// What it asks for between two looks for work.
const PIECE_BYTES: usize = 16 * CACHE_LINE;

/// A small matrix, such as a router's, would only hide a large one behind it.
pub(super) fn is_worth_reading_ahead(matrix: &Range<usize>, threads: usize) -> bool {
    matrix.len() / threads >= MOST_BYTES / 8
}

/// The address and length of the matrix that comes next.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Coming([AtomicUsize; 2]);

impl Coming {
    pub fn show(&self, matrix: &Range<usize>) {
        self.0[0].store(matrix.start, Relaxed);
        self.0[1].store(matrix.len(), Relaxed);
    }
}

/// One helper's way through its share of each matrix.
pub(super) struct Reader {
    worker: usize,
    workers: usize,
    matrix: usize,
    asked_bytes: usize,
}

impl Reader {
    pub fn new(worker: usize, workers: usize) -> Self {
        Self { worker, workers, matrix: 0, asked_bytes: 0 }
    }

    /// The addresses to ask for next, if it wants any more.
    pub fn next(&mut self, coming: &Coming) -> Option<Range<usize>> {
        let [matrix, bytes] = coming.0.each_ref().map(|word| word.load(Relaxed));
        if matrix != self.matrix {
            (self.matrix, self.asked_bytes) = (matrix, 0);
        }
        let share = bytes / self.workers;
        (self.asked_bytes < share.min(MOST_BYTES)).then(|| {
            let start = matrix + self.worker * share + self.asked_bytes;
            self.asked_bytes += PIECE_BYTES;
            start..start + PIECE_BYTES
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_asks_once_for_the_start_of_its_share() {
        const MIB: usize = 1 << 20;
        let (small, large) = (16 * MIB..17 * MIB, 32 * MIB..48 * MIB);
        let (coming, mut reader) = (Coming::default(), Reader::new(2, 8));
        for (matrix, start, bytes) in
            [(&small, 16 * MIB + MIB / 4, MIB / 8), (&small, 0, 0), (&large, 36 * MIB, MOST_BYTES), (&(0..0), 0, 0)]
        {
            coming.show(matrix);
            assert!(std::iter::from_fn(|| reader.next(&coming)).flatten().eq(start..start + bytes), "{matrix:x?}");
        }
    }
}
