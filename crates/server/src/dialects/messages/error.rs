//! A failure, as Anthropic's clients read it.

use axum::http::StatusCode;
use pavio_chat::Overflow;
use serde_json::{Value, json};

use crate::error::{ApiError, INSUFFICIENT_QUOTA, TOO_LONG};

pub fn body(error: &ApiError, request_id: &str) -> Value {
    json!({"type": "error", "error": {"type": kind(error), "message": message(error)}, "request_id": request_id})
}

fn kind(error: &ApiError) -> &'static str {
    match error.status {
        _ if error.code == INSUFFICIENT_QUOTA => "billing_error",
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::REQUEST_TIMEOUT => "timeout_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.as_u16() == 529 => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    }
}

/// Claude Code compacts its history only on these words, and reads from the two counts how much must go.
fn message(error: &ApiError) -> String {
    match error.overflow {
        Some(Overflow { max_context, num_tokens, is_whole }) => {
            let bound = if is_whole { "" } else { "at least " };
            format!("prompt is too long: {bound}{num_tokens} tokens > {} maximum", max_context - 1)
        }
        None if error.code == TOO_LONG && !error.message.starts_with("prompt is too long") => {
            format!("prompt is too long: {}", error.message)
        }
        None => error.message.clone(),
    }
}
