//! A prompt's tokens, for the routes that count them and generate nothing.

use std::sync::Arc;

use pavio_chat::{Cancellation, Conversation, RequestError};
use pavio_runtime::{Portion, ServedModel, TokenId};

use crate::app::App;
use crate::error::{ApiError, TOO_LONG};
use crate::governance::Call;
use crate::images;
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

/// `memory` is that of the body that the conversation came from.
pub async fn conversation(
    app: &Arc<App>,
    call: &Call,
    model: Arc<ServedModel>,
    mut conversation: Conversation,
    memory: Arc<Portion>,
) -> Result<Vec<TokenId>, ApiError> {
    let image_memory = images::read_all(app, call, &model, &mut conversation).await?;
    (conversation.cache_scope, conversation.max_context) = (call.scope().into(), Some(limit(app)));
    let own_app = app.clone();
    let count = move |cancellation: &Cancellation| {
        let _memory = (memory, image_memory);
        conversation.cancellation = cancellation.clone();
        model.prepare(&mut conversation).map(|prompt| prompt.tokens).map_err(|error| refusal(&own_app, error))
    };
    app.text_workers.run_for(call.scope(), count).await
}

fn refusal(app: &App, error: RequestError) -> ApiError {
    match error.code {
        TOO_LONG => ApiError::invalid(
            error.param,
            format!("this route counts up to {} tokens and 4 MiB; send less", limit(app)),
        ),
        _ => error.into(),
    }
}
