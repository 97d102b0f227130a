//! Compiled grammars, each for the scope that sent it. Room is made at the cost of the scope that holds the most.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Grammar;
use crate::RequestError;
use crate::token_cache::scoped_key;

const MAX_BYTES: usize = 64 << 20;
/// What an entry counts for at least, so that there are no more than 128.
const MIN_ENTRY_BYTES: usize = MAX_BYTES / 128;

struct Entry<T> {
    key: [u8; 32],
    scope: Vec<u8>,
    value: Arc<T>,
}

pub(super) struct Cache<T> {
    /// The last used is last.
    entries: Mutex<Vec<Entry<T>>>,
    grammar_of: fn(&T) -> Option<&Grammar>,
}

impl<T> Cache<T> {
    pub fn new(grammar_of: fn(&T) -> Option<&Grammar>) -> Self {
        Self { entries: Mutex::default(), grammar_of }
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry<T>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lock is not held while `make` runs, so a slow schema delays no other request.
    pub fn get_or_insert(
        &self,
        scope: &[u8],
        key: &str,
        make: impl FnOnce() -> Result<T, RequestError>,
    ) -> Result<Arc<T>, RequestError> {
        let key = scoped_key(scope, key);
        self.trim();
        if let Some(found) = self.get(key) {
            return Ok(found);
        }
        let value = Arc::new(make()?);
        let mut entries = self.entries();
        entries.retain(|entry| entry.key != key);
        entries.push(Entry { key, scope: scope.to_owned(), value: value.clone() });
        drop(entries);
        self.trim();
        Ok(value)
    }

    fn get(&self, key: [u8; 32]) -> Option<Arc<T>> {
        let mut entries = self.entries();
        let at = entries.iter().position(|entry| entry.key == key)?;
        entries[at..].rotate_left(1);
        entries.last().map(|entry| entry.value.clone())
    }

    /// Drops the grammars that have failed, and then as many as keep the rest from fitting. They grow as they are used.
    pub fn trim(&self) {
        let mut entries = self.entries();
        entries.retain(|entry| !(self.grammar_of)(&entry.value).is_some_and(Grammar::has_failed));
        let size = |entry: &Entry<T>| {
            (self.grammar_of)(&entry.value).map_or(0, Grammar::num_bytes).max(MIN_ENTRY_BYTES)
        };
        while entries.iter().map(size).sum::<usize>() > MAX_BYTES {
            let mut by_scope = HashMap::<&[u8], usize>::new();
            entries.iter().for_each(|entry| *by_scope.entry(&entry.scope).or_default() += size(entry));
            // Of equals, the last is taken, so the oldest go last here.
            let oldest_of_largest = (0..entries.len()).rev().max_by_key(|&at| by_scope[&*entries[at].scope]);
            entries.remove(oldest_of_largest.expect("an empty cache fits"));
        }
    }

    pub fn clear(&self) {
        self.entries().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_that_floods_the_cache_evicts_only_its_own_oldest() {
        let cache = Cache::<()>::new(|()| None);
        let is_miss = |scope: &[u8], key: usize| {
            let mut is_miss = false;
            let make = || {
                is_miss = true;
                Ok(())
            };
            cache.get_or_insert(scope, &key.to_string(), make).unwrap();
            is_miss
        };
        assert!(is_miss(b"quiet", 0));
        assert!((0..500).all(|key| is_miss(b"busy", key)));
        assert!(!is_miss(b"quiet", 0) && !is_miss(b"busy", 373) && is_miss(b"busy", 372));
    }
}
