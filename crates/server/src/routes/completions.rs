//! `POST /v1/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use pavio_api::{FinishReason, ResponseFormat, StreamOptions, Usage};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::conversation;
use crate::app::App;
use crate::body::{Body, read_at};
use crate::error::ApiError;
use crate::generation::{self, Answer, EchoedPrompt, Event, Identity, Input, Job, Prompt, ScoredToken};
use crate::governance::Call;
use crate::limits::{MAX_CHOICES, MAX_TOP_LOGPROBS};
use crate::sampling::{Sampling, within};
use crate::sse::{self, Frame, Framing};

#[derive(Deserialize)]
pub struct Request {
    model: String,
    max_tokens: Option<usize>,
    logprobs: Option<usize>,
    best_of: Option<usize>,
    response_format: Option<ResponseFormat>,
    #[serde(default)]
    echo: bool,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    stream_options: StreamOptions,
}

pub async fn create(State(app): State<Arc<App>>, call: Call, body: Body) -> Result<Response, ApiError> {
    let read = move |_: &_| {
        let request: Request = body.read()?;
        Ok((job(body, &request)?, request))
    };
    let (job, Request { echo, logprobs, stream, stream_options, .. }) =
        app.text_workers.run_for(call.scope(), read).await?;
    let generation = generation::start(&app, &call, job).await?;
    let mut writer = Writer {
        identity: generation.identity.clone(),
        echo,
        has_logprobs: logprobs.is_some(),
        include_usage: stream_options.include_usage,
        text_offsets: [0; MAX_CHOICES],
    };
    if stream {
        return Ok(sse::respond(generation, writer));
    }
    let write = move |answers: Vec<Answer>, usage| {
        // Each becomes text before the next is made, since text is several times smaller.
        let choice = |(index, answer)| to_raw_value(&writer.choice(index, answer)).expect("it is plain data");
        let choices: Vec<Box<RawValue>> = answers.into_iter().enumerate().map(choice).collect();
        writer.completion(choices, Some(usage))
    };
    generation.reply(&app, write).await
}

pub fn job(body: Body, request: &Request) -> Result<Job, ApiError> {
    body.refuse(&[("suffix", "this server only continues a prompt at its end")])?;
    conversation::refuse_stray_schema(&body)?;
    let sampling = Sampling::read(&body)?;
    if request.best_of.is_some_and(|best_of| best_of > sampling.n) {
        return Err(ApiError::unsupported(
            "best_of",
            "ask for `n` choices with `logprobs`, and pick among them",
        ));
    }
    let prompts = prompts(body.get("prompt").ok_or_else(|| ApiError::missing("prompt"))?, sampling.n)?;
    let stop = match body.get("stop") {
        None => Vec::new(),
        Some(Value::String(text)) => vec![text.clone()],
        Some(list) => read_at("stop", list)?,
    };
    let format = conversation::response_format(request.response_format.clone())?;
    Ok(Job {
        model: request.model.clone(),
        input: Input::Raw { prompts, stop, format, echo: request.echo },
        sampling,
        max_tokens: request.max_tokens,
        logprobs: request
            .logprobs
            .map(|count| within("logprobs", count, 0..=MAX_TOP_LOGPROBS))
            .transpose()?,
        _memory: body.memory,
        num_kept_bytes: 0,
    })
}

/// Reads a text, a list of token ids, or a list of either.
fn prompts(value: &Value, n: usize) -> Result<Vec<Prompt>, ApiError> {
    let one = |param: &str, value: &Value| match value {
        Value::String(text) => Ok(Prompt::Text(text.clone())),
        Value::Array(_) => read_at(param, value).map(Prompt::Tokens),
        _ => Err(ApiError::invalid(param, "expected a string or a list of token ids")),
    };
    match value.as_array() {
        Some(list) if list.first().is_some_and(|first| !first.is_number()) => {
            if list.len() * n > MAX_CHOICES {
                let reason =
                    format!("{} prompts with n = {n} pass the limit of {MAX_CHOICES} choices", list.len());
                return Err(ApiError::invalid("prompt", reason));
            }
            list.iter().enumerate().map(|(index, value)| one(&format!("prompt[{index}]"), value)).collect()
        }
        _ => Ok(vec![one("prompt", value)?]),
    }
}

/// A whole reply and a chunk have the same shape.
#[derive(Serialize)]
#[serde(tag = "object", rename = "text_completion")]
struct Completion<C> {
    id: String,
    created: u64,
    model: String,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<FinishReason>,
}

/// One entry a token in each list. A prompt's first token has nothing before it, and so no probability.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// In characters, from the start of the prompt.
    text_offset: Vec<usize>,
}

impl Logprobs {
    fn push(&mut self, scored: &ScoredToken, offset: usize) {
        let name = scored.token.name().into_owned();
        let alternatives =
            scored.top.iter().map(|(token, logprob)| (token.name().into_owned(), (*logprob).into()));
        let mut top: Map<_, _> = alternatives.collect();
        top.insert(name.clone(), scored.logprob.into());
        self.tokens.push(name);
        // Widened as the map's values are, so that a client can compare the two for equality.
        self.token_logprobs.push(Some(scored.logprob.into()));
        self.top_logprobs.push(Some(top));
        self.text_offset.push(offset);
    }

    fn push_prompt(&mut self, prompt: &EchoedPrompt) {
        let Some(first) = &prompt.first_token else { return };
        let (mut rest, mut offset) = (prompt.text.as_bytes(), 0);
        // A tokenizer may add a start token or a leading space that the text does not have.
        let mut advance = |token: &[u8]| {
            let start = offset;
            if let Some(spelled) = [token, token.trim_ascii_start()].into_iter().find(|t| rest.starts_with(t))
            {
                rest = &rest[spelled.len()..];
                offset += num_chars(spelled);
            }
            start
        };
        self.text_offset.push(advance(&first.0));
        self.tokens.push(first.name().into_owned());
        self.token_logprobs.push(None);
        self.top_logprobs.push(None);
        for scored in &prompt.tokens {
            let offset = advance(&scored.token.0);
            self.push(scored, offset);
        }
    }
}

/// How many characters start in these bytes of UTF-8.
fn num_chars(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| **byte & 0xc0 != 0x80).count()
}

struct Writer {
    identity: Identity,
    echo: bool,
    has_logprobs: bool,
    include_usage: bool,
    /// Where each choice's next token starts.
    text_offsets: [usize; MAX_CHOICES],
}

impl Writer {
    /// Writes a whole answer, or the next part of one.
    fn choice(&mut self, index: usize, answer: Answer) -> Choice {
        let offset = &mut self.text_offsets[index];
        let (mut text, mut logprobs) = (answer.text, Logprobs::default());
        if let Some(prompt) = answer.prompt {
            *offset = prompt.text.chars().count();
            if self.echo {
                text.insert_str(0, &prompt.text);
                logprobs.push_prompt(&prompt);
            }
        }
        for scored in answer.tokens {
            let start = *offset;
            *offset += num_chars(&scored.token.0);
            logprobs.push(&scored, start);
        }
        Choice {
            index,
            text,
            logprobs: self.has_logprobs.then_some(logprobs),
            finish_reason: answer.finish_reason,
        }
    }

    fn completion<C>(&self, choices: Vec<C>, usage: Option<Usage>) -> Completion<C> {
        let Identity { id, created, model } = self.identity.clone();
        Completion { id, created, model, choices, usage }
    }
}

impl Framing for Writer {
    fn write(&mut self, event: Event) -> Vec<Frame> {
        let mut part = Answer::default();
        part.add(event.piece);
        let choice = self.choice(event.choice, part);
        let has_tokens = choice.logprobs.as_ref().is_some_and(|logprobs| !logprobs.tokens.is_empty());
        if choice.text.is_empty() && !has_tokens && choice.finish_reason.is_none() {
            return Vec::new();
        }
        vec![sse::json(&self.completion(vec![choice], None))]
    }

    fn close(self, outcome: Result<Usage, ApiError>) -> Vec<Frame> {
        sse::done(
            outcome
                .map(|usage| self.include_usage.then(|| self.completion::<Choice>(Vec::new(), Some(usage)))),
        )
    }
}
