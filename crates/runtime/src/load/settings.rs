//! What decides which models run, and how.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use pavio_kernels::{Backend, DType, DeviceChoice, Precision, Quantization, Tiles};
use pavio_model::{Freshness, ModelConfig, ModelError, Source};

use crate::LoadError;

pub const DEFAULT_MAX_QUEUE: usize = 256;

/// Takes each line of the start-up summary, with its label, as soon as it is known.
pub type Report = fn(&str, &dyn Display);

/// The models to serve.
pub struct Lineup {
    /// A catalog name, a Hugging Face id, a folder or a GGUF file. Without one, the catalog's default for the device.
    pub model: Option<String>,
    /// Without any, it has the name that it was given by.
    pub names: Vec<String>,
    /// Each one's name, and its folder or Hugging Face id.
    pub adapters: Vec<(String, String)>,
    /// Whether more are loaded while it runs, so that a GPU must keep memory for them.
    pub takes_adapters: bool,
    pub embedding_model: Option<String>,
    /// More names for it.
    pub embedding_names: Vec<String>,
    pub rerank_model: Option<String>,
    pub rerank_names: Vec<String>,
    /// A file of replies, which stands in for the model's weights.
    pub script: Option<PathBuf>,
    pub max_queue: usize,
    pub speculates: bool,
    pub reads_images: bool,
}

impl Default for Lineup {
    fn default() -> Self {
        Self {
            model: None,
            names: Vec::new(),
            adapters: Vec::new(),
            takes_adapters: false,
            embedding_model: None,
            embedding_names: Vec::new(),
            rerank_model: None,
            rerank_names: Vec::new(),
            script: None,
            max_queue: DEFAULT_MAX_QUEUE,
            speculates: true,
            reads_images: true,
        }
    }
}

/// Whether weights are converted as they load.
#[derive(Clone, Copy, PartialEq)]
pub enum Quantize {
    /// Only those of a model in FP8, and where a catalog name lists a format for the CPU.
    Auto,
    Never,
    To(Quantization),
}

/// How a model is found and run. `None` leaves a choice to the model or the device.
#[derive(Clone)]
pub struct Settings {
    pub revision: Option<String>,
    pub freshness: Freshness,
    /// The model under one that is an adapter.
    pub base: Option<String>,
    pub device: DeviceChoice,
    pub threads: Option<usize>,
    pub tiles: Tiles,
    pub dtype: Option<DType>,
    pub quantize: Quantize,
    pub has_int8_cache: bool,
    pub max_context: Option<usize>,
    pub kv_bytes: Option<u64>,
    /// The host's memory for the cached blocks that a GPU evicts.
    pub host_cache_bytes: Option<u64>,
    /// They hold for the base and for every adapter.
    pub chat: pavio_chat::Options,
    /// For quantized weights and files' digests. `None` keeps neither.
    pub cache_dir: Option<PathBuf>,
    pub report: Report,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            revision: None,
            freshness: Freshness::Pinned,
            base: None,
            device: DeviceChoice::Auto,
            threads: None,
            tiles: Tiles::default(),
            dtype: None,
            quantize: Quantize::Auto,
            has_int8_cache: false,
            max_context: None,
            kv_bytes: None,
            host_cache_bytes: None,
            chat: pavio_chat::Options::default(),
            cache_dir: None,
            report: |_, _| (),
        }
    }
}

impl Settings {
    pub(crate) fn report(&self, label: &str, value: impl Display) {
        (self.report)(label, &value);
    }

    /// For an encoder, which runs beside the engine.
    pub(crate) fn open_another_backend(&self) -> Result<Backend, LoadError> {
        let backend = Backend::open(self.device, self.threads)?;
        backend.set_tiles(self.tiles);
        Ok(backend)
    }

    pub(crate) fn open_backend(&self) -> Result<Backend, LoadError> {
        let backend = self.open_another_backend()?;
        self.report("device", &backend);
        if self.device == DeviceChoice::Auto
            && let Some(notice) = Backend::unused_gpu_notice(Path::new("/"))
        {
            self.report("note", notice);
        }
        Ok(backend)
    }

    /// Says which commit a download is, so that the log shows what was served and what to pin.
    pub(crate) fn find(&self, name: &str, revision: Option<&str>) -> Result<Source, ModelError> {
        let source = Source::find_at(name, revision, self.freshness)?;
        if let Some(commit) = source.commit() {
            self.report("commit", format_args!("{}@{commit}", Source::split_revision(name).0));
        }
        Ok(source)
    }

    pub(crate) fn precision(&self, config: &ModelConfig) -> Precision {
        let quantization = match self.quantize {
            Quantize::Auto => config.natural_quantization,
            Quantize::Never => None,
            Quantize::To(format) => Some(format),
        };
        Precision {
            dtype: self.dtype.unwrap_or(config.natural_dtype),
            quantization,
            has_int8_cache: self.has_int8_cache,
        }
    }

    /// It only saves time, so a path that cannot be written will do.
    pub(crate) fn fingerprint_memo(&self) -> PathBuf {
        let folder = self.cache_dir.as_ref().filter(|folder| std::fs::create_dir_all(folder).is_ok());
        folder.map(|folder| folder.join("fingerprints.json")).unwrap_or_default()
    }
}
