//! From the flags to a running engine. Whatever can be refused is refused before the weights are downloaded.

use std::{collections::BTreeSet, path::Path, sync::Arc, thread};

use anyhow::{Context, Result, bail};
use pavio_chat::{Chat, Level};
use pavio_engine::Engine;
use pavio_kernels::{Backend, DeviceChoice};
use pavio_model::{
    Adapter, Catalog, CatalogEntry, Checkpoint, Freshness, ModelConfig, Source, embedding::Embedder,
};
use pavio_server::Embedding;

use super::{
    args::{Args, Dtype, Settings},
    model::{AdapterRoom, FoundAdapter, Model, ReadAdapter, find},
    report,
};

pub struct Loaded {
    /// The base model's.
    pub names: Vec<String>,
    /// MODEL's first name, which is an adapter's if MODEL is one.
    pub default_name: String,
    pub chat: Arc<Chat>,
    pub engine: Engine,
    pub fingerprint: String,
    pub precision: String,
    pub embedding: Option<Embedding>,
    /// Each with its names.
    pub adapters: Vec<(Vec<String>, LoadedAdapter)>,
    pub adapter_loader: AdapterLoader,
}

pub struct LoadedAdapter {
    pub adapter: Arc<Adapter>,
    /// `None` if the base's serves.
    pub chat: Option<Arc<Chat>>,
}

/// Loads adapters while the server runs.
pub struct AdapterLoader {
    config: ModelConfig,
    checkpoint: Checkpoint,
    chat: Arc<Chat>,
    options: pavio_chat::Options,
    engine: Engine,
}

impl AdapterLoader {
    /// Blocking.
    pub fn load(&self, folder: &Path) -> Result<LoadedAdapter> {
        // An absolute path is never taken for a Hugging Face id.
        let found = FoundAdapter::find(
            &std::path::absolute(folder)?.to_string_lossy(),
            self.options.clone(),
            Freshness::Pinned,
        )?;
        attach(&self.engine, found.read(&self.config, &self.checkpoint, &self.chat)?)
    }
}

fn attach(engine: &Engine, ReadAdapter { weights, chat }: ReadAdapter) -> Result<LoadedAdapter> {
    Ok(LoadedAdapter { adapter: engine.load_adapter(weights)?, chat: chat.map(Arc::new) })
}

pub fn open_backend(settings: &Settings) -> Result<Backend> {
    let backend = Backend::open(settings.device, settings.threads)?;
    backend.set_tiles(settings.cuda_tiles.unwrap_or_default());
    report("device", &backend);
    if let (DeviceChoice::Auto, Some(notice)) = (settings.device, Backend::unused_gpu_notice(Path::new("/")))
    {
        report("note", notice);
    }
    Ok(backend)
}

/// If it `takes_adapters` while it runs, a GPU keeps memory for them.
pub fn load(args: &Args, takes_adapters: bool) -> Result<Loaded> {
    let settings = &args.settings;
    let backend = open_backend(settings)?;
    let (is_gpu, free_bytes) = (backend.is_gpu(), backend.free_memory()?);
    let typed = args.model.as_ref().unwrap_or(&Catalog::built_in().default_for(is_gpu, free_bytes).name);
    let (mut model, own_adapter) = Model::open(typed, settings)?;
    apply_catalog(&mut model, typed, settings, is_gpu);
    let precision = model.config.describe_weights(model.precision);
    report("model", format_args!("{} ({}, {precision})", model.name, model.config.family));
    model.plan(settings, is_gpu, free_bytes)?;

    let (typed, _) = Source::split_revision(typed);
    let own_names = if args.name.is_empty() { vec![typed.to_owned()] } else { args.name.clone() };
    let default_name = own_names[0].clone();
    let (names, mut found) = match own_adapter {
        Some(adapter) => (vec![model.name.clone()], vec![(own_names, adapter)]),
        None => (own_names, Vec::new()),
    };
    for lora in &args.lora {
        let adapter = FoundAdapter::find(&lora.place, settings.chat_options(), settings.freshness())
            .with_context(|| format!("the adapter {}", lora.name))?;
        found.push((vec![lora.name.clone()], adapter));
    }
    let embedding_name =
        args.embedding_model.as_deref().map(|name| Source::split_revision(name).0.to_owned());
    let mut taken: BTreeSet<_> = names.iter().chain(&embedding_name).collect();
    if let Some(name) = found.iter().flat_map(|(names, _)| names).find(|name| !taken.insert(name)) {
        bail!("two models would have the name {name}; give each its own with --name or --lora");
    }
    let memo = settings.fingerprint_memo();
    let embedding = args.embedding_model.as_deref().map(|name| load_embedding(name, settings));
    let embedding = embedding.transpose().context("--embedding-model")?;

    let checkpoint = model.checkpoint()?;
    let checkpoint = model.quantized(checkpoint, settings)?;
    model.config.notes.iter().for_each(|note| report("note", note));
    report_chat(&model.chat, model.config.vocab_size);
    let mut read = Vec::new();
    for (names, adapter) in found {
        let adapter = adapter.read(&model.config, &checkpoint, &model.chat);
        let adapter = adapter.with_context(|| format!("the adapter {}", names[0]))?;
        report("adapter", format_args!("{} ({})", names[0], adapter.weights.describe()));
        adapter.weights.notes.iter().for_each(|note| report("note", note));
        adapter.chat.iter().for_each(|chat| report_chat(chat, adapter.weights.vocab_size()));
        read.push((names, adapter));
    }
    let adapter_bytes: u64 = read.iter().map(|(_, it)| it.weights.device_bytes(model.precision)).sum();
    let estimate = model.plan(settings, is_gpu, free_bytes.saturating_sub(adapter_bytes))?;

    let room = AdapterRoom { bytes: adapter_bytes, takes_more: takes_adapters };
    let (started, fingerprint) = thread::scope(|scope| {
        let fingerprint = scope.spawn(|| checkpoint.fingerprint(&memo));
        let started = model.start(&backend, &checkpoint, &estimate, room, args.max_queue);
        (started, fingerprint.join().expect("hashing does not panic"))
    });
    let (engine, plan) = started?;
    report("memory", plan);
    report("context", model.describe_context(settings, &plan));
    let engine = if args.no_speculation { engine.without_speculation() } else { engine };
    checkpoint.check_unchanged()?;
    let mut adapters = Vec::new();
    for (names, adapter) in read {
        let adapter = attach(&engine, adapter).with_context(|| format!("the adapter {}", names[0]))?;
        adapters.push((names, adapter));
    }
    let Model { config, chat, .. } = model;
    let adapter_loader = AdapterLoader {
        config,
        checkpoint,
        chat: chat.clone(),
        options: settings.chat_options(),
        engine: engine.clone(),
    };
    let fingerprint = fingerprint?;
    Ok(Loaded {
        names,
        default_name,
        chat,
        engine,
        fingerprint,
        precision,
        embedding,
        adapters,
        adapter_loader,
    })
}

/// A catalog's short name stands for a way to serve its model, too. Flags come first.
fn apply_catalog(model: &mut Model, typed: &str, settings: &Settings, is_gpu: bool) {
    let is_short_name =
        |entry: &&CatalogEntry| entry.name.eq_ignore_ascii_case(typed) && !Path::new(typed).exists();
    let Some(entry) = Catalog::built_in().find(typed).filter(is_short_name) else { return };
    if !is_gpu && settings.quantize.is_none() && matches!(settings.dtype, Dtype::Auto) {
        model.precision.quantization = entry.cpu_quantization();
    }
    let chat =
        Arc::get_mut(&mut model.chat).expect("nothing shares the chat of a model that was just opened");
    chat.set_template_variables(entry.template_variables.clone());
    if settings.chat_template.is_none() && settings.tool_format.is_none() {
        chat.set_tool_aid(entry.tool_aid.clone());
    }
}

fn report_chat(chat: &Chat, vocab_size: usize) {
    match chat.tool_format() {
        Some(format) => report("tools", format_args!("{format} format")),
        None => report(
            "note",
            "the model has no chat template, so it only completes text; --chat-template gives one",
        ),
    }
    for finding in chat.check(vocab_size).iter().filter(|finding| finding.level == Level::Mismatch) {
        report("warning", format_args!("{}: {}", finding.topic, finding.text));
    }
}

fn load_embedding(typed: &str, settings: &Settings) -> Result<Embedding> {
    let (source, (name, _)) = (find(typed, None, settings.freshness())?, Source::split_revision(typed));
    let checkpoint = source.checkpoint()?;
    let embedder = Embedder::load(source.folder())?;
    let fingerprint = checkpoint.fingerprint(&settings.fingerprint_memo())?;
    report("embeddings", name);
    Ok(Embedding { name: name.to_owned(), embedder, fingerprint })
}
