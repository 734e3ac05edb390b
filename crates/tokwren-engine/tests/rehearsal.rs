//! Loading on CUDA asks for every kernel that a step will launch. This needs NVRTC, but no GPU, and compiles none.

#[allow(unused_macros, unused_imports, reason = "these tests run on one back end")]
mod support;
mod tiny;

use std::{collections::BTreeMap, fs, io::Write};

use fastrand::Rng;
use serde_json::json;
use support::{opened, random_ids};
use tempfile::TempDir;
use tiny::Tiny;
use tokwren::{Backend, Cuda};
use tokwren_engine::{Bias, Checkpoint, Draft, Engine, Options, Rehearse, Request};

/// One layer of Llama-8B. Its file is one hole, which a back end with no device does not read.
fn true_shapes() -> Checkpoint {
    const HIDDEN: usize = 4096;
    const INNER: usize = 14_336;
    const KV_WIDTH: usize = 1024;
    const VOCABULARY: usize = 32_000;
    let mut header = BTreeMap::new();
    let mut end = 0;
    let mut add = |name: &str, shape: &[usize]| {
        let start = end;
        end += shape.iter().product::<usize>() * size_of::<u16>();
        header.insert(
            format!("model.{name}.weight"),
            json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}),
        );
    };
    add("embed_tokens", &[VOCABULARY, HIDDEN]);
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        add(name, &[HIDDEN]);
    }
    for (name, rows) in [("q", HIDDEN), ("k", KV_WIDTH), ("v", KV_WIDTH), ("o", HIDDEN)] {
        add(&format!("layers.0.self_attn.{name}_proj"), &[rows, HIDDEN]);
    }
    for (name, shape) in [("gate", [INNER, HIDDEN]), ("up", [INNER, HIDDEN]), ("down", [HIDDEN, INNER])] {
        add(&format!("layers.0.mlp.{name}_proj"), &shape);
    }

    let folder = TempDir::new().unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "intermediate_size": INNER, "num_key_value_heads": 8,
        "vocab_size": VOCABULARY, "tie_word_embeddings": true,
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let header = json!(header).to_string();
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let mut file = fs::File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&start).unwrap();
    file.set_len((start.len() + end) as u64).unwrap();
    Checkpoint::open(folder.path()).unwrap()
}

/// Up to `most`, and as likely to have any number of digits.
fn any_size(rng: &mut Rng, most: usize) -> usize {
    (most as f64).powf(rng.f64()).round() as usize
}

fn random_request(rng: &mut Rng, longest: usize) -> Request {
    let len = any_size(rng, longest);
    let mut request = Request::new(random_ids(rng, len), rng.usize(1..8));
    request.sampling.temperature = rng.f32().round();
    request.sampling.top_k = any_size(rng, 1024);
    match rng.u8(..16) {
        0 => request.log_probabilities = true,
        1 => request.score_prompt = true,
        2 => request.sampling.presence_penalty = 1.0,
        3 => request.biases = vec![Bias { id: 0, bias: 1.0 }],
        _ => {}
    }
    if request.log_probabilities || request.score_prompt {
        request.likeliest = rng.usize(..=20);
    }
    request
}

/// Runs bursts of random requests with an understudy as the back end, so that each launch counts if its kernel is new.
fn check(checkpoint: &Checkpoint, options: &Options) {
    const BURSTS: usize = 40;
    for arch in [80, 90] {
        let Some(cuda) = opened("nvrtc", Cuda::compile_only(arch)) else { return };
        // SAFETY: nothing is ever given to `cuda` itself.
        let mut understudy = unsafe { cuda.understudy() }.unwrap();
        let mut engine = Engine::load(&mut understudy, checkpoint, options).unwrap();
        engine.draft_at_random();
        let rehearsed = cuda.rehearsed_kernels();

        let mut rng = Rng::with_seed(arch as u64);
        for _ in 0..BURSTS {
            let longest = any_size(&mut rng, engine.context() - 1);
            for _ in 0..any_size(&mut rng, options.max_batch) {
                engine.submit(random_request(&mut rng, longest)).unwrap();
            }
            while !engine.is_idle() {
                engine.step().unwrap();
            }
        }
        assert_eq!(cuda.rehearsed_kernels(), rehearsed, "steps on sm_{arch} met kernels that loading had not");
    }
}

fn batch_of(max_batch: usize) -> Options {
    let mut options = Options::default();
    options.max_batch = max_batch;
    options.cache_tokens = 1 << 14;
    options
}

#[test]
fn a_kernel_that_loading_left_out_is_noticed() {
    let Some(cuda) = opened("nvrtc", Cuda::compile_only(90)) else { return };
    // SAFETY: nothing is ever given to `cuda` itself.
    let mut understudy = unsafe { cuda.understudy() }.unwrap();
    let mut options = batch_of(1);
    options.step_tokens = Some(16);
    options.rehearse = Rehearse::Generating;
    let mut engine = Engine::load(&mut understudy, &Tiny::new().open(), &options).unwrap();
    let rehearsed = cuda.rehearsed_kernels();
    assert!(rehearsed > 0);
    engine.score(&[1, 2, 3], false).unwrap();
    assert!(cuda.rehearsed_kernels() > rehearsed);
}

#[test]
fn at_true_shapes() {
    check(&true_shapes(), &batch_of(96));
}

#[test]
fn with_experts_windows_and_drafts() {
    let mut options = batch_of(8);
    options.draft = Some(Draft::Ngram);
    check(&Tiny::new().open(), &options);
}

#[test]
fn with_layers_of_different_kinds() {
    check(&Tiny::with_states().open(), &batch_of(8));
    check(&Tiny::with_latents().open(), &batch_of(8));
}
