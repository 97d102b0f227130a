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

pub(super) async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    adapters::follow(&app).await?;
    let data: Vec<_> =
        app.runtime.models.adapters().iter().map(|(name, model)| describe(name, model)).collect();
    Ok(Json(json!({"data": data})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Load {
    name: String,
    /// Inside the adapter folder. The default is the name.
    path: Option<String>,
    /// In place of a path, the digest of files that `pavio adapters add` has put in the ledger.
    files: Option<String>,
    dataset: Option<String>,
}

pub(super) async fn load(
    State(app): State<Arc<App>>,
    call: Call,
    fields: Fields,
) -> Result<Json<Value>, ApiError> {
    let Load { name, path, files, dataset } = fields.read()?;
    to_its_end(async move {
        let ledger = &app.governance.ledger;
        adapters::check_name(&app, &name)?;
        let dataset = match dataset {
            Some(text) => Some(ledger.find_dataset(&text).await?),
            None => None,
        };
        if let Some(files) = files {
            return adapters::load(&app, call.scope(), &name, &files, dataset).await;
        }
        let files = adapters::store(&app, path.as_ref().unwrap_or(&name)).await?;
        let loaded = adapters::load(&app, call.scope(), &name, &files, dataset).await;
        if loaded.is_err() {
            ledger.discard_adapter_files(&files).await?;
        }
        loaded
    })
    .await
}

pub(super) async fn unload(
    State(app): State<Arc<App>>,
    call: Call,
    Name(name): Name,
) -> Result<Json<Value>, ApiError> {
    to_its_end(async move { adapters::unload(&app, call.scope(), &name).await }).await
}
