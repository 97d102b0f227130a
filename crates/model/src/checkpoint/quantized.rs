//! The disk cache of `--quantize`: a safetensors file whose tensors are the bytes of GGML blocks.

use std::{
    io::{self, BufWriter, Write},
    path::Path,
    thread,
};

use pavio_kernels::{BlockFormat, Precision, quantize};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::{Checkpoint, Encoding, Shard, Stored};
use crate::{ModelConfig, ModelError, progress::progress_bar};

/// A file of another version is written again.
const VERSION: u32 = 1;

struct Conversion<'a> {
    name: String,
    floats: &'a Stored,
    format: BlockFormat,
}

impl Conversion<'_> {
    fn row_bytes(&self) -> usize {
        self.floats.shape[1] / self.format.block_size() * self.format.type_size()
    }

    fn num_bytes(&self) -> usize {
        self.floats.shape[0] * self.row_bytes()
    }
}

impl Checkpoint {
    /// The same weights with their matrices in `precision`'s blocks, from a file in `cache` that is written if need be.
    /// A model has one file for each format, which new weights in the same place replace. They are told apart by their
    /// [fingerprint](Self::fingerprint), which `memo` is for.
    pub fn quantized(
        &self,
        config: &ModelConfig,
        precision: Precision,
        cache: &Path,
        memo: &Path,
    ) -> Result<Self, ModelError> {
        self.verify(config)?;
        let mut conversions = Vec::new();
        for module in config.modules() {
            let floats = self.weight(&module)?;
            if let (Encoding::Floats(_), Some(format)) = (&floats.encoding, module.block_format(precision)) {
                conversions.push(Conversion { name: module.weight(), floats, format });
            }
        }
        if conversions.is_empty() {
            return Ok(self.clone());
        }

        let failed = |cause: io::Error| ModelError::Cache { folder: cache.to_owned(), cause };
        let place = Sha256::digest(
            std::path::absolute(&self.files[0].path).map_err(failed)?.as_os_str().as_encoded_bytes(),
        );
        let path = cache.join(format!("{}-{precision}.safetensors", hex::encode(&place[..12])));
        let source = identity(&self.fingerprint(memo)?, &conversions);
        let mut shard = match Shard::open(&path) {
            Ok(shard) if shard.metadata.get("source") == Some(&source) => shard,
            _ => {
                let written = write(&path, &source, &conversions).map_err(failed)?;
                self.check_unchanged()?;
                written.persist(&path).map_err(|error| failed(error.into()))?;
                Shard::open(&path)?
            }
        };
        let mut quantized = self.clone();
        for Conversion { name, floats, format } in conversions {
            let missing = || ModelError::Damaged { path: path.clone(), cause: format!("{name} is missing") };
            let bytes = shard.tensors.remove(&name).ok_or_else(missing)?;
            let blocks = Stored { shape: floats.shape.clone(), encoding: Encoding::Blocks(format), ..bytes };
            quantized.tensors.insert(name, blocks);
        }
        Ok(quantized)
    }
}

fn identity(fingerprint: &str, conversions: &[Conversion]) -> String {
    let mut hasher = Sha256::new_with_prefix(VERSION.to_le_bytes()).chain_update(fingerprint);
    for Conversion { name, floats, format } in conversions {
        hasher.update(format!("{name} {:?} {format:?}", floats.shape));
    }
    hex::encode(hasher.finalize())
}

/// Writes a temporary file beside `path`, holding a few rows for each thread at a time.
fn write(path: &Path, source: &str, conversions: &[Conversion]) -> io::Result<NamedTempFile> {
    let (mut header, mut end) =
        (json!({"__metadata__": {"version": VERSION.to_string(), "source": source}}), 0);
    for it in conversions {
        let shape = [it.floats.shape[0], it.row_bytes()];
        header[&it.name] =
            json!({"dtype": "U8", "shape": shape, "data_offsets": [end, end + it.num_bytes()]});
        end += it.num_bytes();
    }
    let (header, folder) = (header.to_string(), path.parent().expect("the path ends in a file's name"));
    std::fs::create_dir_all(folder)?;
    remove_abandoned(folder)?;
    let mut file = BufWriter::new(tempfile::Builder::new().suffix(".partial").tempfile_in(folder)?);
    file.get_ref().as_file().lock()?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(header.as_bytes())?;

    let bar = progress_bar(format!("Quantizing into {}", path.display()), end as u64);
    let jobs: Vec<_> =
        conversions.iter().flat_map(|it| it.floats.chunks().map(move |rows| (it, rows))).collect();
    for jobs in jobs.chunks(thread::available_parallelism().map_or(1, usize::from)) {
        thread::scope(|scope| {
            let workers = jobs
                .iter()
                .map(|(it, rows)| scope.spawn(|| quantize(it.format, &it.floats.read(rows.clone())?)));
            workers.collect::<Vec<_>>().into_iter().try_for_each(|worker| {
                let blocks = worker.join().expect("quantizing does not panic").map_err(io::Error::other)?;
                bar.inc(blocks.len() as u64);
                file.write_all(&blocks)
            })
        })?;
    }
    let file = file.into_inner()?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// A start that was killed has left its file, but not its lock.
fn remove_abandoned(folder: &Path) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == "partial")
            && std::fs::File::open(&path).is_ok_and(|file| file.try_lock().is_ok())
        {
            std::fs::remove_file(path)?;
        }
    }
    Ok(())
}
