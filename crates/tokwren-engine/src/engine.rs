//! Batching: which sequences run in each step, and which pages they hold.

mod hidden;

use std::collections::VecDeque;

use tokwren::Backend;

use crate::{
    Checkpoint, Error, Options, Request, RequestId, Result, Token,
    config::Config,
    error::require,
    forward::{Forward, Layout},
    inputs::Inputs,
    load::Loader,
    model::Model,
    options::Sizes,
    pages::Pool,
    runner::{Launched, Runner},
    sequence::Sequence,
};

/// A model on a back end, with its cache and the sequences that are running on it.
///
/// Requests are admitted in order, as the batch and the cache have room for the whole of them, so none is ever dropped.
pub struct Engine<'b, B: Backend> {
    runner: Runner<'b, B>,
    sizes: Sizes,
    pools: [Pool; 2],
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    /// The last sequence that ended with `keep_cache`, until another starts.
    kept: Option<Sequence>,
    /// The device works while the host waits, so it can be given a step before the last one's tokens are known.
    runs_ahead: bool,
    ahead: Option<Launched>,
    generated: Vec<Token>,
    submitted: u64,
}

impl<'b, B: Backend> Engine<'b, B> {
    /// Loads a checkpoint. If the back end can tell that it would not fit, it is refused first.
    ///
    /// The engine borrows the back end exclusively, because it records steps on it.
    pub fn load(backend: &'b mut B, checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        let backend = &*backend;
        let loader = Loader { backend, source: checkpoint, config: &checkpoint.config, quantize: options.quantize };
        Self::new(backend, &loader, options, || loader.model(|prefix, projection| loader.experts(prefix, projection)))
    }

    fn new(
        backend: &'b B,
        loader: &Loader<B>,
        options: &Options,
        model: impl FnOnce() -> Result<Model<B>>,
    ) -> Result<Self> {
        let sizes = Sizes::new(options, loader.config, backend.name())?;
        let layout = Layout::new(loader.config, &sizes);
        let needed = loader.bytes()? + layout.bytes(backend)?;
        if let Some(free) = backend.free_memory().filter(|&free| free < needed) {
            return Err(Error::TooLarge { needed, free });
        }
        let (inputs, forward) = (Inputs::new(backend, &sizes)?, Forward::new(backend, model()?, &layout)?);
        let runner = Runner::new(backend, inputs, forward, sizes.max_batch)?;
        let pools = [Pool::new(sizes.pages[0], None), Pool::new(sizes.pages[1], loader.config.window)];
        Ok(Self {
            runs_ahead: runner.is_asynchronous(),
            ahead: None,
            runner,
            sizes,
            pools,
            waiting: VecDeque::new(),
            running: Vec::new(),
            kept: None,
            generated: Vec::new(),
            submitted: 0,
        })
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.sizes.context
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Pages that sequences hold, over both kinds of layer.
    pub fn pages_in_use(&self) -> usize {
        self.pools.iter().map(Pool::in_use).sum()
    }

    fn config(&self) -> &Config {
        &self.runner.forward.model.config
    }

    /// A sequence that needs room for `room` tokens.
    fn sequence(&mut self, request: Request, room: usize) -> Result<Sequence> {
        let (context, vocabulary) = (self.sizes.context, self.config().vocabulary);
        if room > context {
            return Err(Error::TooLong { tokens: room, context });
        }
        let largest = request.prompt.iter().max().map_or(0, |&id| id as usize);
        require!(Invalid, largest < vocabulary, "token id {largest} is outside the vocabulary of {vocabulary}");
        self.submitted += 1;
        Ok(Sequence::new(RequestId(self.submitted), request, context))
    }

    /// Queues a request. The context must have room for its prompt and one more token.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        require!(Invalid, !request.prompt.is_empty(), "the prompt has no tokens");
        require!(Invalid, request.max_tokens > 0, "max_tokens is 0, expected at least 1");
        request.sampling.check()?;
        let room = request.prompt.len() + 1;
        let sequence = self.sequence(request, room)?;
        self.waiting.push_back(sequence);
        Ok(RequestId(self.submitted))
    }

    /// Whether the batch and the cache have room for the next request.
    fn has_room(&self) -> bool {
        let pages = |next| self.running.iter().chain([next]).map(Sequence::most_pages).sum::<usize>();
        self.running.len() < self.sizes.max_batch
            && self.waiting.front().is_some_and(|next| pages(next) <= self.pools[0].size)
    }

    fn admit(&mut self) {
        while self.has_room()
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            if let Some(mut kept) = self.kept.take() {
                let (old, new) = (&kept.request.prompt[..kept.cached], &sequence.request.prompt);
                // The prompt's last token must be taken in again, for its logits.
                let shared = old.iter().zip(new).take_while(|(old, new)| old == new).count().min(new.len() - 1);
                let intact = self.pools.iter().zip(&kept.tables).all(|(pool, table)| pool.can_resume(table, shared));
                kept.rewind(&mut self.pools, if intact { shared } else { 0 });
                (sequence.cached, sequence.tables) = (kept.cached, kept.tables);
            }

            self.running.push(sequence);
        }
    }

    /// Gives the device a step: one token of each sequence, and as much more of their prompts as fits.
    fn launch(&mut self) -> Result<Launched> {
        let mut spare = self.sizes.step_tokens - self.running.len();
        for (row, sequence) in self.running.iter_mut().enumerate() {
            let more = spare.min(sequence.request.prompt.len().saturating_sub(sequence.cached + 1));
            sequence.take(&mut self.pools, 1 + more);
            (sequence.row, spare) = (row, spare - more);
        }
        Ok(self.runner.launch(self.running.iter().map(Sequence::row))?)
    }

    /// Whether the step after `step` is known without its tokens, which the device leaves where the next wants them.
    /// Only a stop id can prove that wrong, and then one row of one step was for nothing.
    fn can_run_ahead(&self, step: Launched) -> bool {
        let goes_on = |next: &Sequence| next.draws() && next.cached + 1 < next.limit && !next.request.log_probabilities;
        self.runs_ahead && self.running.len() == step.rows && self.running.iter().all(goes_on) && !self.has_room()
    }

    /// Runs one step: a token for each sequence that is decoding, and as much of the others' prompts as fits. It
    /// returns the tokens that were generated, which are none while every prompt is still being taken in.
    ///
    /// On a GPU the next step is usually running by then, so a new request may wait for one more.
    pub fn step(&mut self) -> Result<&[Token]> {
        self.generated.clear();
        if self.running.is_empty() || self.ahead.is_none() {
            self.ahead = None;
            self.admit();
        }
        if self.running.is_empty() {
            return Ok(&self.generated);
        }
        let step = self.ahead.take().map_or_else(|| self.launch(), Ok)?;
        self.running.iter_mut().for_each(|sequence| sequence.advance(&mut self.pools));
        if self.can_run_ahead(step) {
            self.ahead = Some(self.launch()?);
        }

        let scored = self.running.iter().any(|sequence| sequence.draws() && sequence.request.log_probabilities);
        self.runner.finish(step, scored)?;
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let mut finish = None;
            if sequence.draws() {
                let (id, wanted) = (self.runner.drawn(sequence.row), sequence.request.log_probabilities);
                let log_probability = wanted.then(|| self.runner.log_probability(sequence.row, id)).transpose()?;
                finish = sequence.push(id);
                self.generated.push(Token { request: sequence.id, id, log_probability, finish });
            }
            match finish {
                Some(_) => self.retire(index),
                None => index += 1,
            }
        }
        Ok(&self.generated)
    }

    fn retire(&mut self, index: usize) {
        let sequence = self.running.remove(index);
        let released = if sequence.request.keep_cache { self.kept.replace(sequence) } else { Some(sequence) };
        released.into_iter().for_each(|mut sequence| sequence.rewind(&mut self.pools, 0));
    }

    /// The log-probability of each of `tokens` after the first. With `stepwise` they go through the decode path one at
    /// a time, and otherwise in chunks. The engine must be idle.
    pub fn score(&mut self, tokens: &[u32], stepwise: bool) -> Result<Vec<f32>> {
        require!(Invalid, self.is_idle(), "scoring needs an idle engine, but requests are still running");
        require!(Invalid, tokens.len() >= 2, "scoring needs at least 2 tokens, but there are {}", tokens.len());
        let mut sequence = self.sequence(Request::new(tokens.to_vec(), 0), tokens.len())?;
        self.kept.take().into_iter().for_each(|mut kept| kept.rewind(&mut self.pools, 0));
        let (chunk, mut log_probabilities) = (if stepwise { 1 } else { self.sizes.step_tokens }, Vec::new());
        let scored = tokens[1..].chunks(chunk).try_for_each(|targets| {
            sequence.take(&mut self.pools, targets.len());
            self.runner.score(sequence.row(), &mut log_probabilities).map(|()| sequence.advance(&mut self.pools))
        });
        sequence.rewind(&mut self.pools, 0);
        Ok(scored.map(|()| log_probabilities)?)
    }
}
