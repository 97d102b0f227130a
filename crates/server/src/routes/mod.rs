//! The table of routes. Each has a file.

mod admin;
mod chat_completions;
mod completions;
mod console;
pub mod conversation;
mod embeddings;
mod health;
mod metrics;
mod models;
mod open_requests;
mod responses;
mod tokenize;

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Router, middleware};

use crate::app::App;
use crate::error::ApiError;
use crate::governance;
use open_requests::OpenRequests;

const CHAT_COMPLETIONS: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";

pub fn all(app: Arc<App>, num_connections: usize) -> Router {
    let governed = Router::new()
        .route(CHAT_COMPLETIONS, post(chat_completions::create))
        .route(COMPLETIONS, post(completions::create))
        .route(RESPONSES, post(responses::create))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/embeddings", post(embeddings::create))
        .route("/v1/models", get(models::list))
        // A repository id holds a slash.
        .route("/v1/models/{*id}", get(models::retrieve))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .merge(admin::routes())
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(OpenRequests::new(num_connections), open_requests::limit))
        .layer(middleware::from_fn_with_state(app.clone(), governance::gate));
    // These need no key and leave no record.
    let open = Router::new()
        .route("/health", get(health::check))
        .route("/metrics", get(metrics::scrape))
        .merge(console::routes())
        .method_not_allowed_fallback(wrong_method);
    governed.merge(open).with_state(app)
}

/// How the id of a reply starts, and so that of its audit record.
pub fn id_prefix(route: &str) -> &'static str {
    match route {
        CHAT_COMPLETIONS => "chatcmpl-",
        COMPLETIONS => "cmpl-",
        RESPONSES => "resp_",
        _ => "req_",
    }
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
