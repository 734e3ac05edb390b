//! `run`: one prompt, a chat, or a file of prompts.

use std::{
    collections::VecDeque,
    io::{IsTerminal, Write, stderr, stdin},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokwren::Backend;
use tokwren_engine::{Engine, Request, RequestId, Sampling};

use super::answer::Answer;
use crate::{
    arguments::Run,
    model::Model,
    output::{describe, note, one_line, print, print_json, report},
    prompts::{self, Prompt},
    template::{Message, Template},
    text::Text,
};

/// The most tokens that the cache holds for a file of prompts, unless one context is more.
const BATCH_CACHE_TOKENS: usize = 1 << 16;

struct Session<'a> {
    arguments: &'a Run,
    json: bool,
    backend: String,
    model: Model,
    text: Text,
    /// Absent with `--raw`.
    template: Option<Template>,
    sampling: Sampling,
}

fn sampling(arguments: &Run) -> Result<Sampling> {
    let (Run { temperature, top_k, top_p, min_p, seed, .. }, mut sampling) = (arguments, Sampling::default());
    // A cut would do nothing at a temperature of zero.
    sampling.temperature = temperature.unwrap_or(f32::from(top_k.is_some() || top_p.is_some() || min_p.is_some()));
    (sampling.top_k, sampling.top_p, sampling.min_p) = (top_k.unwrap_or(0), top_p.unwrap_or(1.0), min_p.unwrap_or(0.0));
    sampling.seed = seed.unwrap_or_else(|| fastrand::u64(..));
    sampling.check()?;
    Ok(sampling)
}

impl Session<'_> {
    /// A conversation that has only its system message, if any.
    fn opening(&self, system: Option<&String>) -> Vec<Message> {
        Vec::from_iter(
            system
                .or(self.arguments.system.as_ref())
                .map(|content| Message { role: "system", content: content.clone() }),
        )
    }

    /// The ids of a conversation that goes on with `prompt`, or with `--raw` of the prompt alone.
    fn encode(&self, earlier: &[Message], prompt: &str) -> Result<Vec<u32>> {
        let Some(template) = &self.template else { return self.text.encode(prompt) };
        self.text.encode_chat(template, &[earlier, &[Message { role: "user", content: prompt.into() }]].concat())
    }

    fn submit<B: Backend>(
        &self,
        engine: &mut Engine<B>,
        ids: Vec<u32>,
        keep_cache: bool,
    ) -> Result<(RequestId, Answer<'_>)> {
        let answer = Answer::new(&self.text, self.template.as_ref().is_some_and(Template::has_channels), &ids);
        let mut request = Request::new(ids, self.arguments.max_tokens as usize);
        (request.sampling, request.stop_ids, request.keep_cache) =
            (self.sampling, self.model.checkpoint.stop_ids().to_vec(), keep_cache);
        Ok((engine.submit(request).map_err(|error| self.model.explain(error))?, answer))
    }

    /// Streams the answer to the one request that has been submitted, and returns its text.
    fn stream<B: Backend>(&self, engine: &mut Engine<B>, mut answer: Answer) -> Result<String> {
        while !engine.is_idle() {
            engine.step()?.iter().try_for_each(|token| answer.push(token))?;
            answer.show(self.json)?;
        }
        note!("{}: {}", self.backend, answer.summary());
        Ok(answer.record.text)
    }

    fn single<B: Backend>(&self, backend: &mut B, prompt: &str) -> Result<()> {
        let (ids, mut engine) = (self.encode(&self.opening(None), prompt)?, self.model.load(backend)?);
        let (_, answer) = self.submit(&mut engine, ids, false)?;
        self.stream(&mut engine, answer).map(drop)
    }

    fn chat<B: Backend>(&self, backend: &mut B) -> Result<()> {
        let (mut engine, mut messages, interactive) =
            (self.model.load(backend)?, self.opening(None), stdin().is_terminal());
        let mut lines = stdin().lines();
        loop {
            if interactive {
                write!(stderr(), "> ").ok();
            }
            let Some(line) = lines.next().transpose().context("cannot read standard input")? else { return Ok(()) };
            if line.trim().is_empty() {
                continue;
            }
            match self.encode(&messages, &line).and_then(|ids| self.submit(&mut engine, ids, true)) {
                Ok((_, answer)) => {
                    let content = self.stream(&mut engine, answer)?;
                    messages.extend([Message { role: "user", content: line }, Message { role: "assistant", content }]);
                }
                // The conversation so far is worth more than one turn that cannot be taken.
                Err(error) if interactive => report(&error),
                Err(error) => return Err(error),
            }
        }
    }

    /// Shows the answers in the file's order. A prompt that cannot be run fails alone.
    fn batch<B: Backend>(&mut self, backend: &mut B, prompts: &[Prompt]) -> Result<()> {
        let encoded: Vec<_> =
            prompts.iter().map(|prompt| self.encode(&self.opening(prompt.system.as_ref()), &prompt.prompt)).collect();
        let longest = encoded.iter().flatten().map(Vec::len).max().unwrap_or(0) + self.arguments.max_tokens as usize;
        let options = &mut self.model.options;
        options.max_batch = prompts.len().min(self.arguments.batch.into());
        options.cache_tokens = BATCH_CACHE_TOKENS.min(options.max_batch * longest);
        let mut engine = self.model.load(backend)?;

        let submit = |(prompt, ids): (&Prompt, Result<_>)| {
            (prompt.line, ids.and_then(|ids| self.submit(&mut engine, ids, false)))
        };
        let mut queue: VecDeque<_> = prompts.iter().zip(encoded).map(submit).collect();
        let (started, mut tokens, mut failed) = (Instant::now(), 0, 0);
        while !queue.is_empty() {
            for token in engine.step()? {
                let mut answers = queue.iter_mut().filter_map(|(_, submitted)| submitted.as_mut().ok());
                answers.find(|(id, _)| *id == token.request).map_or(Ok(()), |(_, answer)| answer.push(token))?;
                tokens += 1;
            }
            while let Some((line, submitted)) =
                queue.pop_front_if(|(_, submitted)| submitted.as_ref().map_or(true, |(_, answer)| answer.is_finished()))
            {
                match submitted {
                    Ok((_, mut answer)) if self.json => answer.show(true)?,
                    Ok((_, mut answer)) => print(format!("--- line {line}\n")).and_then(|()| answer.show(false))?,
                    Err(error) => {
                        failed += 1;
                        self.json.then(|| print_json(&json!({"line": line, "error": one_line(&error)}))).transpose()?;
                        report(&error.context(format!("line {line}")));
                    }
                }
            }
        }
        let speed = f64::from(tokens) / started.elapsed().as_secs_f64();
        note!("{}: {} answers, {tokens} new tokens at {speed:.1} tokens/s", self.backend, prompts.len() - failed);
        ensure!(failed == 0, "{failed} of {} prompts failed", prompts.len());
        Ok(())
    }
}

pub fn run<B: Backend>(backend: &mut B, arguments: &Run, json: bool) -> Result<()> {
    // What can be refused at once is, before any download.
    let (sampling, prompts) = (sampling(arguments)?, arguments.prompts.as_deref().map(prompts::read).transpose()?);
    let model = Model::open(&arguments.model)?;
    let text = Text::load(&model.files)?;
    let template =
        (!arguments.raw).then(|| Template::load(&model.files, arguments.reasoning.as_deref())).transpose()?;
    let mut session = Session { arguments, json, backend: describe(backend), model, text, template, sampling };
    match (prompts, &arguments.prompt) {
        (Some(prompts), _) => session.batch(backend, &prompts),
        (None, Some(prompt)) => session.single(backend, prompt),
        (None, None) => session.chat(backend),
    }
}
