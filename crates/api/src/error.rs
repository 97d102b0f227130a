//! The body of a failed request.

use serde::{Deserialize, Serialize};

use crate::lenient;

/// The body of a failed request, and the last event of a stream that fails.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ErrorResponse {
    /// What went wrong.
    #[serde(deserialize_with = "detail")]
    pub error: ErrorDetail,
}

/// Some servers give the message alone.
fn detail<'de, D: serde::Deserializer<'de>>(input: D) -> Result<ErrorDetail, D::Error> {
    match serde_json::Value::deserialize(input)? {
        serde_json::Value::String(message) => Ok(ErrorDetail { message, ..ErrorDetail::default() }),
        other => serde_json::from_value(other).map_err(serde::de::Error::custom),
    }
}

/// What went wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ErrorDetail {
    /// The cause, for a person to read.
    #[serde(deserialize_with = "lenient::text")]
    pub message: String,
    /// The broad class, such as `invalid_request_error`.
    #[serde(rename = "type", deserialize_with = "lenient::text")]
    pub kind: String,
    /// The field at fault.
    #[serde(deserialize_with = "lenient::optional_text")]
    pub param: Option<String>,
    /// The cause, for a program to match, such as `context_length_exceeded`.
    #[serde(deserialize_with = "lenient::optional_text")]
    pub code: Option<String>,
}
