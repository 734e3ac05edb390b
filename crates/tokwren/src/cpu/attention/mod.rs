//! Attention. A row is one query head of one token, and a tile is up to 16 rows of a sequence that share a KV head,
//! so they share one pass over its keys. A task is a tile's piece of the context, for a few adjacent KV heads.

mod block;
mod call;
mod pieces;
mod tile;

use self::{
    call::Call,
    pieces::{Piece, ROWS, SPAN, split_tasks},
    tile::Tile,
};
use super::{
    Cpu,
    convert::{slice_at, slice_at_mut},
    merge::State,
    simd::*,
};
use crate::{ops::plans::AttentionPlan, workspace::Scratch};

/// About how many merges are worth another thread.
const STATES_PER_TASK: usize = 32;

/// The bytes of the pieces, of the states of split tiles, and of a tile for each worker.
fn scratch_parts(threads: usize, tokens: usize, q_heads: usize) -> [usize; 3] {
    let pieces = tokens * q_heads.div_ceil(ROWS) + split_tasks(threads);
    [pieces * size_of::<Piece>(), split_tasks(threads) * SPAN * ROWS * size_of::<State>(), threads * size_of::<Tile>()]
}

pub(super) fn scratch_bytes(threads: usize, tokens: usize, q_heads: usize) -> usize {
    Scratch::room(&scratch_parts(threads, tokens, q_heads))
}

impl Call<'_> {
    /// Adds the sink to a row's state, and writes the row.
    ///
    /// # Safety
    /// No other thread may write that row.
    #[inline(always)]
    unsafe fn write<S: Isa>(self, simd: S, state: &mut State, token: usize, head: usize) {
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
    unsafe fn write_tile<S: Isa>(self, simd: S, piece: &Piece, kv_head: usize, states: &mut [State]) {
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

pub(super) unsafe fn run(cpu: &Cpu, plan: &AttentionPlan, mut scratch: Scratch) {
    let (call, threads, kv_heads) = (Call(plan), cpu.pool.threads(), plan.kv_heads);
    let parts = scratch_parts(threads, plan.tokens, kv_heads * plan.ratio);
    let [pieces, split_states, tiles] = parts.map(|bytes| scratch.take(bytes));
    // SAFETY: the scratch is ours, and any bits are a valid piece.
    let (pieces, span) = call.divide(threads, unsafe { slice_at_mut(pieces, parts[0] / size_of::<Piece>()) });
    let states_at = |piece: &Piece, part: usize, kv_head: usize| {
        split_states + (piece.first_state + (part * kv_heads + kv_head) * piece.rows) * size_of::<State>()
    };

    cpu.pool.for_ranges(pieces.len() * kv_heads.div_ceil(span), 1, &|worker, tasks| {
        // SAFETY: each worker has its own tile, in which any bits are valid. Tasks have disjoint rows, or else their
        // own states in the scratch.
        vectorize!(cpu.level, simd => unsafe {
            let tile: &mut Tile = &mut slice_at_mut(tiles + worker * size_of::<Tile>(), 1)[0];
            for task in tasks {
                let (piece, first_head) = (&pieces[task % pieces.len()], task / pieces.len() * span);
                let states = tile.attend(simd, call, piece, first_head..kv_heads.min(first_head + span));
                for (kv_head, states) in (first_head..).zip(states.chunks_mut(piece.rows)) {
                    match piece.rank {
                        (_, 1) => call.write_tile(simd, piece, kv_head, states),
                        (part, _) => slice_at_mut(states_at(piece, part, kv_head), piece.rows).copy_from_slice(states),
                    }
                }
            }
        });
    });

    let split = || pieces.iter().filter(|piece| piece.rank.0 == 1);
    let states: usize = split().map(|piece| piece.rank.1 * piece.rows).sum();
    cpu.pool.for_ranges(kv_heads, STATES_PER_TASK.checked_div(states).unwrap_or(kv_heads), &|_, kv_heads| {
        // SAFETY: the split states are complete, and each KV head is dealt once.
        vectorize!(cpu.level, simd => unsafe {
            for (kv_head, piece) in kv_heads.flat_map(|kv_head| split().map(move |piece| (kv_head, piece))) {
                let states: &mut [State] = slice_at_mut(states_at(piece, 0, kv_head), piece.rows);
                for part in 1..piece.rank.1 {
                    let parts: &[State] = slice_at(states_at(piece, part, kv_head), piece.rows);
                    for (state, part) in states.iter_mut().zip(parts) {
                        state.merge(part.max, part.sum, &part.values[..plan.dim]);
                    }
                }
                call.write_tile(simd, piece, kv_head, states);
            }
        });
    });

    let first = pieces.first().map_or(0, |piece| piece.sequence.first_token);
    let end = pieces.last().map_or(0, |piece| piece.sequence.first_token + piece.sequence.queries);
    for padding in (0..first).chain(end..plan.tokens) {
        for head in 0..kv_heads * plan.ratio {
            // SAFETY: every task has ended.
            vectorize!(cpu.level, simd => unsafe { call.write(simd, &mut { State::EMPTY }, padding, head) });
        }
    }
}
