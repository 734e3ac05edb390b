//! Downloads, from a hub that the test itself serves on the loopback address.

mod support;

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
    thread,
};

use support::*;
use tempfile::TempDir;

/// Serves `folder` as `test/tiny`, and refuses `test/gated`. If `cut`, it hangs up halfway through the weights.
fn answer(mut stream: TcpStream, folder: &Path, cut: bool) {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let (method, path) =
        lines[0].split_once(' ').map(|(method, rest)| (method, rest.split(' ').next().unwrap())).unwrap();
    let name = path.strip_prefix("/test/tiny/resolve/main/");
    let (status, body) = match name.map(|name| fs::read(folder.join(name))) {
        Some(Ok(body)) => (200, body),
        _ => (if path.starts_with("/test/gated/") { 403 } else { 404 }, Vec::new()),
    };
    let (name, commit, length) = (name.unwrap_or_default(), "a".repeat(40), body.len());
    let headers =
        format!("ETag: \"{name}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}\r\nConnection: close");
    let sent = if method == "HEAD" {
        0
    } else if cut && name == "model.safetensors" {
        length / 2
    } else {
        length
    };
    stream
        .write_all(&[format!("HTTP/1.1 {status} Status\r\n{headers}\r\n\r\n").as_bytes(), &body[..sent]].concat())
        .ok();
}

/// The address of a hub that lives as long as the test.
fn serve(cut: bool) -> String {
    let (listener, model) = (TcpListener::bind("127.0.0.1:0").unwrap(), model());
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(stream, model.path(), cut)));
    address
}

/// The address of a port of ours that hangs up on everyone.
fn unreachable() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().for_each(drop));
    address
}

fn run(model: &str, hub: &str, home: &TempDir) -> Command {
    let mut command = tokwren(model, &["run", "hi", "--max-tokens", "5"]);
    command
        .env("HF_ENDPOINT", hub)
        .env("HF_HOME", home.path())
        .env("HF_HUB_CACHE", home.path())
        .env_remove("HF_TOKEN")
        .env("NO_PROXY", "127.0.0.1");
    command
}

#[test]
fn an_interrupted_download_heals_and_then_needs_no_network() {
    let home = TempDir::new().unwrap();
    fails(&mut run("test/tiny", &serve(true), &home), "cannot download model.safetensors");
    let online = succeeds(&mut run("test/tiny", &serve(false), &home));
    assert_eq!(succeeds(&mut run("test/tiny", &unreachable(), &home))[0]["token_ids"], online[0]["token_ids"]);
}

#[test]
fn what_the_hub_will_not_give_is_one_clear_line() {
    let (home, hub) = (TempDir::new().unwrap(), serve(false));
    fails(&mut run("test/absent", &hub, &home), "the hub has no model of that name");
    fails(&mut run("test/gated", &hub, &home), "set HF_TOKEN");
    fails(&mut run("test/tiny", &unreachable(), &home), "check the network");
}

/// gpt-oss's repository also holds its weights in `original/` and in `metal/`.
#[test]
fn a_sharded_model_asks_only_for_what_its_index_lists() {
    let (model, shard, mut asked) = (model(), "model-00000-of-00002.safetensors", Vec::new());
    let index = serde_json::json!({"weight_map": {"lm_head.weight": shard, "model.norm.weight": shard}});
    fs::rename(model.path().join("model.safetensors"), model.path().join(shard)).unwrap();
    fs::write(model.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    let find = |name: &str| {
        asked.push(name.to_owned());
        Ok::<_, tokwren_engine::Error>(Some(model.path().join(name)).filter(|path| path.exists()))
    };
    tokwren_engine::Checkpoint::open_with(find).unwrap();
    assert_eq!(
        asked,
        ["config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json", shard]
    );
}
