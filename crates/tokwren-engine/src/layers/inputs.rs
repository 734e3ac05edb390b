//! What the host tells the device about a step.

use std::ops::Range;

use tokwren::{Backend, Buffer, DType, Result, View, ViewMut};

use super::mirror::Mirror;
use crate::schedule::{ByKind, Kind, Limits, PAGE, Step};

/// Attention chooses its kernels by the keys that a page table has room for, and has quicker ones for one short sequence.
/// So a step of one token is shown only the first of these that holds its keys. Each costs a recording.
pub(super) const SHORT_TABLE_KEYS: [usize; 2] = [1536, 3072];

/// All that decides which ops a step issues, and on what memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub tokens: usize,
    pub rows: usize,
    /// The most tokens in a row.
    pub max_queries: usize,
    /// One for each row, and one for each draft.
    pub draws: usize,
    /// Sampling is then left out of the step, to be issued later.
    pub is_steered: bool,
    /// The keys that the page tables are cut to, if they are.
    pub table_keys: Option<usize>,
}

impl Shape {
    pub fn of(step: &Step) -> Self {
        let counts = step.rows.iter().map(|row| row.positions.len());
        let table_keys = match &step.rows[..] {
            [row] if row.positions.len() == 1 => SHORT_TABLE_KEYS.into_iter().find(|&keys| row.positions.end <= keys),
            _ => None,
        };
        Self {
            tokens: counts.clone().sum(),
            rows: step.rows.len(),
            max_queries: counts.max().unwrap_or(0),
            draws: step.rows.len() + step.drafts(),
            is_steered: step.rows.iter().any(|row| row.is_steered),
            table_keys,
        }
    }

    /// Whether an id is drawn after each token.
    pub fn is_decoding(self) -> bool {
        self.draws == self.tokens
    }

    pub fn is_ragged(self) -> bool {
        self.rows * self.max_queries != self.tokens
    }
}

/// A step's inputs on the device.
pub(super) struct Views<'a, B> {
    /// For each token. Sampling leaves each row's next id here, which is where the next decode step wants it.
    pub ids: ViewMut<'a, B>,
    pub positions: View<'a, B>,
    pub slots: ByKind<View<'a, B>>,
    pub state_copies: View<'a, B>,
    /// For each row, as are the next four.
    pub lengths: View<'a, B>,
    pub state_slots: View<'a, B>,
    pub state_sources: View<'a, B>,
    /// With one more, for the end of the last row.
    pub query_offsets: View<'a, B>,
    pub tables: ByKind<View<'a, B>>,
    /// For each draw, as are the rest: the token that it follows, among the step's.
    pub last_tokens: View<'a, B>,
    /// Where its id will stand in the sequence.
    pub next_positions: View<'a, B>,
    pub temperature: View<'a, B>,
    pub top_k: View<'a, B>,
    pub top_p: View<'a, B>,
    pub min_p: View<'a, B>,
    pub seeds: View<'a, B>,
    /// Where sampling marks the draws whose logits are not finite.
    pub status: ViewMut<'a, B>,
}

/// Where the small 32-bit arrays of [`Views`] lie in one buffer, so that one copy brings them all.
struct Places {
    positions: Range<usize>,
    slots: ByKind<Range<usize>>,
    state_copies: Range<usize>,
    lengths: Range<usize>,
    state_slots: Range<usize>,
    state_sources: Range<usize>,
    query_offsets: Range<usize>,
    last_tokens: Range<usize>,
    next_positions: Range<usize>,
    temperature: Range<usize>,
    top_k: Range<usize>,
    top_p: Range<usize>,
    min_p: Range<usize>,
    end: usize,
}

impl Places {
    fn new(tokens: usize, rows: usize, draws: usize) -> Self {
        let mut end = 0;
        let mut next = |len: usize| {
            end += len;
            end - len..end
        };
        Self {
            positions: next(tokens),
            slots: ByKind::from_fn(|_| next(tokens)),
            state_copies: next(tokens),
            lengths: next(rows),
            state_slots: next(rows),
            state_sources: next(rows),
            query_offsets: next(rows + 1),
            last_tokens: next(draws),
            next_positions: next(draws),
            temperature: next(draws),
            top_k: next(draws),
            top_p: next(draws),
            min_p: next(draws),
            end,
        }
    }

    fn fill(&self, step: &Step) -> Vec<i32> {
        let mut words = vec![0; self.end];
        let mut set = |place: &Range<usize>, index: usize, word: i32| words[place.start + index] = word;
        let mut token = 0;
        let mut draw = 0;
        for (index, row) in step.rows.iter().enumerate() {
            for position in row.positions.clone() {
                set(&self.positions, token, position as i32);
                for kind in Kind::BOTH {
                    set(&self.slots[kind], token, row.slot(kind, position));
                }
                set(&self.state_copies, token, row.state_copy(position));
                token += 1;
            }
            set(&self.state_slots, index, row.states.slot);
            set(&self.state_sources, index, row.states.source);
            set(&self.lengths, index, row.positions.end as i32);
            set(&self.query_offsets, index + 1, token as i32);
            for drafts_after in (0..=row.drafts).rev() {
                set(&self.last_tokens, draw, (token - 1 - drafts_after) as i32);
                set(&self.next_positions, draw, (row.positions.end - drafts_after) as i32);
                set(&self.temperature, draw, bytemuck::cast(row.sampling.temperature));
                set(&self.top_k, draw, row.sampling.top_k as i32);
                set(&self.top_p, draw, bytemuck::cast(row.sampling.top_p));
                set(&self.min_p, draw, bytemuck::cast(row.sampling.min_p));
                draw += 1;
            }
        }
        words
    }
}

pub(super) struct Inputs<B: Backend> {
    /// The tokens' ids, from `first_id` on. The draws' statuses end there, so that one copy fetches them and their ids.
    statuses_and_ids: Buffer<B>,
    first_id: usize,
    /// As [`Places`] lays them out.
    words: Mirror<B, i32>,
    seeds: Mirror<B, u64>,
    tables: ByKind<Mirror<B, i32>>,
    table_width: usize,
}

impl<B: Backend> Inputs<B> {
    pub fn new(backend: &B, limits: &Limits) -> Result<Self> {
        let table_width = limits.context.div_ceil(PAGE);
        Ok(Self {
            statuses_and_ids: Buffer::zeros(backend, DType::I32, &[limits.draws() + limits.step_tokens])?,
            first_id: limits.draws(),
            words: Mirror::new(backend, Places::new(limits.step_tokens, limits.max_batch, limits.draws()).end)?,
            seeds: Mirror::new(backend, limits.draws())?,
            tables: ByKind::try_from_fn(|_| Mirror::new(backend, limits.max_batch * table_width))?,
            table_width,
        })
    }

    pub fn upload(&mut self, backend: &B, step: &Step, shape: Shape) -> Result<()> {
        let ids: Vec<u32> = step.rows.iter().flat_map(|row| &row.ids).copied().collect();
        if !ids.is_empty() {
            let places = self.first_id..self.first_id + shape.tokens;
            backend.write(&ids, self.statuses_and_ids.view_mut().narrow(0, places)?)?;
        }
        self.words.set(backend, 0, &Places::new(shape.tokens, shape.rows, shape.draws).fill(step))?;
        self.words.flush(backend)?;

        let seeds: Vec<u64> = step.draws().map(|row| row.sampling.seed).collect();
        self.seeds.set(backend, 0, &seeds)?;
        self.seeds.flush(backend)?;

        for kind in Kind::BOTH {
            for (index, row) in step.rows.iter().enumerate() {
                self.tables[kind].set(backend, index * self.table_width, &row.tables[kind])?;
            }
            self.tables[kind].flush(backend)?;
        }
        Ok(())
    }

    pub fn views(&mut self, shape: Shape) -> Result<Views<'_, B>> {
        let places = Places::new(shape.tokens, shape.rows, shape.draws);
        let integers = |place: &Range<usize>| self.words.view().narrow(0, place.clone());
        let floats = |place: &Range<usize>| integers(place)?.cast(DType::F32);
        let width = shape.table_keys.map_or(self.table_width, |keys| self.table_width.min(keys / PAGE));
        let table = |kind| self.tables[kind].view().strided(0, &[shape.rows, width], &[self.table_width, 1]);
        let used = self.first_id - shape.draws..self.first_id + shape.tokens;
        let (status, ids) = self.statuses_and_ids.view_mut().narrow(0, used)?.split(0, shape.draws)?;
        Ok(Views {
            ids,
            status,
            positions: integers(&places.positions)?,
            slots: ByKind::try_from_fn(|kind| integers(&places.slots[kind]))?,
            state_copies: integers(&places.state_copies)?,
            lengths: integers(&places.lengths)?,
            state_slots: integers(&places.state_slots)?,
            state_sources: integers(&places.state_sources)?,
            last_tokens: integers(&places.last_tokens)?,
            next_positions: integers(&places.next_positions)?,
            query_offsets: integers(&places.query_offsets)?,
            tables: ByKind::try_from_fn(table)?,
            temperature: floats(&places.temperature)?,
            top_k: integers(&places.top_k)?,
            top_p: floats(&places.top_p)?,
            min_p: floats(&places.min_p)?,
            seeds: self.seeds.view().narrow(0, 0..shape.draws)?,
        })
    }

    /// Each draw's status, and then each one's id.
    pub fn drawn(&self, draws: usize) -> Result<View<'_, B>> {
        self.statuses_and_ids.view().narrow(0, self.first_id - draws..self.first_id + draws)
    }
}
