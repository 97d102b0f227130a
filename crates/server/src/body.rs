//! Reads a request's JSON, with errors that name the field at fault.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::app::App;
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::MAX_BODY_BYTES;

/// How much of an unwanted body is read and dropped. Most clients read no reply until they have sent it all.
const MAX_DRAINED_BYTES: usize = 16 * MAX_BODY_BYTES;

/// A JSON object without its null fields, since null means "not set" in every dialect. Reading one puts its subject
/// on record, and its content if that is logged.
pub struct Body(Value);

impl FromRequest<Arc<App>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let call = Call::of(request.extensions());
        let bytes = receive(request, MAX_BODY_BYTES).await?;
        let work = move || {
            let body = Self::parse(&bytes)?;
            call.note_body(&body.0).map(|()| body)
        };
        app.text_workers.run(work).await
    }
}

/// Reads a whole body, but keeps none of one that passes `limit`.
pub async fn receive(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let mut chunks = request.into_body().into_data_stream();
    let (mut bytes, mut num_bytes) = (Vec::new(), 0);
    while num_bytes <= MAX_DRAINED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(|error| invalid_json(format!("the body cannot be read: {error}")))?;
        num_bytes += chunk.len();
        if num_bytes <= limit {
            bytes.extend_from_slice(&chunk);
        }
    }
    if num_bytes > limit {
        let message = format!("the body is larger than {} MiB; send less at a time", limit >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
    }
    Ok(bytes)
}

pub fn object(bytes: &[u8]) -> Result<Map<String, Value>, ApiError> {
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err(invalid_json("the body must be a JSON object")),
        Err(error) => Err(invalid_json(format!("the body is not valid JSON in UTF-8: {error}"))),
    }
}

fn invalid_json(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
}

impl Body {
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        let mut fields = object(bytes)?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields.into()))
    }

    pub fn get(&self, field: &str) -> Option<&Value> {
        self.0.get(field)
    }

    pub fn set_default(&mut self, field: &str, value: &str) {
        if self.get(field).is_none() {
            self.0[field] = value.into();
        }
    }

    /// Reads the fields that `T` knows, and ignores the others.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ApiError> {
        read_at("", &self.0)
    }

    /// Refuses each `(field, reason)` that is set to anything but false or empty.
    pub fn refuse(&self, fields: &[(&str, &str)]) -> Result<(), ApiError> {
        let is_set = |value: &Value| match value {
            Value::Bool(set) => *set,
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            _ => true,
        };
        match fields.iter().find(|(field, _)| self.get(field).is_some_and(is_set)) {
            Some((field, reason)) => Err(ApiError::unsupported(field, reason)),
            None => Ok(()),
        }
    }
}

/// Reads a part of a body that lies at `param`.
pub fn read_at<'a, T: Deserialize<'a>>(param: &str, value: &'a Value) -> Result<T, ApiError> {
    let join = |outer: &str, inner: &str| match inner {
        "." => outer.to_owned(),
        _ if outer.is_empty() || inner.starts_with('[') => format!("{outer}{inner}"),
        _ => format!("{outer}.{inner}"),
    };
    serde_path_to_error::deserialize(value).map_err(|error| {
        let param = join(param, &error.path().to_string());
        let reason = error.inner().to_string();
        if let Some(field) = reason.strip_prefix("missing field `") {
            return ApiError::missing(join(&param, field.trim_end_matches('`')));
        }
        // What comes before these words quotes the value, which may be a whole prompt.
        match reason.rsplit_once(", expected ") {
            Some((_, expected)) => ApiError::invalid(param, format!("expected {}", in_json_terms(expected))),
            None => ApiError::invalid(param, reason),
        }
    })
}

fn in_json_terms(rust_type: &str) -> &str {
    match rust_type {
        "usize" | "u64" | "u32" => "a whole number, 0 or more",
        "i64" => "a whole number of at most 64 bits",
        "f32" | "f64" => "a number",
        "a sequence" => "a list",
        "a borrowed string" | "string or map" => "a string",
        _ if rust_type == "a map" || rust_type.starts_with("struct ") || rust_type.contains(" enum ") => {
            "an object"
        }
        _ => rust_type,
    }
}
