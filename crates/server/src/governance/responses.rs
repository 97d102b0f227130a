//! Finished responses, for `previous_response_id` and retrieval. Each is either in the ledger or in bounded memory.

use std::sync::{Arc, MutexGuard, PoisonError};

use lru::LruCache;
use pavio_ledger::{Error, StoredResponse};

use super::Governance;

/// When it is full, the responses that were used longest ago go first.
pub struct Memory {
    by_id: LruCache<String, Arc<StoredResponse>>,
    num_bytes: usize,
    max_bytes: usize,
}

fn size(stored: &StoredResponse) -> usize {
    stored.response.capacity() + stored.input.capacity()
}

impl Memory {
    pub fn new(max_bytes: usize) -> Self {
        Self { by_id: LruCache::unbounded(), num_bytes: 0, max_bytes }
    }

    pub fn insert(&mut self, mut stored: StoredResponse) {
        stored.response.shrink_to_fit();
        stored.input.shrink_to_fit();
        self.num_bytes += size(&stored);
        self.by_id.put(stored.id.clone(), Arc::new(stored));
        while self.num_bytes > self.max_bytes
            && let Some((_, oldest)) = self.by_id.pop_lru()
        {
            self.num_bytes -= size(&oldest);
        }
    }

    fn get(&mut self, key: &str, id: &str) -> Option<Arc<StoredResponse>> {
        self.by_id.get(id).filter(|stored| stored.key == key).cloned()
    }

    fn remove(&mut self, id: &str) {
        self.num_bytes -= self.by_id.pop(id).map_or(0, |stored| size(&stored));
    }

    pub fn remove_all(&mut self, is_wanted: impl Fn(&StoredResponse) -> bool) {
        let wanted = self.by_id.iter().filter(|(_, stored)| is_wanted(stored));
        Vec::from_iter(wanted.map(|(id, _)| id.clone())).iter().for_each(|id| self.remove(id));
    }
}

impl Governance {
    pub(super) fn memory(&self) -> MutexGuard<'_, Memory> {
        self.responses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn response(&self, key: &str, id: &str) -> Result<Option<Arc<StoredResponse>>, Error> {
        let in_memory = self.memory().get(key, id);
        match in_memory {
            Some(stored) => Ok(Some(stored)),
            None => Ok(self.ledger.stored_response(key, id).await?.map(Arc::new)),
        }
    }

    pub async fn delete_response(&self, key: &str, id: &str) -> Result<(), Error> {
        if self.memory().get(key, id).is_none() {
            return self.ledger.delete_response(key, id).await;
        }
        self.memory().remove(id);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use pavio_ledger::{Subjects, Timestamp};

    use super::*;

    #[test]
    fn a_full_memory_drops_what_was_used_longest_ago_and_deleting_makes_room() {
        let stored = |id: &str| StoredResponse {
            id: id.to_owned(),
            key: "k".to_owned(),
            time: Timestamp::now(),
            subjects: Subjects::default(),
            input: "[]".to_owned(),
            response: "x".repeat(1000),
        };
        let held = |memory: &Memory| ["a", "b", "c", "d"].map(|id| memory.by_id.contains(id));
        let mut memory = Memory::new(2500);
        memory.insert(stored("a"));
        memory.insert(stored("b"));
        memory.get("k", "a").unwrap();
        memory.insert(stored("c"));
        assert_eq!(held(&memory), [true, false, true, false]);
        memory.remove_all(|stored| stored.id == "c");
        memory.insert(stored("d"));
        assert_eq!(held(&memory), [true, false, false, true]);
    }
}
