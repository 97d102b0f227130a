//! From what the user typed to files on disk.

use std::path::{Path, PathBuf};

use crate::{Catalog, Checkpoint, ModelError, checkpoint, hub::Snapshot};

/// A model's folder. For a Hugging Face model it has only the small files at first, so that one that cannot be
/// served is refused before its weights are downloaded.
pub struct Source {
    folder: PathBuf,
    snapshot: Option<Snapshot>,
}

impl Source {
    /// `name` is a folder, a catalog name or a Hugging Face id, tried in that order.
    pub fn find(name: &str) -> Result<Self, ModelError> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Self { folder: path.to_owned(), snapshot: None });
        }
        if path.is_file() {
            return Err(ModelError::Unsupported(format!(
                "{name} is a file; pass the folder that holds config.json and the safetensors weights"
            )));
        }
        let catalog = Catalog::built_in();
        let repository = catalog.find(name).map_or(name, |entry| &entry.repository);
        if !is_repository_id(repository) {
            let catalog = catalog.entries.iter().map(|entry| entry.name.clone()).collect();
            return Err(ModelError::NotFound { name: name.to_owned(), catalog });
        }
        let snapshot = Snapshot::open(repository)?;
        Ok(Self { folder: snapshot.folder().to_owned(), snapshot: Some(snapshot) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Opens the weights, after downloading those files that are missing or were cut short.
    pub fn checkpoint(&self) -> Result<Checkpoint, ModelError> {
        if let Some(snapshot) = &self.snapshot {
            for name in checkpoint::file_names(&self.folder)? {
                if checkpoint::Shard::open(&self.folder.join(&name)).is_err() {
                    snapshot.download(&name)?;
                }
            }
        }
        Checkpoint::open(&self.folder)
    }
}

fn is_repository_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}
