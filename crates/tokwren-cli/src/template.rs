//! A model's chat template, rendered as transformers would.

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, Error, ErrorKind, Value, syntax::SyntaxConfig, value::Serde};
use serde::Serialize;
use serde_json::{Map, json};

use crate::files::{ModelFiles, read_text};

#[derive(Clone, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

pub struct Template {
    source: String,
    /// `bos_token` and the like, and `reasoning_effort`.
    variables: Map<String, serde_json::Value>,
}

impl Template {
    pub fn load(files: &ModelFiles, reasoning: Option<&str>) -> Result<Self> {
        let parse = |path: std::path::PathBuf| {
            serde_json::from_str(&read_text(&path)?).with_context(|| path.display().to_string())
        };
        let config: Map<_, _> = files.find("tokenizer_config.json")?.map(parse).transpose()?.unwrap_or_default();
        let listed = config.get("chat_template").and_then(|template| match template.as_array() {
            Some(named) => named.iter().find(|one| one["name"] == "default")?["template"].as_str(),
            None => template.as_str(),
        });
        let source = match listed {
            Some(source) => source.to_owned(),
            None => {
                read_text(&files.find("chat_template.jinja")?.context("the model has no chat template; use --raw")?)?
            }
        };
        let tokens = config.iter().filter(|(name, token)| name.ends_with("_token") && !token.is_null());
        let mut variables: Map<_, _> =
            tokens.map(|(name, token)| (name.clone(), token.get("content").unwrap_or(token).clone())).collect();
        variables.extend(reasoning.map(|effort| ("reasoning_effort".into(), effort.into())));
        Ok(Self { source, variables })
    }

    /// Whether answers come in gpt-oss's channels.
    pub fn has_channels(&self) -> bool {
        self.source.contains("<|channel|>")
    }

    /// The conversation, up to where the assistant is about to answer.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(&format, &jiff::Zoned::now())
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        let mut variables = self.variables.clone();
        variables.extend([("messages".into(), json!(messages)), ("add_generation_prompt".into(), true.into())]);
        variables.extend(["tools", "documents"].map(|name| (name.into(), serde_json::Value::Null)));
        environment
            .render_str(&self.source, Value::from(Serde(variables)))
            .map_err(|error| anyhow!("the chat template failed: {error}"))
    }
}
