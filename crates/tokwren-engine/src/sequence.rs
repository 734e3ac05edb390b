//! A request on its way through the engine, and the pages that it holds.

use crate::{
    Finish, Request, RequestId,
    inputs::Row,
    pages::{PAGE, Pool, Table},
};

pub(crate) struct Sequence {
    pub id: RequestId,
    /// Its `prompt` grows by each token that is generated.
    pub request: Request,
    /// The length at which it ends.
    pub limit: usize,
    /// Tokens whose keys and values are in the cache.
    pub cached: usize,
    /// Tokens that the current step takes in.
    pub taken: usize,
    /// Its place in the last step that was launched.
    pub row: usize,
    pub tables: [Table; 2],
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, context: usize) -> Self {
        let limit = request.prompt.len().saturating_add(request.max_tokens).min(context);
        Self { id, request, limit, cached: 0, taken: 0, row: 0, tables: Default::default() }
    }

    /// Whether the step that it has advanced past draws its next token.
    pub fn draws(&self) -> bool {
        self.cached == self.request.prompt.len()
    }

    /// Appends a token, and tells whether that ends it.
    pub fn push(&mut self, id: u32) -> Option<Finish> {
        self.request.prompt.push(id);
        match self.request.stop_ids.contains(&id) {
            true => Some(Finish::Stop),
            false => (self.request.prompt.len() == self.limit).then_some(Finish::Length),
        }
    }

    pub fn row(&self) -> Row<'_> {
        let Self { request, cached, taken, tables, .. } = self;
        Row { tokens: &request.prompt, new: *cached..cached + taken, tables, sampling: &request.sampling }
    }

    /// The most pages that it will hold. Its last token is never taken in.
    pub fn most_pages(&self) -> usize {
        (self.limit - 1).div_ceil(PAGE)
    }

    /// Gets the pages for the next `tokens`.
    pub fn take(&mut self, pools: &mut [Pool; 2], tokens: usize) {
        self.taken = tokens;
        pools.iter_mut().zip(&mut self.tables).for_each(|(pool, table)| pool.extend(table, self.cached + tokens));
    }

    /// Counts those tokens as cached, and gives back the pages that the window has left.
    pub fn advance(&mut self, pools: &mut [Pool; 2]) {
        self.cached += std::mem::take(&mut self.taken);
        pools.iter_mut().zip(&mut self.tables).for_each(|(pool, table)| pool.slide(table, self.cached));
    }

    pub fn rewind(&mut self, pools: &mut [Pool; 2], tokens: usize) {
        self.cached = tokens;
        pools.iter_mut().zip(&mut self.tables).for_each(|(pool, table)| pool.truncate(table, tokens));
    }
}
