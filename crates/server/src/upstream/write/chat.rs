//! Writes a job for Chat Completions.

use pavio_chat::{ImageSource, Message, ReasoningEffort, ResponseFormat, Role, Tool, ToolChoice};
use pavio_runtime::Job;
use serde_json::{Value, json};

use super::{Hosted, Segment, encoded, segments, without_empty};
use crate::error::ApiError;
use crate::governance::parameters::decimal;

pub fn request(job: &Job, hosted: &Hosted) -> Result<Value, ApiError> {
    let (conversation, sampling) = (super::conversation(job, hosted)?, &job.sampling);
    let with_tools = Some(conversation).filter(|it| !it.tools.is_empty());
    let penalty = |value: f32| decimal(value).filter(|value| *value != 0.0);
    Ok(without_empty(json!({
        "messages": messages(&conversation.messages),
        "tools": Vec::from_iter(super::listed_tools(conversation).map(tool)),
        "tool_choice": with_tools.map(|it| tool_choice(&it.tool_choice)),
        "parallel_tool_calls": with_tools.and_then(|it| it.parallel_tool_calls),
        "response_format": response_format(&conversation.response_format),
        "reasoning_effort": conversation.reasoning_effort.and_then(effort),
        "stop": conversation.stop,
        "max_tokens": job.max_tokens,
        "temperature": sampling.tuning.temperature.and_then(decimal),
        "top_p": sampling.tuning.top_p.and_then(decimal),
        "frequency_penalty": penalty(sampling.frequency_penalty),
        "presence_penalty": penalty(sampling.presence_penalty),
        "seed": sampling.seed.map(u64::cast_signed),
        "n": (sampling.n > 1).then_some(sampling.n),
    })))
}

/// A tool's result can hold no image here, so a user's message after the results shows them.
fn messages(messages: &[Message]) -> Vec<Value> {
    let mut written = Vec::new();
    for run in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        written.extend(run.iter().map(message));
        let images = run.iter().filter(|it| it.role == Role::Tool).flat_map(|it| &it.images);
        let parts = Vec::from_iter(images.map(|image| part(Segment::Image(image))));
        written.extend((!parts.is_empty()).then(|| json!({"role": "user", "content": parts})));
    }
    written
}

pub fn message(message: &Message) -> Value {
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let content = match message.images.is_empty() || message.role == Role::Tool {
        true => json!(message.content),
        false => segments(message).into_iter().map(part).collect(),
    };
    let calls = message.tool_calls.iter().map(|call| {
        json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
    });
    without_empty(json!({
        "role": role,
        "name": message.name,
        "content": content,
        "tool_calls": Vec::from_iter(calls),
        "tool_call_id": message.tool_call_id,
    }))
}

fn part(segment: Segment) -> Value {
    let image = match segment {
        Segment::Text(text) => return json!({"type": "text", "text": text}),
        Segment::Image(image) => image,
    };
    let url = match &image.source {
        ImageSource::Url(url) => url.clone(),
        ImageSource::Bytes(bytes) => {
            let (kind, data) = encoded(bytes);
            format!("data:{kind};base64,{data}")
        }
        ImageSource::File(_) => unreachable!("files have been read"),
    };
    json!({"type": "image_url", "image_url": without_empty(json!({"url": url, "detail": image.is_coarse.then_some("low")}))})
}

pub fn tool(Tool { name, description, parameters, strict, .. }: &Tool) -> Value {
    let function = json!({"name": name, "description": description, "parameters": parameters, "strict": strict.then_some(true)});
    json!({"type": "function", "function": without_empty(function)})
}

pub fn tool_choice(choice: &ToolChoice) -> Value {
    match choice {
        ToolChoice::Auto | ToolChoice::Allowed { required: false, .. } => json!("auto"),
        ToolChoice::None => json!("none"),
        ToolChoice::Required | ToolChoice::Allowed { .. } => json!("required"),
        ToolChoice::Function(name) => json!({"type": "function", "function": {"name": name}}),
    }
}

pub fn response_format(format: &ResponseFormat) -> Value {
    match format {
        ResponseFormat::Text | ResponseFormat::Grammar(_) => Value::Null,
        ResponseFormat::JsonObject => json!({"type": "json_object"}),
        ResponseFormat::JsonSchema { schema, strict } => {
            json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}})
        }
    }
}

fn effort(effort: ReasoningEffort) -> Option<&'static str> {
    match effort {
        ReasoningEffort::None => None,
        ReasoningEffort::Minimal | ReasoningEffort::Low => Some("low"),
        ReasoningEffort::Medium => Some("medium"),
        ReasoningEffort::High | ReasoningEffort::Highest => Some("high"),
    }
}
