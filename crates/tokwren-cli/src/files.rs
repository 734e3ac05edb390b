//! Where files come from: a model's from a folder or the hub, and the user's text from disk.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::{
    HFClient, HFError, HFRepositorySync, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::output::note;

/// A text file in UTF-8, or in whatever its byte-order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let line = || 1 + text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().matches('\n').count();
    ensure!(!malformed, "{}, line {}: not valid {}", path.display(), line(), encoding.name());
    Ok(text.into_owned())
}

pub enum ModelFiles {
    Folder(PathBuf),
    Hub(HFRepositorySync<RepoTypeModel>),
}

struct Download {
    file: String,
    bar: ProgressBar,
}

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if std::io::stderr().is_terminal() => {
                self.bar.set_length(*total_bytes)
            }
            DownloadEvent::Start { total_bytes, .. } => {
                note!("downloading {} ({})", self.file, HumanBytes(*total_bytes))
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.bar.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.bar.set_position(*bytes_completed),
            DownloadEvent::Complete => self.bar.finish(),
        }
    }
}

impl ModelFiles {
    pub fn new(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        ensure!(!path.exists(), "{model} is a file; a model is a folder in transformers' safetensors format, not GGUF");
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let Some((owner, name)) = model.split_once('/').filter(|&(owner, name)| is_name(owner) && is_name(name)) else {
            bail!("there is no folder {model:?}, and that is not a hub name of the form owner/model");
        };
        Ok(Self::Hub(HFClient::builder().retry_max_attempts(3).build_sync()?.model(owner, name)))
    }

    /// The path of a file, or `None` if the model has none by that name. What the cache knows needs no network.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let repository = match self {
            Self::Folder(folder) => return Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Self::Hub(repository) => repository,
        };
        let mut found = repository.download_file().filename(file).local_files_only(true).send();
        if let Err(HFError::LocalEntryNotFound { .. }) = found {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
            let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
            found = repository.download_file().filename(file).progress(Download { file: file.into(), bar }).send();
        }
        let model = repository.repo_path();
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) if file != "config.json" => Ok(None),
            Err(HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. }) => {
                bail!("there is no folder {model}, and the hub has no model of that name with a config.json")
            }
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
                bail!("the hub refuses {model}: check the name, or if it is gated get access and set HF_TOKEN")
            }
            Err(error @ HFError::Request { .. }) => {
                bail!(
                    "cannot download {file} of {model}: {}; check the network and run again",
                    anyhow!(error).root_cause()
                )
            }
            Err(error) => bail!("cannot download {file} of {model}: {error}"),
        }
    }
}
