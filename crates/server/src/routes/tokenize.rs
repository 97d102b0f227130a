//! `POST /tokenize` and `POST /detokenize`, in vLLM's shape, as OpenAI has neither.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use pavio_runtime::{ServedModel, TokenId};
use serde::Deserialize;
use serde_json::json;

use crate::app::App;
use crate::body::{self, Body};
use crate::dialects::{conversation, counting};
use crate::error::ApiError;
use crate::governance::Call;

/// As text in a list.
const BYTES_PER_TOKEN_ID: usize = 7;

/// Without a name, that of the first model that the key may use.
fn model(call: &Call, body: &Body) -> Result<Arc<ServedModel>, ApiError> {
    let name = body.read::<Named>()?.model;
    let name =
        name.or_else(|| call.model_names().into_iter().next()).ok_or_else(|| ApiError::missing("model"))?;
    call.resolve(&name)
}

#[derive(Deserialize)]
struct Named {
    model: Option<String>,
}

#[derive(Deserialize)]
struct Tokenize<'a> {
    prompt: Option<&'a str>,
    add_special_tokens: Option<bool>,
}

/// Gives the very tokens that `/v1/completions` would read for `prompt`, or `/v1/chat/completions` for `messages`.
pub async fn tokenize(State(app): State<Arc<App>>, call: Call, mut body: Body) -> Result<Response, ApiError> {
    let (model, max_context, workers) = (model(&call, &body)?, app.runtime.max_context(), &app.text_workers);
    body.set("model", "".into());
    let tokens = match (body.read::<Tokenize>()?.prompt, body.get("messages")) {
        (Some(_), None) => {
            let app = app.clone();
            let count = move |_: &_| {
                let Tokenize { prompt, add_special_tokens } = body.read()?;
                counting::text(&app, &model, prompt.unwrap_or_default(), add_special_tokens.unwrap_or(true))
            };
            workers.run_for(call.scope(), count).await?
        }
        (None, Some(_)) => {
            let memory = body.memory.clone();
            let conversation =
                workers.run_for(call.scope(), move |_| conversation::convert(body.read()?)).await?;
            counting::conversation(&app, &call, model, conversation, memory).await?
        }
        _ => return Err(ApiError::invalid("prompt", "send either `prompt` or `messages`")),
    };
    let memory = app.memory.kept.take_now(call.scope(), BYTES_PER_TOKEN_ID * tokens.len())?;
    let write = move |_: &_| {
        Ok(body::reply(
            &json!({"count": tokens.len(), "max_model_len": max_context, "tokens": tokens}),
            memory,
        ))
    };
    workers.run_for(call.scope(), write).await
}

#[derive(Deserialize)]
struct Detokenize {
    tokens: Vec<TokenId>,
}

pub async fn detokenize(State(app): State<Arc<App>>, call: Call, body: Body) -> Result<Response, ApiError> {
    let model = model(&call, &body)?;
    let (workers, key) = (app.text_workers.clone(), call.scope().to_owned());
    let work = move |_: &_| {
        let text = model.chat.decode(&body.read::<Detokenize>()?.tokens)?;
        let memory = app.memory.kept.take_now(&key, text.len())?;
        Ok(body::reply(&json!({"prompt": text}), memory))
    };
    workers.run_for(call.scope(), work).await
}
