//! Which pages of the cache are free, and which a sequence holds.

/// Slots in a page.
pub(crate) const PAGE: usize = 16;

/// A sequence's pages for one kind of layer, in order. Those that a window has left behind are −1.
#[derive(Default)]
pub(crate) struct Table {
    pub pages: Vec<i32>,
    first_held: usize,
}

impl Table {
    pub fn slot(&self, position: usize) -> i32 {
        self.pages.get(position / PAGE).map_or(-1, |page| page * PAGE as i32 + (position % PAGE) as i32)
    }
}

/// The pages of one kind of layer.
pub(crate) struct Pool {
    /// The lowest id is last, so that a short run touches little memory.
    free: Vec<i32>,
    pub size: usize,
    window: Option<usize>,
}

impl Pool {
    pub fn new(size: usize, window: Option<usize>) -> Self {
        Self { free: (0..size as i32).rev().collect(), size, window }
    }

    pub fn in_use(&self) -> usize {
        self.size - self.free.len()
    }

    /// The first page that the token at `position` sees.
    fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE)
    }

    /// Whether the table still has the keys for going on from `position`.
    pub fn can_resume(&self, table: &Table, position: usize) -> bool {
        table.first_held <= self.first_seen(position)
    }

    /// Takes back the pages that no token from `position` on will see.
    pub fn slide(&mut self, table: &mut Table, position: usize) {
        let first = self.first_seen(position).max(table.first_held);
        table.pages.resize(table.pages.len().max(first), -1);
        self.free.extend(
            table.pages[table.first_held..first]
                .iter_mut()
                .map(|page| std::mem::replace(page, -1))
                .filter(|&page| page >= 0),
        );
        table.first_held = first;
    }

    /// Gives the table pages for up to this many `tokens`. A pool of no pages serves no layer, and gives none.
    pub fn extend(&mut self, table: &mut Table, tokens: usize) {
        while self.size > 0 && table.pages.len() * PAGE < tokens {
            table.pages.push(self.free.pop().expect("a sequence is admitted only if its pages are there"));
        }
    }

    /// Takes back the pages past the first `tokens`.
    pub fn truncate(&mut self, table: &mut Table, tokens: usize) {
        let kept = tokens.div_ceil(PAGE).min(table.pages.len());
        self.free.extend(table.pages.drain(kept..).rev().filter(|&page| page >= 0));
        table.first_held = table.first_held.min(kept);
    }
}
