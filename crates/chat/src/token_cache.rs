//! The tokens of turns already seen. An agent sends its whole history again for every turn, and tokenizing a long one
//! would take longer than the model takes to read what is new.

use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use sha2::{Digest, Sha256};

use crate::TokenId;

/// About four million tokens.
const MAX_BYTES: usize = 16 << 20;
/// The key, the list's node and the table's slot.
const ENTRY_BYTES: usize = 128;

/// A digest of `text` that differs between scopes, so that a cache's speed tells one caller nothing of another.
pub(crate) fn scoped_key(scope: &[u8], text: &str) -> [u8; 32] {
    Sha256::new()
        .chain_update(scope.len().to_le_bytes())
        .chain_update(scope)
        .chain_update(text)
        .finalize()
        .into()
}

struct Entries {
    tokens: LruCache<[u8; 32], Box<[TokenId]>>,
    num_bytes: usize,
}

pub(crate) struct TokenCache(Mutex<Entries>);

impl TokenCache {
    pub fn new() -> Self {
        Self(Mutex::new(Entries { tokens: LruCache::unbounded(), num_bytes: 0 }))
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Appends the tokens of `text` to `prompt`. The lock is not held while `encode` runs.
    pub fn extend<E>(
        &self,
        prompt: &mut Vec<TokenId>,
        scope: &[u8],
        text: &str,
        encode: impl FnOnce() -> Result<Vec<TokenId>, E>,
    ) -> Result<(), E> {
        let key = scoped_key(scope, text);
        if let Some(tokens) = self.entries().tokens.get(&key) {
            prompt.extend_from_slice(tokens);
            return Ok(());
        }
        let tokens = encode()?;
        prompt.extend_from_slice(&tokens);

        let size = |tokens: &[TokenId]| size_of_val(tokens) + ENTRY_BYTES;
        let mut entries = self.entries();
        entries.num_bytes += size(&tokens);
        if let Some(same) = entries.tokens.put(key, tokens.into()) {
            entries.num_bytes -= size(&same);
        }
        while entries.num_bytes > MAX_BYTES
            && let Some((_, oldest)) = entries.tokens.pop_lru()
        {
            entries.num_bytes -= size(&oldest);
        }
        Ok(())
    }

    pub fn clear(&self) {
        *self.entries() = Entries { tokens: LruCache::unbounded(), num_bytes: 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_miss(cache: &TokenCache, scope: &str, text: &str, num_tokens: usize) -> bool {
        let (mut prompt, mut is_miss) = (Vec::new(), false);
        let encode = || {
            is_miss = true;
            Ok::<_, ()>(vec![7; num_tokens])
        };
        cache.extend(&mut prompt, scope.as_bytes(), text, encode).unwrap();
        assert_eq!(prompt.len(), num_tokens);
        is_miss
    }

    #[test]
    fn a_turn_is_found_only_in_its_scope_and_until_it_is_cleared_or_pushed_out() {
        let cache = TokenCache::new();
        assert!(is_miss(&cache, "a", "bc", 1));
        assert!(!is_miss(&cache, "a", "bc", 1));
        assert!(is_miss(&cache, "b", "bc", 1) && is_miss(&cache, "ab", "c", 1));
        cache.clear();
        assert!(is_miss(&cache, "a", "bc", 1));
        assert!(is_miss(&cache, "a", "long", (MAX_BYTES - ENTRY_BYTES) / 4));
        assert!(is_miss(&cache, "a", "bc", 1));
    }
}
