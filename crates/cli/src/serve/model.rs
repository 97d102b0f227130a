//! From MODEL and its settings to the parts that `pavio serve` and `pavio check` both work with.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pavio_chat::{Chat, Level};
use pavio_engine::{Engine, EngineOptions};
use pavio_kernels::{
    Backend, DType, Precision, Quantization,
    check::{Served, before_serving},
};
use pavio_model::{
    AdapterConfig, AdapterWeights, Catalog, Checkpoint, Decoder, Freshness, MemoryPlan, MemoryRequest,
    ModelConfig, ModelError, Source,
};

use super::args::{Dtype, KvDtype, Quantize, Settings};

/// A base model, of which only the small files have been read.
pub struct Model {
    pub name: String,
    pub config: ModelConfig,
    pub precision: Precision,
    pub chat: Arc<Chat>,
    source: Source,
}

/// The memory that the KV cache must leave to adapters.
#[derive(Clone, Copy)]
pub struct AdapterRoom {
    /// Of those that are loaded at the start.
    pub bytes: u64,
    /// Whether others can be loaded while the server runs.
    pub takes_more: bool,
}

impl Model {
    /// Opens MODEL. If it is an adapter, this gives its base and the adapter.
    pub fn open(name: &str, settings: &Settings) -> Result<(Self, Option<FoundAdapter>)> {
        let source = find(name, settings.revision.as_deref(), settings.freshness())?;
        let Some(config) = source.adapter()? else {
            ensure!(
                settings.base.is_none(),
                "--base is for a MODEL that is an adapter, and {name} is a whole model"
            );
            return Ok((Self::open_base(name, source, settings)?, None));
        };
        let open_base = |base: &str, revision| {
            let source = find(base, revision, settings.freshness())?;
            ensure!(
                source.adapter()?.is_none(),
                "it is an adapter too; merge that one into its own base first"
            );
            Self::open_base(base, source, settings)
        };
        let model = match (&settings.base, config.base()) {
            (Some(base), _) => open_base(base, None).with_context(|| format!("--base {base}"))?,
            (None, Some((base, revision))) => open_base(base, revision).map_err(|error| {
                anyhow!(
                    "the adapter was trained on {base}, which cannot be served. Pass --base with the unquantized \
                     model's Hugging Face id or folder. The cause: {error:#}"
                )
            })?,
            (None, None) => bail!("the adapter does not name its base model; pass it with --base"),
        };
        Ok((model, Some(FoundAdapter { source, config, options: settings.chat_options() })))
    }

    fn open_base(name: &str, source: Source, settings: &Settings) -> Result<Self> {
        let (config, (name, _)) = (source.config()?, Source::split_revision(name));
        let listed_format = Catalog::built_in().find(name).and_then(|entry| entry.tool_format.as_ref());
        let listed_format =
            listed_format.map(|name| name.parse()).transpose().map_err(|error: String| anyhow!(error))?;
        let options = pavio_chat::Options {
            tool_format: settings.tool_format.or(listed_format),
            ..settings.chat_options()
        };
        let chat = match source.gguf() {
            Some((path, metadata)) => Chat::from_gguf(path, metadata, &options)?,
            None => Chat::load(source.folder(), &options)?,
        };
        let precision = precision(settings, &config);
        Ok(Self { name: name.to_owned(), config, precision, chat: Arc::new(chat), source })
    }

    /// Whether `name`, as an adapter names its base, is known to mean this model.
    pub fn is_named(&self, name: &str) -> bool {
        let repository = Catalog::built_in().find(&self.name).map_or(&self.name, |entry| &entry.repository);
        let real_path = |name: &str| std::fs::canonicalize(name).ok();
        name.eq_ignore_ascii_case(repository)
            || real_path(name).is_some_and(|it| Some(it) == real_path(&self.name))
    }

    pub fn plan(&self, settings: &Settings, is_gpu: bool, free_bytes: u64) -> Result<MemoryPlan> {
        ensure!(
            is_gpu || !self.precision.has_int8_cache,
            "--kv-dtype int8 needs a GPU; leave it out on a CPU"
        );
        let (precision, max_context) = (self.precision, settings.max_context);
        let kv_bytes = settings.kv_memory.map(|size| size.as_u64());
        Ok(MemoryPlan::new(
            &self.config,
            MemoryRequest { is_gpu, free_bytes, precision, kv_bytes, max_context },
        )?)
    }

    /// Opens the weights, after downloading them if need be.
    pub fn checkpoint(&mut self) -> Result<Checkpoint> {
        let checkpoint = self.source.checkpoint()?;
        self.config = self.config.clone().fitted_to(&checkpoint)?;
        Ok(checkpoint)
    }

    /// Takes what `--quantize` converts from the disk cache. Without one, it is converted as it loads.
    pub fn quantized(&self, checkpoint: Checkpoint, settings: &Settings) -> Result<Checkpoint> {
        let Some(cache) = settings.cache_dir().filter(|_| self.precision.quantization.is_some()) else {
            return Ok(checkpoint);
        };
        let (cache, memo) = (cache.join("quantized"), settings.fingerprint_memo());
        match checkpoint.quantized(&self.config, self.precision, &cache, &memo) {
            Err(error @ ModelError::Cache { .. }) => {
                super::report(
                    "note",
                    format_args!("{error}; every start will quantize them (see --cache-dir)"),
                );
                Ok(checkpoint)
            }
            quantized => Ok(quantized?),
        }
    }

    /// Loads the weights and warms up. On a GPU it first checks the kernels, and the plan that it gives has the memory
    /// that the warm-up took in place of the `estimate`'s.
    pub fn start(
        &self,
        backend: &Backend,
        weights: &Checkpoint,
        estimate: &MemoryPlan,
        adapters: AdapterRoom,
        max_queue: usize,
    ) -> Result<(Engine, MemoryPlan)> {
        if backend.is_gpu() {
            self.check_kernels(backend)?;
        }
        let decoder = Decoder::load(backend, self.precision, &self.config, weights, estimate)?;
        let plan = if backend.is_gpu() {
            let left_bytes = decoder.measure_free_memory(estimate.widest_limits).context(
                "cannot warm up; free some of the card's memory, or pass --quantize or a smaller --max-context",
            )?;
            estimate.measured(&self.config, left_bytes.saturating_sub(adapters.bytes), adapters.takes_more)?
        } else {
            *estimate
        };
        let num_tokens = self.chat.vocab_size();
        let options =
            EngineOptions { num_blocks: plan.num_blocks, limits: plan.limits, num_tokens, max_queue };
        let engine = Engine::start(decoder, options);
        Ok((engine.context("cannot start the engine; try a smaller --kv-memory")?, plan))
    }

    fn check_kernels(&self, gpu: &Backend) -> Result<()> {
        let formats = self.config.block_formats(self.precision);
        let served = Served { precision: self.precision, heads: self.config.heads, formats };
        let count = before_serving(gpu, &served).map_err(|error| {
            anyhow!("{error}. Pavio will not serve from it: run `pavio gpu-check --small` and report what it prints")
        })?;
        super::report("kernels", format_args!("agree with their references in {count} comparisons"));
        Ok(())
    }

    /// The context that is served, and why it is not the model's longest.
    pub fn describe_context(&self, settings: &Settings, plan: &MemoryPlan) -> String {
        let ModelConfig { max_positions, natural_context, .. } = self.config;
        let context = plan.limits.max_context;
        let reason = match settings.max_context {
            _ if context > natural_context => format!(
                ": with longrope's long factors, which transformers uses only past {natural_context} tokens"
            ),
            None if context < natural_context => {
                format!(": the KV cache holds no more of the model's {max_positions}")
            }
            None if context < max_positions => format!(
                ": --max-context goes up to {max_positions}, but longrope then changes short prompts' answers too"
            ),
            _ => String::new(),
        };
        format!("{context} tokens{reason}")
    }
}

/// Says which commit a download is, so that the log shows what was served and what to pin.
pub fn find(name: &str, revision: Option<&str>, freshness: Freshness) -> Result<Source, ModelError> {
    let source = Source::find_at(name, revision, freshness)?;
    if let Some(commit) = source.commit() {
        super::report("commit", format_args!("{}@{commit}", Source::split_revision(name).0));
    }
    Ok(source)
}

fn precision(settings: &Settings, config: &ModelConfig) -> Precision {
    let dtype = match settings.dtype {
        Dtype::Auto => config.natural_dtype,
        Dtype::F32 => DType::F32,
        Dtype::Bf16 => DType::BF16,
        Dtype::F16 => DType::F16,
    };
    let quantization = match settings.quantize {
        None | Some(Quantize::None) => None,
        Some(Quantize::Q8_0) => Some(Quantization::Q8_0),
        Some(Quantize::Q4K) => Some(Quantization::Q4K),
    };
    Precision { dtype, quantization, has_int8_cache: settings.kv_dtype == KvDtype::Int8 }
}

/// An adapter, of which only the settings have been read.
pub struct FoundAdapter {
    source: Source,
    pub config: AdapterConfig,
    options: pavio_chat::Options,
}

/// An adapter that fits its base.
pub struct ReadAdapter {
    pub weights: AdapterWeights,
    /// `None` if the base's serves.
    pub chat: Option<Chat>,
}

impl FoundAdapter {
    /// `place` is a folder or a Hugging Face id.
    pub fn find(place: &str, options: pavio_chat::Options, freshness: Freshness) -> Result<Self> {
        let source = match find(place, None, freshness) {
            Err(ModelError::NotFound { .. }) => bail!("there is no folder {place}"),
            source => source?,
        };
        let Some(config) = source.adapter()? else {
            bail!(
                "{place} holds no adapter; pass the folder with adapter_config.json that PEFT's save_pretrained wrote, \
                 which in a trainer's output is checkpoint-N"
            );
        };
        Ok(Self { source, config, options })
    }

    pub fn has_tokenizer(&self) -> bool {
        self.source.folder().join("tokenizer.json").exists()
    }

    pub fn read(&self, config: &ModelConfig, base: &Checkpoint, base_chat: &Chat) -> Result<ReadAdapter> {
        self.source.fetch_adapter()?;
        let weights = AdapterWeights::read(&self.config, config, base)?;
        let chat = base_chat.for_adapter(self.source.folder(), &self.options)?;
        let mut findings = chat.iter().flat_map(|chat| chat.check(weights.vocab_size()));
        if let Some(finding) = findings.find(|it| it.topic == "tokenizer" && it.level == Level::Mismatch) {
            bail!("the adapter's tokenizer does not fit its weights: {}", finding.text);
        }
        Ok(ReadAdapter { weights, chat })
    }
}
