//! `GET /v1/models` and `GET /v1/models/{id}`

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use pavio_api::Model;
use serde_json::{Value, json};

use crate::app::App;
use crate::dialects::messages;
use crate::error::ApiError;
use crate::governance::Call;

pub async fn list(State(app): State<Arc<App>>, call: Call, headers: HeaderMap) -> Json<Value> {
    let names = call.model_names();
    let data = Vec::from_iter(names.iter().map(|name| describe(&app, name, &headers)));
    Json(match messages::is_from_its_client(&headers) {
        true => json!({"data": data, "has_more": false, "first_id": names.first(), "last_id": names.last()}),
        false => json!({"object": "list", "data": data}),
    })
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    call: Call,
    headers: HeaderMap,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|error| ApiError::invalid("model", error))?;
    let is_known = app.runtime.models.has(&id) && call.may_use(&id);
    is_known.then(|| Json(describe(&app, &id, &headers))).ok_or_else(|| call.unknown_model(&id))
}

fn describe(app: &App, name: &str, headers: &HeaderMap) -> Value {
    let models = &app.runtime.models;
    let (kind, max_tokens) = match (&models.embedding, &models.reranking) {
        (_, Some(model)) if models.is_reranker(name) => (Some("rerank"), model.encoder.max_tokens()),
        (Some(model), _) if models.text(name).is_none() => (Some("embedding"), model.encoder.max_tokens()),
        _ => (None, app.runtime.max_context()),
    };
    if messages::is_from_its_client(headers) {
        let created_at = jiff::Timestamp::from_second(app.started_at.cast_signed()).unwrap_or_default();
        return json!({
            "type": "model", "id": name, "display_name": name, "created_at": created_at.to_string(),
            "lifecycle": "active", "max_input_tokens": max_tokens, "max_tokens": max_tokens,
        });
    }
    let mut model = Model::default();
    model.id = name.to_owned();
    model.created = app.started_at;
    model.owned_by = "pavio".to_owned();
    model.max_model_len = Some(max_tokens as u64);
    model.kind = kind.map(str::to_owned);
    let mut model = json!(model);
    if let Some(price) = app.price(name) {
        let currency = &app.governance.policy.prices.currency;
        model["pricing"] = json!({"input": price.input(), "output": price.output(), "currency": currency});
    }
    model
}
