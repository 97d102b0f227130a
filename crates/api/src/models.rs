//! The reply of `GET /v1/models`.

use serde::{Deserialize, Serialize};

use crate::lenient;

/// The models that a server has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "object", rename = "list")]
#[non_exhaustive]
pub struct ModelList {
    /// One for each name.
    #[serde(deserialize_with = "lenient::or_default")]
    pub data: Vec<Model>,
}

/// A name that a server answers to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "object", rename = "model")]
#[non_exhaustive]
pub struct Model {
    /// What to send as a request's `model`.
    pub id: String,
    /// Seconds since 1970.
    #[serde(default, deserialize_with = "lenient::seconds")]
    pub created: u64,
    /// Who provides it.
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub owned_by: String,
    /// The most tokens that a request may hold, its reply included. An extension of open-weight servers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_model_len: Option<u64>,
    /// `embedding` for a model that cannot chat. An extension.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}
