//! A file of prompts: one to a line, or JSON lines.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;

use crate::files::read_text;

#[derive(Debug, Deserialize, PartialEq)]
pub struct Prompt {
    #[serde(skip)]
    pub line: usize,
    pub prompt: String,
    pub system: Option<String>,
}

/// The file is JSON lines if its name says so, or if its first line is a JSON object. Blank lines are passed over.
pub fn read(path: &Path) -> Result<Vec<Prompt>> {
    let text = read_text(path)?.replace("\r\n", "\n");
    let mut lines = (1..).zip(text.split(['\n', '\r'])).filter(|(_, text)| !text.trim().is_empty()).peekable();
    let is_object = |text: &str| serde_json::from_str::<serde_json::Map<_, _>>(text).is_ok();
    let json = path.extension().is_some_and(|extension| extension == "jsonl")
        || lines.peek().is_some_and(|(_, text)| is_object(text));
    ensure!(lines.peek().is_some(), "{} has no prompts", path.display());
    let prompt = |(line, text): (usize, &str)| match json {
        false => Ok(Prompt { line, prompt: text.into(), system: None }),
        true => serde_json::from_str(text).map(|prompt| Prompt { line, ..prompt }).map_err(|error| {
            anyhow!("{}, line {line}: {}", path.display(), error.to_string().replace(" at line 1 column", " at column"))
        }),
    };
    lines.map(prompt).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompts(bytes: impl AsRef<[u8]>) -> Result<Vec<(usize, String)>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        Ok(read(file.path())?.into_iter().map(|prompt| (prompt.line, prompt.prompt)).collect())
    }

    #[test]
    fn every_way_of_saving_a_file_gives_the_same_prompts() {
        let utf16: Vec<_> = "\u{feff}{a} b\r\n\r\n空は青い".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let json = "{\"prompt\": \"{a} b\"}\r\n\r\n{\"prompt\": \"空は青い\", \"id\": 7}\r\n";
        let texts = ["{a} b\n\n空は青い\n", "\u{feff}{a} b\r\n \r\n空は青い\r\n\r\n", "{a} b\r\r空は青い", json];
        for bytes in texts.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
            assert_eq!(prompts(bytes).unwrap(), [(1, "{a} b".into()), (3, "空は青い".into())]);
        }
    }

    #[test]
    fn a_bad_line_is_reported_by_its_number() {
        for (bytes, expected) in [
            (&b"{\"prompt\": \"a\"}\n\n{\"text\": \"b\"}"[..], "line 3: missing field `prompt`"),
            (b"{\"prompt\": \"a\"}\nb", "line 2: expected value"),
            (b"a\ncaf\xe9", "line 2: not valid UTF-8"),
            (b"\n \n", "has no prompts"),
        ] {
            let message = prompts(bytes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
