//! From what the user typed to files on disk.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{
    AdapterConfig, Catalog, Checkpoint, ModelConfig, ModelError, adapter,
    checkpoint::{self, Gguf, Shard},
    hub::{self, Snapshot},
};

/// A model's or an adapter's folder, or a GGUF file. A folder from Hugging Face has only the small files at first, so
/// that a model that cannot be served is refused before its weights are downloaded.
pub struct Source(Place);

enum Place {
    Folder(PathBuf),
    Hub(Snapshot),
    Gguf(Gguf),
}

impl Source {
    pub fn find(name: &str) -> Result<Self, ModelError> {
        Self::find_at(name, None)
    }

    /// `name` is a folder, a GGUF file, a catalog name, a Hugging Face id or `id/file.gguf`, tried in that order.
    pub fn find_at(name: &str, revision: Option<&str>) -> Result<Self, ModelError> {
        let path = Path::new(name);
        if path.exists() {
            if revision.is_some() {
                let message = format!("{name} is on this machine, and only a Hugging Face id has a revision");
                return Err(ModelError::Unsupported(message));
            }
            return Ok(Self(if path.is_dir() {
                Place::Folder(path.into())
            } else {
                Place::Gguf(Gguf::open(path)?)
            }));
        }
        let catalog = Catalog::built_in();
        let id = catalog.find(name).map_or(name, |entry| &entry.repository);
        let is_gguf = id.to_lowercase().ends_with(".gguf");
        match id.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, name] if is_word(owner) && is_word(name) && !is_gguf => {
                Ok(Self(Place::Hub(Snapshot::open(id, revision)?)))
            }
            [owner, name, file] if id.split('/').all(is_word) && is_gguf => {
                let open =
                    |damaged| Gguf::open(&hub::file(&format!("{owner}/{name}"), revision, file, damaged)?);
                match open(false) {
                    Err(ModelError::Damaged { .. }) => open(true),
                    opened => opened,
                }
                .map(|file| Self(Place::Gguf(file)))
            }
            _ => {
                let catalog = catalog.entries.iter().map(|entry| entry.name.clone()).collect();
                Err(ModelError::NotFound { name: name.to_owned(), catalog })
            }
        }
    }

    /// The folder that holds the files.
    pub fn folder(&self) -> &Path {
        match &self.0 {
            Place::Folder(folder) => folder,
            Place::Hub(snapshot) => snapshot.folder(),
            Place::Gguf(file) => file.path.parent().unwrap_or(&file.path),
        }
    }

    /// A GGUF file's path, and its metadata, which has the tokenizer and the template.
    pub fn gguf(&self) -> Option<(&Path, &Map<String, Value>)> {
        let Place::Gguf(file) = &self.0 else { return None };
        Some((&file.path, &file.metadata))
    }

    /// The adapter's settings, or `None` if this is a whole model.
    pub fn adapter(&self) -> Result<Option<AdapterConfig>, ModelError> {
        let has = |names: &[&str]| names.iter().any(|name| self.folder().join(name).exists());
        if self.gguf().is_some() || !has(&[adapter::CONFIG]) {
            return Ok(None);
        }
        let is_local = matches!(self.0, Place::Folder(_));
        match is_local && has(&["model.safetensors", "model.safetensors.index.json"]) {
            false => AdapterConfig::read(self.folder()).map(Some),
            true if !has(&[adapter::WEIGHTS, adapter::PICKLED_WEIGHTS]) => Ok(None),
            true => Err(ModelError::Unsupported(format!(
                "{} holds both a whole model and an adapter, and nothing says whether the adapter is merged into it; \
                 move the adapter_* files to a folder of their own, and serve one of the two",
                self.folder().display()
            ))),
        }
    }

    pub fn config(&self) -> Result<ModelConfig, ModelError> {
        match &self.0 {
            Place::Gguf(file) => ModelConfig::from_gguf(file),
            _ if self.folder().join("config.json").exists() => ModelConfig::read(self.folder()),
            _ => Err(ModelError::Unsupported(self.explain_missing_config())),
        }
    }

    fn explain_missing_config(&self) -> String {
        let entries = self.folder().read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_servable = |path: &PathBuf| {
            path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"))
                || ["config.json", adapter::CONFIG].iter().any(|name| path.join(name).exists())
        };
        // The longest name and then the last is the latest of a trainer's checkpoint-N folders.
        let remedy = match (
            &self.0,
            entries.filter(is_servable).max_by_key(|it| (it.as_os_str().len(), it.clone())),
        ) {
            (Place::Hub(_), _) => "for a GGUF file there, pass OWNER/NAME/FILE.gguf".to_owned(),
            (_, Some(inner)) => format!("pass what is inside it, such as {}", inner.display()),
            (_, None) => "pass the folder that save_pretrained wrote".to_owned(),
        };
        format!("{} has no config.json; {remedy}", self.folder().display())
    }

    /// Opens a model's weights, after downloading those files that are missing or were cut short.
    pub fn checkpoint(&self) -> Result<Checkpoint, ModelError> {
        if let Place::Gguf(file) = &self.0 {
            return Ok(file.checkpoint());
        }
        checkpoint::file_names(self.folder())?.iter().try_for_each(|name| self.fetch(name))?;
        Checkpoint::open(self.folder())
    }

    /// Downloads an adapter's weights, if they are on Hugging Face.
    pub fn fetch_adapter(&self) -> Result<(), ModelError> {
        self.fetch(adapter::WEIGHTS)
    }

    fn fetch(&self, name: &str) -> Result<(), ModelError> {
        match &self.0 {
            Place::Hub(snapshot) if Shard::open(&self.folder().join(name)).is_err() => {
                snapshot.download(name)
            }
            _ => Ok(()),
        }
    }
}

fn is_word(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
