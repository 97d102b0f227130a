//! `POST /tokenize` and `POST /detokenize`, in vLLM's shape, as OpenAI has neither.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use pavio_chat::Chat;
use pavio_engine::TokenId;
use serde::Deserialize;
use serde_json::{Value, json};

use super::conversation;
use crate::app::App;
use crate::body::Body;
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::{MAX_COUNTED_TOKENS, MAX_DETOKENIZED_TOKENS};

/// Without a name, that of the first model that the key may use.
fn chat(app: &App, call: &Call, name: Option<String>) -> Result<Arc<Chat>, ApiError> {
    let name =
        name.or_else(|| app.names_for(call).into_iter().next()).ok_or_else(|| ApiError::missing("model"))?;
    Ok(app.resolve(call, &name)?.chat.clone())
}

#[derive(Deserialize)]
struct Tokenize {
    model: Option<String>,
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
}

/// Gives the very tokens that `/v1/completions` would read for `prompt`, or `/v1/chat/completions` for `messages`.
pub async fn tokenize(
    State(app): State<Arc<App>>,
    call: Call,
    mut body: Body,
) -> Result<Json<Value>, ApiError> {
    let request: Tokenize = body.read()?;
    let (chat, max_context) = (chat(&app, &call, request.model)?, app.engine.max_context());
    let limit = max_context.max(MAX_COUNTED_TOKENS);
    let work = move || {
        let tokens = match (request.prompt, body.get("messages")) {
            (Some(prompt), None) => {
                chat.encode_within(&prompt, request.add_special_tokens.unwrap_or(true), limit)
            }
            (None, Some(_)) => {
                body.set_default("model", "");
                let mut conversation = conversation::convert(body.read()?)?;
                conversation.cache_scope = call.scope().into();
                conversation.max_context = Some(limit);
                chat.prepare(&conversation).map(|prepared| prepared.prompt)
            }
            _ => return Err(ApiError::invalid("prompt", "send either `prompt` or `messages`")),
        };
        let tokens = tokens.map_err(|error| match error.code {
            "context_length_exceeded" => ApiError::invalid(
                error.param,
                format!("this route counts up to {limit} tokens and 4 MiB; send less"),
            ),
            _ => error.into(),
        })?;
        Ok(Json(json!({"count": tokens.len(), "max_model_len": max_context, "tokens": tokens})))
    };
    app.text_workers.run(work).await
}

#[derive(Deserialize)]
struct Detokenize {
    model: Option<String>,
    tokens: Vec<TokenId>,
}

pub async fn detokenize(
    State(app): State<Arc<App>>,
    call: Call,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let request: Detokenize = body.read()?;
    let chat = chat(&app, &call, request.model)?;
    if request.tokens.len() > MAX_DETOKENIZED_TOKENS {
        let reason = format!("there are {}, and the limit is {MAX_DETOKENIZED_TOKENS}", request.tokens.len());
        return Err(ApiError::invalid("tokens", reason));
    }
    app.text_workers.run(move || Ok(Json(json!({"prompt": chat.decode(&request.tokens)?})))).await
}
