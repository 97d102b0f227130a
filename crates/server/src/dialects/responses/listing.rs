//! Stored items, as their lists show them.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::error::ApiError;
use crate::page::{self, Lengths, Page};

/// Each item has an id.
pub fn page_of(mut items: Vec<Value>, page: &Page) -> Result<Value, ApiError> {
    let has_more = page.cut(&mut items, Lengths::USUAL, |item, id| item["id"] == id)?;
    Ok(page::list(items.into_iter().map(in_full).collect(), has_more))
}

/// A page ends at an id, so each item needs one of its own.
pub fn number(items: &mut [Value]) {
    let mut taken = HashSet::new();
    for (index, item) in items.iter_mut().enumerate().filter(|(_, item)| item.is_object()) {
        if !item["id"].as_str().is_some_and(|id| !id.starts_with("item_") && taken.insert(id.to_owned())) {
            item["id"] = format!("item_{index}").into();
        }
    }
}

/// A request may leave out a message's type, and give its content as a string.
pub fn in_full(mut item: Value) -> Value {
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
