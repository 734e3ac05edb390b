//! Batching: which sequences run in each step, and which pages they hold.

use std::collections::VecDeque;

use tokwren::{Backend, View};

use crate::{
    Checkpoint, Error, Finish, Options, Quantize, Request, RequestId, Result, Token,
    config::Config,
    error::require,
    forward::{Forward, Layout},
    inputs::{Inputs, Row},
    load::{Loader, Projection},
    model::Model,
    options::Sizes,
    pages::{PAGE, Pool, Table},
    random::{self, Random},
    runner::Runner,
};

struct Sequence {
    id: RequestId,
    /// Its `prompt` grows by each token that is generated.
    request: Request,
    /// The length at which it ends.
    limit: usize,
    /// Tokens whose keys and values are in the cache.
    cached: usize,
    /// Tokens that the current step takes in.
    taken: usize,
    tables: [Table; 2],
}

impl Sequence {
    fn row(&self) -> Row<'_> {
        let Self { request, cached, taken, tables, .. } = self;
        Row { tokens: &request.prompt, new: *cached..cached + taken, tables, sampling: &request.sampling }
    }

    /// The most pages that it will hold. Its last token is never taken in.
    fn most_pages(&self) -> usize {
        (self.limit - 1).div_ceil(PAGE)
    }

    /// Gets the pages for the next `tokens`.
    fn take(&mut self, pools: &mut [Pool; 2], tokens: usize) {
        self.taken = tokens;
        pools.iter_mut().zip(&mut self.tables).for_each(|(pool, table)| pool.extend(table, self.cached + tokens));
    }

    /// Counts those tokens as cached, and gives back the pages that the window has left.
    fn advance(&mut self, pools: &mut [Pool; 2]) {
        self.cached += std::mem::take(&mut self.taken);
        pools.iter_mut().zip(&mut self.tables).for_each(|(pool, table)| pool.slide(table, self.cached));
    }

    fn rewind(&mut self, pools: &mut [Pool; 2], tokens: usize) {
        self.cached = tokens;
        pools.iter_mut().zip(&mut self.tables).for_each(|(pool, table)| pool.truncate(table, tokens));
    }
}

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
        let runner = Runner::new(backend, Inputs::new(backend, &sizes)?, Forward::new(backend, model()?, &layout)?);
        let pools = [Pool::new(sizes.pages[0], None), Pool::new(sizes.pages[1], loader.config.window)];
        Ok(Self {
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
        let limit = request.prompt.len().saturating_add(request.max_tokens).min(context);
        Ok(Sequence { id: RequestId(self.submitted), request, limit, cached: 0, taken: 0, tables: Default::default() })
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

    fn admit(&mut self) {
        let mut promised: usize = self.running.iter().map(Sequence::most_pages).sum();
        while self.running.len() < self.sizes.max_batch
            && let Some(mut sequence) =
                self.waiting.pop_front_if(|next| promised + next.most_pages() <= self.pools[0].size)
        {
            if let Some(mut kept) = self.kept.take() {
                let (old, new) = (&kept.request.prompt[..kept.cached], &sequence.request.prompt);
                // The prompt's last token must be taken in again, for its logits.
                let shared = old.iter().zip(new).take_while(|(old, new)| old == new).count().min(new.len() - 1);
                let intact = self.pools.iter().zip(&kept.tables).all(|(pool, table)| pool.can_resume(table, shared));
                kept.rewind(&mut self.pools, if intact { shared } else { 0 });
                (sequence.cached, sequence.tables) = (kept.cached, kept.tables);
            }
            promised += sequence.most_pages();
            self.running.push(sequence);
        }
    }

    /// Runs one step: a token for each sequence that is decoding, and as much of the others' prompts as fits. It
    /// returns the tokens that were generated, which are none while every prompt is still being taken in.
    pub fn step(&mut self) -> Result<&[Token]> {
        self.generated.clear();
        self.admit();
        if self.running.is_empty() {
            return Ok(&self.generated);
        }
        let mut spare = self.sizes.step_tokens - self.running.len();
        for sequence in &mut self.running {
            let more = spare.min(sequence.request.prompt.len() - sequence.cached - 1);
            sequence.take(&mut self.pools, 1 + more);
            spare -= more;
        }
        let mut sampled = self.runner.step(self.running.iter().map(Sequence::row))?.iter();

        let ended = self.running.extract_if(.., |sequence| {
            sequence.advance(&mut self.pools);
            let (request, id) = (&mut sequence.request, sampled.next().map_or(0, |&id| id as u32));
            if sequence.cached < request.prompt.len() {
                return false;
            }
            request.prompt.push(id);
            let finish = match request.stop_ids.contains(&id) {
                true => Some(Finish::Stop),
                false => (request.prompt.len() == sequence.limit).then_some(Finish::Length),
            };
            self.generated.push(Token { request: sequence.id, id, finish });
            finish.is_some()
        });
        for sequence in ended.collect::<Vec<_>>() {
            let released = if sequence.request.keep_cache { self.kept.replace(sequence) } else { Some(sequence) };
            released.into_iter().for_each(|mut sequence| sequence.rewind(&mut self.pools, 0));
        }
        Ok(&self.generated)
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

/// For tokwren's own benchmarks.
#[doc(hidden)]
impl<'b, B: Backend> Engine<'b, B> {
    /// Random weights and a random cache, at the shapes of `granite`, `gpt-oss-20b` or `gpt-oss-120b`.
    pub fn random(backend: &'b mut B, name: &str, options: &Options) -> Result<Self> {
        let (backend, config) = (&*backend, random::config(name)?);
        let loader = Loader { backend, source: &Random, config: &config, quantize: Some(Quantize::Mxfp4) };
        let mut engine = Self::new(backend, &loader, options, || {
            // Layers get copies of the same experts, which are made on the device.
            let [gate_up, down] = [loader.experts("", Projection::GateUp)?, loader.experts("", Projection::Down)?];
            loader.model(|_, projection| {
                Ok(if projection == Projection::GateUp { &gate_up } else { &down }.duplicate(backend)?)
            })
        })?;
        let bytes = |view: View<B>| view.shape().iter().product::<usize>() * view.dtype().size();
        let caches = &mut engine.runner.forward.caches;
        let noise = random::cache_bytes(caches.iter().map(|cache| bytes(cache.view())).max().unwrap_or(0));
        caches.iter_mut().try_for_each(|cache| backend.write(&noise[..bytes(cache.view())], cache.view_mut()))?;
        Ok(engine)
    }

    /// Submits a request as if all of its prompt but the last token were in the cache.
    pub fn submit_cached(&mut self, request: Request) -> Result<()> {
        self.submit(request)?;
        if let Some(sequence) = self.waiting.back_mut() {
            sequence.taken = sequence.request.prompt.len() - 1;
            sequence.advance(&mut self.pools);
        }
        Ok(())
    }

    /// The distinct experts that the last layer touched for the first `tokens` of the last step.
    pub fn experts_touched(&self, tokens: usize) -> Result<usize> {
        let Config { experts, top_k, .. } = *self.config();
        let (mut logits, mut touched) = (vec![0f32; tokens * experts], vec![false; experts]);
        self.runner.backend.read(self.runner.forward.inner.view().narrow(0, 0..tokens)?, &mut logits)?;
        for row in logits.chunks(experts) {
            touched
                .iter_mut()
                .zip(row)
                .for_each(|(touched, own)| *touched |= row.iter().filter(|&other| other > own).count() < top_k);
        }
        Ok(touched.into_iter().filter(|&touched| touched).count())
    }

    /// The bytes that a step must read if it has `sequences` of `length`, and takes in `tokens` with uniform routing.
    pub fn step_bytes(&self, sequences: usize, length: usize, tokens: usize) -> usize {
        let (config, (dense, per_expert)) = (self.config(), self.config().parameters());
        let touched =
            config.experts as f64 * (1.0 - (1.0 - config.top_k as f64 / config.experts as f64).powi(tokens as i32));
        let keys = config
            .windowed
            .iter()
            .map(|&windowed| config.window.filter(|_| windowed).map_or(length, |window| window.min(length)));
        let cache =
            sequences * keys.sum::<usize>() * 2 * config.kv_heads * config.head_dim * self.sizes.kv_dtype.size();
        2 * dense + (touched * (per_expert * 17 / 32) as f64) as usize + cache
    }
}
