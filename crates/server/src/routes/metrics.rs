//! `GET /metrics`

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;

use crate::app::App;
use crate::error::ApiError;
use crate::listen::Transport;
use crate::metrics;

/// It needs no key, and a server that speaks TLS itself has no proxy to keep it from the internet.
pub async fn scrape(
    State(app): State<Arc<App>>,
    Extension(transport): Extension<Transport>,
) -> Result<impl IntoResponse, ApiError> {
    if transport == Transport::Tls {
        return Err(ApiError::not_found(
            "unknown_url",
            "scrape /metrics from the server's own machine, with http://",
        ));
    }
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&app)))
}
