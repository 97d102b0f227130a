//! The reply to a chat request, whole or in chunks.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Message, ToolCallDelta, lenient};

/// A whole reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, tag = "object", rename = "chat.completion")]
#[non_exhaustive]
pub struct ChatCompletion {
    /// The reply's id.
    #[serde(deserialize_with = "lenient::text")]
    pub id: String,
    /// Seconds since 1970.
    #[serde(deserialize_with = "lenient::seconds")]
    pub created: u64,
    /// The model that answered. Some servers give another name than the one asked for.
    #[serde(deserialize_with = "lenient::or_default")]
    pub model: String,
    /// One for each answer asked for.
    #[serde(deserialize_with = "lenient::or_default")]
    pub choices: Vec<Choice>,
    /// The tokens counted, if the server says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// One answer of a whole reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Choice {
    /// Counts from 0.
    #[serde(deserialize_with = "lenient::or_default")]
    pub index: usize,
    /// What the model said.
    #[serde(deserialize_with = "reply_message")]
    pub message: Message,
    /// Set if asked for.
    pub logprobs: Option<Logprobs>,
    /// Why it ended.
    #[serde(deserialize_with = "finish_reason")]
    pub finish_reason: Option<FinishReason>,
}

/// A reply is the assistant's, whichever role the server gives it.
fn reply_message<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Message, D::Error> {
    let mut fields: Map<String, Value> = lenient::or_default(input)?;
    fields.insert("role".to_owned(), "assistant".into());
    serde_json::from_value(fields.into()).map_err(serde::de::Error::custom)
}

/// Some servers write the empty string while an answer goes on.
fn finish_reason<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<FinishReason>, D::Error> {
    Ok(Option::deserialize(input)?.filter(|reason| *reason != FinishReason::Other(String::new())))
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it, or a stop string did. Some servers also say this after calls.
    Stop,
    /// It reached the token limit or the end of the context, so its last call may be cut off.
    Length,
    /// The model waits for the results of its calls.
    ToolCalls,
    /// The provider withheld it.
    ContentFilter,
    /// A server's own reason.
    #[serde(untagged)]
    Other(String),
}

/// One event of a streamed reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, tag = "object", rename = "chat.completion.chunk")]
#[non_exhaustive]
pub struct ChatChunk {
    /// The reply's id, the same in every chunk.
    #[serde(deserialize_with = "lenient::text")]
    pub id: String,
    /// Seconds since 1970.
    #[serde(deserialize_with = "lenient::seconds")]
    pub created: u64,
    /// The model that answers.
    #[serde(deserialize_with = "lenient::or_default")]
    pub model: String,
    /// Empty in the chunk that gives the usage.
    #[serde(deserialize_with = "lenient::or_default")]
    pub choices: Vec<ChunkChoice>,
    /// Set in the last chunk, if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// A piece of one answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ChunkChoice {
    /// Which answer it belongs to.
    #[serde(deserialize_with = "lenient::or_default")]
    pub index: usize,
    /// What it adds.
    #[serde(deserialize_with = "lenient::or_default")]
    pub delta: Delta,
    /// Set if asked for.
    pub logprobs: Option<Logprobs>,
    /// Set in the answer's last piece.
    #[serde(deserialize_with = "finish_reason")]
    pub finish_reason: Option<FinishReason>,
}

/// What a chunk adds to a message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Delta {
    /// `assistant`, in an answer's first piece.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// More of the answer.
    #[serde(deserialize_with = "delta_content", skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    /// More of the reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    /// Pieces of calls.
    #[serde(deserialize_with = "lenient::or_default", skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCallDelta>,
    /// Every other field, such as `refusal`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// Some servers stream lists of parts.
fn delta_content<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<crate::Content>::deserialize(input)?.map(|content| content.text().into_owned()))
}

/// The log-probabilities of an answer's tokens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Logprobs {
    /// One for each token of the answer.
    #[serde(deserialize_with = "lenient::or_default")]
    pub content: Vec<TokenLogprob>,
    /// One for each token of a refusal.
    pub refusal: Option<Vec<TokenLogprob>>,
}

/// A generated token and its alternatives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// Its text, which is lossy if it holds part of a character.
    pub token: String,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// Its bytes.
    pub bytes: Option<Vec<u8>>,
    /// The likeliest tokens at its position.
    #[serde(deserialize_with = "lenient::or_default")]
    pub top_logprobs: Vec<TopLogprob>,
}

/// One of the likeliest tokens at a position.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TopLogprob {
    /// Its text, which is lossy if it holds part of a character.
    pub token: String,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// Its bytes.
    pub bytes: Option<Vec<u8>>,
}

/// The tokens that a request used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens read, cached ones included.
    #[serde(deserialize_with = "lenient::or_default")]
    pub prompt_tokens: u64,
    /// Tokens generated, reasoning included.
    #[serde(deserialize_with = "lenient::or_default")]
    pub completion_tokens: u64,
    /// The sum of both.
    #[serde(deserialize_with = "lenient::or_default")]
    pub total_tokens: u64,
    /// Parts of `prompt_tokens`.
    #[serde(deserialize_with = "lenient::or_default")]
    pub prompt_tokens_details: PromptTokensDetails,
    /// Parts of `completion_tokens`.
    #[serde(deserialize_with = "lenient::or_default")]
    pub completion_tokens_details: CompletionTokensDetails,
}

impl Usage {
    /// The two counts and their sum.
    pub fn new(prompt_tokens: u64, completion_tokens: u64) -> Self {
        let total_tokens = prompt_tokens.saturating_add(completion_tokens);
        Self { prompt_tokens, completion_tokens, total_tokens, ..Self::default() }
    }
}

/// Parts of a request's prompt tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PromptTokensDetails {
    /// Those that the server had already computed.
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub cached_tokens: u64,
}

/// Parts of a request's generated tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompletionTokensDetails {
    /// Those spent on reasoning.
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub reasoning_tokens: u64,
}
