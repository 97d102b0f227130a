//! `GET /v1/models` and `GET /v1/models/{id}`

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use pavio_api::{Model, ModelList};

use crate::app::App;
use crate::error::ApiError;

pub async fn list(State(app): State<Arc<App>>) -> Json<ModelList> {
    let mut list = ModelList::default();
    list.data = app.names.iter().chain(&app.embedding_name).filter_map(|name| describe(&app, name)).collect();
    Json(list)
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, ApiError> {
    let Path(id) = id.map_err(|error| ApiError::invalid("model", error))?;
    describe(&app, &id).map(Json).ok_or_else(|| app.unknown_model(&id))
}

fn describe(app: &App, name: &str) -> Option<Model> {
    let max_tokens = match app.check_model(name) {
        Ok(()) => app.engine.max_context(),
        Err(_) => app.embedder.as_ref().filter(|_| app.is_embedding_model(name))?.max_tokens(),
    };
    let mut model = Model::default();
    model.id = name.to_owned();
    model.created = app.started_at;
    model.owned_by = "pavio".to_owned();
    model.max_model_len = Some(max_tokens as u64);
    Some(model)
}
