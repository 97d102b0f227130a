//! The routes that a model answers, here and at a hosted API.

use serde_json::Value;

use crate::body::{read_at, within};
use crate::error::ApiError;
use crate::limits::MAX_CHOICES;

/// The hosted API's, for a raw prompt.
const DEFAULT_COMPLETION_TOKENS: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    Chat,
    Completions,
    Responses,
    Messages,
    Embeddings,
}

impl Wire {
    pub const ALL: [Self; 5] =
        [Self::Chat, Self::Completions, Self::Responses, Self::Messages, Self::Embeddings];

    pub fn route(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Embeddings => "/v1/embeddings",
        }
    }

    /// From a base URL.
    pub(super) fn path(self) -> &'static str {
        self.route().trim_start_matches("/v1/")
    }

    /// The fields that limit a reply's length, the most widely known first.
    pub(super) fn limit_fields(self) -> &'static [&'static str] {
        match self {
            Self::Chat => &["max_tokens", "max_completion_tokens"],
            Self::Completions | Self::Messages => &["max_tokens"],
            Self::Responses => &["max_output_tokens"],
            Self::Embeddings => &[],
        }
    }

    /// The most tokens that a body lets each reply have, unless it leaves that open.
    pub(super) fn stated_limit(self, body: &Value) -> Result<Option<u64>, ApiError> {
        let mut limit = None;
        for field in self.limit_fields() {
            limit = limit.max(read_at::<Option<u32>>(field, &body[field])?.map(u64::from));
        }
        Ok(match self {
            Self::Completions => limit.or(Some(DEFAULT_COMPLETION_TOKENS)),
            Self::Embeddings => Some(0),
            _ => limit,
        })
    }

    /// How many replies a body has the upstream write.
    pub(super) fn num_replies(self, body: &Value) -> Result<usize, ApiError> {
        let count = |field| {
            within(field, read_at::<Option<usize>>(field, &body[field])?.unwrap_or(1), 1..=MAX_CHOICES)
        };
        let prompts = body["prompt"].as_array().filter(|prompts| {
            self == Self::Completions && !body["prompt"][0].is_number() && !prompts.is_empty()
        });
        match self {
            Self::Embeddings => Ok(0),
            _ => {
                within("n", count("n")?.max(count("best_of")?) * prompts.map_or(1, Vec::len), 1..=MAX_CHOICES)
            }
        }
    }
}
