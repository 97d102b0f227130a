//! Reads a request's JSON within limits on time and memory, with errors that name the field at fault.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use pavio_chat::json::{self, Scanned};
use pavio_runtime::{Pool, Portion};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::{Instant, timeout_at};

use crate::app::App;
use crate::error::ApiError;
use crate::governance::{Call, files_named_in};
use crate::limits::{MAX_BODY_BYTES, MAX_BODY_TIME, MAX_JSON_VALUES, MAX_METADATA_BYTES, MAX_TOKEN_IDS};

/// How much of an unwanted body is read and dropped. Most clients read no reply until they have sent it all.
pub const MAX_DRAINED_BYTES: usize = 16 * MAX_BODY_BYTES;
/// A body up to this size takes no more than its connection's buffers, and too little time to be worth a worker.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// About the most that a request takes on its way to the engine: for a byte of text, which the tokenizer takes apart,
/// for a JSON value in all its copies, and for a token id.
const BYTES_PER_BYTE: usize = 100;
const BYTES_PER_VALUE: usize = 1500;
const BYTES_PER_TOKEN_ID: usize = 200;

/// A JSON object without its null fields, since null means "not set" in every dialect. Reading one puts its subject
/// on record, and its content if that is logged.
pub struct Body {
    fields: Value,
    /// For it and for all that is made of it.
    pub memory: Arc<Portion>,
}

/// A body that is on record already.
pub struct Retained {
    text: String,
    _memory: Portion,
}

impl Retained {
    pub async fn revive(&self, app: &App, call: &Call) -> Result<Body, ApiError> {
        let bytes = self.text.clone().into_bytes();
        Body::parse_in_share(app, call.scope(), bytes, |fields, memory| Ok(Body::new(fields, memory))).await
    }
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let call = Call::of(request.extensions());
        let (bytes, _received) =
            receive_into(request, MAX_BODY_BYTES, Some((&app.memory.receiving, call.scope()))).await?;
        Self::admit(app, &call, bytes, Ok).await
    }
}

/// Reads a whole body, but keeps none of one that passes `limit`.
pub async fn receive(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    Ok(receive_into(request, limit, None).await?.0)
}

/// Once a body is no longer small, it is read no further until `share`, a pool and a key, has room for all of it.
async fn receive_into(
    request: Request,
    limit: usize,
    mut share: Option<(&Pool, &str)>,
) -> Result<(Vec<u8>, Portion), ApiError> {
    let deadline = Instant::now() + MAX_BODY_TIME;
    let too_slow = |_| {
        let message = format!("the body did not arrive within {} s; send it again", MAX_BODY_TIME.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
    };
    let expected = request.body().size_hint().exact().map_or(limit, |size| size as usize);
    let mut chunks = request.into_body().into_data_stream();
    let (mut bytes, mut num_bytes, mut memory) = (Vec::new(), 0, Portion::default());
    while num_bytes <= MAX_DRAINED_BYTES
        && let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(too_slow)?
    {
        let chunk = chunk.map_err(|error| invalid_json(format!("the body cannot be read: {error}")))?;
        num_bytes += chunk.len();
        if num_bytes.max(expected) > limit {
            continue;
        }
        if let Some((pool, key)) = share.take_if(|_| num_bytes > SMALL_BODY_BYTES) {
            memory = timeout_at(deadline, pool.take(key, expected)).await.map_err(too_slow)?;
        }
        bytes.extend_from_slice(&chunk);
    }
    if num_bytes > limit {
        return Err(too_large(format!("the body is larger than {} MiB", limit >> 20)));
    }
    Ok((bytes, memory))
}

fn scan(bytes: &[u8]) -> Result<Scanned, ApiError> {
    let scanned = Scanned::new(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
    let counts = [
        (scanned.num_values, MAX_JSON_VALUES, "JSON values"),
        (scanned.num_token_ids, MAX_TOKEN_IDS, "token ids"),
    ];
    match counts.into_iter().find(|(count, limit, _)| count > limit) {
        Some((count, limit, what)) => {
            Err(too_large(format!("the body has {count} {what}, and the limit is {limit}")))
        }
        None => Ok(scanned),
    }
}

fn fields(scanned: Scanned) -> Result<Map<String, Value>, ApiError> {
    match scanned.parse() {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err(invalid_json("the body must be a JSON object")),
        Err(reason) => Err(invalid_json(format!("the body is not valid JSON in UTF-8: {reason}"))),
    }
}

pub fn object(bytes: &[u8]) -> Result<Map<String, Value>, ApiError> {
    fields(scan(bytes)?)
}

fn invalid_json(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
}

pub fn too_large(fault: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", format!("{fault}; send less at a time"))
}

/// A reply of JSON, which holds on to `memory` until its client has read it.
pub fn reply(data: &impl Serialize, memory: impl Send + 'static) -> Response {
    reply_text(json::restore_integers(serde_json::to_string(data).expect("replies are plain data")), memory)
}

/// As [`reply`], for JSON that is text already.
pub fn reply_text(text: String, memory: impl Send + 'static) -> Response {
    struct Owner<T>(String, T);
    impl<T> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    ([(CONTENT_TYPE, "application/json")], Bytes::from_owner(Owner(text, memory))).into_response()
}

impl Body {
    pub fn new(mut fields: Map<String, Value>, memory: Portion) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self { fields: fields.into(), memory: memory.into() }
    }

    /// `unwrap` finds the body's fields in the object that `bytes` hold.
    pub async fn admit(
        app: &App,
        call: &Call,
        bytes: Vec<u8>,
        unwrap: impl FnOnce(Map<String, Value>) -> Result<Map<String, Value>, ApiError> + Send + 'static,
    ) -> Result<Self, ApiError> {
        let own_call = call.clone();
        let read = move |fields, memory| {
            let body = Self::new(unwrap(fields)?, memory);
            own_call.note_body(&body.fields).map(|()| (files_named_in(&body.fields), body))
        };
        let (files, body) = Self::parse_in_share(app, call.scope(), bytes, read).await?;
        call.tie_to_subjects(&files).await.map(|()| body)
    }

    /// Parses on a worker, once the key's share of memory has room for all that may be made of the fields.
    pub async fn parse_in_share<T: Send + 'static>(
        app: &App,
        key: &str,
        bytes: Vec<u8>,
        read: impl FnOnce(Map<String, Value>, Portion) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let num_bytes = bytes.len();
        let scanned = match num_bytes {
            ..=SMALL_BODY_BYTES => scan(&bytes)?,
            _ => app.text_workers.run_for(key, move |_| scan(&bytes)).await?,
        };
        let needed = BYTES_PER_BYTE * num_bytes
            + BYTES_PER_VALUE * scanned.num_values
            + BYTES_PER_TOKEN_ID * scanned.num_token_ids;
        let memory = app.memory.preparing.take(key, needed).await;
        app.text_workers.run_for(key, move |_| read(fields(scanned)?, memory)).await
    }

    /// A copy as text, which takes far less memory, for a second attempt.
    pub fn retain(&self, app: &App, call: &Call) -> Result<Retained, ApiError> {
        let text = json::to_string(&self.fields);
        Ok(Retained { _memory: app.memory.kept.take_now(call.scope(), text.len())?, text })
    }

    pub fn fields(&self) -> &Value {
        &self.fields
    }

    pub fn into_parts(self) -> (Value, Arc<Portion>) {
        (self.fields, self.memory)
    }

    pub fn remove(&mut self, field: &str) -> Option<Value> {
        self.fields.as_object_mut()?.shift_remove(field)
    }

    pub fn is_streamed(&self) -> bool {
        self.fields["stream"] == true
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        Ok(Self::new(object(bytes)?, Portion::default()))
    }

    pub fn get(&self, field: &str) -> Option<&Value> {
        self.fields.get(field)
    }

    pub fn get_mut(&mut self, field: &str) -> Option<&mut Value> {
        self.fields.get_mut(field)
    }

    pub fn set(&mut self, field: &str, value: Value) {
        self.fields[field] = value;
    }

    /// Reads the fields that `T` knows, and ignores the others.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ApiError> {
        read_at("", &self.fields)
    }

    /// The client's own labels for something that is stored.
    pub fn metadata(&self) -> Result<Map<String, Value>, ApiError> {
        let Some(metadata) = self.get("metadata") else { return Ok(Map::new()) };
        if metadata.to_string().len() > MAX_METADATA_BYTES {
            return Err(ApiError::invalid(
                "metadata",
                format!("it may take {MAX_METADATA_BYTES} bytes at most"),
            ));
        }
        read_at("metadata", metadata)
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

/// The list that lies at `param`, without a copy.
pub fn list_at<'a>(param: &str, list: Option<&'a Value>) -> Result<&'a [Value], ApiError> {
    let list = list.ok_or_else(|| ApiError::missing(param))?;
    list.as_array().map(Vec::as_slice).ok_or_else(|| ApiError::invalid(param, "expected a list"))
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

pub fn within<T: PartialOrd + Display>(
    param: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, ApiError> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(ApiError::invalid(
        param,
        format!("expected a value from {} to {}, got {value}", range.start(), range.end()),
    ))
}
