//! Why a model cannot be loaded.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error(
        "`{name}` is not a folder, a GGUF file, a Hugging Face id (owner/name) or a catalog name; the catalog has {}",
        catalog.join(", ")
    )]
    NotFound { name: String, catalog: Vec<String> },
    #[error("cannot download {what}: {cause}; {remedy}")]
    Download { what: String, cause: String, remedy: String },
    #[error("cannot read {}: {cause}; Pavio reads what save_pretrained writes in transformers and PEFT", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("{} is damaged or incomplete: {cause}; download or copy it again", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("{} changed while it was being loaded; start again once nothing writes it", path.display())]
    Changed { path: PathBuf },
    /// The model is sound, but this release cannot run it faithfully. The message names the remedy.
    #[error("{0}")]
    Unsupported(String),
    #[error("the weights do not match config.json: {0}; check that both come from the same model")]
    Mismatch(String),
    #[error("the adapter does not fit the base model: {0}; check that it was trained on this one")]
    AdapterMismatch(String),
    #[error("cannot keep the quantized weights in {}: {cause}", folder.display())]
    Cache { folder: PathBuf, cause: std::io::Error },
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
}

impl ModelError {
    pub(crate) fn unreadable(path: &Path, cause: impl ToString) -> Self {
        Self::Unreadable { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Reads a JSON file, with or without the byte-order mark that Windows editors add.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ModelError> {
    let text = std::fs::read_to_string(path).map_err(|error| ModelError::unreadable(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| ModelError::unreadable(path, error))
}
