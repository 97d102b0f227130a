//! Converts a Responses request to a job.

use pavio_chat::json::{self, count_values};
use pavio_chat::{Conversation, Message, ResponseFormat, Role};
use pavio_runtime::{Input, Job, SamplingParams};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::store::{self, ResponseStore, Turn};
use super::tools::{self, Origin, Toolbox};
use super::{conversations, input};
use crate::body::{Body, list_at, read_at, within};
use crate::dialects::sampling::{self, token_limit};
use crate::dialects::{conversation, guided};
use crate::error::ApiError;
use crate::governance::Order;
use crate::governance::parameters::decimal;
use crate::limits::MAX_TOP_LOGPROBS;

/// About what a response takes, in all its copies, for a JSON value and for a byte that it repeats of its request.
const BYTES_PER_VALUE: usize = 600;
const BYTES_PER_BYTE: usize = 4;

const REFUSED: &[(&str, &str)] = &[
    ("background", "keep the request open, or stream it"),
    ("prompt", "this server stores no prompts; send `instructions` and `input`"),
    ("context_management", "this server does not compact a history"),
    ("moderation", "this server does not moderate"),
    ("response_format", "this route calls it `text.format`"),
    ("max_tokens", "this route calls it `max_output_tokens`"),
    ("messages", "this route calls it `input`"),
];

#[derive(Deserialize)]
struct ResponseRequest {
    model: String,
    instructions: Option<String>,
    previous_response_id: Option<String>,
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
    /// What it adds to a conversation, if it is stored.
    pub turn: Option<Turn>,
    /// One for each function that the model is offered.
    pub functions: Vec<Origin>,
    /// The fields that a response repeats.
    pub repeated: Value,
}

/// Blocking, as a stored history may be long.
pub fn read(store: &ResponseStore, body: &Body) -> Result<(Order, Options), ApiError> {
    body.refuse(REFUSED)?;
    let request: ResponseRequest = body.read()?;
    let sampling = sampling::read(body)?;
    if sampling.n > 1 {
        return Err(ApiError::unsupported(
            "n",
            "a response has one answer; use /v1/chat/completions for more",
        ));
    }
    let top_logprobs = within("top_logprobs", request.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
    let has_logprobs =
        top_logprobs > 0 || request.include.iter().any(|name| name == "message.output_text.logprobs");
    let History { messages, items, text, turn } = history(store, body, &request)?;
    let offered = body.get("tools").map_or(Ok(&[][..]), |tools| list_at("tools", Some(tools)))?;
    let toolbox = Toolbox::read(offered, &items)?;
    let tool_choice = toolbox.choice(body.get("tool_choice"))?;
    let Toolbox { tools, origins: functions, omitted: omitted_tools, .. } = toolbox;
    let repeated = repeated(body, &request, offered)?;
    // The items are kept as text to store, and as messages.
    let num_kept_bytes = (2 + usize::from(turn.is_some())) * text.len()
        + BYTES_PER_VALUE * count_values(&repeated)
        + BYTES_PER_BYTE * repeated.to_string().len();
    let input_to_store = request.store.unwrap_or(true).then_some(text);
    let options = Options { stream: request.stream, input_to_store, turn, functions, repeated };

    let reasoning_effort = request.reasoning.effort.map(|effort| effort.parse()).transpose();
    let own_format = request.text.format.as_ref().map(format).transpose()?.unwrap_or_default();
    let chat = Conversation {
        messages,
        tools,
        tool_choice,
        parallel_tool_calls: request.parallel_tool_calls,
        response_format: guided::format(body, own_format)?,
        reasoning_effort: reasoning_effort
            .map_err(|error| ApiError::from(error).with_param("reasoning.effort"))?,
        template_kwargs: request.chat_template_kwargs,
        ..Conversation::default()
    };
    let job = Job {
        model: request.model,
        input: Input::Chat(chat),
        sampling,
        max_tokens: token_limit("max_output_tokens", request.max_output_tokens)?,
        logprobs: has_logprobs.then_some(top_logprobs),
    };
    Ok((Order { num_kept_bytes, omitted_tools, ..Order::new(job, body.memory.clone()) }, options))
}

struct History {
    messages: Vec<Message>,
    /// Instructions are no item: they hold for one response only.
    items: Vec<Value>,
    /// The items as JSON.
    text: String,
    turn: Option<Turn>,
}

/// Those of the stored response or the conversation that a request goes on from.
pub fn earlier_items(store: &ResponseStore, body: &Body) -> Result<Vec<Value>, ApiError> {
    let previous_id = body.get("previous_response_id").map(|id| read_at::<&str>("previous_response_id", id));
    match (previous_id.transpose()?, &store.conversation) {
        (Some(_), Some(_)) => {
            Err(ApiError::invalid("conversation", "give it or `previous_response_id`, not both"))
        }
        (Some(id), None) => store.items_through(id)?.ok_or_else(|| {
            ApiError::bad_request("previous_response_not_found", "previous_response_id", store::not_found(id))
        }),
        (None, Some((conversation, _))) => store::input_items(conversation),
        (None, None) if body.get("input").is_none() => Err(ApiError::missing("input")),
        (None, None) => Ok(Vec::new()),
    }
}

/// The request's own items, and what they add to its conversation if it has one.
pub fn new_items(
    store: &ResponseStore,
    body: &Body,
    earlier: &[Value],
) -> Result<(Vec<Value>, Option<Turn>), ApiError> {
    let mut new_items = input::items(body.get("input"), store)?;
    let turn = store.conversation.as_ref().map(|(conversation, secret)| {
        conversations::give_ids(earlier, &mut new_items);
        Turn {
            conversation: conversation.id.clone(),
            secret: secret.clone(),
            input: new_items.iter().map(json::to_string).collect(),
        }
    });
    Ok((new_items, turn))
}

fn history(store: &ResponseStore, body: &Body, request: &ResponseRequest) -> Result<History, ApiError> {
    let mut items = earlier_items(store, body)?;
    let (new_items, turn) = new_items(store, body, &items)?;
    let instructions = request.instructions.iter().filter(|text| !text.is_empty());
    let mut messages: Vec<_> = instructions.map(|text| Message::new(Role::System, text)).collect();
    input::append(&mut messages, &items)?;
    input::append(&mut messages, &new_items)?;

    items.extend(new_items);
    Ok(History { messages, text: input::text_within_limits(items.iter())?, items, turn })
}

fn format(format: &Value) -> Result<ResponseFormat, ApiError> {
    match format["type"].as_str() {
        Some("text") => Ok(ResponseFormat::Text),
        Some("json_object") => Ok(ResponseFormat::JsonObject),
        Some("json_schema") => conversation::json_schema("text.format", read_at("text.format", format)?),
        _ => Err(ApiError::invalid("text.format.type", "expected text, json_object or json_schema")),
    }
}

fn repeated(body: &Body, request: &ResponseRequest, tools: &[Value]) -> Result<Value, ApiError> {
    Ok(json!({
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "conversation": store::conversation_id(body)?.map(|id| json!({"id": id})),
        "tools": tools.iter().cloned().map(tools::repeated).collect::<Vec<_>>(),
        "tool_choice": body.get("tool_choice").unwrap_or(&json!("auto")),
        "parallel_tool_calls": request.parallel_tool_calls.unwrap_or(true),
        "text": {"format": request.text.format.clone().unwrap_or_else(|| json!({"type": "text"}))},
        "reasoning": {"effort": request.reasoning.effort, "summary": null},
        "max_output_tokens": request.max_output_tokens,
        "temperature": body.get("temperature"),
        "top_p": body.get("top_p"),
        "top_logprobs": request.top_logprobs,
        "truncation": "disabled",
        "background": false,
        "store": request.store.unwrap_or(true),
        "metadata": body.metadata()?,
    }))
}

impl Options {
    /// Adds the values that stood in for those which the request left out.
    pub fn repeat_sampling(&mut self, sampling: &SamplingParams) {
        let used = [("temperature", sampling.temperature), ("top_p", sampling.top_p)];
        for (field, value) in used {
            if self.repeated[field].is_null() {
                self.repeated[field] = json!(decimal(value));
            }
        }
    }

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
