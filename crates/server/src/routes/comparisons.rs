//! `POST /v1/comparisons` for a file, and `/admin/comparisons` for the trail. A comparison may take hours, so its reply is
//! a stream: how far it has come, and then its report.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::channel::mpsc;
use futures::{FutureExt, StreamExt, stream};
use pavio_runtime::Portion;
use serde_json::{Value, json};

use crate::app::App;
use crate::compare::{Comparison, Options};
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::MAX_COMPARED_FILE_BYTES;
use crate::url::InQuery;
use crate::{body, sse};

pub async fn of_file(
    State(app): State<Arc<App>>,
    call: Call,
    InQuery(options): InQuery<Options>,
    request: Request,
) -> Result<Response, ApiError> {
    let memory = app.memory.kept.take_now(call.scope(), MAX_COMPARED_FILE_BYTES)?;
    let file = body::receive(request, MAX_COMPARED_FILE_BYTES).await?;
    drop(memory);
    let memory = app.memory.kept.take_now(call.scope(), file.len())?;
    Ok(respond(&app, Comparison::new(app.clone(), call, options, Some(file)).await?, memory))
}

pub async fn of_records(
    State(app): State<Arc<App>>,
    call: Call,
    InQuery(options): InQuery<Options>,
) -> Result<Response, ApiError> {
    Ok(respond(&app, Comparison::new(app.clone(), call, options, None).await?, Portion::default()))
}

pub async fn latest(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"report": *app.last_comparison.borrow()}))
}

/// The response's body owns the comparison, so a client that leaves ends it.
fn respond(app: &App, comparison: Comparison, memory: Portion) -> Response {
    let (sender, events) = mpsc::unbounded();
    let stopping = app.stopping();
    let running = async move {
        let (_memory, send) = (memory, |event: Value| drop(sender.unbounded_send(event)));
        let outcome = tokio::select! {
            outcome = comparison.run(|count| send(json!({"done": count}))) => outcome,
            () = stopping => Err(ApiError::engine_stopped()),
        };
        send(outcome.map_or_else(|error| json!(error.into_body()), |report| json!({"report": report})));
    };
    let events = stream::select(events, running.boxed().into_stream().filter_map(async |()| None));
    let frames = events.map(|event| Ok::<_, Infallible>(sse::json(&event)));
    (sse::HEADERS, Sse::new(frames).keep_alive(KeepAlive::new())).into_response()
}
