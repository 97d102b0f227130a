//! `/admin/adapters`

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use pavio_ledger::Entry;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::{Fields, Name};
use crate::app::App;
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::{MAX_ADAPTER_NAME_BYTES, MAX_ADAPTERS};
use crate::served::ServedModel;

fn describe(name: &str, model: &ServedModel) -> Value {
    json!({"name": name, "fingerprints": model.fingerprints})
}

pub(super) async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    let data: Vec<_> = app.models.adapters().iter().map(|(name, model)| describe(name, model)).collect();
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
    let (Load { name, path }, shared) = (fields.read()?, app.clone());
    let work = move || {
        let Some(folder) = &app.adapter_folder else {
            let message = "this server loads no adapters while it runs; restart it with --lora-dir DIR";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "no_adapter_folder", message));
        };
        check_name(&app, &name)?;
        let adapter = (folder.load)(&inside(&folder.path, path.as_ref().unwrap_or(&name))?);
        let model = app
            .models
            .on_base(adapter.map_err(|reason| ApiError::bad_request("invalid_adapter", "path", reason))?);
        let description = record(&app, &call, "adapter_loaded", describe(&name, &model))?;
        app.models.insert_adapter(name, model);
        Ok(Json(description))
    };
    shared.adapter_workers.run(work).await
}

pub(super) async fn unload(
    State(app): State<Arc<App>>,
    call: Call,
    Name(name): Name,
) -> Result<Json<Value>, ApiError> {
    let shared = app.clone();
    let work = move || {
        let model = app.models.adapters().get(&name).cloned().ok_or_else(|| {
            let message = format!("no adapter is named `{name:.200}`; GET /admin/adapters lists them");
            ApiError::not_found("adapter_not_found", message)
        })?;
        let description = record(&app, &call, "adapter_unloaded", describe(&name, &model))?;
        app.models.remove_adapter(&name);
        Ok(Json(description))
    };
    shared.adapter_workers.run(work).await
}

/// Blocking. It comes before the change, so that there is none without a record.
fn record(app: &App, call: &Call, kind: &'static str, details: Value) -> Result<Value, ApiError> {
    let entry = Entry::event(kind, call.scope(), details.clone());
    Handle::current().block_on(app.governance.ledger.note(&entry))?;
    Ok(details)
}

fn check_name(app: &App, name: &str) -> Result<(), ApiError> {
    if app.models.adapters().contains_key(name) {
        return Ok(());
    }
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.:/@".contains(c);
    let reason = if name.len() > MAX_ADAPTER_NAME_BYTES
        || !name.starts_with(char::is_alphanumeric)
        || !name.chars().all(is_allowed)
    {
        format!(
            "a name has up to {MAX_ADAPTER_NAME_BYTES} bytes: a letter or digit, then those or - _ . : / @"
        )
    } else if app.models.has(name) {
        "the base or the embedding model has this name; choose another".to_owned()
    } else if app.models.adapters().len() >= MAX_ADAPTERS {
        format!("{MAX_ADAPTERS} adapters are loaded, which is the limit; unload one")
    } else {
        return Ok(());
    };
    Err(ApiError::invalid("name", reason))
}

/// The folder at `path` in `root`, which neither `..` nor a link may leave.
fn inside(root: &Path, path: &str) -> Result<PathBuf, ApiError> {
    let is_plain =
        Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let real = |path: &Path| path.canonicalize().ok();
    let found = is_plain.then(|| real(&root.join(path)).zip(real(root))).flatten();
    match found {
        Some((folder, root)) if folder.starts_with(&root) && folder.is_dir() => Ok(folder),
        _ => Err(ApiError::invalid(
            "path",
            format!("`{path:.200}` is not a folder inside --lora-dir; give a path from there"),
        )),
    }
}
