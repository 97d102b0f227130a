//! Engines on real checkpoints, and transformers' answers for them (from `scripts/reference/decoder.py`).

use std::path::{Path, PathBuf};

use pavio_engine::{
    ChoiceRules, Engine, EngineOptions, EngineRequest, Event, FinishReason, Logprobs, SamplingParams, TokenId,
};
use pavio_kernels::{Backend, DeviceChoice, Precision, StepLimits};
use pavio_model::{Decoder, MemoryPlan, MemoryRequest, ModelConfig, Source};
use serde::Deserialize;
use tokio::sync::mpsc::UnboundedReceiver;

/// A prompt, its greedy continuation, and the logprob of each token but the prompt's first, all in f32.
#[derive(Deserialize)]
pub struct Case {
    pub prompt: Vec<TokenId>,
    pub tokens: Vec<TokenId>,
    pub prompt_logprobs: Vec<f32>,
    pub logprobs: Vec<f32>,
}

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// `model` is `smollm2-135m`, `tiny-llama` or `tiny-qwen3`.
pub fn cases(model: &str) -> Vec<Case> {
    let file = std::fs::read(fixtures().join(format!("{model}.json"))).unwrap();
    serde_json::from_value(serde_json::from_slice::<serde_json::Value>(&file).unwrap()["cases"].take())
        .unwrap()
}

/// Small steps, so that prompts are read in chunks.
pub const OPTIONS: EngineOptions = EngineOptions {
    num_snapshots: 8,
    num_blocks: 64,
    num_host_blocks: 0,
    limits: StepLimits { max_tokens: 48, max_sequences: 8, max_context: 128 },
    num_tokens: usize::MAX,
    max_queue: 64,
};

pub fn start(model: &str, device: DeviceChoice, precision: Precision, options: EngineOptions) -> Engine {
    Engine::start(load(model, device, precision, options), options).unwrap()
}

pub fn load(model: &str, device: DeviceChoice, precision: Precision, options: EngineOptions) -> Decoder {
    let folder = fixtures().join(model);
    let source = Source::find(if folder.is_dir() { folder.to_str().unwrap() } else { model }).unwrap();
    let (backend, config) =
        (Backend::open(device, None).unwrap(), ModelConfig::read(source.folder()).unwrap());
    let (is_gpu, max_context) = (backend.is_gpu(), Some(options.limits.max_context));
    let request = MemoryRequest {
        is_gpu,
        free_bytes: 8 << 30,
        host_bytes: 8 << 30,
        precision,
        kv_bytes: None,
        max_context,
    };
    let plan = MemoryPlan::new(&config, request).unwrap();
    Decoder::load(&backend, precision, &config, &source.checkpoint().unwrap(), &plan).unwrap()
}

/// Asks for as many greedy tokens as the case has, with logprobs.
pub fn greedy(case: &Case) -> EngineRequest {
    EngineRequest {
        prompt: case.prompt.clone(),
        choices: vec![ChoiceRules::default()],
        sampling: SamplingParams { temperature: 0.0, ..SamplingParams::default() },
        max_tokens: case.tokens.len(),
        logprobs: Some(2),
        ..EngineRequest::default()
    }
}

/// Asks for the logprobs of the case's whole text, and for no new token.
pub fn scoring(case: &Case) -> EngineRequest {
    let prompt = [&case.prompt[..], &case.tokens].concat();
    EngineRequest { prompt, prompt_logprobs: true, max_tokens: 0, ..greedy(case) }
}

/// One choice's events.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<Logprobs>,
    pub prompt_logprobs: Vec<Logprobs>,
    pub num_cached_tokens: usize,
    pub end: Option<Result<FinishReason, String>>,
}

pub fn collect(mut events: UnboundedReceiver<Event>) -> Vec<Reply> {
    let mut replies = Vec::<Reply>::new();
    while let Some(event) = events.blocking_recv() {
        let (Event::Started { choice, .. }
        | Event::Token { choice, .. }
        | Event::Finished { choice, .. }
        | Event::Failed { choice, .. }) = event;
        replies.resize(replies.len().max(choice + 1), Reply::default());
        let reply = &mut replies[choice];
        assert_eq!(reply.end, None, "{event:?} follows the end");
        match event {
            Event::Started { num_cached_tokens, prompt_logprobs, .. } => {
                (reply.num_cached_tokens, reply.prompt_logprobs) = (num_cached_tokens, prompt_logprobs);
            }
            Event::Token { id, logprobs, .. } => {
                reply.tokens.push(id);
                reply.logprobs.extend(logprobs);
            }
            Event::Finished { reason, .. } => reply.end = Some(Ok(reason)),
            Event::Failed { message, .. } => reply.end = Some(Err(message)),
        }
    }
    replies
}

/// Submits all requests at once, and gives each one's first choice.
pub fn run_together(engine: &Engine, requests: impl IntoIterator<Item = EngineRequest>) -> Vec<Reply> {
    let receivers: Vec<_> = requests.into_iter().map(|request| engine.submit(request).unwrap()).collect();
    receivers.into_iter().map(|events| collect(events).remove(0)).collect()
}

/// The largest difference from transformers' logprobs, or NaN if there is one.
pub fn largest_error(got: &[Logprobs], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let errors = got.iter().zip(expected).map(|(got, expected)| (got.logprob - expected).abs());
    errors.max_by(f32::total_cmp).unwrap_or(0.0)
}
