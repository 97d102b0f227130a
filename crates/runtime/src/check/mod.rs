//! Whether a model and its adapters would be served as they were trained.

mod reference;

use std::fmt::Display;

use bytesize::ByteSize;
use pavio_chat::{Chat, Finding, Level};
use pavio_kernels::{Precision, Quantization};
use pavio_model::{Checkpoint, ModelConfig};

pub use self::reference::{Case, CaseInput, Reference};
use crate::load::{AdapterBase, AdapterRoom, Capacity, FoundAdapter, FoundModel, ReadAdapter};
use crate::{LoadError, Settings};

/// A wrong model has hundreds of faults of one kind.
const MAX_LISTED: usize = 20;

/// What to check.
pub struct Check {
    pub model: String,
    /// Each as it is to be called, and its folder or Hugging Face id.
    pub adapters: Vec<(String, String)>,
    pub reference: Option<Reference>,
    /// The free memory of a GPU to plan for, in place of this machine's device.
    pub gpu_bytes: Option<u64>,
}

struct Findings<'a>(&'a mut dyn FnMut(Finding));

impl Findings<'_> {
    fn line(&mut self, topic: &'static str, level: Level, text: impl Display) {
        (self.0)(Finding { topic, level, text: text.to_string() });
    }

    /// Lists `faults`, or says `fine` if there are none.
    fn list(&mut self, topic: &'static str, faults: &[String], fine: impl Display) {
        faults.iter().take(MAX_LISTED).for_each(|fault| self.line(topic, Level::Mismatch, fault));
        match faults.len() {
            0 => self.line(topic, Level::Fine, fine),
            1..=MAX_LISTED => {}
            count => self.line(topic, Level::Mismatch, format_args!("and {} more", count - MAX_LISTED)),
        }
    }

    fn chat(&mut self, chat: &Chat, vocab_size: usize) {
        chat.check(vocab_size).into_iter().for_each(&mut self.0);
    }
}

impl Check {
    /// Gives each finding as soon as it is known. An error means that the rest could not be checked.
    pub fn run(self, settings: &Settings, on_finding: &mut dyn FnMut(Finding)) -> Result<(), LoadError> {
        let (report, backend) = (&mut Findings(on_finding), settings.open_backend()?);
        let (mut model, own_adapter) = FoundModel::open(&self.model, settings)?;
        let mut found = Vec::from_iter(own_adapter.map(|adapter| (self.model, Ok(adapter))));
        found.extend(
            self.adapters.into_iter().map(|(name, place)| (name, FoundAdapter::find(&place, settings))),
        );
        if self.reference.is_some() && found.len() > 1 {
            return Err(LoadError::Invalid(
                "a reference is of one model, so give at most one adapter".into(),
            ));
        }

        let checkpoint = model.checkpoint()?;
        let are_weights_sound = check_weights(report, &model, &checkpoint)?;
        report.chat(&model.chat, model.config.vocab_size);
        if !are_weights_sound {
            return Ok(());
        }
        let here = Capacity::of(&backend)?;
        let mut planned =
            self.gpu_bytes.map_or(here, |free_bytes| Capacity { is_gpu: true, free_bytes, ..here });
        match model.plan_vision(&backend, &mut planned) {
            Ok(Some(size)) => {
                report.line("images", Level::Fine, format_args!("a vision tower of about {size}"))
            }
            Ok(None) => {}
            Err(error) => report.line("images", Level::Note, format_args!("it takes none: {error}")),
        }
        model.add_draft_head(&checkpoint, planned);
        if model.config.has_draft_head() {
            report.line("drafts", Level::Fine, "it has a draft head, which --no-speculation leaves out");
        }
        let base = model.adapter_base(if self.reference.is_some() {
            model.quantized(checkpoint)?
        } else {
            checkpoint
        });
        let (num_adapters, mut adapters) = (found.len(), Vec::new());
        for (name, adapter) in found {
            match adapter.and_then(|adapter| check_adapter(report, &name, &adapter, &model, &base)) {
                Ok(adapter) => adapters.push(adapter),
                Err(error) => report.line("adapter", Level::Mismatch, format_args!("{name}: {error}")),
            }
        }

        let adapter_bytes = adapters.iter().map(|it| it.weights.device_bytes(model.precision)).sum();
        check_memory(report, &model, planned.less(adapter_bytes));

        if let Some(reference) = self.reference.filter(|_| adapters.len() == num_adapters) {
            let plan = model.plan(here.less(adapter_bytes))?;
            let room = AdapterRoom { bytes: adapter_bytes, takes_more: false };
            let (engine, _) = model.start(&backend, &base.checkpoint, &plan, room, 1)?;
            reference.compare(report, &model, &engine, adapters.pop())?;
        }
        Ok(())
    }
}

/// Gives whether the tensors are those that the configuration implies.
fn check_weights(
    report: &mut Findings,
    model: &FoundModel,
    checkpoint: &Checkpoint,
) -> Result<bool, LoadError> {
    let config = &model.config;
    let ModelConfig { family, num_layers, heads, max_positions, .. } = config;
    let window =
        config.sliding_window().map(|(size, count)| format!(", a window of {size} in {count} layers"));
    let recurrent = config
        .delta_heads()
        .map(|_| format!(", the gated delta rule in {} layers", config.cache.num_recurrent_layers()));
    let experts = config.mixture.map(|mixture| {
        format!(", {} of {} experts for each token", mixture.routing.num_chosen, mixture.routing.num_experts)
    });
    let architecture = format!(
        "{family}: {:.0}M weights, {num_layers} layers, {} heads of {} over {} KV heads, {max_positions} positions{}{}{}",
        config.num_weights() as f64 / 1e6,
        heads.num_query,
        heads.dim,
        heads.num_kv,
        window.unwrap_or_default(),
        recurrent.unwrap_or_default(),
        experts.unwrap_or_default()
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
    report: &mut Findings,
    name: &str,
    found: &FoundAdapter,
    model: &FoundModel,
    base: &AdapterBase,
) -> Result<ReadAdapter, LoadError> {
    let adapter = found.read(base, &model.chat)?;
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

fn check_memory(report: &mut Findings, model: &FoundModel, capacity: Capacity) {
    match model.plan(capacity) {
        Ok(plan) => {
            report.line("memory", Level::Fine, plan);
            report.line("context", Level::Fine, model.describe_context(&plan));
        }
        Err(error) => report.line("memory", Level::Mismatch, error),
    }
    for quantization in [Quantization::Q8_0, Quantization::Q4K] {
        let format = Precision { quantization: Some(quantization), ..model.precision };
        let weights = model.config.weight_bytes(format);
        if let Ok(plan) = model.plan_in(format, capacity)
            && weights < model.config.weight_bytes(model.precision)
        {
            let (weights, context) = (ByteSize(weights), plan.limits.max_context);
            let text =
                format_args!("--quantize {format}: {weights} of weights and a context of {context} tokens");
            report.line("memory", Level::Note, text);
        }
    }
}
