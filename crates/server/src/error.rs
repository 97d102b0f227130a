//! Failures, in the shape and with the statuses that OpenAI's clients expect.

use std::fmt::Display;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use pavio_api::{ErrorDetail, ErrorResponse};
use pavio_chat::{Overflow, RequestError};
use pavio_runtime::{JobError, SubmitError};

/// A message may quote the request, so it goes to the client and never to the log.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub param: Option<String>,
    pub message: String,
    pub overflow: Option<Overflow>,
    /// In seconds.
    pub retry_after: Option<u32>,
    /// An upstream's own type and code, which its clients know. The record gets only `code`, which is ours.
    pub relayed: Option<Box<ErrorDetail>>,
}

pub const INSUFFICIENT_QUOTA: &str = "insufficient_quota";
pub const TOO_LONG: &str = "context_length_exceeded";

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            param: None,
            message: message.into(),
            overflow: None,
            retry_after: None,
            relayed: None,
        }
    }

    /// A refusal that waiting mends.
    pub fn retry_later(code: &'static str, seconds: u64, message: impl Into<String>) -> Self {
        Self {
            retry_after: Some(u32::try_from(seconds).unwrap_or(u32::MAX)),
            ..Self::new(StatusCode::TOO_MANY_REQUESTS, code, message)
        }
    }

    pub fn insufficient_quota(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, INSUFFICIENT_QUOTA, message)
    }

    pub fn with_param(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn bad_request(code: &'static str, param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message).with_param(param)
    }

    pub fn invalid(param: impl Display, reason: impl Display) -> Self {
        Self::bad_request("invalid_value", param.to_string(), format!("invalid `{param}`: {reason}"))
    }

    pub fn missing(param: impl Display) -> Self {
        Self::bad_request("missing_required_parameter", param.to_string(), format!("`{param}` is required"))
    }

    /// Something that the hosted API does and this server does not.
    pub fn unsupported(param: impl Display, reason: impl Display) -> Self {
        Self::bad_request("unsupported_value", param.to_string(), format!("unsupported `{param}`: {reason}"))
    }

    pub fn not_found(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, code, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
    }

    /// Names the prompt's field as the dialect does.
    fn from_engine(error: SubmitError, prompt_param: &str) -> Self {
        let message = error.to_string();
        match error {
            SubmitError::PromptTooLong { prompt_tokens, max_context } => RequestError::too_long(
                prompt_param,
                Overflow { max_context, num_tokens: prompt_tokens, is_whole: true },
            )
            .into(),
            SubmitError::EmptyPrompt | SubmitError::UnknownPromptToken { .. } => {
                Self::bad_request("invalid_value", prompt_param, message)
            }
            SubmitError::UnknownBiasToken { .. } => Self::bad_request("invalid_value", "logit_bias", message),
            SubmitError::QueueFull { .. } => Self::retry_later("queue_full", 1, message),
            SubmitError::Stopped => Self::engine_stopped(),
        }
    }

    pub fn engine_stopped() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", SubmitError::Stopped.to_string())
    }

    /// Whether the same request would get through later.
    pub fn is_mended_by_waiting(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS && self.code != INSUFFICIENT_QUOTA
    }

    pub fn into_body(self) -> ErrorResponse {
        let mut body = ErrorResponse::default();
        body.error.kind = match self.status {
            _ if self.code == INSUFFICIENT_QUOTA => INSUFFICIENT_QUOTA,
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        }
        .to_owned();
        body.error.code = Some(self.code.to_owned());
        if let Some(relayed) = self.relayed {
            body.error.code = relayed.code.or(body.error.code);
            body.error.kind = if relayed.kind.is_empty() { body.error.kind } else { relayed.kind };
        }
        body.error.param = self.param;
        body.error.message = self.message;
        body
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        match error.code {
            RequestError::MEMORY_FULL => Self::retry_later(error.code, 1, error.message),
            code => Self { overflow: error.overflow, ..Self::bad_request(code, error.param, error.message) },
        }
    }
}

impl From<JobError> for ApiError {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Request(error) => error.into(),
            JobError::NotQueued { error, prompt_param } => Self::from_engine(error, prompt_param),
            JobError::Failed(message) => Self::internal(message),
            JobError::Stopped => Self::engine_stopped(),
        }
    }
}

impl From<pavio_ledger::Error> for ApiError {
    fn from(error: pavio_ledger::Error) -> Self {
        use pavio_ledger::Error;
        let message = error.to_string();
        match error {
            Error::Invalid(_) => Self::new(StatusCode::BAD_REQUEST, "invalid_value", message),
            Error::KeyExists(_) => Self::new(StatusCode::CONFLICT, "key_exists", message),
            Error::UnknownKey(_) => Self::not_found("key_not_found", message),
            Error::UnknownName { .. } => Self::not_found("not_found", message),
            Error::UnknownRecord(_) => Self::not_found("record_not_found", message),
            _ => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "ledger_unavailable",
                format!(
                    "{message}. No request is answered without its audit record; the operator should check the ledger's disk or database"
                ),
            ),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let header = match self.retry_after {
            Some(seconds) => Some((header::RETRY_AFTER, seconds.into())),
            // OpenAI's clients retry every 429 unless this tells them not to.
            None if self.code == INSUFFICIENT_QUOTA => {
                Some((HeaderName::from_static("x-should-retry"), HeaderValue::from_static("false")))
            }
            None if self.status == StatusCode::UNAUTHORIZED => {
                Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
            }
            None if self.status == StatusCode::REQUEST_TIMEOUT => {
                Some((header::CONNECTION, HeaderValue::from_static("close")))
            }
            None => None,
        };
        // The gate finds it there, for the audit record and for a client that expects another shape.
        let itself = Extension(self.clone());
        (self.status, HeaderMap::from_iter(header), itself, Json(self.into_body())).into_response()
    }
}
