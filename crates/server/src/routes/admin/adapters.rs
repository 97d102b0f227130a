//! `/admin/adapters`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Fields, Name, to_its_end};
use crate::adapters::{self, describe};
use crate::app::App;
use crate::error::ApiError;
use crate::governance::Call;

pub(super) async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    let data: Vec<_> =
        app.runtime.models.adapters().iter().map(|(name, model)| describe(name, model)).collect();
    Json(json!({"data": data}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Load {
    name: String,
    /// Inside the adapter folder. The default is the name.
    path: Option<String>,
}

pub(super) async fn load(
    State(app): State<Arc<App>>,
    call: Call,
    fields: Fields,
) -> Result<Json<Value>, ApiError> {
    let Load { name, path } = fields.read()?;
    to_its_end(async move { adapters::load(&app, call.scope(), &name, path.as_ref().unwrap_or(&name)).await })
        .await
}

pub(super) async fn unload(
    State(app): State<Arc<App>>,
    call: Call,
    Name(name): Name,
) -> Result<Json<Value>, ApiError> {
    to_its_end(async move { adapters::unload(&app, call.scope(), &name).await }).await
}
