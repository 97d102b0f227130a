//! The headers of safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{BufReader, Read},
    path::Path,
};

use candle_core::DType;
use safetensors::{Dtype, tensor::Metadata};
use serde::Deserialize;

use super::stored::{Data, Encoding, Source, Stored};
use crate::{ModelError, error::read_json};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The weight files that a model's folder should have.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let (single, index) = ("model.safetensors", folder.join("model.safetensors.index.json"));
    // transformers prefers the single file too, when an earlier save left an index behind.
    if folder.join(single).exists() || !index.exists() {
        return Ok([single.to_owned()].into());
    }
    let names: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name().is_none_or(|last| last != name.as_str())) {
        Some(name) => {
            Err(ModelError::unreadable(&index, format!("the shard {name} lies outside the folder")))
        }
        None => Ok(names),
    }
}

pub struct Shard {
    pub tensors: BTreeMap<String, Stored>,
    pub metadata: BTreeMap<String, String>,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let file = File::open(path).map_err(|error| ModelError::unreadable(path, error))?;
        let file_len = file.metadata().map_err(|error| ModelError::unreadable(path, error))?.len();
        Self::read(path, file, file_len)
    }

    /// Reads the header, and checks that the file holds all that it promises.
    pub fn read(path: &Path, mut file: impl Data + 'static, file_len: u64) -> Result<Self, ModelError> {
        let damaged = |cause: String| ModelError::Damaged { path: path.to_owned(), cause };
        let mut prefix = [0; 8];
        let header_len =
            file.read_exact(&mut prefix).map(|()| u64::from_le_bytes(prefix)).unwrap_or(u64::MAX);
        if &prefix == b"version " {
            return Err(damaged(super::LFS_POINTER.to_owned()));
        }
        if header_len > MAX_HEADER_BYTES.min(file_len.saturating_sub(8)) {
            return Err(damaged(format!("its {file_len} bytes hold no safetensors header")));
        }
        let header: Metadata = serde_json::from_reader(BufReader::new((&mut file).take(header_len)))
            .map_err(|error| damaged(format!("its header is invalid ({error})")))?;
        let (data_start, expected) =
            (8 + header_len, (8 + header_len).saturating_add(header.data_len() as u64));
        if file_len != expected {
            return Err(damaged(format!("it has {file_len} bytes, and its header says {expected}")));
        }

        let file = Source::file(path, file);
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let encoding = match info.dtype {
                Dtype::F32 => Encoding::Floats(DType::F32),
                Dtype::F16 => Encoding::Floats(DType::F16),
                Dtype::BF16 => Encoding::Floats(DType::BF16),
                other => Encoding::Other(other),
            };
            let shape = if info.shape.is_empty() { vec![1] } else { info.shape.clone() };
            let offset = data_start + info.data_offsets.0 as u64;
            (name, file.tensor(offset, shape, encoding))
        });
        let metadata = header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.clone()));
        Ok(Self { tensors: tensors.collect(), metadata: metadata.collect() })
    }
}
