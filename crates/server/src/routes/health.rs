//! `GET /health`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::app::App;
use crate::error::ApiError;

pub async fn check(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    if !app.runtime.is_alive() {
        return Err(ApiError::engine_stopped());
    }
    app.governance.recorder.check()?;
    let stats = app.runtime.stats();
    Ok(Json(json!({
        "status": "ok",
        "num_running": stats.num_running,
        "num_waiting": stats.num_waiting,
        "num_blocks": stats.num_blocks,
        "num_used_blocks": stats.num_used_blocks,
        "num_preemptions": stats.num_preemptions,
        "num_generated_tokens": stats.num_generated_tokens,
        "num_draft_tokens": stats.num_draft_tokens,
        "num_accepted_draft_tokens": stats.num_accepted_draft_tokens,
    })))
}
