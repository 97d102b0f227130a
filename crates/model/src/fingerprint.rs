//! A model's fingerprint: the SHA-256 of its files' SHA-256 digests, each in hex on a line of its own. So
//! `sha256sum config.json *.safetensors | cut -c-64 | sha256sum` gives the same.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{ModelError, error::read_json, hub::progress_bar};

#[derive(Deserialize, Serialize)]
struct Known {
    len: u64,
    modified: SystemTime,
    sha256: String,
}

pub fn of_files(paths: impl Iterator<Item = PathBuf>, memo: &Path) -> Result<String, ModelError> {
    // The memo only saves time, so one that cannot be read or written is no error.
    let mut known = read_json(memo).unwrap_or_default();
    let mut all = Sha256::new();
    for path in paths {
        all.update(digest(&path, &mut known).map_err(|error| ModelError::unreadable(&path, error))? + "\n");
    }
    let _ = serde_json::to_vec(&known).map(|json| std::fs::write(memo, json));
    Ok(hex::encode(all.finalize()))
}

fn digest(path: &Path, known: &mut BTreeMap<PathBuf, Known>) -> io::Result<String> {
    let (file, real_path) = (File::open(path)?, path.canonicalize()?);
    let (len, modified) = (file.metadata()?.len(), file.metadata()?.modified()?);
    if let Some(known) = known.get(&real_path).filter(|known| (known.len, known.modified) == (len, modified))
    {
        return Ok(known.sha256.clone());
    }
    let bar = progress_bar(format!("Fingerprinting {}", path.file_name().unwrap_or_default().display()), len);
    let (mut reader, mut hasher) = (BufReader::with_capacity(1 << 20, bar.wrap_read(file)), Sha256::new());
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let num_read = bytes.len();
        hasher.update(bytes);
        reader.consume(num_read);
    }
    let sha256 = hex::encode(hasher.finalize());
    known.insert(real_path, Known { len, modified, sha256: sha256.clone() });
    Ok(sha256)
}
