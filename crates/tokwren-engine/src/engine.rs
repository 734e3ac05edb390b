//! The public loop, which joins the scheduler to a model on a device.

mod drafter;
mod hidden;
mod load;

use std::time::Duration;

use tokwren::Backend;

use self::{drafter::Drafter, load::Stored};
use crate::{
    Checkpoint, Draft, Error, Options, Request, RequestId, Result, Score, Token,
    architecture::Architecture,
    error::require,
    layers::{Launched, Runner},
    schedule::{Goal, Output, PAGE, Scheduler, Step},
    sizes::Sizes,
};

/// A model on a back end, with its cache and the sequences that are running on it.
///
/// Requests are admitted in order, as the batch and the cache have room for them. If the cache runs out, the youngest
/// waits and later feeds its tokens again, so none is ever dropped.
pub struct Engine<'b, B: Backend> {
    architecture: Architecture,
    sizes: Sizes,
    scheduler: Scheduler,
    runner: Runner<'b, B>,
    drafter: Option<Drafter<'b, B>>,
    /// The device works while the host waits, so it can be given a step before the last one's tokens are known.
    runs_ahead: bool,
    ahead: Option<Launched>,
    /// Of the last step.
    output: Output,
    notes: Vec<String>,
}

impl<'b, B: Backend> Engine<'b, B> {
    /// Loads a checkpoint. If the back end can tell that it would not fit, it is refused first.
    ///
    /// On CUDA, other threads meanwhile compile the kernels of every step that the options allow. With few cores they
    /// may still be at it when this returns.
    ///
    /// The engine borrows the back end exclusively, because it records steps on it.
    pub fn load(backend: &'b mut B, checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        let small = match &options.draft {
            Some(Draft::Model(small)) => Some(Stored::of(small)),
            Some(Draft::Ngram) | None => None,
        };
        Self::new(backend, Stored::of(checkpoint), small, options)
    }

    /// What a user may want to know of loading, a sentence each: weights that take more memory than in the file, or
    /// that were not quantised as asked.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.sizes.limits.context
    }

    /// The tokens that the cache holds for all sequences together.
    pub fn cache_tokens(&self) -> usize {
        self.sizes.limits.pages.full * PAGE
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Pages that sequences hold, over both kinds of layer, and their states of the delta rule. Those that only the
    /// prefix cache keeps do not count.
    pub fn pages_in_use(&self) -> usize {
        self.scheduler.pages_in_use() + self.drafter.as_ref().map_or(0, Drafter::pages_in_use)
    }

    /// Whether the model knows these ids, and the context has `room` for that many tokens.
    fn check_tokens(&self, ids: &[u32], room: usize) -> Result<()> {
        if room > self.context() {
            return Err(Error::TooLong { tokens: room, context: self.context() });
        }
        let vocabulary = self.architecture.vocabulary;
        let largest = ids.iter().copied().max().unwrap_or(0) as usize;
        require!(Invalid, largest < vocabulary, "token id {largest} is outside the vocabulary of {vocabulary}");
        Ok(())
    }

    fn check_request(&self, request: &Request) -> Result<()> {
        request.check(self.architecture.vocabulary)?;
        self.check_tokens(&request.prompt, request.prompt.len() + 1)
    }

    /// Queues a request. The context must have room for its prompt and one more token.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        self.check_request(&request)?;
        Ok(self.scheduler.submit(request, Goal::Generate))
    }

    /// Ends a request now, and frees its pages unless it keeps its cache. No more of its tokens come, so none has a
    /// [`Finish`](crate::Finish). Returns false if it had already ended.
    pub fn cancel(&mut self, request: RequestId) -> bool {
        let was_open = self.scheduler.cancel(request);
        self.forget_ended();
        was_open
    }

    /// Runs one step: a token for each sequence that is decoding, and as much of the others' prompts as fits. It
    /// returns the tokens that were generated, which are none while every prompt is still being taken in. With
    /// [drafts](Options::draft), a sequence may have several.
    ///
    /// On a GPU the next step is usually running by then, so a new request may wait for one more. After an error the
    /// cache is empty, and requests go on from their tokens.
    pub fn step(&mut self) -> Result<&[Token]> {
        self.output.tokens.clear();
        self.output.scores.clear();
        if self.is_idle() {
            return Ok(&[]);
        }
        let result = self.run_and_commit();
        if result.is_err() {
            self.ahead = None;
            self.scheduler.restart();
        }
        self.forget_ended();
        result.map(|()| &self.output.tokens[..])
    }

    /// What the last step scored, for requests that ask for [`log_probabilities`](Request::log_probabilities) or to
    /// [`score_prompt`](Request::score_prompt). Each request's come in the order of their positions.
    pub fn scores(&self) -> &[Score] {
        &self.output.scores
    }

    fn run_and_commit(&mut self) -> Result<()> {
        let host_time = self.runner.since_last_finish();
        let launched = match self.ahead.take() {
            Some(ahead) if self.scheduler.awaits(&ahead.step) => ahead,
            _ => self.launch_with_drafts()?,
        };
        if launched.is_steered() {
            self.runner.steer(&launched, &self.scheduler.steer(&launched.step))?;
        }
        if self.should_run_ahead(&launched.step) {
            self.ahead = Some(self.runner.launch(self.scheduler.plan())?);
        }
        let outcomes = self.runner.finish(&launched)?;
        self.scheduler.commit(&launched.step, outcomes, &mut self.output);
        if let (Some(drafter), Some(time)) = (&mut self.drafter, self.runner.last_routine_time) {
            // Without drafts the device would have worked meanwhile. A longer wait than a step is the caller's own.
            let has_lost_time = self.runs_ahead && launched.step.drafts() > 0;
            let lost_time = if has_lost_time { host_time.min(time) } else { Duration::ZERO };
            drafter.observe(&launched.step, time + lost_time);
        }
        Ok(())
    }

    fn launch_with_drafts(&mut self) -> Result<Launched> {
        if let Some(drafter) = &mut self.drafter {
            let proposals = drafter.propose(self.scheduler.decoding())?;
            self.scheduler.propose(proposals);
        }
        Ok(self.runner.launch(self.scheduler.plan())?)
    }

    /// Drafts follow a token that is known. So the host waits for it, if those before it make them look worthwhile.
    fn should_run_ahead(&mut self, step: &Step) -> bool {
        if !self.runs_ahead || !self.scheduler.can_plan_ahead(step) {
            return false;
        }
        let Some(drafter) = &mut self.drafter else { return true };
        drafter.choose(&self.scheduler.decoding()).iter().all(|&count| count == 0)
    }

    fn forget_ended(&mut self) {
        if let Some(drafter) = &mut self.drafter {
            drafter.forget_ended(&self.scheduler);
        }
    }

    /// The log-probability of each of `tokens` after the first. With `stepwise` they go through the decode path one at
    /// a time, and otherwise in chunks. The engine must be idle.
    pub fn score(&mut self, tokens: &[u32], stepwise: bool) -> Result<Vec<f32>> {
        require!(Invalid, self.is_idle(), "scoring needs an idle engine, but requests are still running");
        require!(Invalid, tokens.len() >= 2, "scoring needs at least 2 tokens, but there are {}", tokens.len());
        self.check_tokens(tokens, tokens.len())?;
        let chunk = if stepwise { 1 } else { usize::MAX };
        let mut request = Request::new(tokens.to_vec(), 0);
        request.score_prompt = true;
        let id = self.scheduler.submit(request, Goal::Score { chunk });
        let scores = self.collect_scores();
        self.cancel(id);
        scores
    }

    fn collect_scores(&mut self) -> Result<Vec<f32>> {
        let mut scores = Vec::new();
        while !self.is_idle() {
            self.step()?;
            for score in self.scores().iter().map(|score| score.token.log_probability) {
                if !score.is_finite() {
                    return Err(Error::NotFinite { position: scores.len() });
                }
                scores.push(score);
            }
        }
        Ok(scores)
    }
}
