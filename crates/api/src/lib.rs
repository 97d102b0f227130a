//! Wire types of the OpenAI Chat Completions API, for both clients and servers.
//!
//! A [`ChatRequest`] holds [`Message`]s and [`Tool`]s. Its reply is a [`ChatCompletion`], a stream of
//! [`ChatChunk`]s, or an [`ErrorResponse`].
//!
//! Servers that call themselves compatible differ in details, so replies are read tolerantly: a missing or null field
//! takes its default, an unknown one is ignored or kept in `extra`, and a call's arguments may be an object.
//!
//! Every type may gain fields. Start from a constructor or `Default`, then set what you need:
//!
//! ```
//! use pavio_api::{ChatRequest, Message};
//!
//! let mut request = ChatRequest::new("my-model", vec![Message::user("Olá")]);
//! request.max_tokens = Some(16);
//! assert_eq!(
//!     serde_json::to_string(&request).unwrap(),
//!     r#"{"model":"my-model","messages":[{"role":"user","content":"Olá"}],"max_tokens":16}"#
//! );
//! ```
#![warn(missing_docs)]

mod error;
mod lenient;
mod message;
mod models;
mod price;
mod reply;
mod request;
mod tool;

pub use error::{ErrorDetail, ErrorResponse};
pub use message::{Content, ContentPart, Message, Role};
pub use models::{Model, ModelList};
pub use price::{InvalidPrice, Price};
pub use reply::{
    ChatChunk, ChatCompletion, Choice, ChunkChoice, CompletionTokensDetails, Delta, FinishReason, Logprobs,
    PromptTokensDetails, TokenLogprob, TopLogprob, Usage,
};
pub use request::{ChatRequest, JsonSchema, ResponseFormat, StreamOptions};
pub use tool::{Function, FunctionCall, FunctionDelta, Tool, ToolCall, ToolCallDelta, ToolChoice};
