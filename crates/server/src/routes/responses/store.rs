//! One request's view of the stored responses: those of its key. The readers block.

use std::sync::Arc;

use pavio_ledger::StoredResponse;
use serde_json::Value;
use tokio::runtime::Handle;

use crate::error::ApiError;
use crate::governance::Call;

#[derive(Clone)]
pub struct ResponseStore {
    call: Call,
    key: String,
}

impl ResponseStore {
    pub fn new(call: &Call, key: &str) -> Self {
        Self { call: call.clone(), key: key.to_owned() }
    }

    /// `input` is a list of items as JSON text. It is stored together with the request's record.
    pub fn insert(&self, input: String, response: &Value) {
        self.call.store_response(input, response.to_string());
    }

    fn get(&self, id: &str) -> Result<Option<Arc<StoredResponse>>, ApiError> {
        Handle::current().block_on(self.call.stored_response(&self.key, id))
    }

    /// All items up to the end of this response.
    pub fn conversation(&self, id: &str) -> Result<Option<Vec<Value>>, ApiError> {
        Ok(self.get(id)?.and_then(|stored| {
            let mut items: Vec<Value> = serde_json::from_str(&stored.input).ok()?;
            items.extend(output(&stored)?);
            Some(items)
        }))
    }

    /// An output item, by an id that [`item_id`] made.
    pub fn item(&self, id: &str) -> Result<Option<Value>, ApiError> {
        let [_, response_id, _] = id.splitn(3, '_').collect::<Vec<_>>()[..] else { return Ok(None) };
        let stored = self.get(&format!("resp_{response_id}"))?;
        Ok(stored.and_then(|stored| output(&stored)?.into_iter().find(|item| item["id"] == id)))
    }
}

fn output(stored: &StoredResponse) -> Option<Vec<Value>> {
    let mut response: Value = serde_json::from_str(&stored.response).ok()?;
    response["output"].as_array_mut().map(std::mem::take)
}

/// An output item's id holds its response's, so that the store needs no second index.
pub fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.trim_start_matches("resp_"))
}

pub fn not_found(id: &str) -> String {
    format!(
        "`{id:.100}` was not found: it was made with `store` false or by another key, deleted or erased, or it was \
         kept in memory and dropped to make room or by a restart"
    )
}
