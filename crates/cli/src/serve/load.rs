//! From the flags to a running engine. Whatever can be refused is refused before the weights are downloaded.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use pavio_chat::Chat;
use pavio_engine::{Engine, EngineOptions};
use pavio_kernels::{Backend, DType, DeviceChoice, Precision, Quantization};
use pavio_model::{Catalog, Decoder, MemoryPlan, MemoryRequest, ModelConfig, Source, embedding::Embedder};
use pavio_server::{Config, Embedding};

use super::{
    args::{Args, Dtype, Quantize},
    report,
};

pub fn load(args: &Args) -> Result<Config> {
    let backend = Backend::open(args.device, args.threads)?;
    report("device", &backend);
    if let (DeviceChoice::Auto, Some(notice)) = (args.device, Backend::unused_gpu_notice(Path::new("/"))) {
        report("note", notice);
    }

    let (catalog, is_gpu, free_bytes) = (Catalog::built_in(), backend.is_gpu(), backend.free_memory()?);
    let model = args.model.as_ref().unwrap_or(&catalog.default_for(is_gpu, free_bytes).name);
    let source = Source::find(model)?;
    let config = ModelConfig::read(source.folder())?;
    let precision = precision(args, &config);
    report("model", format_args!("{model} ({}, {precision})", config.family));
    config.notes.iter().for_each(|note| report("note", note));

    let kv_bytes = args.kv_memory.map(|size| size.as_u64());
    let request = MemoryRequest { is_gpu, free_bytes, precision, kv_bytes, max_context: args.max_context };
    let plan = MemoryPlan::new(&config, request)?;
    report("memory", plan);
    let (context, longest) = (plan.limits.max_context, config.max_positions);
    match args.max_context {
        None if context < longest => {
            report(
                "context",
                format_args!("{context} tokens: the KV cache holds no more of the model's {longest}"),
            );
        }
        _ => report("context", format_args!("{context} tokens")),
    }

    let listed_format = catalog.find(model).and_then(|entry| entry.tool_format.as_ref());
    let listed_format =
        listed_format.map(|name| name.parse()).transpose().map_err(|error: String| anyhow!(error))?;
    let options = pavio_chat::Options {
        template: args.chat_template.clone(),
        tool_format: args.tool_format.or(listed_format),
    };
    let chat = Chat::load(source.folder(), &options)?;
    match chat.tool_format() {
        Some(format) => report("tools", format_args!("{format} format")),
        None => report(
            "note",
            "the model has no chat template, so it only completes text; --chat-template gives one",
        ),
    }
    let embedding =
        args.embedding_model.as_deref().map(load_embedding).transpose().context("--embedding-model")?;

    let checkpoint = source.checkpoint()?;
    let fingerprint = checkpoint.fingerprint(&fingerprint_memo())?;
    let decoder = Decoder::load(&backend, precision, &config, &checkpoint, &plan)?;
    let (num_tokens, max_queue) = (chat.vocab_size(), args.max_queue);
    let options = EngineOptions { num_blocks: plan.num_blocks, limits: plan.limits, num_tokens, max_queue };
    let engine =
        Engine::start(decoder, options).context("cannot start the engine; try a smaller --kv-memory")?;
    let engine = if args.no_speculation { engine.without_speculation() } else { engine };
    let names = if args.name.is_empty() { vec![model.clone()] } else { args.name.clone() };
    Ok(Config { names, chat: chat.into(), engine, fingerprint, precision: precision.to_string(), embedding })
}

fn fingerprint_memo() -> std::path::PathBuf {
    dirs::cache_dir().unwrap_or_default().join("pavio-fingerprints.json")
}

fn precision(args: &Args, config: &ModelConfig) -> Precision {
    let dtype = match args.dtype {
        Dtype::Auto => config.natural_dtype,
        Dtype::F32 => DType::F32,
        Dtype::Bf16 => DType::BF16,
        Dtype::F16 => DType::F16,
    };
    let quantization = match args.quantize {
        Quantize::None => None,
        Quantize::Q8_0 => Some(Quantization::Q8_0),
    };
    Precision { dtype, quantization, has_int8_cache: false }
}

fn load_embedding(name: &str) -> Result<Embedding> {
    let source = Source::find(name)?;
    let fingerprint = source.checkpoint()?.fingerprint(&fingerprint_memo())?;
    let embedder = Embedder::load(source.folder())?;
    report("embeddings", name);
    Ok(Embedding { name: name.to_owned(), embedder, fingerprint })
}
