//! From names and settings to a running engine. Whatever can be refused is refused before the weights are downloaded.

mod adapter;
mod base;
mod settings;
mod vision;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use bytesize::ByteSize;
use pavio_chat::{Chat, Level};
use pavio_engine::{Engine, Pace};
use pavio_kernels::{Backend, DType};
use pavio_model::encoder::{Device, Embedder, EncoderError, Reranker};
use pavio_model::{Catalog, Source};

pub(crate) use self::adapter::{AdapterBase, FoundAdapter, ReadAdapter};
pub(crate) use self::base::{AdapterRoom, Capacity, FoundModel};
pub use self::settings::{DEFAULT_MAX_QUEUE, Lineup, Quantize, Report, Settings};
use crate::error::Within;
use crate::script::{self, Script, ScriptedModel};
use crate::{LoadError, Models, Runtime, ServedEncoder, ServedModel};

/// An adapter with its names, of which it has at least one.
type Named<T> = (Vec<String>, T);

/// A base model in its engine.
struct Started {
    engine: Engine,
    model: ServedModel,
    adapter_base: Option<AdapterBase>,
    adapters: Vec<Named<ReadAdapter>>,
}

impl Runtime {
    /// Blocking.
    pub fn load(lineup: &Lineup, settings: &Settings) -> Result<Self, LoadError> {
        let backend = settings.open_backend()?;
        let capacity = Capacity::of(&backend)?;
        let default_model = || &Catalog::built_in().default_for(capacity.is_gpu, capacity.free_bytes).name;
        let typed = lineup.model.as_ref().unwrap_or_else(|| default_model());
        let (mut model, own_adapter) = FoundModel::open(typed, settings)?;
        model.apply_catalog(typed, capacity.is_gpu);
        let precision = match lineup.script {
            Some(_) => script::PRECISION.to_owned(),
            None => model.config.describe_weights(model.precision),
        };
        settings.report("model", format_args!("{} ({}, {precision})", model.name, model.config.family));
        if lineup.script.is_none() {
            model.plan(capacity)?;
        }

        let (typed, _) = Source::split_revision(typed);
        let own_names = if lineup.names.is_empty() { vec![typed.to_owned()] } else { lineup.names.clone() };
        let default_name = own_names[0].clone();
        let (base_names, mut adapters) = match own_adapter {
            Some(adapter) => (vec![model.name.clone()], vec![(own_names, adapter)]),
            None => (own_names, Vec::new()),
        };
        for (name, place) in &lineup.adapters {
            let adapter = FoundAdapter::find(place, settings).within(format_args!("the adapter {name}"))?;
            adapters.push((vec![name.clone()], adapter));
        }
        refuse_doubled_names(&base_names, &adapters, lineup)?;
        let encoders = load_encoders(lineup, settings)?;

        let loader = Loader { capacity: Capacity::of(&backend)?, backend, lineup, settings };
        let Started { engine, model, adapter_base, adapters } = match &lineup.script {
            Some(_) if !adapters.is_empty() => return Err(LoadError::Invalid(script::NO_ADAPTERS.into())),
            Some(script) => loader.start_script(model, script)?,
            None => loader.start_weights(model, adapters, precision)?,
        };
        let engine = if lineup.speculates { engine } else { engine.without_speculation() };
        let model = Arc::new(model);
        let mut models = encoders.with_base(default_name, base_names, model.clone());
        for (names, adapter) in adapters {
            let served = adapter.attach(&engine, &model).within(format_args!("the adapter {}", names[0]))?;
            models.insert_adapter(names, served);
        }
        Ok(Self { models, engine: Some(engine), pacing: Default::default(), base: adapter_base })
    }

    /// Loads only the lineup's encoders, if it has any. Blocking.
    pub fn without_text_model(lineup: &Lineup, settings: &Settings) -> Result<Self, LoadError> {
        Ok(Self {
            models: load_encoders(lineup, settings)?,
            engine: None,
            pacing: Default::default(),
            base: None,
        })
    }
}

fn load_encoders(lineup: &Lineup, settings: &Settings) -> Result<Models, LoadError> {
    let embedding = lineup
        .embedding_model
        .as_deref()
        .map(|name| load_encoder("embeddings", name, &lineup.embedding_names, settings, Embedder::load));
    let embedding = embedding.transpose().within("--embedding-model")?;
    let reranking = lineup
        .rerank_model
        .as_deref()
        .map(|name| load_encoder("reranking", name, &lineup.rerank_names, settings, Reranker::load));
    Ok(Models::new(embedding, reranking.transpose().within("--rerank-model")?))
}

fn refuse_doubled_names(
    base_names: &[String],
    adapters: &[Named<FoundAdapter>],
    lineup: &Lineup,
) -> Result<(), LoadError> {
    let encoders =
        lineup.embedding_model.iter().chain(&lineup.rerank_model).map(|name| Source::split_revision(name).0);
    let mut taken: BTreeSet<_> = base_names.iter().map(String::as_str).chain(encoders).collect();
    let mut others = adapters
        .iter()
        .flat_map(|(names, _)| names)
        .chain(&lineup.embedding_names)
        .chain(&lineup.rerank_names);
    match others.find(|name| !taken.insert(name)) {
        Some(name) => Err(LoadError::Invalid(format!(
            "two models would have the name {name}; give each its own with --name or --lora"
        ))),
        None => Ok(()),
    }
}

fn load_encoder<T>(
    label: &'static str,
    typed: &str,
    aliases: &[String],
    settings: &Settings,
    load: fn(&Path, Device) -> Result<T, EncoderError>,
) -> Result<ServedEncoder<T>, LoadError> {
    let source = settings.find(typed, None)?;
    let checkpoint = source.checkpoint()?;
    let backend = settings.open_another_backend()?;
    let dtype = if backend.is_gpu() && settings.dtype != Some(DType::F32) { DType::F16 } else { DType::F32 };
    let encoder = load(source.folder(), Device { backend, dtype })?;
    let fingerprint = checkpoint.fingerprint(&settings.fingerprint_memo())?;
    let (name, _) = Source::split_revision(typed);
    settings.report(label, name);
    Ok(ServedEncoder {
        name: name.to_owned(),
        aliases: aliases.to_vec(),
        encoder,
        precision: dtype.as_str(),
        fingerprint,
    })
}

struct Loader<'a> {
    backend: Backend,
    /// What the encoders have left.
    capacity: Capacity,
    lineup: &'a Lineup,
    settings: &'a Settings,
}

impl Loader<'_> {
    fn start_weights(
        &self,
        mut model: FoundModel,
        found: Vec<Named<FoundAdapter>>,
        precision: String,
    ) -> Result<Started, LoadError> {
        let checkpoint = model.checkpoint()?;
        let mut capacity = self.capacity;
        let vision = model.load_vision(self.lineup, &mut capacity);
        if self.lineup.speculates {
            model.add_draft_head(&checkpoint, capacity);
        }
        let base = model.adapter_base(model.quantized(checkpoint)?);
        model.config.notes.iter().for_each(|note| self.settings.report("note", note));
        self.report_chat(&model.chat, model.config.vocab_size);
        let adapters = found.into_iter().map(|adapter| self.read_adapter(adapter, &base, &model.chat));
        let adapters = adapters.collect::<Result<Vec<_>, _>>()?;

        let adapter_bytes = adapters.iter().map(|(_, it)| it.weights.device_bytes(model.precision)).sum();
        let estimate = model.plan(capacity.less(adapter_bytes))?;
        let room = AdapterRoom { bytes: adapter_bytes, takes_more: self.lineup.takes_adapters };
        let memo = self.settings.fingerprint_memo();
        let (started, fingerprint) = thread::scope(|scope| {
            let fingerprint = scope.spawn(|| base.checkpoint.fingerprint(&memo));
            let started =
                model.start(&self.backend, &base.checkpoint, &estimate, room, self.lineup.max_queue);
            (started, fingerprint.join().expect("hashing does not panic"))
        });
        let (engine, plan) = started?;
        self.settings.report("memory", plan);
        if let num_blocks @ 1.. = plan.num_host_blocks(self.settings.host_cache_bytes) {
            let size = ByteSize(num_blocks as u64 * model.config.cache.block_bytes(model.precision));
            self.settings
                .report("host cache", format_args!("{size}, for the cached blocks that the card evicts"));
        }
        self.settings.report("context", model.describe_context(&plan));
        base.checkpoint.check_unchanged()?;
        let model = ServedModel::new(model.chat.into(), fingerprint?, precision, vision);
        Ok(Started { engine, model, adapter_base: Some(base), adapters })
    }

    fn read_adapter(
        &self,
        (names, found): Named<FoundAdapter>,
        base: &AdapterBase,
        base_chat: &Chat,
    ) -> Result<Named<ReadAdapter>, LoadError> {
        let adapter = found.read(base, base_chat).within(format_args!("the adapter {}", names[0]))?;
        self.settings.report("adapter", format_args!("{} ({})", names[0], adapter.weights.describe()));
        adapter.weights.notes.iter().for_each(|note| self.settings.report("note", note));
        adapter.chat.iter().for_each(|chat| self.report_chat(chat, adapter.weights.vocab_size()));
        Ok((names, adapter))
    }

    /// It gets the context and the blocks that the weights would on a CPU with memory to spare.
    fn start_script(&self, mut model: FoundModel, path: &Path) -> Result<Started, LoadError> {
        let script = Script::read(path, &model.chat).within(format_args!("--script {}", path.display()))?;
        self.report_chat(&model.chat, model.config.vocab_size);
        let mut capacity = Capacity { is_gpu: false, free_bytes: u64::MAX, host_bytes: u64::MAX };
        let vision = model.load_vision(self.lineup, &mut capacity);
        let plan = model.plan(capacity)?;
        self.settings.report("context", model.describe_context(&plan));
        let options = model.engine_options(&plan, self.lineup.max_queue);
        let served =
            ServedModel::new(model.chat.into(), script.fingerprint.clone(), script::PRECISION.into(), vision);
        let scripted = ScriptedModel::new(script, served.chat.clone(), &model.config)?;
        let engine = Engine::start_model(Pace::of(&scripted.backend), Box::new(scripted), options)?;
        Ok(Started { engine, model: served, adapter_base: None, adapters: Vec::new() })
    }

    fn report_chat(&self, chat: &Chat, vocab_size: usize) {
        match chat.tool_format() {
            Some(format) => self.settings.report("tools", format_args!("{format} format")),
            None => self.settings.report(
                "note",
                "the model has no chat template, so it only completes text; --chat-template gives one",
            ),
        }
        for finding in chat.check(vocab_size).iter().filter(|finding| finding.level == Level::Mismatch) {
            self.settings.report("warning", format_args!("{}: {}", finding.topic, finding.text));
        }
    }
}
