//! Random weights at the true shapes of known models, for measuring speed.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use half::bf16;
use rayon::prelude::*;
use serde_json::json;
use tokwren::DType;

use crate::{
    Error, Result,
    config::Config,
    tensor::{Source, Tensor},
};

pub(crate) fn config(name: &str) -> Result<Config> {
    let gpt_oss = |layers: usize, experts: usize| {
        json!({
            "model_type": "gpt_oss", "num_hidden_layers": layers, "hidden_size": 2880, "intermediate_size": 2880,
            "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 201_088,
            "num_local_experts": experts, "num_experts_per_tok": 4, "max_position_embeddings": 1 << 20,
            "rms_norm_eps": 1e-5,
        })
    };
    Config::new(&match name {
        "granite" => json!({
            "model_type": "granitemoe", "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 512,
            "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 49_155, "tie_word_embeddings": true,
            "num_local_experts": 32, "num_experts_per_tok": 8, "max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-6,
            "attention_multiplier": 0.125,
        }),
        "gpt-oss-20b" => gpt_oss(24, 32),
        "gpt-oss-120b" => gpt_oss(36, 128),
        _ => {
            return Err(Error::Invalid(format!(
                "there is no model {name:?}; there are granite, gpt-oss-20b and gpt-oss-120b"
            )));
        }
    })
}

/// `len` random bytes, each pair passed through `shape`.
fn random_bytes(seed: u64, len: usize, shape: impl Fn([u8; 2]) -> [u8; 2] + Sync) -> Vec<u8> {
    let mut bytes = vec![0; len];
    bytes.par_chunks_mut(1 << 18).enumerate().for_each(|(chunk, bytes)| {
        Rng::with_seed(seed ^ chunk as u64).fill(bytes);
        bytes.as_chunks_mut().0.iter_mut().for_each(|pair| *pair = shape(*pair));
    });
    bytes
}

/// Bytes that are small, finite numbers in every float dtype.
pub(crate) fn cache_bytes(len: usize) -> Vec<u8> {
    random_bytes(0, len, |pair| pair.map(|byte| byte & 0x83 | 0x3c))
}

/// Every tensor that is asked for. The embedding outweighs what the layers add to it, so routing follows the token,
/// and is uniform.
pub(crate) struct Random;

impl Source for Random {
    fn has(&self, name: &str) -> bool {
        name.ends_with("_proj_blocks")
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (mut hasher, len) = (DefaultHasher::new(), shape.iter().product::<usize>());
        name.hash(&mut hasher);
        let spread = match name {
            _ if name.ends_with("_blocks") => {
                return Ok(Tensor::new(random_bytes(hasher.finish(), len, |pair| pair), DType::U8, shape));
            }
            _ if name.ends_with("_scales") => {
                return Ok(Tensor::new(
                    random_bytes(hasher.finish(), len, |pair| pair.map(|byte| 116 + byte % 3)),
                    DType::U8,
                    shape,
                ));
            }
            "model.norm.weight" => 0.05,
            _ if name.ends_with("norm.weight") || name.ends_with("embed_tokens.weight") || name == "lm_head.weight" => {
                1.0
            }
            _ if name.ends_with("bias") || name.ends_with("o_proj.weight") => 1e-4,
            _ => 0.02,
        };
        // The difference of two bytes is bell-shaped, with a spread of 104.5.
        let value = |[a, b]: [u8; 2]| bf16::from_f32((f32::from(a) - f32::from(b)) * (spread / 104.5)).to_le_bytes();
        Ok(Tensor::new(random_bytes(hasher.finish(), 2 * len, value), DType::BF16, shape))
    }
}
