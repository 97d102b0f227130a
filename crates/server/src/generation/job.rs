//! The request that every dialect converts to, and its conversion to the engine's.

use std::sync::Arc;

use pavio_chat::{ChatRequest, Constraint, Output, ResponseFormat, StopCheck};
use pavio_engine::{self as engine, SubmitError, TokenId};

use super::choice::{Choice, Echo};
use crate::app::App;
use crate::error::ApiError;
use crate::sampling::Sampling;

pub struct Job {
    pub model: String,
    pub input: Input,
    pub sampling: Sampling,
    /// `None` runs to the end of the context.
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

/// One prompt, ready for the engine, and what will read its choices.
pub struct Prepared {
    pub request: engine::Request,
    pub choices: Vec<Choice>,
}

impl Job {
    /// Blocking: renders, tokenizes and compiles the grammar.
    pub(super) fn prepare(self, app: &App) -> Result<Vec<Prepared>, ApiError> {
        match &self.input {
            Input::Chat(request) => {
                let pavio_chat::Prepared { prompt, mut output } = app.chat.prepare(request)?;
                output.fit_reasoning(self.max_tokens_after(app, &prompt));
                Ok(vec![self.for_engine(app, prompt, &output, None)])
            }
            Input::Raw { prompts, stop, format, echo } => {
                let output = app.chat.plain_output(stop, format)?;
                prompts.iter().map(|prompt| self.prepare_raw(app, prompt, &output, *echo)).collect()
            }
        }
    }

    fn prepare_raw(
        &self,
        app: &App,
        prompt: &Prompt,
        output: &Output,
        echo: bool,
    ) -> Result<Prepared, ApiError> {
        let tokens = match prompt {
            Prompt::Text(text) => app.chat.encode(text, true)?,
            Prompt::Tokens(tokens) => tokens.clone(),
        };
        // The engine checks this too, but only once the list's other prompts have been tokenized and queued.
        let max_context = app.engine.max_context();
        if tokens.len() > max_context {
            let error = SubmitError::PromptTooLong { prompt_tokens: tokens.len(), max_context };
            return Err(ApiError::from_engine(error, "prompt"));
        }
        // The offsets that come with log-probabilities count from the start of the prompt, echoed or not.
        let echo = if echo || self.logprobs.is_some() {
            let text = match prompt {
                Prompt::Text(text) => text.clone(),
                Prompt::Tokens(tokens) => {
                    app.chat.decode(tokens).map_err(|error| ApiError::from(error).with_param("prompt"))?
                }
            };
            let scored = if echo && self.logprobs.is_some() { tokens.clone() } else { Vec::new() };
            Some(Arc::new(Echo { text, tokens: scored }))
        } else {
            None
        };
        Ok(self.for_engine(app, tokens, output, echo))
    }

    fn max_tokens_after(&self, app: &App, prompt: &[TokenId]) -> usize {
        // At least 1, so that the engine refuses a prompt that fills the context and does not just read it.
        let room = app.engine.max_context().saturating_sub(prompt.len()).max(1);
        self.max_tokens.map_or(room, |limit| limit.min(room))
    }

    fn for_engine(
        &self,
        app: &App,
        prompt: Vec<TokenId>,
        output: &Output,
        echo: Option<Arc<Echo>>,
    ) -> Prepared {
        let engine_choice = |_| engine::Choice {
            constraint: output.constraint().map(|constraint| Box::new(ForEngine(constraint)) as _),
            stop_check: output.stop_check().map(|check| Box::new(ForEngine(check)) as _),
        };
        let request = engine::Request {
            max_tokens: self.max_tokens_after(app, &prompt),
            prompt,
            choices: (0..self.sampling.n).map(engine_choice).collect(),
            sampling: self.sampling.params(),
            stop_tokens: if self.sampling.ignore_eos { Vec::new() } else { app.chat.stop_tokens().to_vec() },
            logprobs: self.logprobs,
            prompt_logprobs: echo.as_ref().is_some_and(|echo| !echo.tokens.is_empty()),
            ..engine::Request::default()
        };
        let choices = (0..self.sampling.n).map(|_| Choice::new(output.parser(), echo.clone())).collect();
        Prepared { request, choices }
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
}

impl engine::StopCheck for ForEngine<StopCheck> {
    fn stops_after(&mut self, token: TokenId) -> bool {
        self.0.stops_after(token)
    }
}
