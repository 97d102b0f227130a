//! The table of routes. Each has a file.

mod chat_completions;
mod completions;
mod conversation;
mod embeddings;
mod health;
mod models;
mod responses;
mod tokenize;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};

pub use self::responses::ResponseStore;
use crate::app::App;
use crate::error::ApiError;

pub fn all() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(chat_completions::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/embeddings", post(embeddings::create))
        .route("/v1/models", get(models::list))
        // A repository id holds a slash.
        .route("/v1/models/{*id}", get(models::retrieve))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/health", get(health::check))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {method} {:.200}; the base URL ends in /v1, under which this server has \
         /chat/completions, /completions, /responses, /embeddings and /models",
        uri.path()
    );
    ApiError::not_found("unknown_url", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{:.200} does not take {method}; the Allow header lists what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
