//! A prompt's tokens, for the routes that count them and generate nothing.

use pavio_chat::{Cancellation, Conversation, RequestError};
use pavio_runtime::{ServedModel, TokenId};

use crate::app::App;
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::MAX_COUNTED_TOKENS;

fn limit(app: &App) -> usize {
    app.runtime.max_context().max(MAX_COUNTED_TOKENS)
}

/// Blocking.
pub fn text(
    app: &App,
    model: &ServedModel,
    text: &str,
    add_special_tokens: bool,
) -> Result<Vec<TokenId>, ApiError> {
    model.chat.encode_within(text, add_special_tokens, limit(app)).map_err(|error| refusal(app, error))
}

/// Blocking.
pub fn conversation(
    app: &App,
    call: &Call,
    model: &ServedModel,
    mut conversation: Conversation,
    cancellation: &Cancellation,
) -> Result<Vec<TokenId>, ApiError> {
    (conversation.cache_scope, conversation.max_context) = (call.scope().into(), Some(limit(app)));
    conversation.cancellation = cancellation.clone();
    model.apply_tool_aid(&mut conversation);
    model.chat.prepare(&conversation).map(|prepared| prepared.prompt).map_err(|error| refusal(app, error))
}

fn refusal(app: &App, error: RequestError) -> ApiError {
    match error.code {
        "context_length_exceeded" => ApiError::invalid(
            error.param,
            format!("this route counts up to {} tokens and 4 MiB; send less", limit(app)),
        ),
        _ => error.into(),
    }
}
