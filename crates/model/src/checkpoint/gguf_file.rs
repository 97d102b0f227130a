//! One GGUF file's header. candle's reader gives up on the whole file at a tensor type that it does not know, without
//! naming it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Read, Take},
    path::Path,
};

use candle_core::DType;
use pavio_kernels::BlockFormat;
use serde_json::{Map, Value};

use super::stored::{Encoding, Source, Stored};
use crate::ModelError;

/// Gemma's header, with its 262,000 tokens, has 7 MB.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_ARRAY_LEN: u64 = 1 << 22;

/// A whole model, or one part of one.
pub struct GgufFile {
    pub metadata: Map<String, Value>,
    pub tensors: BTreeMap<String, Stored>,
}

impl GgufFile {
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let damaged = |cause: String| ModelError::Damaged { path: path.to_owned(), cause };
        let open = || File::open(path).and_then(|file| Ok((file.metadata()?.len(), file.try_clone()?, file)));
        let (file_len, data, file) = open().map_err(|error| ModelError::unreadable(path, error))?;
        let mut reader = Reader(BufReader::new(file).take(MAX_HEADER_BYTES));
        match reader.bytes() {
            Ok([b'G', b'G', b'U', b'F', 2 | 3, 0, 0, 0]) => {}
            Ok([b'G', b'G', b'U', b'F', ..]) => {
                return Err(unsupported(
                    path,
                    "is not little-endian GGUF of version 2 or 3; convert the model again",
                ));
            }
            Ok(start) if &start == b"version " => return Err(damaged(super::LFS_POINTER.to_owned())),
            _ => {
                return Err(unsupported(
                    path,
                    "is no GGUF file; pass one, or the folder that holds config.json and the safetensors weights",
                ));
            }
        }
        let (metadata, listed) = reader.header().map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged(format!("its {file_len} bytes hold no whole header")),
            _ => damaged(format!("its header is invalid ({error})")),
        })?;
        if metadata.get("general.type").is_some_and(|kind| kind == "adapter") {
            return Err(unsupported(
                path,
                "is an adapter; pass the folder that PEFT saved, which needs no conversion",
            ));
        }

        let alignment =
            metadata.get("general.alignment").and_then(Value::as_u64).unwrap_or(32).clamp(1, 1 << 30);
        let data_start = (MAX_HEADER_BYTES - reader.0.limit()).next_multiple_of(alignment);
        let (file, mut tensors) = (Source::file(path, data), BTreeMap::new());
        for Listed { name, shape, kind, offset } in listed {
            let offset = data_start.saturating_add(offset);
            let encoding = encoding(kind).ok_or_else(|| {
                let cause = format!("holds {name} as GGML type {kind}, which Pavio cannot read; take another file of the model, such as Q4_K_M");
                unsupported(path, &cause)
            })?;
            let num_weights = shape.iter().try_fold(1usize, |all, &size| all.checked_mul(size.max(1)));
            let has_whole_blocks = match encoding {
                Encoding::Blocks(format) => {
                    shape.len() > 1 && shape[shape.len() - 1] % format.block_size() == 0
                }
                _ => !shape.is_empty(),
            };
            if num_weights.is_none_or(|count| count > 1 << 48) || !has_whole_blocks {
                return Err(damaged(format!("{name} has the shape {shape:?}")));
            }
            let tensor = file.tensor(offset, shape, encoding);
            let end = offset.saturating_add((tensor.shape[0] * tensor.row_bytes()) as u64);
            if end > file_len {
                return Err(damaged(format!("it has {file_len} bytes, and {name} ends at {end}")));
            }
            tensors.insert(name, tensor);
        }
        Ok(Self { metadata, tensors })
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.metadata.get(key)?.as_u64()
    }
}

pub(super) fn unsupported(path: &Path, cause: &str) -> ModelError {
    ModelError::Unsupported(format!("{} {cause}", path.display()))
}

fn encoding(kind: u32) -> Option<Encoding> {
    Some(Encoding::Blocks(match kind {
        0 => return Some(Encoding::Floats(DType::F32)),
        1 => return Some(Encoding::Floats(DType::F16)),
        30 => return Some(Encoding::Floats(DType::BF16)),
        2 => BlockFormat::Q4_0,
        3 => BlockFormat::Q4_1,
        6 => BlockFormat::Q5_0,
        7 => BlockFormat::Q5_1,
        8 => BlockFormat::Q8_0,
        10 => BlockFormat::Q2K,
        11 => BlockFormat::Q3K,
        12 => BlockFormat::Q4K,
        13 => BlockFormat::Q5K,
        14 => BlockFormat::Q6K,
        16 => BlockFormat::IQ2_XXS,
        17 => BlockFormat::IQ2_XS,
        18 => BlockFormat::IQ3_XXS,
        19 => BlockFormat::IQ1_S,
        20 => BlockFormat::IQ4_NL,
        21 => BlockFormat::IQ3_S,
        22 => BlockFormat::IQ2_S,
        23 => BlockFormat::IQ4_XS,
        29 => BlockFormat::IQ1_M,
        39 => BlockFormat::MXFP4,
        _ => return None,
    }))
}

struct Listed {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: u64,
}

struct Reader(Take<BufReader<File>>);

impl Reader {
    fn header(&mut self) -> io::Result<(Map<String, Value>, Vec<Listed>)> {
        let (num_tensors, num_keys) = (self.count(MAX_ARRAY_LEN)?, self.count(MAX_ARRAY_LEN)?);
        let mut metadata = Map::new();
        for _ in 0..num_keys {
            let (key, kind) = (self.string()?, self.u32()?);
            metadata.insert(key, if kind == 9 { self.array()? } else { self.scalar(kind)? });
        }
        let mut listed = Vec::new();
        for _ in 0..num_tensors {
            let name = self.string()?;
            let sizes = (0..self.u32()?).map(|_| Ok(self.u64()? as usize));
            let mut shape = sizes.collect::<io::Result<Vec<_>>>()?;
            shape.reverse();
            listed.push(Listed { name, shape, kind: self.u32()?, offset: self.u64()? });
        }
        Ok((metadata, listed))
    }

    fn array(&mut self) -> io::Result<Value> {
        let kind = self.u32()?;
        (0..self.count(MAX_ARRAY_LEN)?).map(|_| self.scalar(kind)).collect()
    }

    fn scalar(&mut self, kind: u32) -> io::Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(io::Error::other(format!("a value has the type {kind}"))),
        })
    }

    fn string(&mut self) -> io::Result<String> {
        let mut bytes = vec![0; self.count(MAX_HEADER_BYTES)?];
        self.0.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn count(&mut self, most: u64) -> io::Result<usize> {
        let count = self.u64()?;
        (count <= most)
            .then_some(count as usize)
            .ok_or_else(|| io::Error::other(format!("a length is {count}")))
    }

    fn u32(&mut self) -> io::Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> io::Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }
}
