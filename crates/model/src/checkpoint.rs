//! Safetensors files, read a few rows at a time. They are not mapped: mapped pages would count as resident
//! beside the packed weights, and a file that shrank would kill the process.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{Read, Seek, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
    sync::Mutex,
};

use candle_core::{DType, Device, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::{ModelError, error::read_json};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The weight files that a folder should have.
pub(crate) fn file_names(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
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

pub(crate) struct Shard {
    path: PathBuf,
    file: Mutex<File>,
    data_start: u64,
    header: Metadata,
}

impl Shard {
    /// Reads the header, and checks that the file holds all that it promises.
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let damaged = |cause: String| ModelError::Damaged { path: path.to_owned(), cause };
        let mut file = File::open(path).map_err(|error| ModelError::unreadable(path, error))?;
        let file_len = file.metadata().map_err(|error| ModelError::unreadable(path, error))?.len();
        let mut prefix = [0; 8];
        let header_len =
            file.read_exact(&mut prefix).map(|()| u64::from_le_bytes(prefix)).unwrap_or(u64::MAX);
        if &prefix == b"version " {
            return Err(damaged("it is a Git LFS pointer, which `git lfs pull` replaces".to_owned()));
        }
        if header_len > MAX_HEADER_BYTES.min(file_len.saturating_sub(8)) {
            return Err(damaged(format!("its {file_len} bytes hold no safetensors header")));
        }
        let header: Metadata = serde_json::from_reader(std::io::BufReader::new((&file).take(header_len)))
            .map_err(|error| damaged(format!("its header is invalid ({error})")))?;
        let (data_start, expected) =
            (8 + header_len, (8 + header_len).saturating_add(header.data_len() as u64));
        if file_len != expected {
            return Err(damaged(format!("it has {file_len} bytes, and its header says {expected}")));
        }
        Ok(Self { path: path.to_owned(), file: Mutex::new(file), data_start, header })
    }
}

/// One tensor of a [`Checkpoint`], of a known shape and a float type.
pub(crate) struct Stored<'a> {
    shard: &'a Shard,
    info: &'a TensorInfo,
    dtype: DType,
}

impl Stored<'_> {
    pub fn num_rows(&self) -> usize {
        self.info.shape[0]
    }

    /// Reads a range of the first dimension onto the CPU.
    pub fn read(&self, rows: Range<usize>) -> candle_core::Result<Tensor> {
        let row_bytes = self.info.shape[1..].iter().product::<usize>() * self.dtype.size_in_bytes();
        let mut bytes = vec![0; rows.len() * row_bytes];
        let offset = self.shard.data_start + (self.info.data_offsets.0 + rows.start * row_bytes) as u64;
        let mut file = self.shard.file.lock().expect("nothing panics under this lock");
        let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes));
        drop(file);
        read.map_err(|error| candle_core::Error::from(error).with_path(&self.shard.path))?;
        Tensor::from_raw_buffer(
            &bytes,
            self.dtype,
            &[&[rows.len()], &self.info.shape[1..]].concat(),
            &Device::Cpu,
        )
    }
}

/// A model's weights on disk, in one file or several.
pub struct Checkpoint {
    folder: PathBuf,
    shards: Vec<Shard>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let shards = file_names(folder)?.iter().map(|name| Shard::open(&folder.join(name))).collect();
        let has_pickle =
            ["pytorch_model.bin", "pytorch_model.bin.index.json"].iter().any(|it| folder.join(it).exists());
        match shards {
            Err(ModelError::Unreadable { .. }) if has_pickle => Err(ModelError::Unsupported(format!(
                "{} holds pickled weights, which can run code when read; load them with transformers and save them \
                 as safetensors with save_pretrained",
                folder.display()
            ))),
            shards => Ok(Self { folder: folder.to_owned(), shards: shards? }),
        }
    }

    /// Names the model by the bytes of its `config.json` and its weights. `memo` is a file that spares the next
    /// start from reading them again.
    pub fn fingerprint(&self, memo: &Path) -> Result<String, ModelError> {
        let weights = self.shards.iter().map(|shard| shard.path.clone());
        crate::fingerprint::of_files([self.folder.join("config.json")].into_iter().chain(weights), memo)
    }

    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.shards.iter().flat_map(|shard| shard.header.offset_keys()).collect()
    }

    pub(crate) fn get(&self, name: &str, shape: &[usize]) -> Result<Stored<'_>, ModelError> {
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.header.info(name)?)));
        let (shard, info) = found.ok_or_else(|| ModelError::Mismatch(format!("{name} is missing")))?;
        if info.shape != shape {
            return Err(ModelError::Mismatch(format!(
                "{name} has the shape {:?}, not {shape:?}",
                info.shape
            )));
        }
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => DType::F32,
            safetensors::Dtype::F16 => DType::F16,
            safetensors::Dtype::BF16 => DType::BF16,
            other => {
                let message = format!("{name} is stored as {other:?}; save the model in bf16, f16 or f32");
                return Err(ModelError::Unsupported(message));
            }
        };
        Ok(Stored { shard, info, dtype })
    }
}
