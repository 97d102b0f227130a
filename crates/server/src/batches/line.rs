//! Answers one line of a batch, through the same stages as a client's request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use pavio_ledger::{Part, Secret};
use serde_json::{Map, Value, json};

use super::batch::Batch;
use crate::app::{App, new_id};
use crate::body::{self, Body};
use crate::error::ApiError;
use crate::files::split::{REPEATED_ID, line_in};
use crate::governance::{Call, Destination};
use crate::limits::MAX_BODY_BYTES;
use crate::upstream::Wire;
use crate::{dialects, routing};

/// Before a line that found no room asks again.
const PAUSE: Duration = Duration::from_secs(1);

pub fn wire_of(endpoint: &str) -> Result<Wire, ApiError> {
    let found = Wire::ALL.into_iter().find(|wire| wire.route() == endpoint && *wire != Wire::Messages);
    found.ok_or_else(|| {
        ApiError::invalid(
            "endpoint",
            "expected /v1/chat/completions, /v1/responses, /v1/completions or /v1/embeddings",
        )
    })
}

/// The body in a line's fields, for a batch of `endpoint`.
pub fn body_of(mut line: Map<String, Value>, endpoint: &str) -> Result<Map<String, Value>, ApiError> {
    let text =
        |field: &str| body::read_at::<&str>(field, line.get(field).ok_or_else(|| ApiError::missing(field))?);
    text("custom_id")?;
    if !text("method")?.eq_ignore_ascii_case("POST") {
        return Err(ApiError::invalid("method", "expected POST"));
    }
    if text("url")? != endpoint {
        return Err(ApiError::invalid("url", format!("expected {endpoint}, the batch's endpoint")));
    }
    match line.remove("body") {
        Some(Value::Object(body)) if body.get("stream") == Some(&json!(true)) => {
            Err(ApiError::unsupported("body.stream", "a batch's replies go to a file; leave it out"))
        }
        Some(Value::Object(mut body)) => {
            // The output file has it already, and a second copy of each would fill the key's storage.
            if endpoint == "/v1/responses" && body.get("conversation").is_none_or(Value::is_null) {
                body.entry("store").or_insert(false.into());
            }
            Ok(body)
        }
        Some(_) => Err(ApiError::invalid("body", "expected an object")),
        None => Err(ApiError::missing("body")),
    }
}

/// A batch that this server runs.
pub struct Running {
    pub app: Arc<App>,
    pub batch: Batch,
    pub secret: Secret,
    pub input_secret: Secret,
}

/// Why a line has no reply.
enum Failure {
    /// It never reached its endpoint.
    Line(ApiError),
    Endpoint(ApiError),
}

impl Running {
    /// Stores the line's result with its record. It fails if the ledger or the engine does, and the line is then left for
    /// later. With `is_too_late` the result says only that.
    pub async fn answer(&self, place: i64, is_too_late: bool) -> Result<(), ApiError> {
        let Self { app, batch: Batch { object, details, .. }, secret, .. } = self;
        let wire = wire_of(&details.endpoint)?;
        let id_prefix = dialects::at(wire.route()).map_or("req_", |dialect| dialect.id_prefix);
        app.governance.recorder.check()?;
        // It begins before the line is read, so that an erasure reaches either it or the line.
        let call = Call::begin(
            app.clone(),
            id_prefix,
            format!("POST {}", details.endpoint),
            opentelemetry::Context::new(),
        );
        let key_refusal = call.admit_line(&object.key, &object.id).await.err();
        let refusal = key_refusal.or_else(|| is_too_late.then(too_late));

        let custom_id = Arc::new(OnceLock::new());
        let outcome = loop {
            match self.attempt(&call, place, wire, refusal.clone(), &custom_id).await {
                Err(Failure::Endpoint(error)) if error.is_mended_by_waiting() => {
                    tokio::time::sleep(PAUSE).await
                }
                outcome => break outcome,
            }
        };
        let error =
            outcome.as_ref().err().map(|(Failure::Line(error) | Failure::Endpoint(error))| error.clone());
        if let Some(error) = error.as_ref().filter(|error| error.status == StatusCode::SERVICE_UNAVAILABLE) {
            return call.settle(error.status.as_u16(), Some(error.code)).await.and(Err(error.clone()));
        }
        let file = if error.is_some() { &details.error_file } else { &details.output_file };
        let destination = Destination { batch: &object.id, file, secret, place, is_error: error.is_some() };
        call.store_result(destination, result_line(&call, place, custom_id.get(), outcome));
        call.settle(error.as_ref().map_or(200, |error| error.status.as_u16()), error.map(|error| error.code))
            .await
    }

    /// Gives the reply's body.
    async fn attempt(
        &self,
        call: &Call,
        place: i64,
        wire: Wire,
        refusal: Option<ApiError>,
        custom_id: &Arc<OnceLock<String>>,
    ) -> Result<String, Failure> {
        let body = self.read(call, place, custom_id.clone()).await.map_err(Failure::Line)?;
        refusal.map_or(Ok(()), |refusal| Err(Failure::Line(refusal)))?;
        let reply =
            routing::respond(self.app.clone(), call.clone(), body, wire).await.map_err(Failure::Endpoint)?;
        let bytes = axum::body::to_bytes(reply.into_body(), usize::MAX).await.expect("it is in memory");
        Ok(String::from_utf8(bytes.into()).expect("it is JSON"))
    }

    async fn read(
        &self,
        call: &Call,
        place: i64,
        custom_id: Arc<OnceLock<String>>,
    ) -> Result<Body, ApiError> {
        let Self { app, batch: Batch { object, details, .. }, input_secret, .. } = self;
        // The batch's own share, so that its key's other requests never wait for it.
        let _memory = app.memory.receiving.take(&object.id, MAX_BODY_BYTES).await;
        let found =
            app.governance.ledger.parts(&details.input_file, input_secret, place..place + 1).await?.pop();
        let gone = || {
            ApiError::not_found("request_not_found", "it was erased, or its file was deleted or has expired")
        };
        let Part { subjects, time, bytes, remark, .. } = found.ok_or_else(gone)?;
        call.note_source(&subjects, time);
        call.note_stored(&format!("{}.{place}", details.input_file));
        let endpoint = details.endpoint.clone();
        let unwrap = move |line: Map<String, Value>| {
            if let Some(id) = line.get("custom_id").and_then(Value::as_str) {
                custom_id.get_or_init(|| id.to_owned());
            }
            if remark == REPEATED_ID {
                return Err(ApiError::bad_request(
                    "duplicate_custom_id",
                    "custom_id",
                    "an earlier request has its `custom_id`",
                ));
            }
            body_of(line, &endpoint)
        };
        Body::admit(app, call, line_in(&bytes).to_vec(), unwrap).await
    }
}

fn too_late() -> ApiError {
    ApiError::new(
        StatusCode::REQUEST_TIMEOUT,
        "batch_expired",
        "it had not run within the batch's 24 hours; send it again",
    )
}

fn result_line(
    call: &Call,
    place: i64,
    custom_id: Option<&String>,
    outcome: Result<String, Failure>,
) -> String {
    let response = |status: StatusCode, body: String| {
        format!(r#"{{"status_code":{},"request_id":"{}","body":{body}}}"#, status.as_u16(), call.id())
    };
    let (response, error) = match outcome {
        Ok(body) => (response(StatusCode::OK, body), Value::Null),
        Err(Failure::Endpoint(error)) => {
            (response(error.status, json!(error.into_body()).to_string()), Value::Null)
        }
        Err(Failure::Line(ApiError { code, param, message, .. })) => {
            let message = format!("request {} of the file: {message}", place + 1);
            ("null".to_owned(), json!({"code": code, "message": message, "param": param}))
        }
    };
    let (id, custom_id) = (new_id("batch_req_"), json!(custom_id));
    pavio_ledger::as_one_line(format!(
        r#"{{"id":"{id}","custom_id":{custom_id},"response":{response},"error":{error}}}"#
    ))
}
