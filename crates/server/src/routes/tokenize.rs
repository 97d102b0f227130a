//! The routes that count tokens: Anthropic's, and `/tokenize` and `/detokenize` in vLLM's shape, as OpenAI has neither.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use pavio_runtime::{ServedModel, TokenId};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::app::App;
use crate::body::{self, Body};
use crate::dialects::{conversation, counting, messages};
use crate::error::ApiError;
use crate::governance::Call;
use crate::routing::{self, Target};
use crate::upstream::Size;

/// As text in a list.
const BYTES_PER_TOKEN_ID: usize = 7;

/// Without a name, that of the first model that the key may use.
async fn model(app: &Arc<App>, call: &Call, body: &Body) -> Result<Arc<ServedModel>, ApiError> {
    let name = body.read::<Named>()?.model;
    let name =
        name.or_else(|| call.model_names().into_iter().next()).ok_or_else(|| ApiError::missing("model"))?;
    match routing::first_choice(app, call, &name, body).await? {
        Target::Local(name) => call.resolve(&name),
        Target::Hosted(_) => {
            Err(ApiError::unsupported("model", "an upstream answers it, whose tokenizer is not here"))
        }
    }
}

/// An upstream's count is an estimate, so that no prompt leaves only to be counted.
pub async fn count_tokens(
    State(app): State<Arc<App>>,
    call: Call,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let asked = body.read::<Named>()?.model.ok_or_else(|| ApiError::missing("model"))?;
    let Target::Local(name) = routing::first_choice(&app, &call, &asked, &body).await? else {
        return Ok(Json(json!({"input_tokens": Size::of(body.fields()).estimate()})));
    };
    let (conversation, memory) = messages::conversation(&app, &call, body).await?;
    let tokens = counting::conversation(&app, &call, call.resolve(&name)?, conversation, memory).await?;
    Ok(Json(json!({"input_tokens": tokens.len()})))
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
    let (model, max_context, workers) =
        (model(&app, &call, &body).await?, app.runtime.max_context(), &app.text_workers);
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
    let model = model(&app, &call, &body).await?;
    let (workers, key) = (app.text_workers.clone(), call.scope().to_owned());
    let work = move |_: &_| {
        let text = model.chat.decode(&body.read::<Detokenize>()?.tokens)?;
        let memory = app.memory.kept.take_now(&key, text.len())?;
        Ok(body::reply(&json!({"prompt": text}), memory))
    };
    workers.run_for(call.scope(), work).await
}
