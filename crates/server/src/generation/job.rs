//! The request that every dialect converts to, and its conversion to the engine's.

use std::sync::Arc;

use pavio_chat::{Cancellation, Chat, Conversation, Output, ResponseFormat, StopCheck, ToolChoice};
use pavio_engine::{self as engine, SubmitError, TokenId};
use serde_json::{Map, Value, json};

use super::choice::{Choice, Echo};
use super::pacing::{Lane, PacedConstraint};
use crate::app::Portion;
use crate::error::ApiError;
use crate::limits::MAX_LOGPROBS;
use crate::sampling::{Sampling, decimal};
use crate::served::ServedModel;

/// The hosted API's default for a raw prompt. A conversation runs to the end of the context.
const RAW_MAX_TOKENS: usize = 16;
/// About what a choice takes while it waits, and what a log-probability takes on its way into a reply.
const CHOICE_BYTES: usize = 2048;
const LOGPROB_BYTES: usize = 250;

pub struct Job {
    pub model: String,
    pub input: Input,
    pub sampling: Sampling,
    /// `None` if the client left it open.
    pub max_tokens: Option<usize>,
    /// Report log-probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
    /// That of its body, which covers it until its prompts are tokens.
    pub _memory: Arc<Portion>,
    /// What its dialect keeps of the request until the reply is over.
    pub num_kept_bytes: usize,
}

pub enum Input {
    /// A conversation, for the model's template.
    Chat(Conversation),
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
    echo: Option<Echo>,
}

/// One prompt, ready for the engine, and what will read its choices.
pub struct Prepared {
    pub request: engine::EngineRequest,
    pub choices: Vec<Choice>,
    pub echo: Option<Echo>,
}

impl Job {
    /// Blocking: renders, tokenizes and compiles the grammar.
    pub(super) fn draft(
        &mut self,
        model: &ServedModel,
        max_context: usize,
        cache_scope: &str,
        cancellation: &Cancellation,
    ) -> Result<Vec<Draft>, ApiError> {
        let chat = &model.chat;
        if let Input::Chat(request) = &mut self.input {
            model.apply_tool_aid(request);
            (request.cache_scope, request.max_context) = (cache_scope.into(), Some(max_context));
            request.cancellation = cancellation.clone();
        }
        let draft = |prompt: Vec<TokenId>, output, limit: usize| {
            // The engine checks this too, but only once the budget has been asked and other prompts queued.
            if prompt.len() + limit.min(1) > max_context {
                let error = SubmitError::PromptTooLong { prompt_tokens: prompt.len(), max_context };
                return Err(ApiError::from_engine(error, self.input.param()));
            }
            let (max_tokens, seed) = (limit.min(max_context - prompt.len()), self.sampling.params().seed);
            Ok(Draft { prompt, max_tokens, seed, output, echo: None })
        };
        let drafts = match &self.input {
            Input::Chat(request) => {
                let pavio_chat::Prepared { prompt, output } = chat.prepare(request)?;
                vec![draft(prompt, output, self.max_tokens.unwrap_or(usize::MAX))?]
            }
            Input::Raw { prompts, stop, format, echo } => {
                let output = chat.raw_output(stop, format, cache_scope.as_bytes(), cancellation)?;
                let one = |prompt: &Prompt| {
                    cancellation.check()?;
                    let tokens = match prompt {
                        Prompt::Text(text) => chat.encode_within(text, true, max_context)?,
                        Prompt::Tokens(tokens) => tokens.clone(),
                    };
                    let draft = draft(tokens, output.clone(), self.max_tokens.unwrap_or(RAW_MAX_TOKENS))?;
                    Ok(Draft { echo: self.echo(chat, prompt, &draft.prompt, *echo)?, ..draft })
                };
                prompts.iter().map(one).collect::<Result<_, ApiError>>()?
            }
        };
        self.fit_logprobs(drafts)
    }

    /// Of the prompts that all the choices give back.
    fn num_echoed_logprobs(&self, drafts: &[Draft]) -> usize {
        let num_tokens: usize =
            drafts.iter().flat_map(|draft| &draft.echo).map(|echo| echo.tokens.len()).sum();
        self.sampling.n * num_tokens * self.logprobs.map_or(0, |num_top| num_top + 1)
    }

    /// Shortens the replies to the log-probabilities that one reply may hold.
    fn fit_logprobs(&self, mut drafts: Vec<Draft>) -> Result<Vec<Draft>, ApiError> {
        let Some(num_top) = self.logprobs else { return Ok(drafts) };
        let num_echoed = self.num_echoed_logprobs(&drafts);
        let Some(room) = MAX_LOGPROBS.checked_sub(num_echoed) else {
            let reason = format!(
                "echoing the prompts would take {num_echoed} log-probabilities, and the limit is {MAX_LOGPROBS}; ask \
                 for fewer alternatives, choices or prompts"
            );
            return Err(ApiError::invalid("logprobs", reason));
        };
        let max_tokens = (room / (drafts.len() * self.sampling.n * (num_top + 1))).max(1);
        drafts.iter_mut().for_each(|draft| draft.max_tokens = draft.max_tokens.min(max_tokens));
        Ok(drafts)
    }

    /// What its choices take before they have generated anything: each has a copy of its prompt.
    pub(super) fn num_choice_bytes(&self, drafts: &[Draft]) -> usize {
        let is_echoed = matches!(self.input, Input::Raw { echo: true, .. });
        let size = |draft: &Draft| {
            let text = draft.echo.as_ref().map_or(0, |echo| echo.text.len());
            let choice = CHOICE_BYTES + size_of_val(&*draft.prompt) + if is_echoed { 3 * text } else { 0 };
            text + self.sampling.n * choice
        };
        drafts.iter().map(size).sum::<usize>() + LOGPROB_BYTES * self.num_echoed_logprobs(drafts)
    }

    /// The offsets that come with log-probabilities count from the start of the prompt, echoed or not.
    fn echo(
        &self,
        chat: &Chat,
        prompt: &Prompt,
        tokens: &[TokenId],
        is_echoed: bool,
    ) -> Result<Option<Echo>, ApiError> {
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
        Ok(Some(Echo { text, tokens: scored }))
    }

    pub(super) fn prepare(
        &self,
        model: &ServedModel,
        draft: Draft,
        cache_scope: &str,
        lane: &Arc<Lane>,
    ) -> Prepared {
        let Draft { prompt, max_tokens, seed, mut output, echo } = draft;
        output.fit_reasoning(max_tokens);
        let choices: Vec<_> = (0..self.sampling.n).map(|_| Choice::new(output.parser())).collect();
        let stop_token = model.chat.stop_tokens().first().copied();
        let engine_choice = |choice: &Choice| engine::ChoiceRules {
            constraint: output.is_constrained().then(|| {
                Box::new(PacedConstraint::new(
                    lane.clone(),
                    output.clone(),
                    stop_token,
                    choice.is_cut_off.clone(),
                )) as _
            }),
            stop_check: output.stop_check().map(|check| Box::new(ForEngine(check)) as _),
        };
        let request = engine::EngineRequest {
            prompt,
            choices: choices.iter().map(engine_choice).collect(),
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
        Prepared { request, choices, echo }
    }

    /// For the part of the audit record that is never erased: numbers, and words of our own.
    pub(super) fn parameters(&self, drafts: &[Draft]) -> Map<String, Value> {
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
            "temperature": decimal(params.temperature),
            "top_p": decimal(params.top_p),
            "top_k": count(params.top_k),
            "min_p": decimal(params.min_p).filter(|&value| value != 0.0),
            "frequency_penalty": decimal(params.frequency_penalty).filter(|&value| value != 0.0),
            "presence_penalty": decimal(params.presence_penalty).filter(|&value| value != 0.0),
            "repetition_penalty": decimal(params.repetition_penalty).filter(|&value| value != 1.0),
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

/// Joins `chat` to the engine's trait, as neither crate knows the other.
struct ForEngine(StopCheck);

impl engine::StopCheck for ForEngine {
    fn stops_after(&mut self, token: TokenId) -> bool {
        self.0.stops_after(token)
    }
}
