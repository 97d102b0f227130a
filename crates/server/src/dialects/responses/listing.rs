//! A page of a stored response's input items.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::body::within;
use crate::error::ApiError;

const MAX_PAGE_ITEMS: usize = 100;

#[derive(Deserialize)]
pub struct Page {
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

impl Page {
    pub fn of(&self, mut items: Vec<Value>) -> Result<Value, ApiError> {
        let limit = within("limit", self.limit.unwrap_or(20), 1..=MAX_PAGE_ITEMS)?;
        give_ids(&mut items);
        if self.order == Order::Desc {
            items.reverse();
        }
        let start = match &self.after {
            Some(id) => {
                let place = items.iter().position(|item| item["id"] == **id);
                place.ok_or_else(|| ApiError::invalid("after", "it is not the id of one of these items"))? + 1
            }
            None => 0,
        };
        let has_more = items.len() > start + limit;
        let data = Vec::from_iter(items.into_iter().skip(start).take(limit).map(in_full));
        let [first_id, last_id] = [data.first(), data.last()].map(|item| item.map(|item| &item["id"]));
        Ok(
            json!({"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more}),
        )
    }
}

/// A page ends at an id, so each item needs one of its own.
fn give_ids(items: &mut [Value]) {
    let mut taken = HashSet::new();
    for (index, item) in items.iter_mut().enumerate().filter(|(_, item)| item.is_object()) {
        if !item["id"].as_str().is_some_and(|id| !id.starts_with("item_") && taken.insert(id.to_owned())) {
            item["id"] = format!("item_{index}").into();
        }
    }
}

/// A request may leave out a message's type, and give its content as a string.
fn in_full(mut item: Value) -> Value {
    let is_assistants = item["role"] == "assistant";
    let Some(fields) = item.as_object_mut() else { return item };
    fields.entry("type").or_insert("message".into());
    fields.entry("status").or_insert("completed".into());
    if let Some(content) = fields.get_mut("content") {
        if content.is_string() {
            *content =
                json!([{"type": if is_assistants { "output_text" } else { "input_text" }, "text": content}]);
        }
        for part in content.as_array_mut().into_iter().flatten().filter(|part| part["type"] == "output_text")
        {
            part["annotations"] = json!([]);
        }
    }
    item
}
