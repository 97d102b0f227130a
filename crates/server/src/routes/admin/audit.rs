//! `/admin/audit`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use pavio_ledger::{Checkpoint, Day, Erasure, Format, Receipt, Record, Verdict};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Fields, Name, Params, to_its_end};
use crate::app::App;
use crate::body::within;
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::MAX_LISTED_RECORDS;

pub(super) async fn list(State(app): State<Arc<App>>, mut params: Params) -> Result<Json<Value>, ApiError> {
    let limit = within("limit", params.take("limit")?.unwrap_or(100), 1..=MAX_LISTED_RECORDS)?;
    let before = params.take("before")?;
    Ok(Json(json!({"data": app.governance.ledger.list(&params.rest()?, before, limit).await?})))
}

pub(super) async fn show(
    State(app): State<Arc<App>>,
    call: Call,
    Name(id): Name,
) -> Result<Json<Record>, ApiError> {
    Ok(Json(app.governance.ledger.read(&id, "content_read", call.scope()).await?))
}

pub(super) async fn export(
    State(app): State<Arc<App>>,
    call: Call,
    mut params: Params,
) -> Result<Response, ApiError> {
    let format = params.take("format")?.unwrap_or_default();
    let pages = app.governance.ledger.export(params.rest()?, format, call.scope()).await?;
    let content_type = match format {
        Format::Jsonl => "application/jsonl; charset=utf-8",
        Format::Csv => "text/csv; charset=utf-8",
    };
    Ok(([(CONTENT_TYPE, content_type)], axum::body::Body::from_stream(pages)).into_response())
}

pub(super) async fn checkpoint(State(app): State<Arc<App>>) -> Result<Json<Checkpoint>, ApiError> {
    Ok(Json(app.governance.ledger.checkpoint().await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Verify {
    checkpoints: Option<Vec<Checkpoint>>,
}

pub(super) async fn verify(State(app): State<Arc<App>>, fields: Fields) -> Result<Json<Verdict>, ApiError> {
    let Verify { checkpoints } = fields.read()?;
    Ok(Json(app.governance.ledger.verify(&checkpoints.unwrap_or_default()).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Erase {
    subject: Option<String>,
    before: Option<Day>,
}

pub(super) async fn erase(
    State(app): State<Arc<App>>,
    call: Call,
    fields: Fields,
) -> Result<Json<Receipt>, ApiError> {
    let erasure = match fields.read()? {
        Erase { subject: Some(subject), before: None } => Erasure::Subject(subject),
        Erase { subject: None, before: Some(day) } => Erasure::before_day(day)?,
        _ => return Err(ApiError::invalid("subject", "send either `subject` or `before`")),
    };
    to_its_end(async move {
        let governance = &app.governance;
        Ok(governance.ledger.erase(&erasure, call.scope(), &governance.policy.agent_files).await?)
    })
    .await
}
