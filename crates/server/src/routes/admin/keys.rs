//! `/admin/keys`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use pavio_ledger::{Key, KeySettings};
use serde_json::{Value, json};

use super::{Fields, Name};
use crate::app::App;
use crate::body::read_at;
use crate::error::ApiError;
use crate::governance::Call;

pub(super) async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"data": app.governance.ledger.keys().await?})))
}

pub(super) async fn create(
    State(app): State<Arc<App>>,
    call: Call,
    Fields(mut fields): Fields,
) -> Result<Json<Value>, ApiError> {
    let name: String = read_at("name", &fields.remove("name").ok_or_else(|| ApiError::missing("name"))?)?;
    let settings = KeySettings::default().with(&fields)?;
    let key = app.governance.ledger.create_key(&name, &settings, call.scope()).await?;
    Ok(Json(json!({"name": name, "key": key})))
}

pub(super) async fn update(
    State(app): State<Arc<App>>,
    call: Call,
    Name(name): Name,
    Fields(changes): Fields,
) -> Result<Json<Key>, ApiError> {
    Ok(Json(app.governance.ledger.update_key(&name, &changes, call.scope()).await?))
}

pub(super) async fn revoke(
    State(app): State<Arc<App>>,
    call: Call,
    Name(name): Name,
) -> Result<Json<Key>, ApiError> {
    Ok(Json(app.governance.ledger.revoke_key(&name, call.scope()).await?))
}
