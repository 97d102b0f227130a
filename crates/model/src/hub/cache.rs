//! One repository's folder in the cache, laid out as `huggingface_hub` does it.
//!
//! ```text
//! blobs/ETAG              a file's contents, named by their digest
//! snapshots/COMMIT/NAME   a link to a blob
//! refs/REVISION           the commit that any program last saw
//! refs/.pavio/PIN         the commit that Pavio serves; as a reference, it keeps `hf cache prune` from deleting that
//! .pavio/COMMIT.json      the names of the commit's files
//! ```

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{client::RemoteFile, failure::Failure, home, variable};
use crate::{error::read_json, fingerprint::hex_digest};

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(id: &str) -> Self {
        let named = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let all = named.map_or_else(|| home().join("hub"), PathBuf::from);
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: all.join(&name), locks: all.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn reference(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn set_reference(&self, revision: &str, commit: &str) -> io::Result<()> {
        self.replace(&self.root.join("refs").join(revision), commit.as_bytes())
    }

    pub fn pinned(&self, pin: &str) -> Option<String> {
        self.reference(&pin_reference(pin))
    }

    pub fn set_pin(&self, pin: &str, commit: &str) -> io::Result<()> {
        self.set_reference(&pin_reference(pin), commit)
    }

    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        read_json(&self.listing_path(commit)).ok()
    }

    pub fn set_listing(&self, commit: &str, names: &[String]) -> io::Result<()> {
        self.replace(&self.listing_path(commit), &serde_json::to_vec(names)?)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.root.join(".pavio").join(format!("{commit}.json"))
    }

    /// The files of a snapshot and of its folders, which is as deep as the small files lie.
    pub fn cached_names(&self, commit: &str) -> Vec<String> {
        let names_in = |folder: PathBuf| {
            let entries = folder.read_dir().into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok())
        };
        let (snapshot, mut names) = (self.snapshot(commit), Vec::new());
        for name in names_in(snapshot.clone()) {
            names.extend(names_in(snapshot.join(&name)).map(|inner| format!("{name}/{inner}")));
            names.push(name);
        }
        names
    }

    /// Whether a snapshot has `file`, or else any weights. Reading a tokenizer is enough to move a reference.
    pub fn has_weights(&self, commit: &str, file: Option<&str>) -> bool {
        match file {
            Some(file) => self.snapshot(commit).join(file).exists(),
            None => self.cached_names(commit).iter().any(|name| name.ends_with(".safetensors")),
        }
    }

    pub fn blob<'a>(&self, remote: &'a RemoteFile) -> Result<Blob<'a>, Failure> {
        let etag = &remote.etag;
        if !is_inside(etag) || etag.contains('/') {
            return Err(Failure::Foreign(format!("the ETag {etag:?} names no file")));
        }
        let (blobs, lock) = (self.root.join("blobs"), self.locks.join(format!("{etag}.lock")));
        Ok(Blob { remote, path: blobs.join(etag), partial: blobs.join(format!("{etag}.incomplete")), lock })
    }

    /// Readers find the old contents or the new, also after a crash.
    fn replace(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        create_parent(path)?;
        // Made as any file is, and not for its owner alone: a cache may have several users.
        let mut file = tempfile::Builder::new().make_in(&self.root, |path| File::create_new(path))?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    }
}

/// The place of one file's contents, whether or not they are there yet.
pub struct Blob<'a> {
    remote: &'a RemoteFile,
    path: PathBuf,
    partial: PathBuf,
    lock: PathBuf,
}

impl Blob<'_> {
    pub fn is_whole(&self) -> bool {
        self.matches(&self.path)
    }

    fn matches(&self, path: &Path) -> bool {
        let has_size = path.metadata().is_ok_and(|it| self.remote.size.is_none_or(|size| size == it.len()));
        has_size && has_digest(path, &self.remote.etag).unwrap_or(false)
    }

    /// Waits for any other process that is fetching the same contents.
    pub fn lock(&self) -> io::Result<File> {
        create_parent(&self.lock)?;
        let file = File::create(&self.lock)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("Waiting for another download, which holds {}", self.lock.display());
            file.lock()?;
        }
        Ok(file)
    }

    /// What has arrived so far, open for appending. It is kept only if a digest will show that it was right.
    pub fn resume(&self) -> io::Result<File> {
        create_parent(&self.partial)?;
        let file = File::options().create(true).append(true).open(&self.partial)?;
        if !is_hex(&self.remote.etag, SHA256_DIGITS) {
            file.set_len(0)?;
        }
        Ok(file)
    }

    pub fn size(&self) -> Option<u64> {
        self.remote.size
    }

    /// Makes what has arrived the blob, or else deletes it.
    pub fn finish(&self, partial: File) -> Result<(), Failure> {
        partial.sync_all()?;
        if !self.matches(&self.partial) {
            fs::remove_file(&self.partial)?;
            return Err(Failure::Garbled);
        }
        Ok(fs::rename(&self.partial, &self.path)?)
    }

    /// Gives it a name in a snapshot.
    pub fn link(&self, snapshot: &Path, name: &str) -> io::Result<()> {
        let path = snapshot.join(name);
        create_parent(&path)?;
        #[cfg(unix)]
        let link = |at: &Path| {
            // Relative, so that the cache can be moved.
            let up = "../".repeat(2 + name.matches('/').count());
            std::os::unix::fs::symlink(format!("{up}blobs/{}", self.remote.etag), at)
        };
        #[cfg(not(unix))]
        let link = |at: &Path| fs::hard_link(&self.path, at);
        Ok(tempfile::Builder::new().make_in(snapshot, link)?.persist(path)?)
    }
}

/// Whether a file of a snapshot is there, with the contents that its blob's name promises.
pub fn is_whole(path: &Path) -> bool {
    let blob = path.read_link().unwrap_or_default();
    has_digest(path, &blob.file_name().unwrap_or_default().to_string_lossy()).unwrap_or(false)
}

/// The hub's ETag is the SHA-256 of a large file, and Git's SHA-1 of a small one. A mirror may have its own: the plain
/// SHA-1, or one that is no digest and so refutes nothing.
fn has_digest(path: &Path, etag: &str) -> io::Result<bool> {
    let file = File::open(path)?;
    if is_hex(etag, SHA256_DIGITS) {
        Ok(hex_digest(Sha256::new(), file)?.eq_ignore_ascii_case(etag))
    } else if is_hex(etag, SHA1_DIGITS) {
        let as_git = Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len()));
        Ok(hex_digest(as_git, file)?.eq_ignore_ascii_case(etag)
            || hex_digest(Sha1::new(), File::open(path)?)?.eq_ignore_ascii_case(etag))
    } else {
        Ok(true)
    }
}

fn is_hex(text: &str, num_digits: usize) -> bool {
    text.len() == num_digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn is_commit(revision: &str) -> bool {
    is_hex(revision, SHA1_DIGITS)
}

/// Whether a name from a repository stays inside the folder that it is joined to.
pub fn is_inside(name: &str) -> bool {
    !name.contains(['\\', ':']) && name.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Git allows no branch whose name starts with a dot.
fn pin_reference(pin: &str) -> String {
    format!(".pavio/{}", utf8_percent_encode(pin, NON_ALPHANUMERIC))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
