//! `POST /tokenize` and `POST /detokenize`, in vLLM's shape, as OpenAI has neither.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use pavio_engine::TokenId;
use serde::Deserialize;
use serde_json::{Value, json};

use super::conversation;
use crate::app::App;
use crate::body::Body;
use crate::error::ApiError;
use crate::limits::MAX_DETOKENIZED_TOKENS;

#[derive(Deserialize)]
struct Tokenize {
    model: Option<String>,
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
}

/// Gives the very tokens that `/v1/completions` would read for `prompt`, or `/v1/chat/completions` for `messages`.
pub async fn tokenize(State(app): State<Arc<App>>, mut body: Body) -> Result<Json<Value>, ApiError> {
    let request: Tokenize = body.read()?;
    request.model.map_or(Ok(()), |model| app.check_model(&model))?;
    let shared = app.clone();
    let work = move || {
        let tokens = match (request.prompt, body.get("messages")) {
            (Some(prompt), None) => app.chat.encode(&prompt, request.add_special_tokens.unwrap_or(true))?,
            (None, Some(_)) => {
                body.set_default("model", "");
                app.chat.prepare(&conversation::convert(body.read()?)?)?.prompt
            }
            _ => return Err(ApiError::invalid("prompt", "send either `prompt` or `messages`")),
        };
        Ok(Json(json!({"count": tokens.len(), "max_model_len": app.engine.max_context(), "tokens": tokens})))
    };
    shared.text_workers.run(work).await
}

#[derive(Deserialize)]
struct Detokenize {
    model: Option<String>,
    tokens: Vec<TokenId>,
}

pub async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>, ApiError> {
    let request: Detokenize = body.read()?;
    request.model.map_or(Ok(()), |model| app.check_model(&model))?;
    if request.tokens.len() > MAX_DETOKENIZED_TOKENS {
        let reason = format!("there are {}, and the limit is {MAX_DETOKENIZED_TOKENS}", request.tokens.len());
        return Err(ApiError::invalid("tokens", reason));
    }
    let shared = app.clone();
    shared.text_workers.run(move || Ok(Json(json!({"prompt": app.chat.decode(&request.tokens)?})))).await
}
