//! A request's dealings with stored responses, which go on its record.

use pavio_ledger::{Lookup, Secret, StoredResponse};

use super::Call;
use crate::error::ApiError;
use crate::limits::MAX_SUBJECTS;

/// A response to store when its call is settled. Both texts are JSON.
pub struct ToStore {
    pub secret: Secret,
    pub input: String,
    pub response: String,
}

impl Call {
    /// The reading goes on record, and the request becomes one about the response's subjects too.
    pub async fn stored_response(&self, lookup: Lookup<'_>) -> Result<Option<StoredResponse>, ApiError> {
        let Some(stored) = self.0.app.governance.ledger.stored_response(lookup).await? else {
            return Ok(None);
        };
        self.note_subjects(&stored.subjects);
        if self.with(|notes| notes.subjects.iter().count()) > MAX_SUBJECTS {
            let reason = format!("the responses that it builds on name more than {MAX_SUBJECTS} users");
            return Err(ApiError::invalid("input", reason));
        }
        self.with(|notes| {
            notes.record.stored_responses.push(stored.id.clone());
            notes.oldest = Some(notes.oldest.map_or(stored.time, |time| time.min(stored.time)));
        });
        Ok(Some(stored))
    }

    pub fn store_response(&self, response: ToStore) {
        self.with(|notes| notes.to_store = Some(response));
    }
}
