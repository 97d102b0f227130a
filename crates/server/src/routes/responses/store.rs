//! Finished responses, kept in bounded memory for `previous_response_id` and retrieval.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use serde_json::Value;

/// JSON is kept as text, which is several times smaller than its tree and has a known size.
struct Stored {
    response: String,
    /// Every item before the response's own, so that a chain outlives its earlier responses.
    input: String,
}

impl Stored {
    fn num_bytes(&self) -> usize {
        self.response.capacity() + self.input.capacity()
    }
}

struct Entries {
    by_id: LruCache<String, Arc<Stored>>,
    num_bytes: usize,
}

/// When it is full, the responses that were used longest ago go first.
pub struct ResponseStore {
    entries: Mutex<Entries>,
    max_bytes: usize,
}

impl ResponseStore {
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: Mutex::new(Entries { by_id: LruCache::unbounded(), num_bytes: 0 }), max_bytes }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `input` is a list of items as JSON text.
    pub fn insert(&self, id: String, mut input: String, response: &Value) {
        let mut response = response.to_string();
        response.shrink_to_fit();
        input.shrink_to_fit();
        let stored = Stored { response, input };
        let mut entries = self.entries();
        entries.num_bytes += stored.num_bytes();
        entries.by_id.put(id, Arc::new(stored));
        while entries.num_bytes > self.max_bytes
            && let Some((_, oldest)) = entries.by_id.pop_lru()
        {
            entries.num_bytes -= oldest.num_bytes();
        }
    }

    pub fn remove(&self, id: &str) -> bool {
        let mut entries = self.entries();
        entries.by_id.pop(id).inspect(|stored| entries.num_bytes -= stored.num_bytes()).is_some()
    }

    fn get(&self, id: &str) -> Option<Arc<Stored>> {
        self.entries().by_id.get(id).cloned()
    }

    pub fn response(&self, id: &str) -> Option<Value> {
        serde_json::from_str(&self.get(id)?.response).ok()
    }

    /// All items up to the end of this response.
    pub fn conversation(&self, id: &str) -> Option<Vec<Value>> {
        let mut items: Vec<Value> = serde_json::from_str(&self.get(id)?.input).ok()?;
        items.append(self.response(id)?["output"].as_array_mut()?);
        Some(items)
    }

    /// An output item, by an id that [`item_id`] made.
    pub fn item(&self, id: &str) -> Option<Value> {
        let (_, rest) = id.split_once('_')?;
        let (response_id, _) = rest.split_once('_')?;
        let response = self.response(&format!("resp_{response_id}"))?;
        response["output"].as_array()?.iter().find(|item| item["id"] == id).cloned()
    }
}

/// An output item's id holds its response's, so that the store needs no second index.
pub fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.trim_start_matches("resp_"))
}

pub fn not_found(id: &str) -> String {
    format!(
        "`{id:.100}` was not found: it was made with `store` false, deleted, dropped to make room, or made before the \
         server restarted"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_full_store_drops_what_was_used_longest_ago_and_deleting_makes_room() {
        let store = ResponseStore::new(2500);
        let insert =
            |id: &str| store.insert(id.to_owned(), "[]".to_owned(), &json!({"text": "x".repeat(1000)}));
        let held = || ["a", "b", "c", "d"].map(|id| store.entries().by_id.contains(id));
        insert("a");
        insert("b");
        store.response("a").unwrap();
        insert("c");
        assert_eq!(held(), [true, false, true, false]);
        assert!(store.remove("c"));
        insert("d");
        assert_eq!(held(), [true, false, false, true]);
    }
}
