//! `/admin/routes`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use pavio_ledger::{Route, RouteChange, Version};
use serde_json::{Value, json};

use super::{Fields, Name, to_its_end};
use crate::adapters;
use crate::app::App;
use crate::error::ApiError;
use crate::governance::Call;

type Changed = Result<Json<Version<Route>>, ApiError>;

pub(super) async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let deployment = app.deployment.current(&app.governance.ledger).await?;
    Ok(Json(json!({"data": Vec::from_iter(deployment.routes().map(|live| live.history.latest()))})))
}

pub(super) async fn history(State(app): State<Arc<App>>, Name(alias): Name) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"data": app.governance.ledger.history::<Route>(&alias).await?.0})))
}

/// A misspelt model would fail the route's clients, so it is refused.
pub(super) async fn set(
    State(app): State<Arc<App>>,
    call: Call,
    Name(alias): Name,
    fields: Fields,
) -> Changed {
    let route: Route = fields.read()?;
    route.check()?;
    adapters::follow(&app).await?;
    if let Some(model) = route.models().find(|model| !app.has_model(model)) {
        let upstreams = app.upstreams.names().map(|name| format!("{name}/MODEL"));
        let known = Vec::from_iter(app.runtime.models.names().into_iter().chain(upstreams)).join(", ");
        let message = format!("this server has no model `{model}`; a route may lead to: {known}");
        return Err(ApiError::not_found("model_not_found", message));
    }
    change(app, call, alias, RouteChange::Set(route)).await
}

pub(super) async fn undo(State(app): State<Arc<App>>, call: Call, Name(alias): Name) -> Changed {
    change(app, call, alias, RouteChange::Undo).await
}

pub(super) async fn delete(State(app): State<Arc<App>>, call: Call, Name(alias): Name) -> Changed {
    change(app, call, alias, RouteChange::Delete).await
}

async fn change(app: Arc<App>, call: Call, alias: String, change: RouteChange) -> Changed {
    to_its_end(async move { Ok(app.governance.ledger.change_route(&alias, change, call.scope()).await?) })
        .await
}
