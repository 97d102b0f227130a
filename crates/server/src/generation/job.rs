//! The request that every dialect converts to, and its conversion to the engine's.

use std::sync::Arc;

use pavio_chat::{Chat, ChatRequest, Constraint, Output, ResponseFormat, StopCheck, ToolChoice};
use pavio_engine::{self as engine, SubmitError, TokenId};
use serde_json::{Map, Value, json};

use super::choice::{Choice, Echo};
use crate::error::ApiError;
use crate::sampling::Sampling;
use crate::served::ServedModel;

/// The hosted API's default for a raw prompt. A conversation runs to the end of the context.
const RAW_MAX_TOKENS: usize = 16;

pub struct Job {
    pub model: String,
    pub input: Input,
    pub sampling: Sampling,
    /// `None` if the client left it open.
    pub max_tokens: Option<usize>,
    /// Report log-probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
}

pub enum Input {
    /// A conversation, for the model's template.
    Chat(ChatRequest),
    /// Prompts to continue as they are. With `echo`, their tokens are scored too.
    Raw { prompts: Vec<Prompt>, stop: Vec<String>, format: ResponseFormat, echo: bool },
}

impl Input {
    pub fn param(&self) -> &'static str {
        match self {
            Self::Chat(_) => "messages",
            Self::Raw { .. } => "prompt",
        }
    }
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

/// One prompt as tokens, which is enough to price it. A budget may yet shorten its reply.
pub struct Draft {
    pub prompt: Vec<TokenId>,
    pub max_tokens: usize,
    pub seed: u64,
    output: Output,
    echo: Option<Arc<Echo>>,
}

/// One prompt, ready for the engine, and what will read its choices.
pub struct Prepared {
    pub request: engine::Request,
    pub choices: Vec<Choice>,
}

impl Job {
    /// Blocking: renders, tokenizes and compiles the grammar.
    pub(super) fn draft(
        &self,
        chat: &Chat,
        max_context: usize,
        cache_scope: &str,
    ) -> Result<Vec<Draft>, ApiError> {
        let draft = |prompt: Vec<TokenId>, output, limit: usize| {
            // The engine checks this too, but only once the budget has been asked and other prompts queued.
            if prompt.len() + limit.min(1) > max_context {
                let error = SubmitError::PromptTooLong { prompt_tokens: prompt.len(), max_context };
                return Err(ApiError::from_engine(error, self.input.param()));
            }
            let (max_tokens, seed) = (limit.min(max_context - prompt.len()), self.sampling.params().seed);
            Ok(Draft { prompt, max_tokens, seed, output, echo: None })
        };
        match &self.input {
            Input::Chat(request) => {
                let pavio_chat::Prepared { prompt, output } = chat.prepare(request)?;
                Ok(vec![draft(prompt, output, self.max_tokens.unwrap_or(usize::MAX))?])
            }
            Input::Raw { prompts, stop, format, echo } => {
                let output = chat.raw_output(stop, format, cache_scope.as_bytes())?;
                let one = |prompt: &Prompt| {
                    let tokens = match prompt {
                        Prompt::Text(text) => chat.encode_within(text, true, max_context)?,
                        Prompt::Tokens(tokens) => tokens.clone(),
                    };
                    let draft = draft(tokens, output.clone(), self.max_tokens.unwrap_or(RAW_MAX_TOKENS))?;
                    Ok(Draft { echo: self.echo(chat, prompt, &draft.prompt, *echo)?, ..draft })
                };
                prompts.iter().map(one).collect()
            }
        }
    }

    /// The offsets that come with log-probabilities count from the start of the prompt, echoed or not.
    fn echo(
        &self,
        chat: &Chat,
        prompt: &Prompt,
        tokens: &[TokenId],
        is_echoed: bool,
    ) -> Result<Option<Arc<Echo>>, ApiError> {
        if !is_echoed && self.logprobs.is_none() {
            return Ok(None);
        }
        let text = match prompt {
            Prompt::Text(text) => text.clone(),
            Prompt::Tokens(_) => {
                chat.decode(tokens).map_err(|error| ApiError::from(error).with_param("prompt"))?
            }
        };
        let scored = if is_echoed && self.logprobs.is_some() { tokens.to_vec() } else { Vec::new() };
        Ok(Some(Arc::new(Echo { text, tokens: scored })))
    }

    /// Blocking: each choice gets a copy of the grammar.
    pub(super) fn prepare(&self, model: &ServedModel, draft: Draft, cache_scope: &str) -> Prepared {
        let Draft { prompt, max_tokens, seed, mut output, echo } = draft;
        output.fit_reasoning(max_tokens);
        let engine_choice = |_| engine::Choice {
            constraint: output.constraint().map(|constraint| Box::new(ForEngine(constraint)) as _),
            stop_check: output.stop_check().map(|check| Box::new(ForEngine(check)) as _),
        };
        let request = engine::Request {
            prompt,
            choices: (0..self.sampling.n).map(engine_choice).collect(),
            sampling: engine::SamplingParams { seed, ..self.sampling.params() },
            max_tokens,
            stop_tokens: if self.sampling.ignore_eos {
                Vec::new()
            } else {
                model.chat.stop_tokens().to_vec()
            },
            logprobs: self.logprobs,
            prompt_logprobs: echo.as_ref().is_some_and(|echo| !echo.tokens.is_empty()),
            cache_scope: cache_scope.into(),
            adapter: model.adapter.clone(),
            num_tokens: Some(model.chat.vocab_size()),
        };
        let choices = (0..self.sampling.n).map(|_| Choice::new(output.parser(), echo.clone())).collect();
        Prepared { request, choices }
    }

    /// For the part of the audit record that is never erased: numbers, and words of our own.
    pub(super) fn parameters(&self, drafts: &[Draft]) -> Map<String, Value> {
        // Widening alone would turn 0.7 into 0.699999988.
        let number = |value: f32| value.to_string().parse::<f64>().ok();
        let (params, seeds) = (self.sampling.params(), drafts.iter().map(|draft| draft.seed.cast_signed()));
        let (format, stop, chat) = match &self.input {
            Input::Chat(chat) => (&chat.response_format, &chat.stop, Some(chat)),
            Input::Raw { format, stop, .. } => (format, stop, None),
        };
        let with_tools = chat.filter(|chat| !chat.tools.is_empty());
        let count = |count: usize| (count > 0).then_some(count);
        let Value::Object(mut fields) = json!({
            "seed": seeds.clone().next(),
            "seeds": (drafts.len() > 1).then(|| Vec::from_iter(seeds)),
            "max_tokens": drafts.iter().map(|draft| draft.max_tokens).max(),
            "n": self.sampling.n,
            "temperature": number(params.temperature),
            "top_p": number(params.top_p),
            "top_k": count(params.top_k),
            "min_p": number(params.min_p).filter(|&value| value != 0.0),
            "frequency_penalty": number(params.frequency_penalty).filter(|&value| value != 0.0),
            "presence_penalty": number(params.presence_penalty).filter(|&value| value != 0.0),
            "repetition_penalty": number(params.repetition_penalty).filter(|&value| value != 1.0),
            "ignore_eos": self.sampling.ignore_eos.then_some(true),
            "logprobs": self.logprobs,
            "num_logit_biases": count(params.logit_bias.len()),
            "num_stop_strings": count(stop.len()),
            "num_tools": with_tools.map(|chat| chat.tools.len()),
            "tool_choice": with_tools.map(|chat| match chat.tool_choice {
                ToolChoice::None => "none",
                ToolChoice::Auto | ToolChoice::Allowed { required: false, .. } => "auto",
                _ => "required",
            }),
            "response_format": match format {
                ResponseFormat::Text => None,
                ResponseFormat::JsonObject => Some("json_object"),
                ResponseFormat::JsonSchema { .. } => Some("json_schema"),
            },
        }) else {
            unreachable!("it is written as an object")
        };
        fields.retain(|_, value| !value.is_null());
        fields
    }
}

/// Joins `chat` to the engine's traits, as neither crate knows the other.
struct ForEngine<T>(T);

impl engine::TokenConstraint for ForEngine<Constraint> {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        self.0.allowed().map_err(|error| error.to_string())
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.0.accept(token).map_err(|error| error.to_string())
    }

    fn forced(&mut self) -> Result<Vec<TokenId>, String> {
        Ok(self.0.forced())
    }

    fn awaits_result(&self) -> bool {
        self.0.has_called()
    }
}

impl engine::StopCheck for ForEngine<StopCheck> {
    fn stops_after(&mut self, token: TokenId) -> bool {
        self.0.stops_after(token)
    }
}
