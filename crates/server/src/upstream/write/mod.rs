//! Writes a job as a request for a hosted API. What that API lacks is refused, if leaving it out would change what a reply
//! may be.

pub mod chat;
pub(super) mod messages;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use pavio_chat::{Conversation, Image, Message, ResponseFormat, Tool, ToolChoice};
use pavio_runtime::{Input, Job};
use serde_json::Value;

use super::Hosted;
use crate::error::ApiError;

pub fn unsupported(param: &str, hosted: &Hosted) -> ApiError {
    ApiError::unsupported(
        param,
        format!("the upstream `{}` speaks another API, which lacks this", hosted.upstream.name),
    )
}

/// The job's conversation, if the job has nothing that no hosted API takes in another dialect.
fn conversation<'a>(job: &'a Job, hosted: &Hosted) -> Result<&'a Conversation, ApiError> {
    let param = match &job.input {
        Input::Raw { .. } => "prompt",
        _ if job.logprobs.is_some() => "logprobs",
        _ if !job.sampling.logit_bias.is_empty() => "logit_bias",
        _ if !job.sampling.stop_tokens.is_empty() => "stop_token_ids",
        Input::Chat(Conversation { response_format: ResponseFormat::Grammar(_), .. }) => "structured_outputs",
        Input::Chat(conversation) => return Ok(conversation),
    };
    Err(unsupported(param, hosted))
}

/// Few servers know a choice among some tools, so the others are left out.
fn listed_tools(conversation: &Conversation) -> impl Iterator<Item = &Tool> {
    conversation.tools.iter().filter(|tool| match &conversation.tool_choice {
        ToolChoice::Allowed { names, .. } => names.contains(&tool.name),
        _ => true,
    })
}

enum Segment<'a> {
    Text(&'a str),
    Image(&'a Image),
}

/// A message's texts and images in their order, without the empty texts.
fn segments(message: &Message) -> Vec<Segment<'_>> {
    let (mut segments, mut start) = (Vec::new(), 0);
    for image in &message.images {
        segments.extend([Segment::Text(&message.content[start..image.offset]), Segment::Image(image)]);
        start = image.offset;
    }
    segments.push(Segment::Text(&message.content[start..]));
    segments.retain(|segment| !matches!(segment, Segment::Text(text) if text.trim().is_empty()));
    segments
}

/// An image's media type, and its bytes in base64.
fn encoded(bytes: &[u8]) -> (&'static str, String) {
    let kind = image::guess_format(bytes).map_or("application/octet-stream", |format| format.to_mime_type());
    (kind, STANDARD.encode(bytes))
}

/// Leaves out the fields that are null or an empty list, which some servers refuse.
pub fn without_empty(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()));
    }
    object
}
