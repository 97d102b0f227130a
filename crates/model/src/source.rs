//! From what the user typed to files on disk.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{
    AdapterConfig, Catalog, Checkpoint, ModelConfig, ModelError, adapter,
    checkpoint::{self, Gguf, GgufFile, Shard},
    hub::{self, Freshness, Snapshot},
};

/// A model's or an adapter's folder, or a GGUF file. A folder from Hugging Face has only the small files at first, so
/// that a model that cannot be served is refused before its weights are downloaded.
pub struct Source {
    place: Place,
    /// Where it was downloaded from, if it was.
    snapshot: Option<Snapshot>,
}

enum Place {
    Folder(PathBuf),
    Gguf(Gguf),
}

impl Source {
    pub fn find(name: &str) -> Result<Self, ModelError> {
        Self::find_at(name, None, Freshness::Pinned)
    }

    /// `name` is a folder, a GGUF file, a catalog name, a Hugging Face id or `id/file.gguf`, tried in that order. The
    /// last three may end in `@revision`.
    pub fn find_at(name: &str, revision: Option<&str>, freshness: Freshness) -> Result<Self, ModelError> {
        let (name, revision) = match (Self::split_revision(name), revision) {
            ((_, Some(own)), Some(other)) if own != other => {
                let message = format!("{name} names one revision, and {other} is another; give only one");
                return Err(ModelError::Unsupported(message));
            }
            ((name, own), other) => (name, own.or(other)),
        };
        let path = Path::new(name);
        if path.exists() {
            if revision.is_some() {
                let message = format!("{name} is on this machine, and only a Hugging Face id has a revision");
                return Err(ModelError::Unsupported(message));
            }
            let place =
                if path.is_dir() { Place::Folder(path.into()) } else { Place::Gguf(Gguf::open(path)?) };
            return Ok(Self { place, snapshot: None });
        }
        let catalog = Catalog::built_in();
        let id = catalog.find(name).map_or(name, |entry| &entry.repository);
        let is_gguf = id.to_lowercase().ends_with(".gguf");
        let (place, snapshot) = match id.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, name] if is_word(owner) && is_word(name) && !is_gguf => {
                let snapshot = Snapshot::open(id, revision, None, freshness)?;
                (Place::Folder(snapshot.folder().into()), snapshot)
            }
            [owner, name, file] if id.split('/').all(is_word) && is_gguf => {
                let snapshot = Snapshot::open(&format!("{owner}/{name}"), revision, Some(file), freshness)?;
                (Place::Gguf(open_or_fetch_gguf(&snapshot, file)?), snapshot)
            }
            _ => {
                let catalog = catalog.entries.iter().map(|entry| entry.name.clone()).collect();
                return Err(ModelError::NotFound { name: name.to_owned(), catalog });
            }
        };
        Ok(Self { place, snapshot: Some(snapshot) })
    }

    /// Whether all the weights of a Hugging Face id, or of `id/file.gguf`, are in the cache. It asks nothing of the hub.
    pub fn is_downloaded(id: &str) -> bool {
        match id.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, name, file] => hub::cached_folder(&format!("{owner}/{name}"), Some(file))
                .is_some_and(|folder| folder.join(file).exists()),
            _ => hub::cached_folder(id, None).is_some_and(|folder| {
                checkpoint::file_names(&folder)
                    .is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
            }),
        }
    }

    /// A name without its `@revision`, and that. In a path, an `@` is a character like any other.
    pub fn split_revision(name: &str) -> (&str, Option<&str>) {
        match name.split_once('@') {
            Some((id, revision)) if id.split('/').all(is_word) && !Path::new(name).exists() => {
                (id, Some(revision))
            }
            _ => (name, None),
        }
    }

    /// `None` unless it is from Hugging Face.
    pub fn commit(&self) -> Option<&str> {
        self.snapshot.as_ref().map(Snapshot::commit)
    }

    /// The folder that holds the files.
    pub fn folder(&self) -> &Path {
        match &self.place {
            Place::Folder(folder) => folder,
            Place::Gguf(file) => file.path.parent().unwrap_or(&file.path),
        }
    }

    /// A GGUF file's path, and its metadata, which has the tokenizer and the template.
    pub fn gguf(&self) -> Option<(&Path, &Map<String, Value>)> {
        let Place::Gguf(file) = &self.place else { return None };
        Some((&file.path, &file.metadata))
    }

    /// The adapter's settings, or `None` if this is a whole model.
    pub fn adapter(&self) -> Result<Option<AdapterConfig>, ModelError> {
        let has = |names: &[&str]| names.iter().any(|name| self.folder().join(name).exists());
        if self.gguf().is_some() || !has(&[adapter::CONFIG]) {
            return Ok(None);
        }
        match self.snapshot.is_none() && has(&["model.safetensors", "model.safetensors.index.json"]) {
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
        match &self.place {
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
            &self.snapshot,
            entries.filter(is_servable).max_by_key(|it| (it.as_os_str().len(), it.clone())),
        ) {
            (Some(_), _) => "for a GGUF file there, pass OWNER/NAME/FILE.gguf".to_owned(),
            (_, Some(inner)) => format!("pass what is inside it, such as {}", inner.display()),
            (_, None) => "pass the folder that save_pretrained wrote".to_owned(),
        };
        format!("{} has no config.json; {remedy}", self.folder().display())
    }

    /// Opens a model's weights, after downloading those files that are missing or were cut short.
    pub fn checkpoint(&self) -> Result<Checkpoint, ModelError> {
        let checkpoint = match &self.place {
            Place::Gguf(file) => file.checkpoint(),
            Place::Folder(folder) => {
                self.fetch(checkpoint::file_names(folder)?.iter().map(String::as_str))?;
                Checkpoint::open(folder)?
            }
        };
        self.snapshot.iter().for_each(Snapshot::pin);
        Ok(checkpoint)
    }

    /// Downloads an adapter's weights, if they are on Hugging Face.
    pub fn fetch_adapter(&self) -> Result<(), ModelError> {
        self.fetch([adapter::WEIGHTS].into_iter())?;
        self.snapshot.iter().for_each(Snapshot::pin);
        Ok(())
    }

    fn fetch<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<(), ModelError> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        snapshot.fetch(&Vec::from_iter(names.filter(|name| Shard::open(&self.folder().join(name)).is_err())))
    }
}

/// Downloads those of its parts that are missing or were cut short, if it does not open.
fn open_or_fetch_gguf(snapshot: &Snapshot, file: &str) -> Result<Gguf, ModelError> {
    let open = || Gguf::open(&snapshot.folder().join(file));
    open().or_else(|_| {
        let parts = checkpoint::part_names(file).unwrap_or_else(|| vec![file.to_owned()]);
        let is_missing = |name: &&str| GgufFile::open(&snapshot.folder().join(name)).is_err();
        snapshot.fetch(&Vec::from_iter(parts.iter().map(String::as_str).filter(is_missing)))?;
        open()
    })
}

fn is_word(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
