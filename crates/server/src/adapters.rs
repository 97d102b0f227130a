//! Loads, swaps and unloads adapters while serving. A change is a version in the ledger, which every server follows.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use axum::http::StatusCode;
use pavio_ledger::{Adapter, AdapterChange, DatasetId, History, Version, check_adapter_name};
use pavio_runtime::ServedModel;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::app::App;
use crate::app::deployment::Deployment;
use crate::error::ApiError;
use crate::governance::fingerprints;
use crate::limits::MAX_ADAPTERS;

/// So that a new version is mostly loaded before a request has to wait for it.
const FOLLOW_PERIOD: Duration = Duration::from_secs(1);

/// How far this server has followed the ledger.
#[derive(Default)]
pub struct Followed {
    /// Held through a change, so that changes are made in the ledger's order.
    turn: Mutex<()>,
    versions: RwLock<BTreeMap<String, i64>>,
}

impl Followed {
    fn has(&self, version: &Version<Adapter>) -> bool {
        self.versions.read().unwrap_or_else(PoisonError::into_inner).get(&version.name)
            >= Some(&version.version)
    }

    fn note(&self, version: &Version<Adapter>) {
        self.versions
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(version.name.clone(), version.version);
    }
}

pub fn describe(name: &str, model: &ServedModel) -> Value {
    json!({"name": name, "fingerprints": fingerprints(model)})
}

/// Copies a folder inside the adapter folder to the ledger, and gives the digest of its files.
pub async fn store(app: &App, path: &str) -> Result<String, ApiError> {
    let Some(folder) = &app.adapter_folder else {
        let message = "this route reads no folder of this server; restart it with --lora-dir DIR, or use `pavio adapters add`";
        return Err(ApiError::new(StatusCode::FORBIDDEN, "no_adapter_folder", message));
    };
    app.governance.ledger.store_adapter_files(&inside(folder, path)?).await.map_err(|error| match error {
        pavio_ledger::Error::Invalid(_) | pavio_ledger::Error::File { .. } => invalid_adapter(error),
        other => other.into(),
    })
}

/// The version is added only if this server can load it. `actor` is the name of the key that asks.
pub async fn load(
    app: &Arc<App>,
    actor: &str,
    name: &str,
    files: &str,
    dataset: Option<DatasetId>,
) -> Result<Value, ApiError> {
    let _turn = app.adapters.turn.lock().await;
    follow_in_turn(app).await?;
    check_name(app, name)?;
    let model = read(app, files).await?;
    let mut description = describe(name, &model);
    let adapter = Adapter { files: Some(files.to_owned()), replaces: None, dataset };
    description["version"] = commit(app, actor, name, adapter, Some(model)).await?.into();
    Ok(description)
}

pub async fn unload(app: &Arc<App>, actor: &str, name: &str) -> Result<Value, ApiError> {
    let _turn = app.adapters.turn.lock().await;
    follow_in_turn(app).await?;
    let model = app.runtime.models.adapters().get(name).cloned().ok_or_else(|| {
        let message = format!("no adapter is named `{name:.200}`; GET /admin/adapters lists them");
        ApiError::not_found("adapter_not_found", message)
    })?;
    commit(app, actor, name, Adapter::default(), None).await?;
    Ok(describe(name, &model))
}

/// The ledger comes first, so that there is no change that a restart would undo, or without a record.
async fn commit(
    app: &App,
    actor: &str,
    name: &str,
    adapter: Adapter,
    model: Option<ServedModel>,
) -> Result<i64, ApiError> {
    let adapter = Adapter { replaces: Some(app.runtime.models.given(name).fingerprint), ..adapter };
    let version = app.governance.ledger.change_adapter(name, AdapterChange::Set(adapter), actor).await?;
    app.runtime.models.set_adapter(name, model);
    app.adapters.note(&version);
    Ok(version.version)
}

/// Returns once `name` serves what the ledger says, so that no request gets a version that has been replaced.
pub async fn catch_up(app: &Arc<App>, deployment: &Deployment, name: &str) -> Result<(), ApiError> {
    let models = &app.runtime.models;
    let names = [vec![name.to_owned()], models.given(models.served_name(name)).names].concat();
    let mut latest = names.iter().filter_map(|name| deployment.adapters.get(name)).map(History::latest);
    if latest.all(|version| app.adapters.has(version)) { Ok(()) } else { Ok(follow(app).await?) }
}

/// Makes the changes that this server has not made yet. A client that leaves does not stop it halfway.
pub async fn follow(app: &Arc<App>) -> Result<(), pavio_ledger::Error> {
    let app = app.clone();
    let following = tokio::spawn(async move {
        let _turn = app.adapters.turn.lock().await;
        follow_in_turn(&app).await
    });
    following.await.unwrap_or_else(|_| Err(pavio_ledger::Error::no_answer()))
}

pub async fn keep_following(app: Arc<App>) {
    loop {
        tokio::time::sleep(FOLLOW_PERIOD).await;
        // A ledger that cannot be read cannot be written either, which the recorder reports.
        let _ = follow(&app).await;
    }
}

async fn follow_in_turn(app: &Arc<App>) -> Result<(), pavio_ledger::Error> {
    let deployment = app.deployment.current(&app.governance.ledger).await?;
    let mut news =
        Vec::from_iter(deployment.adapters.values().map(History::latest).filter(|it| !app.adapters.has(it)));
    news.sort_by_key(|version| version.seq);
    for version in news {
        apply(app, version).await?;
        app.adapters.note(version);
    }
    Ok(())
}

/// A name whose new version cannot be loaded is not served at all, as its clients would take the old one for it.
async fn apply(app: &Arc<App>, version: &Version<Adapter>) -> Result<(), pavio_ledger::Error> {
    let (models, Version { name, version: number, definition, .. }) = (&app.runtime.models, version);
    let files = match definition {
        None if models.was_given(name) => return Ok(()),
        Some(Adapter { replaces: Some(replaced), .. }) if *replaced != models.given(name).fingerprint => {
            tracing::warn!(
                "the adapter `{name}` was changed while serving, but the command line now gives other weights, which \
                 win; add it again, or forget the change with --reset-adapters"
            );
            return Ok(());
        }
        _ => definition.as_ref().and_then(|adapter| adapter.files.as_deref()),
    };
    let loaded = match files {
        Some(_) if let Err(refusal) = check_name(app, name) => Err(refusal),
        Some(files) => read(app, files).await.map(Some),
        None => Ok(None),
    };
    match &loaded {
        Ok(Some(_)) => tracing::info!("the adapter `{name}` is the ledger's version {number}"),
        Ok(None) => tracing::info!("the adapter `{name}` is not served, as it was removed"),
        Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => {
            return Err(pavio_ledger::Error::no_answer());
        }
        Err(error) => tracing::error!(
            "the adapter `{name}` is not served, as its version {number} cannot be loaded: {}. Add it again, or run \
             `pavio adapters undo {name}`",
            error.message
        ),
    }
    models.set_adapter(name, loaded.ok().flatten());
    Ok(())
}

async fn read(app: &Arc<App>, files: &str) -> Result<ServedModel, ApiError> {
    let no_copy = |cause: &dyn std::fmt::Display| {
        ApiError::internal(format!(
            "the adapter cannot be copied to a temporary folder ({cause}); set TMPDIR to one with room"
        ))
    };
    let folder = tempfile::tempdir().map_err(|error| no_copy(&error))?;
    app.governance.ledger.fetch_adapter_files(files, folder.path()).await.map_err(|error| match error {
        pavio_ledger::Error::File { cause, .. } => no_copy(&cause),
        other => other.into(),
    })?;
    let shared = app.clone();
    let work = move || {
        let without_copy = |error: pavio_runtime::LoadError| {
            invalid_adapter(error.to_string().replace(&*folder.path().to_string_lossy(), "ADAPTER"))
        };
        shared.runtime.load_adapter(folder.path()).map_err(without_copy)
    };
    app.adapter_workers.run(work).await
}

fn invalid_adapter(cause: impl ToString) -> ApiError {
    ApiError::bad_request("invalid_adapter", "path", cause.to_string())
}

pub fn check_name(app: &App, name: &str) -> Result<(), ApiError> {
    let models = &app.runtime.models;
    // The command line takes any name, and one that was unloaded can be loaded again.
    if models.adapters().contains_key(name) || models.was_given(name) {
        return Ok(());
    }
    check_adapter_name(name).map_err(|error| ApiError::invalid("name", error))?;
    let reason = if models.has(name) {
        "the base or an encoder has this name; choose another".to_owned()
    } else if app.upstreams.find(name).is_some() {
        "it would pass for an upstream's model; choose another".to_owned()
    } else if models.adapters().len() >= MAX_ADAPTERS {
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
