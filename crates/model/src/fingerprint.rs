//! A model's fingerprint: the SHA-256 of its files' SHA-256 digests, each in hex on a line of its own. So
//! `sha256sum config.json *.safetensors | cut -c-64 | sha256sum` gives the same.
//!
//! A memo spares later starts from reading the files again. A copy can keep a file's size and date, so the memo goes by
//! what no copy keeps: the inode, and the time at which the system last changed it.

use std::{
    collections::BTreeMap,
    fs::{File, Metadata},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{ModelError, error::read_json, progress::progress_bar};

/// File times advance in ticks of up to 10 ms, so a file that has just changed could change again unseen.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// Mounted buckets make their inodes and times up, so these pieces of a file must match the memo too.
const NUM_SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 4096;

/// What the file system says of a file's state.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// With the time of its last change.
    inode: Option<(u64, SystemTime)>,
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let about = path.metadata()?;
        Ok(Self { len: about.len(), modified: about.modified().ok(), inode: inode(&about) })
    }

    /// Whether any later write is sure to give another stamp.
    fn is_telling(&self) -> bool {
        self.inode.is_some_and(|(_, changed)| changed.elapsed().is_ok_and(|age| age > SETTLING_TIME))
    }
}

/// File systems with whole seconds, such as those of read-only images, keep no time of change of their own.
#[cfg(unix)]
fn inode(about: &Metadata) -> Option<(u64, SystemTime)> {
    use std::os::unix::fs::MetadataExt;

    let changed = Duration::new(about.ctime().try_into().ok()?, about.ctime_nsec().try_into().ok()?);
    (changed.subsec_nanos() > 0).then(|| (about.ino(), SystemTime::UNIX_EPOCH + changed))
}

#[cfg(not(unix))]
fn inode(_: &Metadata) -> Option<(u64, SystemTime)> {
    None
}

#[derive(Deserialize, Serialize)]
struct Known {
    stamp: Stamp,
    samples: String,
    sha256: String,
}

/// One of a model's files, as it was just before it was opened.
pub struct ModelFile {
    pub path: PathBuf,
    stamp: Option<Stamp>,
    sha256: OnceLock<String>,
}

impl ModelFile {
    pub fn new(path: PathBuf) -> Self {
        Self { stamp: Stamp::of(&path).ok(), path, sha256: OnceLock::new() }
    }

    pub fn check_unchanged(&self) -> Result<(), ModelError> {
        let is_same = Stamp::of(&self.path).ok() == self.stamp;
        is_same.then_some(()).ok_or_else(|| ModelError::Changed { path: self.path.clone() })
    }

    fn digest(&self, known: &mut BTreeMap<PathBuf, Known>) -> io::Result<String> {
        let (mut file, real_path) = (File::open(&self.path)?, self.path.canonicalize()?);
        let stamp = Stamp::of(&self.path)?;
        let samples = sample(&mut file, stamp.len)?;
        if let Some(known) = known.get(&real_path).filter(|it| it.stamp == stamp && it.samples == samples) {
            return Ok(known.sha256.clone());
        }
        let is_telling = stamp.is_telling();
        let name = self.path.file_name().unwrap_or_default();
        let bar = progress_bar(format!("Fingerprinting {}", name.display()), stamp.len);
        file.rewind()?;
        let sha256 = hex_digest(Sha256::new(), bar.wrap_read(file))?;
        if is_telling {
            known.insert(real_path, Known { stamp, samples, sha256: sha256.clone() });
        }
        Ok(sha256)
    }
}

pub fn of_files(files: &[ModelFile], memo: &Path) -> Result<String, ModelError> {
    // The memo only saves time, so one that cannot be read or written is no error.
    let mut known = read_json(memo).unwrap_or_default();
    let mut all = Sha256::new();
    for file in files {
        let digest = match file.sha256.get() {
            Some(digest) => digest.clone(),
            None => file.digest(&mut known).map_err(|error| ModelError::unreadable(&file.path, error))?,
        };
        file.check_unchanged()?;
        all.update(format!("{}\n", file.sha256.get_or_init(|| digest)));
    }
    let _ = serde_json::to_vec(&known).map(|json| std::fs::write(memo, json));
    Ok(hex::encode(all.finalize()))
}

/// A digest of pieces from all over a file.
fn sample(file: &mut File, len: u64) -> io::Result<String> {
    let mut pieces = Vec::new();
    for index in 0..NUM_SAMPLES {
        file.seek(SeekFrom::Start(len / NUM_SAMPLES * index))?;
        file.take(SAMPLE_BYTES).read_to_end(&mut pieces)?;
    }
    Ok(hex::encode(Sha256::digest(pieces)))
}

pub fn hex_digest(mut hasher: impl Digest, contents: impl Read) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, contents);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let num_read = bytes.len();
        hasher.update(bytes);
        reader.consume(num_read);
    }
    Ok(hex::encode(hasher.finalize()))
}
