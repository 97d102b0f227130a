//! `POST /v1/responses`, and `GET` and `DELETE /v1/responses/{id}`
//!
//! `request` reads the options, `input` and `tools` read what they are named after, `output` builds the reply and its
//! events, and `store` keeps it for later turns.

mod input;
mod output;
mod request;
mod store;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use self::output::Writer;
pub use self::store::ResponseStore;
use crate::app::App;
use crate::body::Body;
use crate::error::ApiError;
use crate::{generation, sse};

pub async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    let shared = app.clone();
    let (job, options) = app.text_workers.run(move || request::read(&shared.responses, &body)).await?;
    let mut generation = generation::start(&app, job).await.map_err(|error| options.rename_param(error))?;
    let stream = options.stream;
    let mut writer = Writer::new(app, &generation.identity, options);
    if stream {
        return Ok(sse::respond(generation, writer));
    }
    while let Some(event) = generation.next().await? {
        writer.add(event.piece);
    }
    Ok(Json(writer.finish(generation.usage())).into_response())
}

type Id = Result<Path<String>, PathRejection>;

pub async fn retrieve(
    State(app): State<Arc<App>>,
    id: Id,
    RawQuery(query): RawQuery,
) -> Result<Json<Value>, ApiError> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::unsupported("stream", "a stored response can only be read whole"));
    }
    let Path(id) = id.map_err(|error| ApiError::invalid("response_id", error))?;
    app.responses.response(&id).map(Json).ok_or_else(|| not_found(&id))
}

pub async fn delete(State(app): State<Arc<App>>, id: Id) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|error| ApiError::invalid("response_id", error))?;
    if !app.responses.remove(&id) {
        return Err(not_found(&id));
    }
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn not_found(id: &str) -> ApiError {
    ApiError::not_found("response_not_found", store::not_found(id)).with_param("response_id")
}
