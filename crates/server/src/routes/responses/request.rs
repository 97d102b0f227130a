//! Converts a Responses request to a job.

use pavio_api as api;
use pavio_chat::{ChatRequest, Message, ResponseFormat, Role};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::input;
use super::store::{self, ResponseStore};
use super::tools::{self, Origin};
use crate::body::{Body, read_at};
use crate::error::ApiError;
use crate::generation::{Input, Job};
use crate::limits::{MAX_BODY_BYTES, MAX_TOP_LOGPROBS};
use crate::routes::conversation;
use crate::sampling::{Sampling, token_limit, within};

const REFUSED: &[(&str, &str)] = &[
    ("background", "keep the request open, or stream it"),
    ("conversation", "use `previous_response_id`, or send the whole history"),
    ("prompt", "this server stores no prompts; send `instructions` and `input`"),
    ("context_management", "this server does not compact a history"),
    ("moderation", "this server does not moderate"),
    ("response_format", "this route calls it `text.format`"),
    ("max_tokens", "this route calls it `max_output_tokens`"),
    ("messages", "this route calls it `input`"),
];

#[derive(Deserialize)]
struct Request {
    model: String,
    instructions: Option<String>,
    previous_response_id: Option<String>,
    #[serde(default)]
    tools: Vec<Value>,
    tool_choice: Option<api::ToolChoice>,
    parallel_tool_calls: Option<bool>,
    #[serde(default)]
    text: Text,
    #[serde(default)]
    reasoning: Reasoning,
    max_output_tokens: Option<u64>,
    #[serde(default)]
    include: Vec<String>,
    #[serde(default)]
    top_logprobs: usize,
    #[serde(default)]
    metadata: Map<String, Value>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    store: Option<bool>,
    #[serde(default)]
    stream: bool,
}

#[derive(Default, Deserialize)]
struct Text {
    format: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

/// What the reply needs to know of its request.
pub struct Options {
    pub stream: bool,
    /// The items before the reply, as JSON text, if it is to be stored.
    pub input_to_store: Option<String>,
    /// One for each function that the model is offered.
    pub functions: Vec<Origin>,
    /// The fields that a response repeats.
    pub repeated: Value,
}

/// Blocking, as a stored history may be long.
pub fn read(store: &ResponseStore, body: &Body) -> Result<(Job, Options), ApiError> {
    body.refuse(REFUSED)?;
    let request: Request = body.read()?;
    let sampling = Sampling::read(body)?;
    if sampling.n > 1 {
        return Err(ApiError::unsupported(
            "n",
            "a response has one answer; use /v1/chat/completions for more",
        ));
    }
    let top_logprobs = within("top_logprobs", request.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
    let has_logprobs =
        top_logprobs > 0 || request.include.iter().any(|name| name == "message.output_text.logprobs");
    let (messages, items) = history(store, body, &request)?;
    let (tools, functions) = tools::flatten(&request.tools)?;
    let input_to_store = request.store.unwrap_or(true).then_some(items);
    let options =
        Options { stream: request.stream, input_to_store, functions, repeated: repeated(body, &request) };

    let reasoning_effort = request.reasoning.effort.map(|effort| effort.parse()).transpose();
    let chat = ChatRequest {
        messages,
        tools,
        tool_choice: tools::qualify_choice(
            conversation::tool_choice(request.tool_choice)?,
            &options.functions,
        ),
        parallel_tool_calls: request.parallel_tool_calls,
        response_format: request.text.format.as_ref().map(format).transpose()?.unwrap_or_default(),
        reasoning_effort: reasoning_effort
            .map_err(|error| ApiError::from(error).with_param("reasoning.effort"))?,
        template_kwargs: request.chat_template_kwargs,
        ..ChatRequest::default()
    };
    let job = Job {
        model: request.model,
        input: Input::Chat(chat),
        sampling,
        max_tokens: token_limit("max_output_tokens", request.max_output_tokens)?,
        logprobs: has_logprobs.then_some(top_logprobs),
    };
    Ok((job, options))
}

/// The conversation, and its items as JSON text. Instructions are no item: they hold for one response only.
fn history(
    store: &ResponseStore,
    body: &Body,
    request: &Request,
) -> Result<(Vec<Message>, String), ApiError> {
    let mut items = match &request.previous_response_id {
        Some(id) => store.conversation(id)?.ok_or_else(|| {
            ApiError::bad_request("previous_response_not_found", "previous_response_id", store::not_found(id))
        })?,
        None if body.get("input").is_none() => return Err(ApiError::missing("input")),
        None => Vec::new(),
    };
    let new_items = input::items(body.get("input"), store)?;
    let instructions = request.instructions.iter().filter(|text| !text.is_empty());
    let mut messages: Vec<_> = instructions.map(|text| Message::new(Role::System, text)).collect();
    input::append(&mut messages, &items)?;
    input::append(&mut messages, &new_items)?;

    items.extend(new_items);
    let items = Value::Array(items).to_string();
    if items.len() > MAX_BODY_BYTES {
        let message =
            format!("with its earlier turns the input passes {} MiB; start anew", MAX_BODY_BYTES >> 20);
        return Err(ApiError::bad_request("context_length_exceeded", "input", message));
    }
    Ok((messages, items))
}

fn format(format: &Value) -> Result<ResponseFormat, ApiError> {
    match format["type"].as_str() {
        Some("text") => Ok(ResponseFormat::Text),
        Some("json_object") => Ok(ResponseFormat::JsonObject),
        Some("json_schema") => conversation::json_schema("text.format", read_at("text.format", format)?),
        _ => Err(ApiError::invalid("text.format.type", "expected text, json_object or json_schema")),
    }
}

fn repeated(body: &Body, request: &Request) -> Value {
    let or = |field: &str, default: Value| body.get(field).cloned().unwrap_or(default);
    json!({
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "tools": request.tools.iter().cloned().map(tools::repeated).collect::<Vec<_>>(),
        "tool_choice": or("tool_choice", json!("auto")),
        "parallel_tool_calls": request.parallel_tool_calls.unwrap_or(true),
        "text": {"format": request.text.format.clone().unwrap_or_else(|| json!({"type": "text"}))},
        "reasoning": {"effort": request.reasoning.effort, "summary": null},
        "max_output_tokens": request.max_output_tokens,
        "temperature": or("temperature", json!(1.0)),
        "top_p": or("top_p", json!(1.0)),
        "top_logprobs": request.top_logprobs,
        "truncation": "disabled",
        "background": false,
        "store": request.store.unwrap_or(true),
        "metadata": request.metadata,
    })
}

impl Options {
    /// Gives an error of the shared path, which names fields as Chat Completions does, this route's name for its field.
    pub fn rename_param(&self, error: ApiError) -> ApiError {
        let tool = |param: &str| {
            let (index, rest) = param.strip_prefix("tools[")?.split_once(']')?;
            let origin = self.functions.get(index.parse::<usize>().ok()?)?;
            Some(format!("{}{}", origin.param, rest.strip_prefix(".function").unwrap_or(rest)))
        };
        let renamed = match error.param.as_deref() {
            Some(param) if param.starts_with("messages") => Some("input".to_owned()),
            Some(param) if param.starts_with("response_format") => Some("text.format.schema".to_owned()),
            Some(param) => tool(param),
            None => None,
        };
        match renamed {
            Some(param) => error.with_param(param),
            None => error,
        }
    }
}
