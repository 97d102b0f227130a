//! Downloads from Hugging Face, into the cache that Python's tools share.

use std::path::{Path, PathBuf};

use hf_hub::{
    HFClient, HFError, HFRepositorySync, RepoTypeModel,
    progress::{DownloadEvent, FileStatus, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::ModelError;

/// Everything that Pavio reads but the weights.
const SMALL_FILES: [&str; 10] = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.{jinja,json}",
    "additional_chat_templates/*.jinja",
    "{modules,sentence_bert_config}.json",
    "*_Pooling/config.json",
];

/// One commit of a repository, in the cache.
pub struct Snapshot {
    id: String,
    repository: HFRepositorySync<RepoTypeModel>,
    folder: PathBuf,
}

impl Snapshot {
    /// Fetches the small files of the newest commit. Without the hub, the cached commit serves.
    pub fn open(id: &str) -> Result<Self, ModelError> {
        let (owner, name) = hf_hub::split_id(id);
        let client =
            HFClient::builder().retry_max_attempts(2).build_sync().map_err(|error| explain(id, &error))?;
        let repository = client.model(owner, name);
        let fetch = |offline| {
            let patterns = SMALL_FILES.map(str::to_owned).to_vec();
            repository.snapshot_download().allow_patterns(patterns).local_files_only(offline).send()
        };
        let folder = fetch(is_offline()).or_else(|error| fetch(true).map_err(|_| explain(id, &error)))?;
        Ok(Self { id: id.to_owned(), repository, folder })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Fetches a file of the same commit, replacing any cached copy.
    pub fn download(&self, name: &str) -> Result<(), ModelError> {
        if is_offline() {
            // Opening the file then says what is wrong with it.
            return Ok(());
        }
        let commit = self.folder.file_name().unwrap_or_default().to_string_lossy();
        let bar = progress_bar(format!("Downloading {name}"), 0);
        let download = self.repository.download_file().filename(name).revision(commit).force_download(true);
        download.progress(DownloadBar(bar)).send().map_err(|error| explain(&self.id, &error))?;
        Ok(())
    }
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn explain(id: &str, error: &HFError) -> ModelError {
    let remedy = match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            "check the name, and for a private or gated model set HF_TOKEN to a token that may read it"
        }
        HFError::EntryNotFound { .. } => {
            "Pavio reads safetensors weights, so choose a repository that has them"
        }
        HFError::LocalEntryNotFound { .. } => "unset HF_HUB_OFFLINE, or pass a folder",
        HFError::Io(_) => "check that the cache (HF_HOME) is writable and has room",
        _ => "check the network and try again, or pass a folder",
    };
    ModelError::Download { repository: id.to_owned(), cause: error.to_string(), remedy }
}

/// A bar of bytes on standard error, or one line there if that is no terminal.
pub(crate) fn progress_bar(label: String, num_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = ProgressBar::new(num_bytes).with_style(style.expect("the template is valid"));
    if bar.is_hidden() {
        eprintln!("{label}");
    }
    bar.with_message(label).with_finish(ProgressFinish::AndClear)
}

struct DownloadBar(ProgressBar);

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Progress { files } => {
                if let Some(file) = files.iter().find(|file| file.status == FileStatus::InProgress) {
                    self.0.set_position(file.bytes_completed);
                }
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
