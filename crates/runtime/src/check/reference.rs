//! Compares Pavio's prompts and logprobs with those that `scripts/reference/trainer.py` took from the trainer.

use pavio_chat::{Chat, Conversation, Level};
use pavio_engine::{ChoiceRules, Engine, EngineRequest, Event, TokenId};
use pavio_kernels::DType;

use super::Findings;
use crate::LoadError;
use crate::load::{FoundModel, ReadAdapter};

/// How many tokens of each side are shown where two prompts part.
const EXCERPT: usize = 12;

pub struct Reference {
    /// As torch names it.
    pub dtype: String,
    /// Whether the trainer ran quantized weights, as QLoRA does.
    pub quantized: bool,
    /// Not empty.
    pub cases: Vec<Case>,
    /// How far logprobs may be from the trainer's on average. Without one, the number formats decide.
    pub tolerance: Option<f32>,
}

pub struct Case {
    pub input: CaseInput,
    pub prompt: Vec<TokenId>,
    pub reply: Vec<TokenId>,
    /// Of each token of the prompt and the reply but the first.
    pub logprobs: Vec<f32>,
}

pub enum CaseInput {
    Chat(Box<Conversation>),
    Text(String),
}

impl Reference {
    pub(super) fn compare(
        &self,
        report: &mut Findings,
        model: &FoundModel,
        engine: &Engine,
        adapter: Option<ReadAdapter>,
    ) -> Result<(), LoadError> {
        let (weights, own_chat) = adapter.map(|it| (it.weights, it.chat)).unzip();
        let adapter = weights.map(|weights| engine.load_adapter(weights)).transpose()?;
        let own_chat = own_chat.flatten();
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
            let ours = case
                .score(engine, request)
                .map_err(|cause| LoadError::Invalid(format!("case {number} of the reference: {cause}")))?;
            errors.extend(ours.iter().zip(&case.logprobs).map(|(ours, theirs)| (ours - theirs).abs()));
        }
        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        let largest = errors.iter().copied().fold(0.0, f32::max);
        let allowed = self.tolerance.unwrap_or_else(|| self.rounding(model));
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
    fn rounding(&self, model: &FoundModel) -> f32 {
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
    /// The error says how they differ.
    fn compare_prompt(&self, chat: &Chat) -> Result<(), String> {
        let ours = match &self.input {
            CaseInput::Chat(conversation) => chat.prepare(conversation).map(|prepared| prepared.prompt),
            CaseInput::Text(text) => chat.encode(text, true),
        };
        let ours = ours.map_err(|error| error.message)?;
        if ours == self.prompt {
            return Ok(());
        }
        let at = ours.iter().zip(&self.prompt).take_while(|(ours, theirs)| ours == theirs).count();
        let [ours, theirs] = [&ours, &self.prompt].map(|tokens| {
            let pieces =
                tokens[at..].iter().take(EXCERPT).map(|&id| String::from_utf8_lossy(chat.token_bytes(id)));
            format!("{:?}", pieces.collect::<Vec<_>>())
        });
        Err(format!("from token {at}, Pavio has {ours} and the trainer {theirs}"))
    }

    /// Scores the trainer's own tokens, so that a difference in the prompt does not hide one in the weights.
    fn score(&self, engine: &Engine, request: EngineRequest) -> Result<Vec<f32>, String> {
        let (prompt, choices) = ([&self.prompt[..], &self.reply].concat(), vec![ChoiceRules::default()]);
        let mut events = engine
            .submit(EngineRequest { prompt, choices, prompt_logprobs: true, ..request })
            .map_err(|error| error.to_string())?;
        match events.blocking_recv() {
            Some(Event::Started { prompt_logprobs, .. }) => {
                Ok(prompt_logprobs.iter().map(|it| it.logprob).collect())
            }
            Some(Event::Failed { message, .. }) => Err(message),
            _ => Err("the engine stopped".into()),
        }
    }
}
