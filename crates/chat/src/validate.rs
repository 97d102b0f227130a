//! The limits on a request, checked before any work is spent on it.

use std::collections::HashSet;

use serde_json::Value;

use crate::json::{Scanned, count_values};
use crate::{Conversation, Message, RequestError, ResponseFormat, Role, ToolChoice};

/// About a million tokens.
pub const MAX_PROMPT_BYTES: usize = 4 << 20;
const MAX_MESSAGES: usize = 16_384;
pub const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;
const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;
/// For the tools' schemas together, and for the response format's.
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Keys count too. It holds for the tools' schemas together, for the response format's, for the template's variables,
/// and for the arguments of all earlier calls.
pub const MAX_SCHEMA_VALUES: usize = 1 << 17;
/// Levels of JSON, of which a nested object takes two.
const MAX_SCHEMA_DEPTH: usize = 64;

pub(crate) fn request(request: &Conversation) -> Result<(), RequestError> {
    let messages = &request.messages;
    if messages.is_empty() {
        return Err(RequestError::new("empty_array", "messages", "send at least one message"));
    }
    at_most(messages.len(), MAX_MESSAGES, "messages", "messages")?;
    let descriptions =
        request.tools.iter().flat_map(|tool| tool.description.iter().chain(&tool.text_pattern));
    let descriptions = descriptions.map(String::len);
    prompt_size(messages.iter().map(text_bytes).chain(descriptions).sum(), "messages")?;
    let calls = messages.iter().flat_map(|message| &message.tool_calls);
    let num_values = calls.map(|call| count_arguments(&call.arguments)).sum();
    at_most(num_values, MAX_SCHEMA_VALUES, "messages", "JSON values in the calls' arguments")?;
    let num_values = request.template_kwargs.values().map(|value| 1 + count_values(value)).sum();
    at_most(num_values, MAX_SCHEMA_VALUES, "chat_template_kwargs", "JSON values")?;
    if let Some(name) = ["messages", "tools"].iter().find(|&&name| request.template_kwargs.contains_key(name))
    {
        let message = format!("chat_template_kwargs cannot set `{name}`; use the request's own field");
        return Err(RequestError::invalid("chat_template_kwargs", message));
    }
    response_format(&request.response_format)?;
    continuation(request)?;
    tools(request)
}

fn continuation(request: &Conversation) -> Result<(), RequestError> {
    let is_text_reply = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    let fault = match request.response_format {
        _ if !request.continues_last => return Ok(()),
        _ if !request.messages.last().is_some_and(is_text_reply) => {
            "only an assistant's text can be continued; end with that, with a user's message, or with the calls' results"
        }
        ResponseFormat::Text => return Ok(()),
        _ => "a reply in a format cannot be continued; leave out the format, or the assistant's last message",
    };
    Err(RequestError::invalid("messages", fault))
}

fn text_bytes(message: &Message) -> usize {
    let calls = message.tool_calls.iter().map(|call| call.name.len() + call.arguments.len());
    message.content.len() + calls.sum::<usize>()
}

/// Some clients encode them twice.
fn count_arguments(arguments: &str) -> usize {
    let count = |text: &str| {
        let scanned = Scanned::new(text.as_bytes());
        scanned.num_values + scanned.num_token_ids
    };
    let is_string = arguments.trim_ascii_start().starts_with('"');
    match is_string.then(|| crate::json::parse(arguments)) {
        Some(Ok(Value::String(inner))) => count(&inner),
        _ => count(arguments),
    }
}

fn tools(request: &Conversation) -> Result<(), RequestError> {
    at_most(request.tools.len(), MAX_TOOLS, "tools", "tools")?;
    let mut names = HashSet::new();
    let mut total = SchemaSize::default();
    for (index, tool) in request.tools.iter().enumerate() {
        let param = |field: &str| format!("tools[{index}].function.{field}");
        let is_plain = tool.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&tool.name.len()) {
            let message =
                format!("a function's name takes 1 to {MAX_NAME_BYTES} of a-z, A-Z, 0-9, _, -, . and :");
            return Err(RequestError::invalid(param("name"), message));
        }
        if !names.insert(&tool.name) {
            let message = format!("two functions are named `{}`; give each its own name", tool.name);
            return Err(RequestError::invalid(param("name"), message));
        }
        if let Some(parameters) = &tool.parameters {
            schema(parameters, &mut total, &param("parameters"))?;
        }
    }

    let chosen = match &request.tool_choice {
        ToolChoice::Function(name) => std::slice::from_ref(name),
        ToolChoice::Allowed { names, .. } => names,
        _ => &[],
    };
    at_most(chosen.len(), MAX_TOOLS, "tool_choice", "allowed tools")?;
    if let Some(name) = chosen.iter().find(|name| !names.contains(name)) {
        let message = format!("tool_choice names `{name:.128}`, which is not among the tools");
        return Err(RequestError::invalid("tool_choice", message));
    }
    if request.tool_choice.requires_call()
        && !request.tools.iter().any(|tool| request.tool_choice.allows(tool))
    {
        return Err(RequestError::invalid(
            "tool_choice",
            "tool_choice requires a call, but there is no tool",
        ));
    }
    Ok(())
}

pub(crate) fn response_format(format: &ResponseFormat) -> Result<(), RequestError> {
    match format {
        ResponseFormat::JsonSchema { schema: value, .. } => {
            schema(value, &mut SchemaSize::default(), "response_format")
        }
        _ => Ok(()),
    }
}

#[derive(Default)]
struct SchemaSize {
    num_bytes: usize,
    num_values: usize,
}

fn schema(schema: &Value, total: &mut SchemaSize, param: &str) -> Result<(), RequestError> {
    let refuse = |message: String| Err(RequestError::new("schema_too_large", param, message));
    if is_deeper(schema, MAX_SCHEMA_DEPTH) {
        return refuse(format!(
            "the schema nests more than {MAX_SCHEMA_DEPTH} levels of JSON; flatten it with $ref"
        ));
    }
    total.num_bytes += schema.to_string().len();
    total.num_values += count_values(schema);
    if total.num_bytes > MAX_SCHEMA_BYTES || total.num_values > MAX_SCHEMA_VALUES {
        return refuse(format!(
            "the schemas pass the limit of {MAX_SCHEMA_BYTES} bytes or {MAX_SCHEMA_VALUES} JSON values; shorten them"
        ));
    }
    Ok(())
}

fn is_deeper(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(|item| is_deeper(item, levels - 1)),
        Value::Object(map) => levels == 0 || map.values().any(|item| is_deeper(item, levels - 1)),
        _ => false,
    }
}

pub(crate) fn prompt_size(num_bytes: usize, param: &str) -> Result<(), RequestError> {
    if num_bytes <= MAX_PROMPT_BYTES {
        return Ok(());
    }
    let message =
        format!("the prompt has {num_bytes} bytes, but the limit is {MAX_PROMPT_BYTES}; shorten it");
    Err(RequestError::new("context_length_exceeded", param, message))
}

/// The stop strings that can match: an empty one is left out.
pub(crate) fn stop_strings(stop: &[String]) -> Result<Vec<String>, RequestError> {
    at_most(stop.len(), MAX_STOP_STRINGS, "stop", "stop strings")?;
    if stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        let message = format!("a stop string may have {MAX_STOP_BYTES} bytes at most");
        return Err(RequestError::new("string_above_max_length", "stop", message));
    }
    Ok(stop.iter().filter(|text| !text.is_empty()).cloned().collect())
}

fn at_most(count: usize, limit: usize, param: &str, what: &str) -> Result<(), RequestError> {
    if count <= limit {
        return Ok(());
    }
    Err(RequestError::new(
        "array_above_max_length",
        param,
        format!("{count} {what} pass the limit of {limit}"),
    ))
}
