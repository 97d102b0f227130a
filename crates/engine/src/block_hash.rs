//! What the prefix cache finds a block by.

use sha2::{Digest, Sha256};

use crate::TokenId;

/// Names a full block by all that its keys and values depend on. It is cryptographic because a collision would
/// hand one caller's context to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockHash([u8; 32]);

impl BlockHash {
    /// What a sequence's first block descends from.
    pub fn root(cache_scope: &[u8]) -> Self {
        Self(Sha256::new().chain_update([0]).chain_update(cache_scope).finalize().into())
    }

    /// The root of the same scope under other weights.
    pub fn adapted(self, adapter: [u8; 32]) -> Self {
        Self(Sha256::new().chain_update([2]).chain_update(self.0).chain_update(adapter).finalize().into())
    }

    /// The same block with a part of this image in it, which starts at `position`.
    pub fn showing(self, image: [u8; 32], position: usize) -> Self {
        let hasher = Sha256::new().chain_update([3]).chain_update(self.0).chain_update(image);
        Self(hasher.chain_update((position as u64).to_le_bytes()).finalize().into())
    }

    pub fn child(self, tokens: &[TokenId]) -> Self {
        let parent = Sha256::new().chain_update([1]).chain_update(self.0);
        Self(
            tokens
                .iter()
                .fold(parent, |hasher, token| hasher.chain_update(token.to_le_bytes()))
                .finalize()
                .into(),
        )
    }
}
