//! `GET /v1/models` and `GET /v1/models/{id}`

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use pavio_api::Model;
use serde_json::{Value, json};

use crate::app::App;
use crate::error::ApiError;
use crate::governance::Call;

pub async fn list(State(app): State<Arc<App>>, call: Call) -> Json<Value> {
    let data: Vec<_> = call.model_names().iter().map(|name| describe(&app, name)).collect();
    Json(json!({"object": "list", "data": data}))
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    call: Call,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|error| ApiError::invalid("model", error))?;
    let is_known = app.runtime.models.has(&id) && call.may_use(&id);
    is_known.then(|| Json(describe(&app, &id))).ok_or_else(|| call.unknown_model(&id))
}

fn describe(app: &App, name: &str) -> Value {
    let embedding = app.runtime.models.embedding.as_ref().filter(|_| app.runtime.models.text(name).is_none());
    let max_tokens = embedding.map_or(app.runtime.max_context(), |embedding| embedding.embedder.max_tokens());
    let mut model = Model::default();
    model.id = name.to_owned();
    model.created = app.started_at;
    model.owned_by = "pavio".to_owned();
    model.max_model_len = Some(max_tokens as u64);
    model.kind = embedding.map(|_| "embedding".to_owned());
    let mut model = json!(model);
    if let Some(price) = app.price(name) {
        let currency = &app.governance.policy.prices.currency;
        model["pricing"] = json!({"input": price.input(), "output": price.output(), "currency": currency});
    }
    model
}
