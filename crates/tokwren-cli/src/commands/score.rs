//! `score`: how likely a model finds a text.

use anyhow::Result;
use serde::Serialize;
use tokwren::Backend;

use crate::{
    arguments::{Score, Scored},
    files::read_text,
    model::Model,
    output::{describe, note, print, print_json},
    text::Text,
};

#[derive(Serialize)]
struct Record {
    logprobs: Vec<f32>,
    perplexity: f64,
    token_ids: Vec<u32>,
}

pub fn score<B: Backend>(backend: &mut B, arguments: &Score, json: bool) -> Result<()> {
    let Scored { text, file, token_ids } = &arguments.scored;
    let text = file.as_deref().map(read_text).transpose()?.or(text.clone());
    let (mut model, description) = (Model::open(&arguments.model)?, describe(backend));
    let token_ids = match text {
        Some(text) => Text::load(&model.files)?.encode(&text)?,
        None => token_ids.clone().unwrap_or_default(),
    };
    model.options.context.get_or_insert(token_ids.len().clamp(2, model.checkpoint.max_context()));
    let logprobs = model.load(backend)?.score(&token_ids, arguments.stepwise).map_err(|error| model.explain(error))?;
    let perplexity = (-logprobs.iter().copied().map(f64::from).sum::<f64>() / logprobs.len() as f64).exp();
    note!("{description}: {} tokens", token_ids.len());
    if json {
        return print_json(&Record { logprobs, perplexity, token_ids });
    }
    token_ids[1..].iter().zip(logprobs).try_for_each(|(id, logprob)| print(format!("{id:>7} {logprob:>9.4}\n")))?;
    print(format!("perplexity {perplexity:.4}\n"))
}
