//! `POST /v1/responses`, and `GET` and `DELETE /v1/responses/{id}`
//!
//! `request` reads the options, `input` and `tools` read what they are named after, `output` builds the reply and its
//! events, and `store` reads earlier turns.

mod input;
mod output;
mod request;
mod store;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::response::Response;
use pavio_ledger::StoredResponse;
use serde_json::{Value, json};

use self::output::Writer;
use self::request::Options;
use self::store::{Reader, ResponseStore};
use crate::app::App;
use crate::body::{self, Body};
use crate::error::ApiError;
use crate::generation::{self, Job};
use crate::governance::Call;
use crate::sse;

pub async fn create(State(app): State<Arc<App>>, call: Call, body: Body) -> Result<Response, ApiError> {
    let (job, mut options) = read(&app, &call, Reader::Client, body).await?;
    let generation = generation::start(&app, &call, job).await;
    let mut generation = generation.map_err(|error| options.rename_param(error))?;
    options.repeat_sampling(&generation);
    let stream = options.stream;
    let mut writer = Writer::new(&call, &generation.identity, options);
    if stream {
        return Ok(sse::respond(generation, writer));
    }
    while let Some(event) = generation.next().await? {
        writer.add(event.piece);
    }
    generation.send(&app, move |usage| writer.finish(usage)).await
}

async fn read(app: &App, call: &Call, reader: Reader<'_>, body: Body) -> Result<(Job, Options), ApiError> {
    let store = ResponseStore::fetch(app, call, reader, &body).await?;
    app.text_workers.run_for(call.scope(), move |_| request::read(&store, &body)).await
}

/// The job of a logged request that `key` made.
pub async fn job(app: &App, call: &Call, key: &str, body: Body) -> Result<Job, ApiError> {
    Ok(read(app, call, Reader::Replay { key }, body).await?.0)
}

type Id = Result<Path<String>, PathRejection>;

pub async fn retrieve(
    State(app): State<Arc<App>>,
    call: Call,
    id: Id,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::unsupported("stream", "a stored response can only be read whole"));
    }
    let Path(id) = id.map_err(|error| ApiError::invalid("response_id", error))?;
    let text = find(&app, &call, &id).await?.response;
    let memory = app.memory.kept.take_now(call.scope(), text.len())?;
    Ok(body::reply_text(text, memory))
}

pub async fn delete(State(app): State<Arc<App>>, call: Call, id: Id) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|error| ApiError::invalid("response_id", error))?;
    let public_id = find(&app, &call, &id).await?.id;
    app.governance.recorder.delete_response(&public_id).await?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

async fn find(app: &App, call: &Call, id: &str) -> Result<StoredResponse, ApiError> {
    let _memory = store::memory_to_recall(app, call).await;
    let stored = call.stored_response(Reader::Client.lookup(call, id)).await?;
    stored.ok_or_else(|| {
        ApiError::not_found("response_not_found", store::not_found(id)).with_param("response_id")
    })
}
