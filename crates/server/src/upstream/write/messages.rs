//! Writes a job for Anthropic's Messages API. It asks for no thinking: a later turn would have to bring back signatures,
//! for which the other dialects have no place.

use pavio_chat::{Conversation, ImageSource, Message, ResponseFormat, Role, Tool, ToolChoice, json};
use pavio_runtime::Job;
use serde_json::{Value, json};

use super::{Hosted, Segment, encoded, segments, unsupported, without_empty};
use crate::error::ApiError;
use crate::governance::parameters::decimal;

/// This API has no mode for JSON without a schema.
const ONLY_JSON: &str = "Reply with one JSON object, with no other text and no code fence.";

pub fn request(job: &Job, hosted: &Hosted) -> Result<Value, ApiError> {
    let (conversation, tuning) = (super::conversation(job, hosted)?, job.sampling.tuning);
    if job.sampling.n > 1 {
        return Err(unsupported("n", hosted));
    }
    let (system, turns): (Vec<_>, Vec<_>) =
        conversation.messages.iter().partition(|it| it.role == Role::System);
    let mut system = Vec::from_iter(system.into_iter().flat_map(blocks));
    let output_config = match &conversation.response_format {
        ResponseFormat::JsonSchema { schema, .. } => {
            json!({"format": {"type": "json_schema", "schema": schema}})
        }
        ResponseFormat::JsonObject => {
            system.push(block(Segment::Text(ONLY_JSON)));
            Value::Null
        }
        _ => Value::Null,
    };
    Ok(without_empty(json!({
        "system": system,
        "messages": messages(&turns),
        "tools": tools(conversation),
        "tool_choice": (!conversation.tools.is_empty()).then(|| tool_choice(conversation)),
        "output_config": output_config,
        "stop_sequences": conversation.stop,
        "max_tokens": job.max_tokens,
        // Its temperature ends at 1, and it takes only one of these two.
        "temperature": tuning.temperature.and_then(|value| decimal(value.min(1.0))),
        "top_p": tuning.top_p.filter(|_| tuning.temperature.is_none()).and_then(decimal),
        "top_k": tuning.top_k.filter(|count| *count > 0),
    })))
}

/// Results are a user's, and neighbours of one role are one turn.
fn messages(messages: &[&Message]) -> Vec<Value> {
    let is_assistant = |message: &Message| message.role == Role::Assistant;
    let turn = |run: &[&Message]| {
        let content = Vec::from_iter(run.iter().flat_map(|message| content(message)));
        let role = if is_assistant(run[0]) { "assistant" } else { "user" };
        (!content.is_empty()).then(|| json!({"role": role, "content": content}))
    };
    messages.chunk_by(|a, b| is_assistant(a) == is_assistant(b)).filter_map(turn).collect()
}

fn content(message: &Message) -> Vec<Value> {
    if message.role == Role::Tool {
        let id = call_id(message.tool_call_id.as_deref().unwrap_or_default());
        return vec![without_empty(
            json!({"type": "tool_result", "tool_use_id": id, "content": blocks(message)}),
        )];
    }
    let calls = message.tool_calls.iter().map(|call| {
        let input = json::parse(&call.arguments).ok().filter(Value::is_object).unwrap_or(json!({}));
        json!({"type": "tool_use", "id": call_id(&call.id), "name": call.name, "input": input})
    });
    blocks(message).into_iter().chain(calls).collect()
}

/// It takes only letters, digits, - and _.
fn call_id(id: &str) -> String {
    id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

fn blocks(message: &Message) -> Vec<Value> {
    segments(message).into_iter().map(block).collect()
}

fn block(segment: Segment) -> Value {
    let source = match segment {
        Segment::Text(text) => return json!({"type": "text", "text": text}),
        Segment::Image(image) => &image.source,
    };
    let source = match source {
        ImageSource::Url(url) => json!({"type": "url", "url": url}),
        ImageSource::Bytes(bytes) => {
            let (kind, data) = encoded(bytes);
            json!({"type": "base64", "media_type": kind, "data": data})
        }
        ImageSource::File(_) => unreachable!("files have been read"),
    };
    json!({"type": "image", "source": source})
}

fn tools(conversation: &Conversation) -> Vec<Value> {
    let tool = |Tool { name, description, parameters, .. }: &Tool| {
        let mut schema = parameters.clone().filter(Value::is_object).unwrap_or(json!({}));
        schema["type"] = "object".into();
        without_empty(json!({"name": name, "description": description, "input_schema": schema}))
    };
    super::listed_tools(conversation).map(tool).collect()
}

fn tool_choice(conversation: &Conversation) -> Value {
    let mut choice = match &conversation.tool_choice {
        ToolChoice::None => return json!({"type": "none"}),
        ToolChoice::Auto | ToolChoice::Allowed { required: false, .. } => json!({"type": "auto"}),
        ToolChoice::Required | ToolChoice::Allowed { .. } => json!({"type": "any"}),
        ToolChoice::Function(name) => json!({"type": "tool", "name": name}),
    };
    if conversation.parallel_tool_calls == Some(false) {
        choice["disable_parallel_tool_use"] = true.into();
    }
    choice
}
