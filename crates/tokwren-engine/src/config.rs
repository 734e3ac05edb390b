//! A model's architecture, from its `config.json`.

use serde::Deserialize;
use serde_json::Value;
use tokwren::ops::{SwiGlu, limits};

use crate::{
    Error, Result,
    error::require,
    rope::{self, Rope},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Llama,
    GraniteMoe,
    GptOss,
}

/// The fields of the file, under transformers' names.
#[derive(Deserialize)]
struct Fields {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<rope::Parameters>,
    rope_parameters: Option<rope::Parameters>,
    sliding_window: Option<usize>,
    layer_types: Option<Vec<String>>,
    swiglu_limit: Option<f32>,
    embedding_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub family: Family,
    pub hidden: usize,
    pub intermediate: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    /// Zero in a dense model, as is `top_k`.
    pub experts: usize,
    pub top_k: usize,
    pub max_context: usize,
    pub epsilon: f32,
    pub activation: SwiGlu,
    pub tied: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub rope: Rope,
    /// For each layer, whether it has the window.
    pub windowed: Vec<bool>,
    pub window: Option<usize>,
    pub embedding_scale: f32,
    pub attention_scale: Option<f32>,
    pub residual_scale: f32,
    pub logit_scale: f32,
}

fn family(json: &Value) -> Result<Family> {
    let method = &json["quantization_config"]["quant_method"];
    let family = match json["model_type"].as_str() {
        Some("llama") => Family::Llama,
        Some("granitemoe") => Family::GraniteMoe,
        Some("gpt_oss") => Family::GptOss,
        Some(other) => {
            return Err(Error::Checkpoint(format!(
                "architecture {other:?} is not supported; granitemoe, llama and gpt_oss are"
            )));
        }
        None => {
            return Err(Error::Checkpoint(
                "there is no model_type; for gpt-oss, use the folder above `original`".into(),
            ));
        }
    };
    require!(
        Checkpoint,
        method.is_null() || (method == "mxfp4" && family == Family::GptOss),
        "quantisation {method} is not supported"
    );
    Ok(family)
}

impl Config {
    pub fn new(json: &Value) -> Result<Self> {
        let family = family(json)?;
        let fields = Fields::deserialize(json).map_err(|error| Error::Checkpoint(error.to_string()))?;
        let (oss, q_heads, layers) = (family == Family::GptOss, fields.num_attention_heads, fields.num_hidden_layers);
        let kv_heads = fields.num_key_value_heads.unwrap_or(q_heads);
        let head_dim = fields.head_dim.unwrap_or(fields.hidden_size / q_heads.max(1));
        let [experts, top_k] = [fields.num_local_experts, fields.num_experts_per_tok]
            .map(|count| count.filter(|_| family != Family::Llama).unwrap_or(0));
        let window = oss.then_some(fields.sliding_window.unwrap_or(128));
        let routed = usize::from(family != Family::Llama);
        for (name, value, range) in [
            ("num_hidden_layers", layers, 1..=1024),
            ("hidden_size", fields.hidden_size, 1..=limits::INPUTS),
            ("intermediate_size", fields.intermediate_size, 1..=limits::INPUTS),
            ("num_attention_heads", q_heads, 1..=limits::HEADS),
            ("num_key_value_heads", kv_heads, 1..=q_heads),
            ("head_dim", head_dim, 8..=limits::HEAD_DIM),
            ("vocab_size", fields.vocab_size, 1..=limits::ROWS),
            ("num_local_experts", experts, routed..=limits::EXPERTS),
            ("num_experts_per_tok", top_k, routed..=experts.min(limits::SLOTS)),
            ("max_position_embeddings", fields.max_position_embeddings, 2..=1 << 24),
            ("sliding_window", window.unwrap_or(1), 1..=1 << 24),
        ] {
            require!(
                Checkpoint,
                range.contains(&value),
                "{name} is {value}, expected {} to {}",
                range.start(),
                range.end()
            );
        }
        require!(
            Checkpoint,
            q_heads.is_multiple_of(kv_heads),
            "{q_heads} query heads are not a multiple of {kv_heads} KV heads"
        );
        require!(Checkpoint, head_dim.is_multiple_of(8), "head_dim is {head_dim}, expected a multiple of 8");
        let act = fields.hidden_act.as_deref().unwrap_or("silu");
        require!(Checkpoint, matches!(act, "silu" | "swish"), "activation {act:?} is not supported; silu is");

        let windowed: Vec<_> = match fields.layer_types.filter(|_| oss) {
            Some(kinds) => kinds.iter().map(|kind| kind == "sliding_attention").collect(),
            None => (0..layers).map(|layer| oss && layer % 2 == 0).collect(),
        };
        require!(Checkpoint, windowed.len() == layers, "there are {} layer_types for {layers} layers", windowed.len());
        let rope = fields.rope_scaling.or(fields.rope_parameters).unwrap_or_default();
        let theta = fields.rope_theta.unwrap_or(if oss { 150_000.0 } else { 10_000.0 });
        let (limit, mut activation) = (fields.swiglu_limit.unwrap_or(SwiGlu::GPT_OSS.high), SwiGlu::GPT_OSS);
        (activation.low, activation.high) = (-limit, limit);
        let multiplier = |value: Option<f32>| (family == Family::GraniteMoe).then_some(value.unwrap_or(1.0));
        Ok(Self {
            family,
            hidden: fields.hidden_size,
            intermediate: fields.intermediate_size,
            q_heads,
            kv_heads,
            head_dim,
            vocabulary: fields.vocab_size,
            experts,
            top_k,
            max_context: fields.max_position_embeddings,
            epsilon: fields.rms_norm_eps,
            activation: if oss { activation } else { SwiGlu::SILU },
            tied: fields.tie_word_embeddings.unwrap_or(false),
            attention_bias: fields.attention_bias.unwrap_or(oss),
            mlp_bias: fields.mlp_bias.unwrap_or(false),
            rope: Rope::new(&rope, theta, head_dim, fields.max_position_embeddings)?,
            windowed,
            window,
            embedding_scale: multiplier(fields.embedding_multiplier).unwrap_or(1.0),
            attention_scale: multiplier(fields.attention_multiplier),
            residual_scale: multiplier(fields.residual_multiplier).unwrap_or(1.0),
            logit_scale: multiplier(fields.logits_scaling).unwrap_or(1.0).recip(),
        })
    }

    pub fn layers(&self) -> usize {
        self.windowed.len()
    }

    /// Query, key and value heads together.
    pub fn all_heads(&self) -> usize {
        self.q_heads + 2 * self.kv_heads
    }

    /// The weights outside the experts, with the vocabulary counted once, and those of one expert of each layer.
    pub fn parameters(&self) -> (usize, usize) {
        let (attention, mlp) = ((self.all_heads() + self.q_heads) * self.head_dim, 3 * self.intermediate);
        let per_layer = attention + if self.experts > 0 { self.experts } else { mlp };
        ((self.layers() * per_layer + self.vocabulary) * self.hidden, self.layers() * mlp * self.hidden)
    }
}
