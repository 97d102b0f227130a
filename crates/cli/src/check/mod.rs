//! `pavio check`: whether a model and its adapters would be served as they were trained.

mod reference;

use std::{
    fmt::Display,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use pavio_chat::{Chat, Level};
use pavio_kernels::{Precision, Quantization};
use pavio_model::{Checkpoint, ModelConfig};

use crate::serve::{
    args::{NamedAdapter, Settings},
    load::open_backend,
    model::{AdapterRoom, FoundAdapter, Model, ReadAdapter},
};
use reference::Reference;

/// A wrong model has hundreds of faults of one kind.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A catalog name, a Hugging Face id, a model's or an adapter's folder, or a GGUF file
    model: String,
    /// Also check a PEFT adapter; repeat it for more
    #[arg(long, value_name = "PATH")]
    lora: Vec<String>,
    /// Compare prompts and logprobs with the trainer's, from the file that scripts/reference/trainer.py writes
    #[arg(long, value_name = "FILE", hide_env = true)]
    reference: Option<PathBuf>,
    /// How far logprobs may be from the trainer's on average [default: by the number formats]
    #[arg(long, value_name = "NATS", requires = "reference")]
    tolerance: Option<f32>,
    /// Plan for a GPU with this much free memory, such as 23GiB, in place of this machine's device
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<ByteSize>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Default)]
struct Report {
    num_mismatches: usize,
}

impl Report {
    fn line(&mut self, topic: &str, level: Level, text: impl Display) {
        let mark = match level {
            Level::Fine => "ok",
            Level::Note => "note",
            Level::Mismatch => "MISMATCH",
        };
        self.num_mismatches += usize::from(level == Level::Mismatch);
        // The exit status is the verdict, even if the reader has left.
        let _ = writeln!(io::stdout(), "{mark:<9}{topic:<13}{text}");
    }

    /// Lists `faults`, or says `fine` if there are none.
    fn list(&mut self, topic: &str, faults: &[String], fine: impl Display) {
        faults.iter().take(MAX_LISTED).for_each(|fault| self.line(topic, Level::Mismatch, fault));
        match faults.len() {
            0 => self.line(topic, Level::Fine, fine),
            1..=MAX_LISTED => {}
            count => self.line(topic, Level::Mismatch, format_args!("and {} more", count - MAX_LISTED)),
        }
    }

    fn chat(&mut self, chat: &Chat, vocab_size: usize) {
        chat.check(vocab_size).into_iter().for_each(|it| self.line(it.topic, it.level, it.text));
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (settings, mut report) = (&args.settings, Report::default());
    let reference = args.reference.as_deref().map(Reference::read).transpose()?;
    let backend = open_backend(settings)?;
    let (mut model, own_adapter) = Model::open(&args.model, settings)?;
    let mut found = Vec::from_iter(own_adapter.map(|adapter| (args.model.clone(), Ok(adapter))));
    for typed in &args.lora {
        // `pavio serve`'s form works too, since both read PAVIO_LORA.
        let named = typed.parse::<NamedAdapter>().ok().filter(|_| !Path::new(typed).exists());
        let place = named.as_ref().map_or(typed, |it| &it.place);
        found.push((typed.clone(), FoundAdapter::find(place, settings.chat_options(), settings.freshness())));
    }
    ensure!(
        reference.is_none() || found.len() <= 1,
        "a reference is of one model, so give at most one adapter"
    );

    let mut checkpoint = model.checkpoint()?;
    let are_weights_sound = check_weights(&mut report, &model, &checkpoint)?;
    report.chat(&model.chat, model.config.vocab_size);
    if !are_weights_sound {
        return Ok(verdict(&report));
    }
    if reference.is_some() {
        checkpoint = model.quantized(checkpoint, settings)?;
    }
    let (num_adapters, mut adapters) = (found.len(), Vec::new());
    for (name, adapter) in found {
        match adapter.and_then(|adapter| check_adapter(&mut report, &name, &adapter, &model, &checkpoint)) {
            Ok(adapter) => adapters.push(adapter),
            Err(error) => report.line("adapter", Level::Mismatch, format_args!("{name}: {error:#}")),
        }
    }

    let adapter_bytes: u64 = adapters.iter().map(|it| it.weights.device_bytes(model.precision)).sum();
    let here = (backend.is_gpu(), backend.free_memory()?);
    let (is_gpu, free_bytes) = args.gpu_memory.map_or(here, |size| (true, size.as_u64()));
    check_memory(&mut report, &mut model, settings, is_gpu, free_bytes.saturating_sub(adapter_bytes));

    if let Some(reference) = reference.filter(|_| adapters.len() == num_adapters) {
        let plan = model.plan(settings, here.0, here.1.saturating_sub(adapter_bytes))?;
        let room = AdapterRoom { bytes: adapter_bytes, takes_more: false };
        let (engine, _) = model.start(&backend, &checkpoint, &plan, room, 1)?;
        reference.compare(&mut report, &model, &engine, adapters.pop(), args.tolerance)?;
    }
    Ok(verdict(&report))
}

fn verdict(report: &Report) -> ExitCode {
    match report.num_mismatches {
        0 => return ExitCode::SUCCESS,
        1 => eprintln!("error: 1 mismatch"),
        count => eprintln!("error: {count} mismatches"),
    }
    ExitCode::FAILURE
}

/// Gives whether the tensors are those that the configuration implies.
fn check_weights(report: &mut Report, model: &Model, checkpoint: &Checkpoint) -> Result<bool> {
    let config = &model.config;
    let ModelConfig { family, num_layers, heads, max_positions, .. } = config;
    let window =
        config.sliding_window().map(|(size, count)| format!(", a window of {size} in {count} layers"));
    let architecture = format!(
        "{family}: {:.0}M weights, {num_layers} layers, {} heads of {} over {} KV heads, {max_positions} positions{}",
        config.num_weights() as f64 / 1e6,
        heads.num_query,
        heads.dim,
        heads.num_kv,
        window.unwrap_or_default()
    );
    report.line(
        "model",
        Level::Fine,
        format_args!("{} in {}", model.name, config.describe_weights(model.precision)),
    );
    report.line("architecture", Level::Fine, architecture);
    config.notes.iter().for_each(|note| report.line("architecture", Level::Note, note));
    let mismatches = checkpoint.mismatches(config);
    report.list("tensors", &mismatches, format_args!("{}, none missing or unused", checkpoint.num_tensors()));
    let spoilt =
        checkpoint.non_finite()?.into_iter().map(|name| format!("{name} holds a NaN or an infinity"));
    report.list("values", &spoilt.collect::<Vec<_>>(), "no NaN and no infinity");
    Ok(mismatches.is_empty())
}

fn check_adapter(
    report: &mut Report,
    name: &str,
    found: &FoundAdapter,
    model: &Model,
    checkpoint: &Checkpoint,
) -> Result<ReadAdapter> {
    let adapter = found.read(&model.config, checkpoint, &model.chat)?;
    let (kind, size) = (adapter.weights.describe(), ByteSize(adapter.weights.device_bytes(model.precision)));
    report.line("adapter", Level::Fine, format_args!("{name} fits the base ({kind}; {size})"));
    adapter.weights.notes.iter().for_each(|note| report.line("adapter", Level::Note, note));
    if let Some((base, _)) = found.config.base().filter(|(base, _)| !model.is_named(base)) {
        let text =
            format_args!("it was trained on {base}; shapes cannot show that {} is the same", model.name);
        report.line("adapter", Level::Note, text);
    }
    if !found.has_tokenizer() {
        let text = "it has no tokenizer.json, and transformers may split text otherwise than the base's file does; \
                    call tokenizer.save_pretrained on its folder";
        report.line("adapter", Level::Note, text);
    }
    match &adapter.chat {
        Some(chat) => {
            report.line(
                "adapter",
                Level::Note,
                "its tokenizer or template differs from the base's, and gives:",
            );
            report.chat(chat, adapter.weights.vocab_size());
        }
        None => report.line("adapter", Level::Fine, "it uses the base's tokenizer, template and stop tokens"),
    }
    Ok(adapter)
}

fn check_memory(report: &mut Report, model: &mut Model, settings: &Settings, is_gpu: bool, free_bytes: u64) {
    match model.plan(settings, is_gpu, free_bytes) {
        Ok(plan) => {
            report.line("memory", Level::Fine, plan);
            report.line("context", Level::Fine, model.describe_context(settings, &plan));
        }
        Err(error) => report.line("memory", Level::Mismatch, error),
    }
    let asked = model.precision;
    for quantization in [Quantization::Q8_0, Quantization::Q4K] {
        model.precision = Precision { quantization: Some(quantization), ..asked };
        let weights = model.config.weight_bytes(model.precision);
        if let Ok(plan) = model.plan(settings, is_gpu, free_bytes)
            && weights < model.config.weight_bytes(asked)
        {
            let (format, weights, context) = (model.precision, ByteSize(weights), plan.limits.max_context);
            let text =
                format_args!("--quantize {format}: {weights} of weights and a context of {context} tokens");
            report.line("memory", Level::Note, text);
        }
    }
    model.precision = asked;
}
