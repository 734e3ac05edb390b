//! Attention. A row is one query head of one token, and a tile is up to 16 rows of a sequence that share a KV head,
//! so they share one pass over its keys. A task is a tile's piece of the context, for one KV head. Tiles have several
//! pieces only when they are long beside a thread's share of all the work.

use std::ops::Range;

use super::{
    Cpu,
    convert::{slice_at, slice_at_mut},
    merge::State,
    simd::*,
};
use crate::{
    ops::{
        limits::HEAD_DIM,
        plans::{AttentionPlan, CacheLayout},
    },
    view::RawView,
    workspace::Scratch,
};

const ROWS: usize = 16;
/// Keys that are widened to f32 together.
const KEYS: usize = 16;
const PIECES_PER_THREAD: usize = 4;
const LEAST_PIECE: usize = 256;

#[derive(Clone, Copy)]
struct Sequence {
    index: usize,
    first_token: usize,
    queries: usize,
    length: i64,
    start: i64,
}

#[derive(Clone, Copy)]
struct Piece {
    sequence: Sequence,
    first_row: usize,
    /// Empty if the sequence is broken.
    keys: (usize, usize),
    /// 1 if the sequence's outputs are NaN.
    broken: usize,
    /// Which piece of how many.
    rank: (usize, usize),
    /// Where the states of a tile with several pieces begin.
    first_state: usize,
}

/// Split pieces hold at least half of a full piece's keys, which bounds their number.
fn split_pieces(threads: usize) -> usize {
    2 * PIECES_PER_THREAD * threads
}

fn scratch_pieces(threads: usize, tokens: usize, q_heads: usize) -> [usize; 2] {
    let pieces = tokens * q_heads.div_ceil(ROWS) + split_pieces(threads);
    [pieces * size_of::<Piece>(), split_pieces(threads) * ROWS * size_of::<State>()]
}

pub(super) fn scratch_bytes(threads: usize, tokens: usize, q_heads: usize) -> usize {
    Scratch::room(&scratch_pieces(threads, tokens, q_heads))
}

/// A validated plan whose views are still borrowed. Its methods keep their indices within the plan's shapes.
#[derive(Clone, Copy)]
struct Call<'a>(&'a AttentionPlan);

impl std::ops::Deref for Call<'_> {
    type Target = AttentionPlan;

    fn deref(&self) -> &AttentionPlan {
        self.0
    }
}

#[repr(align(32))]
struct Rows<const N: usize>([[f32; HEAD_DIM]; N]);

impl Call<'_> {
    fn int(self, view: Option<RawView>, index: usize) -> Option<i64> {
        // SAFETY: callers pass an i32 option of the plan, and a sequence or token of it.
        view.map(|view| unsafe { view.get::<i32, 1>([index]) }.into())
    }

    fn per_head(self, view: Option<RawView>, head: usize) -> Option<f32> {
        // SAFETY: callers pass a float option of the plan, and one of its query heads.
        view.map(|view| unsafe { view.float([head]) })
    }

    /// The sequences that have queries. Their tokens are disjoint and ascending, whatever the offsets hold.
    fn sequences(self) -> impl Iterator<Item = Sequence> {
        let offset = move |index, least: usize| match self.int(self.options.query_offsets, index) {
            Some(offset) => offset.clamp(least as i64, self.tokens as i64) as usize,
            None => index * self.max_queries,
        };
        let mut end = offset(0, 0);
        (0..self.0.sequences).filter_map(move |index| {
            let first_token = end;
            end = offset(index + 1, first_token);
            let length = self.int(self.options.lengths, index).map_or(self.capacity as i64, |length| length.max(0));
            let start = self.int(self.options.starts, index).map_or(0, |start| start.max(0));
            (end > first_token).then_some(Sequence { index, first_token, queries: end - first_token, length, start })
        })
    }

    fn position(self, sequence: &Sequence, query: usize) -> i64 {
        let by_place = sequence.length - (sequence.queries - query) as i64;
        self.int(self.options.query_positions, sequence.first_token + query).unwrap_or(by_place)
    }

    /// From the first key that any of `queries` sees to just past the last.
    fn visible(self, sequence: &Sequence, queries: Range<usize>) -> Range<usize> {
        let ranges = queries.map(|query| {
            let end = self.position(sequence, query) + 1;
            sequence.start.max(self.options.window.map_or(0, |keys| end - keys as i64))..end.min(sequence.length)
        });
        let hull = ranges.filter(|keys| !keys.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        hull.map_or(0..0, |keys| keys.start as usize..keys.end as usize)
    }

    /// The page and slot of a key below the capacity. The page is unchecked.
    #[inline(always)]
    fn locate(self, sequence: &Sequence, key: usize) -> (usize, usize) {
        let Some(table) = &self.options.page_table else { return (sequence.index, key) };
        let slots = self.k.shape()[2];
        // SAFETY: the table is validated, and has room for `capacity` keys.
        let page = unsafe { table.get::<i32, 2>([sequence.index, key >> slots.trailing_zeros()]) };
        (page as usize, key & (slots - 1))
    }

    fn is_broken(self, sequence: &Sequence) -> bool {
        let ([pages, _, slots, _], keys) = (self.k.shape(), self.visible(sequence, 0..sequence.queries));
        let mut one_per_page = keys.clone().step_by(slots.max(1)).chain(keys.last());
        sequence.length > self.capacity as i64 || one_per_page.any(|key| self.locate(sequence, key).0 >= pages)
    }

    /// The first row of each of a sequence's tiles, and the keys that the tile sees.
    fn tiles(self, sequence: Sequence) -> impl Iterator<Item = (usize, Range<usize>)> {
        let rows = sequence.queries * self.ratio;
        (0..rows).step_by(ROWS).map(move |first| {
            (first, self.visible(&sequence, first / self.ratio..rows.min(first + ROWS).div_ceil(self.ratio)))
        })
    }

    /// Fills `pieces`, and returns how many there are.
    fn divide(self, threads: usize, pieces: &mut [Piece]) -> usize {
        let tiles = self.sequences().flat_map(|sequence| self.tiles(sequence));
        let work = tiles.map(|(_, keys)| keys.len().saturating_mul(self.kv_heads)).fold(0, usize::saturating_add);
        let longest = match self.options.batch_invariant || threads == 1 {
            true => usize::MAX,
            false => work.div_ceil(PIECES_PER_THREAD * threads).max(LEAST_PIECE),
        };
        let (mut count, mut first_state) = (0, 0);
        for sequence in self.sequences() {
            let broken = usize::from(self.is_broken(&sequence));
            for (first_row, keys) in self.tiles(sequence) {
                let len = if broken == 1 { 0 } else { keys.len() };
                let parts = len.div_ceil(longest).max(1);
                for part in 0..parts {
                    let keys = (keys.start + len * part / parts, keys.start + len * (part + 1) / parts);
                    pieces[count] = Piece { sequence, first_row, keys, broken, rank: (part, parts), first_state };
                    count += 1;
                }
                first_state += if parts > 1 { parts * self.kv_heads * ROWS } else { 0 };
            }
        }
        count
    }

    /// The query (within its sequence) and head of each row of a tile.
    #[inline(always)]
    fn rows(self, piece: &Piece, kv_head: usize) -> impl Iterator<Item = (usize, usize)> {
        let (ratio, end) = (self.ratio, (piece.first_row + ROWS).min(piece.sequence.queries * self.ratio));
        (piece.first_row..end).map(move |row| (row / ratio, kv_head * ratio + row % ratio))
    }

    /// Widens `keys` of one half of the cache into `tile`, and prefetches the keys after them.
    #[inline(always)]
    fn widen<S: Simd>(
        self,
        simd: S,
        cache: &CacheLayout,
        piece: &Piece,
        kv_head: usize,
        keys: Range<usize>,
        tile: &mut Rows<KEYS>,
    ) {
        let (view, chunk) = (&cache.view, cache.view.shape()[4]);
        for (key, row) in keys.zip(&mut tile.0) {
            let (page, slot) = self.locate(&piece.sequence, (key + KEYS).min(piece.keys.1 - 1));
            for line in (0..chunk * view.dtype.size()).step_by(64) {
                prefetch(view.at([page, kv_head, slot]) + line);
            }
            let (page, slot) = self.locate(&piece.sequence, key);
            for (index, values) in row[..self.dim].chunks_mut(chunk).enumerate() {
                // SAFETY: a piece has keys only if all of their pages were found to be in range.
                unsafe { view.values([page, kv_head, slot, index]).load(simd, values) };
            }
        }
    }

    /// Takes the keys of `piece` into the states of its rows.
    #[inline(always)]
    fn attend<S: Simd>(self, simd: S, piece: &Piece, kv_head: usize, states: &mut [State; ROWS]) {
        let (sequence, mut queries, mut tile) =
            (&piece.sequence, Rows([[0.0; HEAD_DIM]; ROWS]), Rows([[0.0; HEAD_DIM]; KEYS]));
        // SAFETY: the head is one of the plan's.
        let scale = self.scale * unsafe { self.k.scale_of(kv_head) };
        let mut rows = [const { Row { visible: 0..0, anchor: 0, slope: 0.0 } }; ROWS];
        let mut count = 0;
        for (query, head) in self.rows(piece, kv_head) {
            // SAFETY: the token and head are the plan's, and a row of q has `dim` values.
            unsafe {
                self.q.values([sequence.first_token + query, head]).load(simd, &mut queries.0[count][..self.dim])
            };
            let slope = self.per_head(self.options.alibi_slopes, head).unwrap_or(0.0);
            rows[count] =
                Row { visible: self.visible(sequence, query..query + 1), anchor: self.anchor(sequence, query), slope };
            count += 1;
        }
        let mut weights = [[0.0; KEYS]; ROWS];
        for first in (piece.keys.0..piece.keys.1).step_by(KEYS) {
            let keys = first..piece.keys.1.min(first + KEYS);
            self.widen(simd, &self.k, piece, kv_head, keys.clone(), &mut tile);
            for row in 0..count {
                let scores = scores(simd, &queries.0[row][..self.dim], &tile);
                let logits = rows[row].logits(simd, scores, scale, self.options.soft_cap, &keys);
                weights[row] = states[row].weigh(simd, logits);
            }
            self.widen(simd, &self.v, piece, kv_head, keys.clone(), &mut tile);
            for row in 0..count {
                accumulate(
                    simd,
                    &mut states[row].values[..self.dim.next_multiple_of(32)],
                    &weights[row][..keys.len()],
                    &tile,
                );
            }
        }
    }

    /// ALiBi is measured from here, not from a position far past the keys, where f32 would lose its steps.
    fn anchor(self, sequence: &Sequence, query: usize) -> i64 {
        self.position(sequence, query).min(sequence.length)
    }

    /// Adds the sink to a row's state, and writes the row.
    ///
    /// # Safety
    /// No other thread may write that row.
    #[inline(always)]
    unsafe fn write<S: Simd>(self, simd: S, state: &mut State, token: usize, head: usize) {
        if let Some(sink) = self.per_head(self.options.sinks, head) {
            state.merge(sink, 1.0, &[]);
        }
        // SAFETY: the token and head are the plan's, and the caller has the row to itself.
        unsafe { state.write(simd, self.v.scale_of(head / self.ratio), &self.out, self.options.lse, [token, head]) }
    }

    /// Writes the rows of a tile from their whole states.
    ///
    /// # Safety
    /// No other thread may write that tile.
    #[inline(always)]
    unsafe fn write_tile<S: Simd>(self, simd: S, piece: &Piece, kv_head: usize, states: &mut [State; ROWS]) {
        let sequence = &piece.sequence;
        for ((query, head), state) in self.rows(piece, kv_head).zip(states) {
            let beyond = (self.position(sequence, query) - self.anchor(sequence, query)) as f32;
            state.max -= beyond * self.per_head(self.options.alibi_slopes, head).unwrap_or(0.0);
            if piece.broken == 1 {
                state.sum = f32::NAN;
            }
            // SAFETY: as the caller promises.
            unsafe { self.write(simd, state, sequence.first_token + query, head) };
        }
    }
}

/// What turns one row's scores into logits.
struct Row {
    visible: Range<usize>,
    anchor: i64,
    slope: f32,
}

impl Row {
    #[inline(always)]
    fn logits<S: Simd>(
        &self,
        simd: S,
        mut scores: [V<S>; 2],
        scale: f32,
        cap: Option<f32>,
        keys: &Range<usize>,
    ) -> [V<S>; 2] {
        let place = |key: usize| (key as i64 - keys.start as i64) as f32;
        let (from, to) = (place(self.visible.start), place(self.visible.end.min(keys.end)));
        for (half, score) in scores.iter_mut().enumerate() {
            let places = V::from_fn(simd, |lane| (half * LANES + lane) as f32);
            *score *= scale;
            if let Some(cap) = cap {
                *score = tanh(simd, *score / cap) * cap;
            }
            let biased = (places + (keys.start as i64 - self.anchor) as f32).mul_add(self.slope, *score);
            *score = (places.simd_ge(from) & places.simd_lt(to)).select(biased, V::splat(simd, f32::NEG_INFINITY));
        }
        scores
    }
}

impl State {
    /// Takes in `logits` but for their values, and returns the weights that those should have.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, [a, b]: [V<S>; 2]) -> [f32; KEYS] {
        if a.max(b).simd_gt(self.max).any_true() {
            self.merge(a.max_precise(b).reduce_max_precise(), 0.0, &[]);
        }
        let (a, b) = (exp(simd, a - self.max), exp(simd, b - self.max));
        self.sum += (a + b).reduce_sum();
        a.combine(b).to_array()
    }
}

/// The dot products of a query with 16 keys.
#[inline(always)]
fn scores<S: Simd>(simd: S, query: &[f32], keys: &Rows<KEYS>) -> [V<S>; 2] {
    let mut scores = [V::splat(simd, 0.0); 2];
    for (score, keys) in scores.iter_mut().zip(keys.0.as_chunks::<LANES>().0) {
        let mut sums = [V::splat(simd, 0.0); LANES];
        for (index, &lanes) in vectors(query).iter().enumerate().take(HEAD_DIM / LANES) {
            for (sum, key) in sums.iter_mut().zip(keys) {
                *sum = V::load_array(simd, vectors(key)[index]).mul_add(V::load_array(simd, lanes), *sum);
            }
        }
        *score = sum_each(simd, sums);
    }
    scores
}

/// Adds weighted rows of `tile` to `values`, a multiple of 32 long.
#[inline(always)]
fn accumulate<S: Simd>(simd: S, values: &mut [f32], weights: &[f32], tile: &Rows<KEYS>) {
    for (index, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate().take(HEAD_DIM / 32) {
        let mut sums = [V::splat(simd, 0.0); 4];
        for (&weight, row) in weights.iter().zip(&tile.0) {
            for (sum, &lanes) in sums.iter_mut().zip(vectors(&row.as_chunks::<32>().0[index])) {
                *sum = V::load_array(simd, lanes).mul_add(weight, *sum);
            }
        }
        for (lanes, sum) in vectors_mut(values).iter_mut().zip(sums) {
            (sum + V::load_array(simd, *lanes)).store_array(lanes);
        }
    }
}

pub(super) unsafe fn run(cpu: &Cpu, plan: &AttentionPlan, mut scratch: Scratch) {
    let (call, threads, kv_heads) = (Call(plan), cpu.pool.threads(), plan.kv_heads);
    let [piece_bytes, state_bytes] = scratch_pieces(threads, plan.tokens, kv_heads * plan.ratio);
    // SAFETY: the scratch is ours, and any bits are a valid piece.
    let pieces = unsafe { slice_at_mut(scratch.take(piece_bytes), piece_bytes / size_of::<Piece>()) };
    let count = call.divide(threads, pieces);
    let (pieces, split_states) = (&pieces[..count], scratch.take(state_bytes));
    let states_at = |piece: &Piece, part: usize, kv_head: usize| {
        split_states + (piece.first_state + (part * kv_heads + kv_head) * ROWS) * size_of::<State>()
    };

    cpu.pool.for_each(count * kv_heads, &|task| {
        let (piece, kv_head, mut states) = (&pieces[task / kv_heads], task % kv_heads, [State::EMPTY; ROWS]);
        vectorize!(cpu.level, simd => {
            call.attend(simd, piece, kv_head, &mut states);
            // SAFETY: tiles have disjoint rows, and each piece of a split tile has its own states in the scratch.
            unsafe {
                match piece.rank {
                    (_, 1) => call.write_tile(simd, piece, kv_head, &mut states),
                    (part, _) => slice_at_mut(states_at(piece, part, kv_head), ROWS).copy_from_slice(&states),
                }
            }
        });
    });

    // SAFETY: every task has ended, so the split states are complete and this thread alone writes.
    vectorize!(cpu.level, simd => unsafe {
        for piece in pieces.iter().filter(|piece| piece.rank.0 == 1) {
            for kv_head in 0..kv_heads {
                let mut states = [State::EMPTY; ROWS];
                for part in 0..piece.rank.1 {
                    let parts = slice_at::<State>(states_at(piece, part, kv_head), call.rows(piece, kv_head).count());
                    for (state, part) in states.iter_mut().zip(parts) {
                        state.merge(part.max, part.sum, &part.values);
                    }
                }
                call.write_tile(simd, piece, kv_head, &mut states);
            }
        }
        let first = pieces.first().map_or(0, |piece| piece.sequence.first_token);
        let end = pieces.last().map_or(0, |piece| piece.sequence.first_token + piece.sequence.queries);
        for padding in (0..first).chain(end..plan.tokens) {
            for head in 0..kv_heads * plan.ratio {
                call.write(simd, &mut { State::EMPTY }, padding, head);
            }
        }
    });
}
