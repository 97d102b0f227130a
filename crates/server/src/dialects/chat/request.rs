//! Converts a Chat Completions request to a job.

use pavio_api::ChatRequest;
use pavio_chat::Conversation;
use pavio_runtime::{Input, Job};
use serde_json::Value;

use super::functions;
use crate::body::{Body, within};
use crate::dialects::conversation::{self, FUNCTIONS_ONLY, TEXT_ONLY};
use crate::dialects::guided;
use crate::dialects::sampling::{self, token_limit};
use crate::error::ApiError;
use crate::governance::Order;
use crate::limits::MAX_TOP_LOGPROBS;

const REFUSED: &[(&str, &str)] = &[
    ("audio", TEXT_ONLY),
    ("web_search_options", FUNCTIONS_ONLY),
    ("moderation", "this server does not moderate"),
];

/// What the reply needs to know of its request.
pub struct Options {
    pub stream: bool,
    pub include_usage: bool,
    pub has_logprobs: bool,
    /// Whether a call goes in `function_call`.
    pub has_functions: bool,
}

pub fn read(mut body: Body) -> Result<(Order, Options), ApiError> {
    let has_functions = functions::rewrite(&mut body)?;
    let request: ChatRequest = body.read()?;
    let options = Options {
        stream: request.stream.unwrap_or(false),
        include_usage: request.stream_options.as_ref().is_some_and(|options| options.include_usage),
        has_logprobs: request.logprobs.unwrap_or(false),
        has_functions,
    };
    Ok((Order::new(job(&body, request)?, body.memory), options))
}

fn job(body: &Body, request: ChatRequest) -> Result<Job, ApiError> {
    body.refuse(REFUSED)?;
    conversation::refuse_stray_schema(body)?;
    if body.get("modalities").and_then(Value::as_array).is_some_and(|kinds| kinds.iter().any(|k| k != "text"))
    {
        return Err(ApiError::unsupported("modalities", TEXT_ONLY));
    }
    let top_logprobs = within("top_logprobs", request.top_logprobs.unwrap_or(0), 0..=MAX_TOP_LOGPROBS)?;
    let logprobs = request.logprobs.unwrap_or(false);
    if top_logprobs > 0 && !logprobs {
        return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
    }
    Ok(Job {
        model: request.model.clone(),
        sampling: sampling::read(body)?,
        max_tokens: token_limit("max_completion_tokens", request.max_completion_tokens)?
            .or(token_limit("max_tokens", request.max_tokens)?),
        logprobs: logprobs.then_some(top_logprobs),
        input: Input::Chat(chat(body, request)?),
    })
}

fn chat(body: &Body, request: ChatRequest) -> Result<Conversation, ApiError> {
    let conversation = conversation::convert(request)?;
    Ok(Conversation { response_format: guided::format(body, conversation.response_format)?, ..conversation })
}
