//! What the host tells the device about a step. Only what has changed since the last step is uploaded.

use std::ops::Range;

use tokwren::{Backend, Buffer, DType, Element, Result, View, ViewMut};

use crate::{
    Sampling,
    options::Sizes,
    pages::{PAGE, Table},
};

/// One sequence's part in a step.
#[derive(Clone)]
pub(crate) struct Row<'a> {
    /// The whole sequence so far.
    pub tokens: &'a [u32],
    /// Those of them that the step takes in; or the one after them, which the step before is still drawing.
    pub new: Range<usize>,
    /// For layers that see all keys, and for those with a window.
    pub tables: &'a [Table; 2],
    pub sampling: &'a Sampling,
}

/// All that decides which ops a step issues, and on what memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub tokens: usize,
    pub rows: usize,
    pub max_queries: usize,
}

/// Device memory, and the host's copy of what it is to hold.
struct Mirror<B: Backend, T> {
    device: Buffer<B>,
    host: Vec<T>,
    changed: Range<usize>,
}

impl<B: Backend, T: Element + PartialEq> Mirror<B, T> {
    /// Sending this many values again costs less than another copy.
    const NEAR: usize = 2048;

    fn new(backend: &B, len: usize) -> Result<Self> {
        Ok(Self { device: Buffer::zeros(backend, T::DTYPE, &[len])?, host: vec![T::zeroed(); len], changed: 0..0 })
    }

    /// Between flushes, offsets ascend.
    fn set(&mut self, backend: &B, offset: usize, values: &[T]) -> Result<()> {
        let differs = |&index: &usize| self.host[offset + index] != values[index];
        let Some(first) = (0..values.len()).find(differs) else { return Ok(()) };
        let last = (first..values.len()).rfind(differs).unwrap_or(first);
        if self.changed.is_empty() || offset + first > self.changed.end + Self::NEAR {
            self.flush(backend)?;
            self.changed.start = offset + first;
        }
        self.host[offset + first..=offset + last].copy_from_slice(&values[first..=last]);
        self.changed.end = offset + last + 1;
        Ok(())
    }

    fn flush(&mut self, backend: &B) -> Result<()> {
        match std::mem::take(&mut self.changed) {
            changed if changed.is_empty() => Ok(()),
            changed => backend.write(&self.host[changed.clone()], self.device.view_mut().narrow(0, changed)?),
        }
    }
}

pub(crate) struct Inputs<B: Backend> {
    /// Each token's id. Sampling leaves each row's next id here, which is where the next decode step wants it.
    ids: Buffer<B>,
    /// The arrays of [`Views`] that have no field here, end to end, so that one copy brings them all.
    words: Mirror<B, i32>,
    seeds: Mirror<B, u64>,
    tables: [Mirror<B, i32>; 2],
    table_width: usize,
    staged: Vec<i32>,
}

/// A step's inputs on the device.
pub(crate) struct Views<'a, B> {
    pub ids: ViewMut<'a, B>,
    pub positions: View<'a, B>,
    pub slots: [View<'a, B>; 2],
    pub lengths: View<'a, B>,
    pub last_tokens: View<'a, B>,
    pub top_k: View<'a, B>,
    pub temperature: View<'a, B>,
    pub top_p: View<'a, B>,
    pub min_p: View<'a, B>,
    pub query_offsets: View<'a, B>,
    pub seeds: View<'a, B>,
    pub tables: [View<'a, B>; 2],
}

impl<B: Backend> Inputs<B> {
    pub fn new(backend: &B, sizes: &Sizes) -> Result<Self> {
        let table_width = sizes.context.div_ceil(PAGE);
        let table = || Mirror::new(backend, sizes.max_batch * table_width);
        Ok(Self {
            ids: Buffer::zeros(backend, DType::I32, &[sizes.step_tokens])?,
            words: Mirror::new(backend, 3 * sizes.step_tokens + 7 * sizes.max_batch + 1)?,
            seeds: Mirror::new(backend, sizes.max_batch)?,
            tables: [table()?, table()?],
            table_width,
            staged: Vec::new(),
        })
    }

    pub fn upload<'a>(&mut self, backend: &B, rows: impl Iterator<Item = Row<'a>> + Clone) -> Result<Shape> {
        let (staged, mut shape) = (&mut self.staged, Shape::default());
        for row in rows.clone() {
            self.seeds.set(backend, shape.rows, &[row.sampling.seed])?;
            for (mirror, table) in self.tables.iter_mut().zip(row.tables) {
                mirror.set(backend, shape.rows * self.table_width, &table.pages)?;
            }
            let queries = row.new.len();
            shape = Shape {
                tokens: shape.tokens + queries,
                rows: shape.rows + 1,
                max_queries: shape.max_queries.max(queries),
            };
        }
        staged.clear();
        staged.extend(rows.clone().filter_map(|row| row.tokens.get(row.new)).flatten().map(|&id| id as i32));
        if !staged.is_empty() {
            backend.write(staged, self.ids.view_mut().narrow(0, 0..shape.tokens)?)?;
        }

        staged.clear();
        staged.extend(rows.clone().flat_map(|row| row.new).map(|position| position as i32));
        for kind in 0..2 {
            staged.extend(rows.clone().flat_map(|row| row.new.map(move |position| row.tables[kind].slot(position))));
        }
        let ends = rows.clone().scan(0, |end, row| {
            *end += row.new.len() as i32;
            Some(*end)
        });
        staged.extend(rows.clone().map(|row| row.new.end as i32));
        staged.extend(ends.clone().map(|end| end - 1));
        staged.extend(rows.clone().map(|row| row.sampling.top_k as i32));
        for setting in [|of: &Sampling| of.temperature, |of: &Sampling| of.top_p, |of: &Sampling| of.min_p] {
            staged.extend(rows.clone().map(|row| setting(row.sampling).to_bits() as i32));
        }
        staged.extend([0].into_iter().chain(ends));
        self.words.set(backend, 0, staged)?;
        self.seeds.flush(backend)?;
        self.tables.iter_mut().chain([&mut self.words]).try_for_each(|mirror| mirror.flush(backend))?;
        Ok(shape)
    }

    pub fn views(&mut self, Shape { tokens, rows, .. }: Shape) -> Result<Views<'_, B>> {
        let (words, width, mut end) = (self.words.device.view(), self.table_width, 0);
        let mut next = |len: usize| {
            end += len;
            words.narrow(0, end - len..end)
        };
        let table = |kind: usize| self.tables[kind].device.view().strided(0, &[rows, width], &[width, 1]);
        Ok(Views {
            ids: self.ids.view_mut().narrow(0, 0..tokens)?,
            positions: next(tokens)?,
            slots: [next(tokens)?, next(tokens)?],
            lengths: next(rows)?,
            last_tokens: next(rows)?,
            top_k: next(rows)?,
            temperature: next(rows)?.cast(DType::F32)?,
            top_p: next(rows)?.cast(DType::F32)?,
            min_p: next(rows)?.cast(DType::F32)?,
            query_offsets: next(rows + 1)?,
            seeds: self.seeds.device.view().narrow(0, 0..rows)?,
            tables: [table(0)?, table(1)?],
        })
    }

    /// The id that a step draws for each row.
    pub fn drawn(&self, rows: usize) -> Result<View<'_, B>> {
        self.ids.view().narrow(0, 0..rows)
    }
}
