//! Loads, swaps and unloads adapters while serving. The ledger keeps each change, and a start makes them again.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use axum::http::StatusCode;
use pavio_ledger::{AdapterChange, AdapterVersion, Entry};
use pavio_runtime::ServedModel;
use serde_json::{Value, json};

use crate::app::App;
use crate::error::ApiError;
use crate::governance::fingerprints;
use crate::limits::{MAX_ADAPTER_NAME_BYTES, MAX_ADAPTERS};

pub fn describe(name: &str, model: &ServedModel) -> Value {
    json!({"name": name, "fingerprints": fingerprints(model)})
}

/// `path` is inside the adapter folder, and `actor` is the name of the key that asks.
pub async fn load(app: &Arc<App>, actor: &str, name: &str, path: &str) -> Result<Value, ApiError> {
    let _turn = app.changing_adapters.lock().await;
    check_name(app, name)?;
    let model = read(app, path).await?;
    let version = AdapterVersion {
        path: path.to_owned(),
        fingerprint: model.adapter_fingerprint().unwrap_or_default(),
    };
    save(app, actor, name, &model, Some(version)).await?;
    let description = describe(name, &model);
    app.runtime.models.set_adapter(name, Some(model));
    Ok(description)
}

pub async fn unload(app: &App, actor: &str, name: &str) -> Result<Value, ApiError> {
    let _turn = app.changing_adapters.lock().await;
    let model = app.runtime.models.adapters().get(name).cloned().ok_or_else(|| {
        let message = format!("no adapter is named `{name:.200}`; GET /admin/adapters lists them");
        ApiError::not_found("adapter_not_found", message)
    })?;
    save(app, actor, name, &model, None).await?;
    app.runtime.models.set_adapter(name, None);
    Ok(describe(name, &model))
}

/// It comes before the change, so that there is none that a restart would undo, or without a record.
async fn save(
    app: &App,
    actor: &str,
    name: &str,
    model: &ServedModel,
    loaded: Option<AdapterVersion>,
) -> Result<(), ApiError> {
    let kind = if loaded.is_some() { "adapter_loaded" } else { "adapter_unloaded" };
    let given = app.runtime.models.given(name);
    let changes = Vec::from_iter(given.names.into_iter().map(|name| {
        let entry = Entry::event(kind, actor, describe(&name, model));
        (AdapterChange { name, replaces: given.fingerprint.clone(), loaded: loaded.clone() }, entry)
    }));
    Ok(app.governance.ledger.change_adapters(&changes).await?)
}

/// Makes the saved changes again, before the first request. A name whose new version cannot be loaded is not served at
/// all, as its clients would take the old one for it. The server still starts, so that an admin can load another.
pub async fn restore(app: &Arc<App>) -> Result<(), pavio_ledger::Error> {
    let mut restored = Vec::new();
    for AdapterChange { name, replaces, loaded } in app.governance.ledger.adapter_changes().await? {
        let given = app.runtime.models.given(&name);
        let is_as_given = match &loaded {
            Some(version) => version.fingerprint == given.fingerprint,
            None => !app.runtime.models.was_given(&name),
        };
        if is_as_given || restored.contains(&name) {
            continue;
        }
        if replaces != given.fingerprint {
            tracing::warn!(
                "the admin routes changed the adapter `{name}`, but the command line now gives other weights, which \
                 win; --reset-adapters forgets the change"
            );
            continue;
        }
        match loaded {
            Some(version) => restore_version(app, &name, &given.fingerprint, version).await,
            None => {
                tracing::info!("the adapter `{name}` stays unloaded; --reset-adapters serves it again");
                app.runtime.models.set_adapter(&name, None);
            }
        }
        restored.extend(given.names);
    }
    Ok(())
}

async fn restore_version(
    app: &Arc<App>,
    name: &str,
    given: &str,
    AdapterVersion { path, fingerprint }: AdapterVersion,
) {
    let model = match check_name(app, name) {
        Ok(()) => read(app, &path).await.map_err(|error| error.message),
        Err(error) => Err(error.message),
    };
    let cause = match model {
        Ok(model) if model.adapter_fingerprint().as_ref() == Some(&fingerprint) => {
            tracing::info!("the adapter `{name}` is `{path}` in --lora-dir, as the admin routes left it");
            return app.runtime.models.set_adapter(name, Some(model));
        }
        Ok(model) if model.adapter_fingerprint().as_deref() == Some(given) => {
            return tracing::warn!(
                "the adapter `{name}` is the command line's again, as `{path}` now holds that"
            );
        }
        Ok(_) => "it now holds other weights".to_owned(),
        Err(cause) => cause,
    };
    app.runtime.models.set_adapter(name, None);
    tracing::error!(
        "the adapter `{name}` is not served, as the admin routes loaded it from `{path}`, and {cause}. Load it again, \
         or go back to the command line's adapters with --reset-adapters"
    );
}

async fn read(app: &Arc<App>, path: &str) -> Result<ServedModel, ApiError> {
    let (shared, path) = (app.clone(), path.to_owned());
    let work = move || {
        let Some(folder) = &shared.adapter_folder else {
            let message = "this server loads no adapters while it runs; restart it with --lora-dir DIR";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "no_adapter_folder", message));
        };
        let loaded = shared.runtime.load_adapter(&inside(folder, &path)?);
        loaded.map_err(|error| ApiError::bad_request("invalid_adapter", "path", error.to_string()))
    };
    app.adapter_workers.run(work).await
}

fn check_name(app: &App, name: &str) -> Result<(), ApiError> {
    // The command line takes any name, and one that was unloaded can be loaded again.
    if app.runtime.models.adapters().contains_key(name) || app.runtime.models.was_given(name) {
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
    } else if app.runtime.models.has(name) {
        "the base or an encoder has this name; choose another".to_owned()
    } else if app.runtime.models.adapters().len() >= MAX_ADAPTERS {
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
