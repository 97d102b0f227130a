//! A base model, from its name to an engine.

use std::path::Path;

use pavio_chat::Chat;
use pavio_engine::{Engine, EngineOptions};
use pavio_kernels::check::{Served, before_serving};
use pavio_kernels::{Backend, Precision};
use pavio_model::{
    AdapterConfig, Catalog, CatalogEntry, Checkpoint, Decoder, MemoryPlan, MemoryRequest, ModelConfig,
    ModelError, Source,
};

use super::{AdapterBase, FoundAdapter};
use crate::error::Within;
use crate::{LoadError, Quantize, Settings};

/// A base model, of which only the small files have been read.
pub struct FoundModel<'a> {
    pub name: String,
    pub config: ModelConfig,
    pub precision: Precision,
    pub chat: Chat,
    pub(super) source: Source,
    pub(super) settings: &'a Settings,
}

/// What a plan is made for.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub is_gpu: bool,
    pub free_bytes: u64,
    /// What the host has free.
    pub host_bytes: u64,
}

impl Capacity {
    pub fn of(backend: &Backend) -> Result<Self, LoadError> {
        Ok(Self {
            is_gpu: backend.is_gpu(),
            free_bytes: backend.free_memory()?,
            host_bytes: Backend::free_host_memory(),
        })
    }

    pub fn less(self, num_bytes: u64) -> Self {
        Self { free_bytes: self.free_bytes.saturating_sub(num_bytes), ..self }
    }
}

/// The memory that the KV cache must leave to adapters.
#[derive(Clone, Copy)]
pub struct AdapterRoom {
    /// Of those that are loaded at the start.
    pub bytes: u64,
    /// Whether others can be loaded while the server runs.
    pub takes_more: bool,
}

/// The repository that Unsloth made a bitsandbytes copy from, which it publishes under the same name without the ending.
fn unquantized_name(copy: &str) -> Option<&str> {
    let name = ["-unsloth-bnb-4bit", "-bnb-4bit"].iter().find_map(|ending| copy.strip_suffix(ending))?;
    name.starts_with("unsloth/").then_some(name)
}

impl<'a> FoundModel<'a> {
    /// If `name` is an adapter, this gives its base and the adapter.
    pub fn open(name: &str, settings: &'a Settings) -> Result<(Self, Option<FoundAdapter>), LoadError> {
        let source = settings.find(name, settings.revision.as_deref())?;
        match source.adapter()? {
            Some(config) => Ok((Self::under(&config, settings)?, Some(FoundAdapter { source, config }))),
            None if settings.base.is_some() => Err(LoadError::Invalid(format!(
                "--base is for a MODEL that is an adapter, and {name} is a whole model"
            ))),
            None => Ok((Self::read(name, source, settings)?, None)),
        }
    }

    /// The base of an adapter.
    fn under(adapter: &AdapterConfig, settings: &'a Settings) -> Result<Self, LoadError> {
        let open = |name: &str, revision| {
            let source = settings.find(name, revision)?;
            if source.adapter()?.is_some() {
                return Err(LoadError::Invalid(
                    "it is an adapter too; merge that one into its own base first".into(),
                ));
            }
            Self::read(name, source, settings)
        };
        match (&settings.base, adapter.base()) {
            (Some(base), _) => open(base, None).within(format_args!("--base {base}")),
            (None, Some((base, revision))) => {
                let remedy = match unquantized_name(base) {
                    Some(original) => format!("Pass --base {original}, of which it is a copy in 4 bits"),
                    None => "Pass --base with the unquantized model's Hugging Face id or folder".to_owned(),
                };
                open(base, revision).within(format_args!(
                    "the adapter was trained on {base}, which cannot be served. {remedy}. The cause"
                ))
            }
            (None, None) => Err(LoadError::Invalid(
                "the adapter does not name its base model; pass it with --base".into(),
            )),
        }
    }

    fn read(name: &str, source: Source, settings: &'a Settings) -> Result<Self, LoadError> {
        let (name, _) = Source::split_revision(name);
        let config = source.config()?;
        let listed_format = Catalog::built_in().find(name).and_then(|entry| entry.tool_format.as_ref());
        let listed_format = listed_format.map(|name| name.parse()).transpose().map_err(LoadError::Invalid)?;
        let tool_format = settings.chat.tool_format.or(listed_format);
        let options = pavio_chat::Options { tool_format, ..settings.chat.clone() };
        let chat = match source.gguf() {
            Some((path, metadata)) => Chat::from_gguf(path, metadata, &options)?,
            None => Chat::load(source.folder(), &options)?,
        };
        let precision = settings.precision(&config);
        Ok(Self { name: name.to_owned(), config, precision, chat, source, settings })
    }

    /// A catalog's short name stands for a way to serve its model, too. The settings come first.
    pub fn apply_catalog(&mut self, typed: &str, is_gpu: bool) {
        let is_short_name =
            |entry: &&CatalogEntry| entry.name.eq_ignore_ascii_case(typed) && !Path::new(typed).exists();
        let Some(entry) = Catalog::built_in().find(typed).filter(is_short_name) else { return };
        let Settings { quantize, dtype, chat, .. } = self.settings;
        if !is_gpu && *quantize == Quantize::Auto && dtype.is_none() {
            self.precision.quantization = entry.cpu_quantization().or(self.precision.quantization);
        }
        self.chat.set_template_variables(entry.template_variables.clone());
        if chat.template.is_none() && chat.tool_format.is_none() {
            self.chat.set_tool_aid(entry.tool_aid.clone());
        }
    }

    /// Whether `name`, as an adapter names its base, is known to mean this model.
    pub fn is_named(&self, name: &str) -> bool {
        let repository = Catalog::built_in().find(&self.name).map_or(&self.name, |entry| &entry.repository);
        let real_path = |name: &str| std::fs::canonicalize(name).ok();
        name.eq_ignore_ascii_case(repository)
            || real_path(name).is_some_and(|it| Some(it) == real_path(&self.name))
    }

    pub fn plan(&self, capacity: Capacity) -> Result<MemoryPlan, LoadError> {
        self.plan_in(self.precision, capacity)
    }

    pub fn plan_in(
        &self,
        precision: Precision,
        Capacity { is_gpu, free_bytes, host_bytes }: Capacity,
    ) -> Result<MemoryPlan, LoadError> {
        if precision.has_int8_cache && !is_gpu {
            return Err(LoadError::Invalid("--kv-dtype int8 needs a GPU; leave it out on a CPU".into()));
        }
        let Settings { kv_bytes, max_context, .. } = *self.settings;
        Ok(MemoryPlan::new(
            &self.config,
            MemoryRequest { is_gpu, free_bytes, host_bytes, precision, kv_bytes, max_context },
        )?)
    }

    /// Opens the weights, after downloading them if need be.
    pub fn checkpoint(&mut self) -> Result<Checkpoint, LoadError> {
        let checkpoint = self.source.checkpoint()?;
        self.config = self.config.clone().fitted_to(&checkpoint)?;
        Ok(checkpoint)
    }

    /// Uses the draft head that the weights may have, unless the model would not fit with it.
    pub fn add_draft_head(&mut self, checkpoint: &Checkpoint, capacity: Capacity) {
        let Some(with_head) = self.config.with_draft_head(checkpoint) else { return };
        let without = std::mem::replace(&mut self.config, with_head);
        if self.plan(capacity).is_ok() {
            self.settings.report("drafts", "from the model's own draft head, and from earlier text");
        } else {
            self.settings.report("note", "the model's draft head is left out, since there is no room for it");
            self.config = without;
        }
    }

    /// Takes the quantized weights from the disk cache. Without one, they are converted as they load.
    pub fn quantized(&self, checkpoint: Checkpoint) -> Result<Checkpoint, LoadError> {
        let settings = self.settings;
        let Some(cache) = settings.cache_dir.as_ref().filter(|_| self.precision.quantization.is_some())
        else {
            return Ok(checkpoint);
        };
        let (cache, memo) = (cache.join("quantized"), settings.fingerprint_memo());
        match checkpoint.quantized(&self.config, self.precision, &cache, &memo) {
            Err(error @ ModelError::Cache { .. }) => {
                settings.report(
                    "note",
                    format_args!("{error}; every start will quantize them (see --cache-dir)"),
                );
                Ok(checkpoint)
            }
            quantized => Ok(quantized?),
        }
    }

    pub fn adapter_base(&self, checkpoint: Checkpoint) -> AdapterBase {
        AdapterBase { config: self.config.clone(), checkpoint, settings: self.settings.clone() }
    }

    pub fn decoder(
        &self,
        backend: &Backend,
        weights: &Checkpoint,
        plan: &MemoryPlan,
    ) -> Result<Decoder, LoadError> {
        Ok(Decoder::load(backend, self.precision, &self.config, weights, plan)?)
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
    ) -> Result<(Engine, MemoryPlan), LoadError> {
        if backend.is_gpu() {
            self.check_kernels(backend)?;
        }
        let decoder = self.decoder(backend, weights, estimate)?;
        let plan = if backend.is_gpu() {
            let left_bytes = decoder.measure_free_memory(estimate.widest_limits).within(
                "cannot warm up; free some of the card's memory, or pass --quantize or a smaller --max-context",
            )?;
            estimate.measured(&self.config, left_bytes.saturating_sub(adapters.bytes), adapters.takes_more)?
        } else {
            *estimate
        };
        let engine = Engine::start(decoder, self.engine_options(&plan, max_queue));
        Ok((engine.within("cannot start the engine; try a smaller --kv-memory")?, plan))
    }

    pub fn engine_options(&self, plan: &MemoryPlan, max_queue: usize) -> EngineOptions {
        EngineOptions {
            num_blocks: plan.num_blocks,
            num_host_blocks: plan.num_host_blocks(self.settings.host_cache_bytes),
            num_snapshots: plan.states().num_snapshots,
            limits: plan.limits,
            num_tokens: self.chat.vocab_size(),
            max_queue,
        }
    }

    fn check_kernels(&self, gpu: &Backend) -> Result<(), LoadError> {
        let formats = self.config.block_formats(self.precision);
        let routing = self.config.mixture.map(|mixture| mixture.routing);
        let (shapes, delta_heads) = (self.config.cache.shapes().into(), self.config.delta_heads());
        let served = Served { precision: self.precision, shapes, delta_heads, routing, formats };
        let count = before_serving(gpu, &served).map_err(|error| {
            let remedy = "run `pavio gpu-check --small` and report what it prints";
            LoadError::Invalid(format!("{error}. Pavio will not serve from it: {remedy}"))
        })?;
        self.settings.report("kernels", format_args!("agree with their references in {count} comparisons"));
        Ok(())
    }

    /// The context that is served, and why it is not the model's longest.
    pub fn describe_context(&self, plan: &MemoryPlan) -> String {
        let ModelConfig { max_positions, natural_context, .. } = self.config;
        let context = plan.limits.max_context;
        let reason = match self.settings.max_context {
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
