//! One answer, as its tokens arrive: its text, its speed, and how it is shown.

use std::{
    io::{Write, stderr},
    time::Instant,
};

use anyhow::Result;
use serde::Serialize;
use tokwren_engine::{Finish, Token};

use crate::{
    channels::{Channels, Parts},
    output::{note, print, print_json},
    text::{Decoder, Text},
};

/// The JSON line of `run`.
#[derive(Default, Serialize)]
pub struct Record {
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    pub token_ids: Vec<u32>,
    finish_reason: &'static str,
    prompt_token_ids: Vec<u32>,
    prompt_tokens: usize,
    prompt_tokens_per_s: f64,
    tokens_per_s: f64,
}

pub struct Answer<'a> {
    pub record: Record,
    decoder: Decoder<'a>,
    channels: Option<Channels>,
    started: Instant,
    first_token: Instant,
    /// What has not been shown yet.
    unshown: Parts,
    /// Standard error is in the middle of a line of reasoning.
    reasoning_open: bool,
}

impl<'a> Answer<'a> {
    pub fn new(text: &'a Text, has_channels: bool, prompt: &[u32]) -> Self {
        let (prompt_token_ids, prompt_tokens) = (prompt.to_vec(), prompt.len());
        Self {
            record: Record {
                prompt_token_ids,
                prompt_tokens,
                reasoning: has_channels.then(String::new),
                ..Record::default()
            },
            decoder: text.decoder(has_channels),
            channels: has_channels.then(Channels::default),
            started: Instant::now(),
            first_token: Instant::now(),
            unshown: Parts::default(),
            reasoning_open: false,
        }
    }

    pub fn is_finished(&self) -> bool {
        !self.record.finish_reason.is_empty()
    }

    pub fn push(&mut self, token: &Token) -> Result<()> {
        let (record, last, stopped) = (&mut self.record, token.finish.is_some(), token.finish == Some(Finish::Stop));
        if record.token_ids.is_empty() {
            self.first_token = Instant::now();
            record.prompt_tokens_per_s = record.prompt_tokens as f64 / self.started.elapsed().as_secs_f64();
        }
        record.token_ids.push(token.id);
        // The first token comes with the prompt, so it is the others that tell the speed of decoding.
        record.tokens_per_s = (record.token_ids.len() - 1) as f64 / self.first_token.elapsed().as_secs_f64().max(1e-9);
        record.finish_reason = token.finish.map_or("", |_| if stopped { "stop" } else { "length" });

        let answer = self.decoder.push((!stopped).then_some(token.id), last)?;
        let parts = match &mut self.channels {
            Some(channels) => channels.push(&answer, last),
            None => Parts { answer, ..Parts::default() },
        };
        record.text += &parts.answer;
        record.reasoning.iter_mut().for_each(|reasoning| *reasoning += &parts.reasoning);
        self.unshown.answer += &parts.answer;
        self.unshown.reasoning += &parts.reasoning;
        Ok(())
    }

    /// Prints what is new: the answer on standard output and any reasoning on standard error, or else one JSON line.
    pub fn show(&mut self, json: bool) -> Result<()> {
        let (Parts { reasoning, answer }, finished) = (std::mem::take(&mut self.unshown), self.is_finished());
        if json {
            return if finished { print_json(&self.record) } else { Ok(()) };
        }
        if !reasoning.is_empty() {
            write!(stderr(), "{}{reasoning}", if self.reasoning_open { "" } else { "reasoning: " }).ok();
            self.reasoning_open = true;
        }
        if (finished || !answer.is_empty()) && std::mem::take(&mut self.reasoning_open) {
            note!("\n");
        }
        print(answer + if finished { "\n" } else { "" })
    }

    pub fn summary(&self) -> String {
        let Record { prompt_tokens, prompt_tokens_per_s, tokens_per_s, ref token_ids, finish_reason, .. } = self.record;
        let cut = if finish_reason == "length" { ", cut short by --max-tokens or --context" } else { "" };
        let prompt = format!("{prompt_tokens} prompt tokens at {prompt_tokens_per_s:.1} tokens/s");
        format!("{prompt}, {} new at {tokens_per_s:.1} tokens/s{cut}", token_ids.len())
    }
}
