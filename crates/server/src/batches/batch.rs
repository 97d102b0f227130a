//! A batch as the ledger keeps it, and as the API shows it.

use std::time::Duration;

use pavio_ledger::{Ending, Object, Progress, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::ApiError;

const WINDOW: Duration = Duration::from_secs(24 * 3600);
pub const WINDOW_NAME: &str = "24h";

/// What is kept in the open. This is a stored format, and its ids have no secrets.
#[derive(Deserialize, Serialize)]
pub struct Details {
    pub endpoint: String,
    pub lines: i64,
    pub input_file: String,
    pub output_file: String,
    pub error_file: String,
    /// How long those two are kept from its end. `None` is for good.
    pub output_seconds: Option<u64>,
}

/// What is sealed. This is a stored format.
#[derive(Deserialize, Serialize)]
pub struct Head {
    /// With its secret.
    pub input_file_id: String,
    pub metadata: Map<String, Value>,
}

pub struct Batch {
    pub object: Object,
    pub details: Details,
    /// `None` without its secret.
    pub head: Option<Head>,
}

impl Batch {
    pub fn new(object: Object) -> Result<Self, ApiError> {
        let damaged = |_| ApiError::internal("a batch is damaged");
        let head = object
            .opened
            .as_ref()
            .map(|(_, head)| serde_json::from_str(head))
            .transpose()
            .map_err(damaged)?;
        Ok(Self { details: serde_json::from_str(&object.details).map_err(damaged)?, head, object })
    }

    pub fn deadline(&self) -> Timestamp {
        self.object.created + WINDOW
    }

    pub fn to_json(&self, progress: &Progress) -> Value {
        let Self { object, details, head } = self;
        let file = |id: &str, num_lines: i64| {
            let whole_id =
                object.opened.as_ref().map_or_else(|| id.to_owned(), |(secret, _)| secret.join(id));
            (progress.ended.is_some() && num_lines > 0).then_some(whole_id)
        };
        let ended_as = |wanted: Ending| {
            progress.ended.filter(|(ending, _)| *ending == wanted).map(|(_, time)| time.as_second())
        };
        let status = match (progress.ended, progress.cancelled) {
            (Some((ending, _)), _) => ending.name(),
            (None, Some(_)) => "cancelling",
            (None, None) => "in_progress",
        };
        json!({
            "id": object.whole_id(),
            "object": "batch",
            "endpoint": details.endpoint,
            "errors": null,
            "input_file_id": head.as_ref().map_or(&details.input_file, |head| &head.input_file_id),
            "completion_window": WINDOW_NAME,
            "status": status,
            "output_file_id": file(&details.output_file, progress.completed),
            "error_file_id": file(&details.error_file, progress.failed),
            "created_at": object.created.as_second(),
            "in_progress_at": object.created.as_second(),
            "expires_at": self.deadline().as_second(),
            "finalizing_at": ended_as(Ending::Completed),
            "completed_at": ended_as(Ending::Completed),
            "failed_at": null,
            "expired_at": ended_as(Ending::Expired),
            "cancelling_at": progress.cancelled.map(Timestamp::as_second),
            "cancelled_at": ended_as(Ending::Cancelled),
            "request_counts": {"total": details.lines, "completed": progress.completed, "failed": progress.failed},
            "metadata": head.as_ref().map(|head| &head.metadata),
        })
    }
}
