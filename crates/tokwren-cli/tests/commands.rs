//! The commands, as a user runs them, on a tiny model in a folder.

mod support;

use std::{
    fs::{self, File},
    io::Read,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use support::*;

#[test]
fn a_seed_repeats_its_answer() {
    let model = model();
    let answer = |seed| {
        succeeds(&mut tokwren(&model, &["run", "hi", "--max-tokens", "30", "--temperature", "1", "--seed", seed]))
            .remove(0)
    };
    let (first, again, other) = (answer("1"), answer("1"), answer("2"));
    assert_eq!((&first["token_ids"], &first["finish_reason"]), (&again["token_ids"], &json!("length")));
    assert_ne!(first["token_ids"], other["token_ids"]);
    // Streaming must give the text of all the ids at once, though characters straddle them.
    let bytes: Vec<_> =
        first["token_ids"].as_array().unwrap().iter().filter_map(|id| u8::try_from(id.as_u64()?).ok()).collect();
    assert_eq!(first["text"], *String::from_utf8_lossy(&bytes));
}

#[test]
fn a_stop_id_ends_the_answer_and_is_not_shown() {
    let model = model();
    let run = || succeeds(&mut tokwren(&model, &["run", "hi", "--max-tokens", "9"])).remove(0);
    let first = run()["token_ids"][0].clone();
    fs::write(model.path().join("generation_config.json"), json!({"eos_token_id": [999, first]}).to_string()).unwrap();
    let answer = run();
    assert_eq!(
        [&answer["text"], &answer["token_ids"], &answer["finish_reason"]],
        [&json!(""), &json!([first]), &json!("stop")]
    );
}

#[test]
fn special_tokens_in_a_message_stay_text() {
    let model = model();
    let length = |flags: &[&str]| {
        succeeds(tokwren(&model, &["run", "a<|turn|>é", "--max-tokens", "1"]).args(flags))[0]["prompt_tokens"].clone()
    };
    assert_eq!([length(&[]), length(&["--system", "<|turn|>"]), length(&["--raw"])], [2 + 11, 3 + 8 + 11, 4]);
}

#[test]
fn a_file_of_prompts_keeps_its_order_and_a_long_one_fails_alone() {
    let (model, prompts) = (model(), ["the first", &"x".repeat(600), "b", &"longer ".repeat(20), "空"]);
    let (file, flags) = (model.path().join("prompts.txt"), ["--max-tokens", "40", "--kv-dtype", "f32"]);
    fs::write(&file, prompts.join("\r\n")).unwrap();
    let output =
        tokwren(&model, &["run", "--json", "--batch", "3", "--prompts"]).arg(&file).args(flags).output().unwrap();
    let lines = json_lines(&output);
    assert_eq!((output.status.code(), lines.len(), &lines[1]["line"]), (Some(1), 5, &json!(2)));
    for index in [0, 2, 3, 4] {
        assert_eq!(
            lines[index]["token_ids"],
            succeeds(tokwren(&model, &["run", prompts[index]]).args(flags))[0]["token_ids"]
        );
    }
}

#[test]
fn a_chat_sees_its_earlier_turns() {
    let (model, flags) = (model(), ["run", "--max-tokens", "30", "--kv-dtype", "f32"]);
    fs::write(model.path().join("turns"), "one\n\ntwo\n").unwrap();
    let turns = succeeds(tokwren(&model, &flags).stdin(File::open(model.path().join("turns")).unwrap()));
    let whole = format!("<|turn|>one<|turn|>{}<|turn|>two<|turn|>", turns[0]["text"].as_str().unwrap());
    fs::write(model.path().join("whole.jsonl"), json!({"prompt": whole}).to_string()).unwrap();
    let fresh = succeeds(tokwren(&model, &flags).args(["--raw", "--prompts"]).arg(model.path().join("whole.jsonl")));
    assert_eq!((turns.len(), &turns[1]["token_ids"]), (2, &fresh[0]["token_ids"]));
}

#[test]
fn scoring_needs_no_tokenizer_and_both_paths_agree() {
    let (model, ids) = (model(), (0..90).map(|index| (index * 37 % 257).to_string()).collect::<Vec<_>>().join(","));
    fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    let score = |flags: &[&str]| -> Vec<f64> {
        let line =
            succeeds(tokwren(&model, &["score", "--kv-dtype", "f32", "--token-ids", &ids]).args(flags)).remove(0);
        serde_json::from_value(line["logprobs"].clone()).unwrap()
    };
    let (chunked, stepwise) = (score(&[]), score(&["--stepwise"]));
    assert!(chunked.len() == 89 && chunked.iter().zip(stepwise).all(|(a, b)| (a - b).abs() < 1e-3));
    fails(&mut tokwren(&model, &["score", "--text", "hi"]), "no tokenizer.json");
}

#[test]
fn a_damaged_checkpoint_is_one_clear_line() {
    let weights = fs::read(model().path().join("model.safetensors")).unwrap();
    for (file, contents, expected) in [
        ("model.safetensors", &weights[..weights.len() - 1], "truncated"),
        ("model.safetensors", &weights[..40], "truncated"),
        ("model.safetensors", b"", "truncated"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("config.json", b"{\"model_type\": ", "not valid JSON"),
        ("tokenizer.json", b"[]", "tokenizer.json"),
        ("tokenizer_config.json", b"{}", "no chat template; use --raw"),
        ("tokenizer_config.json", b"{\"chat_template\": \"{{ raise_exception('no users') }}\"}", "no users"),
    ] {
        let model = model();
        fs::write(model.path().join(file), contents).unwrap();
        fails(&mut tokwren(&model, &["run", "hi"]), expected);
    }
}

#[test]
fn a_config_that_does_not_fit_is_one_clear_line() {
    for (field, value, expected) in [
        ("model_type", json!("mamba"), "architecture \"mamba\" is not supported"),
        ("model_type", json!(null), "`original`"),
        ("rope_scaling", json!({"rope_type": "longrope"}), "rope type \"longrope\" is not supported"),
        ("quantization_config", json!({"quant_method": "awq"}), "\"awq\" is not supported"),
        ("intermediate_size", json!(64), "has shape [3, 64], but config.json calls for [3, 128]"),
        ("num_hidden_layers", json!(3), "no tensor model.layers.2."),
        ("num_hidden_layers", json!(1), "the weights have more"),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("vocab_size", json!(1u64 << 60), "vocab_size is"),
    ] {
        let model = model();
        let path = model.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config[field] = value;
        fs::write(path, config.to_string()).unwrap();
        fails(&mut tokwren(&model, &["run", "hi"]), expected);
    }
}

#[test]
fn a_bad_request_is_one_clear_line() {
    let model = model();
    for (arguments, expected) in [
        (
            &["run", "a long prompt", "--context", "8"][..],
            "16 tokens do not fit a context of 8; --context allows up to 512",
        ),
        (&["run", "hi", "--context", "9999"], "allows 2 to 512"),
        (&["run", "hi", "--temperature", "-1"], "temperature is -1"),
        (&["run", "", "--raw"], "no tokens"),
        (&["score", "--token-ids", "1,257"], "token id 257 is outside the vocabulary of 257"),
        (&["score", "--token-ids", "1"], "at least 2 tokens"),
        (&["score", "--file", "absent.txt"], "cannot read absent.txt"),
    ] {
        fails(&mut tokwren(&model, arguments), expected);
    }
    fails(&mut tokwren(model.path().join("config.json"), &["run", "hi"]), "is a file");
    fails(&mut tokwren(model.path().join("absent"), &["run", "hi"]), "there is no folder");
}

#[test]
fn a_back_end_asked_for_by_name_never_falls_back() {
    let check = || Command::new(env!("CARGO_BIN_EXE_tokwren"));
    fails(check().args(["check", "--backend", "cuda"]).env("CUDA_VISIBLE_DEVICES", ""), "CUDA is not available");
    fails(check().args(["check", "--backend", "cpu", "no such case"]), "no case's name");
    let lines = succeeds(check().args(["check", "rms_norm/random-0"]).env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!(lines, [json!({"case": "rms_norm/random-0", "passed": true, "error": null, "skipped": false})]);
}

#[test]
fn bench_times_a_file_of_cases() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"softmax": [{"name": "small", "dtype": "float16", "shape": [4, 8, 2]}]}).to_string())
        .unwrap();
    let lines = succeeds(
        Command::new(env!("CARGO_BIN_EXE_tokwren")).args(["bench", "--backend", "cpu", "--cases"]).arg(file.path()),
    );
    assert_eq!(
        [&lines[0]["family"], &lines[0]["case"], &lines[0]["bytes"]],
        [&json!("softmax"), &json!("small"), &json!(256)]
    );
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (model, (reader, writer)) = (model(), std::io::pipe().unwrap());
    drop(reader);
    let mut child = tokwren(&model, &["run", "hi"]).stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = String::new();
    child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
    assert_eq!((child.wait().unwrap().code(), stderr.as_str()), (Some(0), ""));
}
