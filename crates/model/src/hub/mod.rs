//! Downloads from Hugging Face, into the cache that Python's tools share.
//!
//! A branch or a tag is asked for once. Its commit is then *pinned*, and serves with no request until the user asks
//! for an update. A pin moves only when the new commit's weights are whole, so an update that is cut short changes
//! nothing. It is a file of Pavio's own, since other programs move the cache's references whenever they run.

mod cache;
mod client;
mod failure;

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use self::{cache::Cache, client::Client, failure::Failure};
use crate::ModelError;

/// Everything that Pavio reads but the weights. A `*` stands for part of one name.
const SMALL_FILES: [&str; 17] = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "*_Pooling/config.json",
];

const DEFAULT_BRANCH: &str = "main";

/// One connection seldom fills a server's link.
const MAX_PARALLEL_DOWNLOADS: usize = 4;

/// Which commit a branch or a tag stands for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Freshness {
    /// The one that was downloaded before, if any was.
    #[default]
    Pinned,
    Newest,
}

/// The folder of the commit that would be served with no request, if there is one.
pub fn cached_folder(id: &str, file: Option<&str>) -> Option<PathBuf> {
    let cache = Cache::of(id);
    Some(cache.snapshot(&known_commit(&cache, DEFAULT_BRANCH, file)?))
}

fn pin_of(revision: &str, file: Option<&str>) -> String {
    file.map_or(revision.to_owned(), |file| format!("{revision}:{file}"))
}

/// The pinned commit, or else one whose weights another program has downloaded.
fn known_commit(cache: &Cache, revision: &str, file: Option<&str>) -> Option<String> {
    let downloaded = || cache.reference(revision).filter(|it| cache.has_weights(it, file));
    cache.pinned(&pin_of(revision, file)).or_else(downloaded)
}

/// One commit of a repository, in the cache.
pub struct Snapshot {
    id: String,
    revision: String,
    commit: String,
    /// The commit's files, if the hub has just named it as the revision's newest.
    newest_names: Option<Vec<String>>,
    /// The revision, and the file if only one is served: each of a repository's GGUF files is updated by itself.
    pin: String,
    folder: PathBuf,
    cache: Cache,
    client: Client,
}

impl Snapshot {
    /// Chooses the commit of a revision, by default `main`. Unless only one `file` is wanted, it fetches the small ones.
    pub fn open(
        id: &str,
        revision: Option<&str>,
        file: Option<&str>,
        freshness: Freshness,
    ) -> Result<Self, ModelError> {
        let revision = revision.unwrap_or(DEFAULT_BRANCH);
        let open = || {
            if !cache::is_inside(revision) {
                return Err(Failure::BadRevision);
            }
            let (cache, client) = (Cache::of(id), Client::new(id)?);
            let pin = pin_of(revision, file);
            let known = match freshness {
                _ if cache::is_commit(revision) => Some(revision.to_lowercase()),
                Freshness::Pinned => known_commit(&cache, revision, file),
                Freshness::Newest => None,
            };
            let (commit, newest_names) = match known {
                Some(commit) => (commit, None),
                None => match client.commit(revision) {
                    Ok(newest) => (newest.id, Some(newest.file_names)),
                    Err(failure) if freshness == Freshness::Newest => return Err(failure.during_update()),
                    Err(failure) => (cache.reference(revision).ok_or(failure)?, None),
                },
            };
            let (id, revision, folder) = (id.to_owned(), revision.to_owned(), cache.snapshot(&commit));
            Ok(Self { id, revision, commit, newest_names, pin, folder, cache, client })
        };
        let snapshot = open().map_err(|failure| failure.explain(id, revision))?;
        if file.is_none() {
            snapshot.fetch_small_files()?;
        }
        Ok(snapshot)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    fn is_newest(&self) -> bool {
        self.newest_names.is_some()
    }

    fn fetch_small_files(&self) -> Result<(), ModelError> {
        let names = self.file_names().map_err(|failure| failure.explain(&self.id, &self.commit))?;
        // Another program may have cached half a file, or an error page in its place.
        let is_wanted = |name: &&String| is_small_file(name) && !cache::is_whole(&self.folder.join(name));
        names.iter().filter(is_wanted).try_for_each(|name| {
            if self.folder.join(name).exists() {
                tracing::warn!("the cached {name} of {} is not what was published", self.id);
            }
            self.download(name).map_err(|failure| failure.explain(&self.id, name))
        })?;
        if self.is_newest() && self.folder.exists() && self.cache.reference(&self.revision).is_none() {
            self.note(self.cache.set_reference(&self.revision, &self.commit));
        }
        Ok(())
    }

    /// All that the commit has. The list is kept, so that a later start knows what is missing without asking.
    fn file_names(&self) -> Result<Vec<String>, Failure> {
        if let Some(names) = self.cache.listing(&self.commit) {
            return Ok(names);
        }
        let cached = self.cache.cached_names(&self.commit);
        let ask = || self.client.file_names(&self.commit, &self.revision, cached.is_empty());
        match self.newest_names.clone().map_or_else(ask, Ok) {
            Ok(names) => {
                self.note(self.cache.set_listing(&self.commit, &names));
                Ok(names)
            }
            Err(failure) if cached.is_empty() => Err(failure),
            Err(Failure::Offline) => Ok(cached),
            Err(failure) => {
                tracing::warn!("cannot tell whether the cache has every file of {}: {failure}", self.id);
                Ok(cached)
            }
        }
    }

    /// Fetches weights that are missing or damaged.
    pub fn fetch(&self, names: &[&str]) -> Result<(), ModelError> {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(name) = names.get(next.fetch_add(1, Ordering::Relaxed)) {
                match self.download(name) {
                    Ok(()) => {}
                    // Opening the file then says what is wrong with it.
                    Err(Failure::Offline) if self.folder.join(name).exists() => {}
                    Err(failure) => {
                        next.store(names.len(), Ordering::Relaxed);
                        return Err(failure.explain(&self.id, name));
                    }
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers: Vec<_> =
                names.iter().take(MAX_PARALLEL_DOWNLOADS).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("downloading does not panic"))
        })
    }

    /// Contents that the cache has under any commit are not fetched again.
    fn download(&self, name: &str) -> Result<(), Failure> {
        let remote = self.client.describe(&self.commit, name)?;
        let blob = self.cache.blob(&remote)?;
        if !blob.is_whole() {
            let _lock = blob.lock()?;
            // Another process may have fetched it while this one waited.
            if !blob.is_whole() {
                self.client.download(&self.commit, name, &blob)?;
            }
        }
        Ok(blob.link(&self.folder, name)?)
    }

    /// Makes this the commit that later starts serve. Its weights must be whole.
    pub fn pin(&self) {
        let before = self.cache.pinned(&self.pin);
        if cache::is_commit(&self.revision) || before.as_ref() == Some(&self.commit) {
            return;
        }
        self.note(self.cache.set_pin(&self.pin, &self.commit));
        if self.is_newest() {
            self.note(self.cache.set_reference(&self.revision, &self.commit));
        }
        if let Some(before) = before {
            tracing::info!(
                "{} is updated to {}; to go back, add @{before} to its name",
                self.id,
                self.commit
            );
        }
    }

    /// A cache that cannot be written, such as one in an image, still serves.
    fn note(&self, written: std::io::Result<()>) {
        if let Err(error) = written {
            tracing::warn!("cannot note in the cache that {} is served at {}: {error}", self.id, self.commit);
        }
    }
}

fn is_small_file(name: &str) -> bool {
    let matches = |pattern: &&str| match pattern.split_once('*') {
        Some((start, end)) => {
            let middle = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
            middle.is_some_and(|middle| !middle.contains('/'))
        }
        None => name == *pattern,
    };
    cache::is_inside(name) && SMALL_FILES.iter().any(matches)
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder of the cache and the token, by the rules of `huggingface_hub`.
fn home() -> PathBuf {
    let user = || std::env::home_dir().unwrap_or_else(std::env::temp_dir);
    let caches = || variable("XDG_CACHE_HOME").map_or_else(|| user().join(".cache"), PathBuf::from);
    variable("HF_HOME").map_or_else(|| caches().join("huggingface"), PathBuf::from)
}
