//! A tiny random checkpoint with a byte-level tokenizer, and ways to run the binary.

#![allow(dead_code, reason = "each test file uses its own part")]

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SPECIAL_ID: u64 = 256;

fn tokenizer() -> Value {
    // Byte-level tokenizers spell each byte as a printable character.
    let mut spare = 256..;
    let spell = |byte: u32| if matches!(byte, 33..=126 | 161..=172 | 174..) { byte } else { spare.next().unwrap() };
    let vocab: serde_json::Map<_, _> =
        (0..256).map(spell).zip(0..).map(|(c, id)| (char::from_u32(c).unwrap().into(), json!(id))).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let special = json!({
        "id": SPECIAL_ID, "content": "<|turn|>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    json!({
        "version": "1.0", "added_tokens": [special], "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

/// A gpt-oss model with a window of 20, a context of 512 and no stop ids.
pub fn model() -> TempDir {
    let (folder, mut rng) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(0));
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![257, 32]),
        ("lm_head.weight".to_owned(), vec![257, 32]),
        ("model.norm.weight".to_owned(), vec![32]),
    ];
    for layer in 0..2 {
        let mut add =
            |name: &str, shape: &[usize]| shapes.push((format!("model.layers.{layer}.{name}"), shape.to_vec()));
        for (name, rows) in [
            ("self_attn.q_proj", 32),
            ("self_attn.k_proj", 16),
            ("self_attn.v_proj", 16),
            ("self_attn.o_proj", 32),
            ("mlp.router", 3),
        ] {
            add(&format!("{name}.weight"), &[rows, 32]);
            add(&format!("{name}.bias"), &[rows]);
        }
        for (name, rows) in [("gate_up_proj", 64), ("down_proj", 32)] {
            add(&format!("mlp.experts.{name}"), &[3, 32, rows]);
            add(&format!("mlp.experts.{name}_bias"), &[3, rows]);
        }
        add("self_attn.sinks", &[2]);
        add("input_layernorm.weight", &[32]);
        add("post_attention_layernorm.weight", &[32]);
    }
    let random = |(_, shape): &(_, Vec<usize>)| {
        (0..shape.iter().product()).flat_map(|_: usize| (rng.f32() - 0.5).to_le_bytes()).collect()
    };
    let bytes: Vec<Vec<u8>> = shapes.iter().map(random).collect();
    let views = shapes
        .iter()
        .zip(&bytes)
        .map(|((name, shape), bytes)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();

    let config = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 257,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 20, "rms_norm_eps": 1e-5,
        "num_local_experts": 3, "num_experts_per_tok": 2, "max_position_embeddings": 512,
    });
    let template =
        json!({"chat_template": "{% for message in messages %}<|turn|>{{ message.content }}{% endfor %}<|turn|>"});
    for (name, json) in [("config.json", config), ("tokenizer.json", tokenizer()), ("tokenizer_config.json", template)]
    {
        fs::write(folder.path().join(name), json.to_string()).unwrap();
    }
    folder
}

/// The binary, with `--model` after the first of `arguments`.
pub fn tokwren(model: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tokwren"));
    command.args([arguments[0], "--backend", "cpu", "--model"]).arg(model.as_ref()).args(&arguments[1..]);
    command
}

pub fn json_lines(output: &Output) -> Vec<Value> {
    output
        .stdout
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.is_empty())
        .map(|line| serde_json::from_slice(line).unwrap())
        .collect()
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> Vec<Value> {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    json_lines(&output)
}

/// Asserts that the command fails with one line of error, which has `expected` in it.
#[track_caller]
pub fn fails(command: &mut Command, expected: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let lines: Vec<_> = stderr.lines().filter(|line| !line.starts_with("downloading")).collect();
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(matches!(lines[..], [line] if line.starts_with("error: ") && line.contains(expected)), "{stderr}");
}
