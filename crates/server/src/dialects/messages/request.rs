//! Converts a Messages request to a job.

use pavio_chat::{Conversation, ReasoningEffort, ResponseFormat, Role};
use pavio_runtime::{Input, Job, Sampling};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::content::History;
use super::tools::{self, Choice};
use crate::body::Body;
use crate::dialects::sampling;
use crate::error::ApiError;
use crate::governance::Order;

const REFUSED: &[(&str, &str)] = &[
    ("mcp_servers", "this server calls no tools itself; connect to them from the client"),
    ("container", "this server runs no code"),
    ("response_format", "this route calls it `output_config.format`"),
    ("stop", "this route calls it `stop_sequences`"),
];

#[derive(Deserialize)]
struct MessagesRequest {
    model: String,
    max_tokens: Option<usize>,
    tool_choice: Option<Choice>,
    thinking: Option<Thinking>,
    #[serde(default)]
    output_config: OutputConfig,
    /// What `output_config.format` was called while it was a beta.
    output_format: Option<Format>,
    #[serde(default)]
    stop_sequences: Vec<String>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    #[serde(default)]
    stream: bool,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Enabled { budget_tokens: usize },
    Adaptive,
    BetweenTools,
    Disabled,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    JsonSchema { schema: Value },
}

/// What the reply needs to know of its request.
pub struct Options {
    pub stream: bool,
    /// A client that did not ask for thinking takes the first block for the answer.
    pub shows_thinking: bool,
    pub stop_sequences: Vec<String>,
}

pub fn read(body: &Body) -> Result<(Order, Options), ApiError> {
    body.refuse(REFUSED)?;
    let request: MessagesRequest = body.read()?;
    let History { mut messages, tool_changes } = History::read(body)?;
    messages
        .pop_if(|last| last.role == Role::Assistant && last.content.is_empty() && last.tool_calls.is_empty());
    let (tools, omitted_tools) = tools::offered(body, tool_changes, request.tool_choice.as_ref())?;
    let (tool_choice, parallel_tool_calls) = request.tool_choice.map(Choice::convert).unwrap_or_default();
    let (reasoning_effort, reasoning_budget) = reasoning(request.thinking, request.output_config.effort)?;
    let response_format = match request.output_config.format.or(request.output_format) {
        Some(Format::JsonSchema { schema }) => ResponseFormat::JsonSchema { schema, strict: true },
        None => ResponseFormat::Text,
    };

    let options = Options {
        stream: request.stream,
        shows_thinking: reasoning_effort != ReasoningEffort::None,
        stop_sequences: request.stop_sequences.clone(),
    };
    let conversation = Conversation {
        continues_last: messages.last().is_some_and(|last| last.role == Role::Assistant),
        messages,
        tools,
        tool_choice,
        parallel_tool_calls,
        response_format,
        reasoning_effort: Some(reasoning_effort),
        reasoning_budget,
        template_kwargs: request.chat_template_kwargs,
        stop: request.stop_sequences,
        ..Conversation::default()
    };
    let job = Job {
        model: request.model,
        input: Input::Chat(conversation),
        sampling: Sampling { n: 1, ..sampling::read(body)? },
        max_tokens: request.max_tokens,
        logprobs: None,
    };
    Ok((Order { omitted_tools, ..Order::new(job, body.memory.clone()) }, options))
}

/// The effort, and the budget if the request has its own. Thinking is off unless it is asked for.
fn reasoning(
    thinking: Option<Thinking>,
    effort: Option<String>,
) -> Result<(ReasoningEffort, Option<usize>), ApiError> {
    let effort = effort.map(|effort| effort.parse::<ReasoningEffort>()).transpose()?;
    Ok(match thinking {
        None | Some(Thinking::Disabled) => (ReasoningEffort::None, None),
        Some(Thinking::Adaptive | Thinking::BetweenTools) => {
            (effort.unwrap_or(ReasoningEffort::Medium), None)
        }
        Some(Thinking::Enabled { budget_tokens }) => {
            (effort.unwrap_or(ReasoningEffort::for_budget(budget_tokens)), Some(budget_tokens))
        }
    })
}
