//! Compares Pavio's prompts and logprobs with those that `scripts/reference/trainer.py` took from the trainer.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pavio_chat::{Chat, Level};
use pavio_engine::{ChoiceRules, Engine, EngineRequest, Event, TokenId};
use pavio_kernels::DType;
use serde::Deserialize;
use serde_json::Value;

use super::Report;
use crate::serve::model::{Model, ReadAdapter};

const VERSION: u64 = 1;
/// How many tokens of each side are shown where two prompts part.
const EXCERPT: usize = 12;

#[derive(Deserialize)]
pub struct Reference {
    /// As torch names it.
    dtype: String,
    /// Whether the trainer ran quantized weights, as QLoRA does.
    quantized: bool,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    input: Input,
    prompt: Vec<TokenId>,
    reply: Vec<TokenId>,
    /// Of each token of the prompt and the reply but the first.
    logprobs: Vec<f32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    /// The body of a Chat Completions request.
    Chat(Box<pavio_api::ChatRequest>),
    Text(String),
}

impl Reference {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let json: Value =
                serde_json::from_str(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?;
            let version =
                json["pavio_reference"].as_u64().context("scripts/reference/trainer.py did not write it")?;
            ensure!(version == VERSION, "it has version {version}, and this Pavio reads {VERSION}");
            let reference = Self::deserialize(json)?;
            let is_whole = |it: &Case| {
                !it.logprobs.is_empty() && it.logprobs.len() + 1 == it.prompt.len() + it.reply.len()
            };
            ensure!(!reference.cases.is_empty(), "it has no cases");
            ensure!(
                reference.cases.iter().all(is_whole),
                "a case lacks a logprob for each token but its first"
            );
            Ok(reference)
        };
        read().with_context(|| format!("cannot use the reference {}", path.display()))
    }

    pub(super) fn compare(
        &self,
        report: &mut Report,
        model: &Model,
        engine: &Engine,
        adapter: Option<ReadAdapter>,
        tolerance: Option<f32>,
    ) -> Result<()> {
        let (weights, own_chat) = adapter.map(|it| (it.weights, it.chat)).unzip();
        let (adapter, own_chat) =
            (weights.map(|it| engine.load_adapter(it)).transpose()?, own_chat.flatten());
        let chat = own_chat.as_ref().unwrap_or(&model.chat);

        let numbered = || (1..).zip(&self.cases);
        let differences = numbered().filter_map(|(number, case)| {
            case.compare_prompt(chat).err().map(|difference| format!("case {number}: {difference}"))
        });
        let fine = format_args!("all {} have the trainer's tokens", self.cases.len());
        report.list("prompts", &differences.collect::<Vec<_>>(), fine);

        let mut errors = Vec::new();
        for (number, case) in numbered() {
            let request = EngineRequest {
                adapter: adapter.clone(),
                num_tokens: Some(chat.vocab_size()),
                ..EngineRequest::default()
            };
            let ours =
                case.score(engine, request).with_context(|| format!("case {number} of the reference"))?;
            errors.extend(ours.iter().zip(&case.logprobs).map(|(ours, theirs)| (ours - theirs).abs()));
        }
        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        let largest = errors.iter().copied().fold(0.0, f32::max);
        let allowed = tolerance.unwrap_or_else(|| self.tolerance(model));
        let text = format_args!(
            "{} differ from the trainer's ({}) by {mean:.5} on average and {largest:.5} at most; {allowed} on average \
             is allowed",
            errors.len(),
            self.dtype
        );
        report.line("logprobs", if mean <= allowed { Level::Fine } else { Level::Mismatch }, text);
        if mean > allowed && model.precision.quantization.is_some() {
            let text =
                "quantizing alone can cost a small model this much; --quantize none tells that from a fault";
            report.line("logprobs", Level::Note, text);
        }
        Ok(())
    }

    /// What the coarser of the two sides' number formats explains.
    fn tolerance(&self, model: &Model) -> f32 {
        let bits =
            8.0 * model.config.weight_bytes(model.precision) as f64 / model.config.num_weights() as f64;
        if self.quantized || bits < 8.0 {
            0.4
        } else if self.dtype == "float32" && model.precision.dtype == DType::F32 && bits > 16.0 {
            0.001
        } else {
            0.1
        }
    }
}

impl Case {
    fn compare_prompt(&self, chat: &Chat) -> Result<()> {
        let ours = match &self.input {
            Input::Chat(request) => {
                let request =
                    pavio_server::read_conversation(*request.clone()).map_err(|error| anyhow!(error))?;
                chat.prepare(&request)?.prompt
            }
            Input::Text(text) => chat.encode(text, true)?,
        };
        if ours == self.prompt {
            return Ok(());
        }
        let at = ours.iter().zip(&self.prompt).take_while(|(ours, theirs)| ours == theirs).count();
        let [ours, theirs] = [&ours, &self.prompt].map(|tokens| {
            let pieces =
                tokens[at..].iter().take(EXCERPT).map(|&id| String::from_utf8_lossy(chat.token_bytes(id)));
            format!("{:?}", pieces.collect::<Vec<_>>())
        });
        bail!("from token {at}, Pavio has {ours} and the trainer {theirs}")
    }

    /// Scores the trainer's own tokens, so that a difference in the prompt does not hide one in the weights.
    fn score(&self, engine: &Engine, request: EngineRequest) -> Result<Vec<f32>> {
        let (prompt, choices) = ([&self.prompt[..], &self.reply].concat(), vec![ChoiceRules::default()]);
        let mut events =
            engine.submit(EngineRequest { prompt, choices, prompt_logprobs: true, ..request })?;
        match events.blocking_recv() {
            Some(Event::Started { prompt_logprobs, .. }) => {
                Ok(prompt_logprobs.iter().map(|it| it.logprob).collect())
            }
            Some(Event::Failed { message, .. }) => bail!(message),
            _ => bail!("the engine stopped"),
        }
    }
}
