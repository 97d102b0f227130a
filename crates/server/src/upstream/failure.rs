//! An upstream's failure, as this server's client should hear of it.

use std::sync::LazyLock;

use axum::http::StatusCode;
use pavio_api::ErrorDetail;
use pavio_client::text::head;
use pavio_client::{Failure, NO_QUOTA};
use pavio_ledger::RequestRecord;
use regex::Regex;

use super::Upstream;
use crate::error::{ApiError, INSUFFICIENT_QUOTA, TOO_LONG};

/// The code of a refusal that blames the route, and not the model.
pub const NO_SUCH_ROUTE: &str = "upstream_lacks_route";
const MAX_MESSAGE_CHARS: usize = 2000;

static SAYS_TOO_LONG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("(?i)context[ _](length|window|size|limit)|prompt is too long").expect("a valid pattern")
});

impl Upstream {
    fn error(&self, status: StatusCode, code: &'static str, what: impl std::fmt::Display) -> ApiError {
        ApiError::new(status, code, format!("the upstream `{}` {what}", self.name))
    }

    pub(super) fn silent(&self) -> ApiError {
        let what = format!("said nothing for {:?}; try again, or raise --upstream-timeout", self.timeout);
        self.error(StatusCode::GATEWAY_TIMEOUT, "upstream_timeout", what)
    }

    pub(super) fn broke_off(&self, cause: &str) -> ApiError {
        let what = format!("broke off its reply: {}; try again", head(cause, MAX_MESSAGE_CHARS));
        self.error(StatusCode::BAD_GATEWAY, "upstream_failed", what)
    }

    /// An error that came in place of a reply, or within one, under status 200.
    pub(super) fn reported(&self, detail: ErrorDetail) -> ApiError {
        match is_too_long(&detail) {
            true => self.refusal(StatusCode::BAD_REQUEST, detail),
            false => self.broke_off(&detail.message),
        }
    }

    pub(super) fn explain(&self, failure: Failure) -> ApiError {
        match failure {
            // A client may not know where it is.
            Failure::Unreachable(cause) => {
                tracing::warn!("the upstream `{}` is down: {cause}", self.name);
                let what = "cannot be reached; try again, or ask the operator to check --upstream";
                self.error(StatusCode::BAD_GATEWAY, RequestRecord::UNREACHABLE, what)
            }
            Failure::Refused { status, detail, retry_after } => {
                let seconds = retry_after.map(|time| time.as_secs_f64().ceil() as u32);
                ApiError { retry_after: seconds, ..self.refusal(status, detail) }
            }
            lost => self.broke_off(lost.to_string().trim_start_matches("the server gave no usable reply: ")),
        }
    }

    fn refusal(&self, status: StatusCode, mut detail: ErrorDetail) -> ApiError {
        let said = format!("answered {}: {}", status.as_u16(), head(&detail.message, MAX_MESSAGE_CHARS));
        let blames_model =
            detail.code.as_deref() == Some("model_not_found") || detail.message.contains("model");
        let code = match status.as_u16() {
            // The client would take it for a refusal of its own key, and the message may quote part of the other.
            401 | 403 => {
                let variable = Self::key_variable(&self.name);
                let what = format!(
                    "refused this server's key with {}; the operator should check {variable}",
                    status.as_u16()
                );
                return self.error(StatusCode::BAD_GATEWAY, "upstream_key_refused", what);
            }
            300..=399 => {
                let what = "redirects, which is never followed; the operator should check --upstream";
                return self.error(StatusCode::BAD_GATEWAY, "upstream_failed", what);
            }
            404 if blames_model => "upstream_lacks_model",
            404 | 405 | 501 => {
                let what = format!("{said}; the operator should check its URL, which for most ends in /v1");
                return self.error(StatusCode::BAD_GATEWAY, NO_SUCH_ROUTE, what);
            }
            402 => INSUFFICIENT_QUOTA,
            429 if detail.code.as_deref() == Some(NO_QUOTA) || detail.kind == NO_QUOTA => INSUFFICIENT_QUOTA,
            429 | 529 => "upstream_busy",
            408 | 500.. => return self.error(StatusCode::BAD_GATEWAY, "upstream_failed", said),
            _ if is_too_long(&detail) => TOO_LONG,
            _ => "upstream_refused",
        };
        // Clients match these words, so the message stays as it came.
        let message = match code {
            TOO_LONG | "upstream_refused" => head(&detail.message, MAX_MESSAGE_CHARS).to_owned(),
            _ => format!("the upstream `{}` {said}", self.name),
        };
        detail.code = detail.code.filter(|_| code != TOO_LONG);
        ApiError {
            param: detail.param.take(),
            relayed: Some(Box::new(detail)),
            ..ApiError::new(status, code, message)
        }
    }

    /// The variable that holds the key of the upstream with this name.
    pub fn key_variable(name: &str) -> String {
        format!("PAVIO_UPSTREAM_{}_KEY", name.to_uppercase().replace('-', "_"))
    }
}

fn is_too_long(detail: &ErrorDetail) -> bool {
    detail.code.as_deref() == Some(TOO_LONG) || SAYS_TOO_LONG.is_match(&detail.message)
}
