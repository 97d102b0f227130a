//! Downloads from Hugging Face, into the cache that Python's tools share.

use std::path::{Path, PathBuf};

use hf_hub::{
    HFClient, HFError, HFRepositorySync, RepoTypeModel,
    progress::{DownloadEvent, FileStatus, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::IgnoredAny;

use crate::{ModelError, error::read_json};

/// Everything that Pavio reads but the weights.
const SMALL_FILES: [&str; 12] = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.{json,model}",
    "added_tokens.json",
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
    /// Fetches the small files of a revision, by default `main`. Without the hub, its cached commit serves.
    pub fn open(id: &str, revision: Option<&str>) -> Result<Self, ModelError> {
        let repository = repository(id)?;
        let fetch = |offline| {
            let patterns = SMALL_FILES.map(str::to_owned).to_vec();
            let download = repository.snapshot_download().maybe_revision(revision).allow_patterns(patterns);
            download.local_files_only(offline).send()
        };
        let folder = fetch(is_offline()).or_else(|error| fetch(true).map_err(|_| explain(id, &error)))?;
        let snapshot = Self { id: id.to_owned(), repository, folder };
        // A download that was cut short stays in the cache.
        for entry in snapshot.folder.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(".json") && read_json::<IgnoredAny>(&entry.path()).is_err() {
                // If this fails too, whoever needs the file says what is wrong with it.
                let _ = snapshot.download(&name);
            }
        }
        Ok(snapshot)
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

/// Fetches one file, unless the cache has it and it is not `damaged`.
pub fn file(id: &str, revision: Option<&str>, name: &str, damaged: bool) -> Result<PathBuf, ModelError> {
    let repository = repository(id)?;
    let fetch = |offline: bool| {
        let bar = (!offline).then(|| DownloadBar(progress_bar(format!("Fetching {name}"), 0)));
        let download = repository.download_file().filename(name).maybe_revision(revision).maybe_progress(bar);
        download.local_files_only(offline).force_download(damaged && !offline).send()
    };
    fetch(is_offline()).or_else(|error| fetch(true).map_err(|_| explain(id, &error)))
}

fn repository(id: &str) -> Result<HFRepositorySync<RepoTypeModel>, ModelError> {
    let (owner, name) = hf_hub::split_id(id);
    let client =
        HFClient::builder().retry_max_attempts(2).build_sync().map_err(|error| explain(id, &error))?;
    Ok(client.model(owner, name))
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn explain(id: &str, error: &HFError) -> ModelError {
    let remedy = match error {
        _ if Path::new(hf_hub::split_id(id).0).is_dir() => {
            "if you meant a folder, there is none of that name"
        }
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            "check the name, and for a private or gated model set HF_TOKEN to a token that may read it"
        }
        // With a token, this is also the answer for a repository that does not exist.
        HFError::RevisionNotFound { .. } => {
            "check the name and any --revision, and for a private or gated model set HF_TOKEN to a token that may \
             read it"
        }
        HFError::EntryNotFound { .. } => {
            "Pavio reads safetensors weights, never pickled ones, or a GGUF file named as OWNER/NAME/FILE.gguf"
        }
        HFError::LocalEntryNotFound { .. } => "unset HF_HUB_OFFLINE, or pass a folder",
        HFError::Io(_) => "check that the cache (HF_HOME) is writable and has room",
        _ => "check the network and try again, or pass a folder",
    };
    ModelError::Download { repository: id.to_owned(), cause: error.to_string(), remedy }
}

/// A bar of bytes on standard error, or one line of the log if that is no terminal.
pub(crate) fn progress_bar(label: String, num_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = ProgressBar::new(num_bytes).with_style(style.expect("the template is valid"));
    if bar.is_hidden() {
        tracing::info!("{label}");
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
