//! A page of a list, as OpenAI's SDKs ask for it and walk it.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::body::within;
use crate::error::ApiError;

#[derive(Deserialize)]
pub struct Page {
    #[serde(alias = "after_id")]
    after: Option<String>,
    limit: Option<usize>,
    #[serde(default)]
    order: Order,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

/// How long a page is unless the request says, and at most.
pub struct Lengths(pub usize, pub usize);

impl Lengths {
    pub const USUAL: Self = Self(20, 100);
}

impl Page {
    /// Cuts a list, oldest first, down to this page, and says whether more follow. `has_id` finds the cursor.
    pub fn cut<T>(
        &self,
        items: &mut Vec<T>,
        Lengths(default, most): Lengths,
        has_id: impl Fn(&T, &str) -> bool,
    ) -> Result<bool, ApiError> {
        let limit = within("limit", self.limit.unwrap_or(default), 1..=most)?;
        if self.order == Order::Desc {
            items.reverse();
        }
        if let Some(id) = &self.after {
            let place = items.iter().position(|item| has_id(item, id));
            items.drain(..=place.ok_or_else(|| ApiError::invalid("after", "it is not an id in this list"))?);
        }
        let has_more = items.len() > limit;
        items.truncate(limit);
        Ok(has_more)
    }
}

pub fn list(data: Vec<Value>, has_more: bool) -> Value {
    let [first_id, last_id] = [data.first(), data.last()].map(|item| item.map(|item| &item["id"]));
    json!({"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more})
}
