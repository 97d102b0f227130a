//! Converts a Completions request to a job.

use pavio_api::{ResponseFormat, StreamOptions};
use pavio_runtime::{Input, Job, Prompt};
use serde::Deserialize;
use serde_json::Value;

use crate::body::{Body, read_at, within};
use crate::dialects::{conversation, guided, sampling};
use crate::error::ApiError;
use crate::governance::Order;
use crate::limits::{MAX_CHOICES, MAX_TOP_LOGPROBS};

#[derive(Deserialize)]
struct CompletionRequest {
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

/// What the reply needs to know of its request.
pub struct Options {
    pub stream: bool,
    pub include_usage: bool,
    pub echo: bool,
    pub has_logprobs: bool,
}

pub fn read(body: Body) -> Result<(Order, Options), ApiError> {
    let request: CompletionRequest = body.read()?;
    let options = Options {
        stream: request.stream,
        include_usage: request.stream_options.include_usage,
        echo: request.echo,
        has_logprobs: request.logprobs.is_some(),
    };
    Ok((Order::new(job(&body, request)?, body.memory), options))
}

fn job(body: &Body, request: CompletionRequest) -> Result<Job, ApiError> {
    body.refuse(&[("suffix", "this server only continues a prompt at its end")])?;
    conversation::refuse_stray_schema(body)?;
    let sampling = sampling::read(body)?;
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
    let format = guided::format(body, conversation::response_format(request.response_format)?)?;
    Ok(Job {
        model: request.model,
        input: Input::Raw { prompts, stop, format, echo: request.echo },
        sampling,
        max_tokens: request.max_tokens,
        logprobs: request
            .logprobs
            .map(|count| within("logprobs", count, 0..=MAX_TOP_LOGPROBS))
            .transpose()?,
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
