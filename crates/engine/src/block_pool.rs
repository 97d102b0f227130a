//! KV blocks: who holds them, and which of them the prefix cache can hand out again.

use std::collections::{BTreeMap, HashMap, VecDeque};

use sha2::{Digest, Sha256};

use crate::TokenId;

pub type BlockId = u32;

/// A claim lapses once the pool has been filled this often, so that abandoned conversations do not keep it forever.
const CLAIM_LIFETIME_IN_POOLS: u64 = 4;
const MAX_CLAIMS: usize = 1024;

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

#[derive(Clone, Default)]
struct Block {
    num_holders: u32,
    /// Set while the cache offers this block.
    hash: Option<BlockHash>,
    released_at: u64,
    num_claims: u32,
    /// Whether its memory may hold keys and values.
    is_written: bool,
    /// Whether those are to be wiped as soon as nobody holds it.
    is_condemned: bool,
}

impl Block {
    /// Its key in `evictable`.
    fn rank(&self) -> (bool, u64) {
        (self.num_claims > 0, self.released_at)
    }
}

/// The cached blocks of a conversation that waits for a tool's result.
struct Claim {
    blocks: Vec<BlockId>,
    /// A sequence that reuses this many of them is the conversation, come back.
    num_identifying: usize,
    lapses_at: u64,
}

/// Each block is held, blank or evictable.
pub struct BlockPool {
    blocks: Vec<Block>,
    /// A stack, so that memory that was touched is used again before any that was not.
    blank: Vec<BlockId>,
    /// Cached blocks that nobody holds: the unclaimed first, and of each kind the longest unused first.
    evictable: BTreeMap<(bool, u64), BlockId>,
    /// Oldest first.
    claims: VecDeque<Claim>,
    cache: HashMap<BlockHash, BlockId>,
    num_allocations: u64,
    num_releases: u64,
    to_wipe: Vec<BlockId>,
}

impl BlockPool {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            blocks: vec![Block::default(); num_blocks],
            blank: (0..num_blocks as BlockId).rev().collect(),
            evictable: BTreeMap::new(),
            cache: HashMap::new(),
            claims: VecDeque::new(),
            num_allocations: 0,
            num_releases: 0,
            to_wipe: Vec::new(),
        }
    }

    pub fn num_blocks(&self) -> usize {
        self.blocks.len()
    }

    pub fn num_free(&self) -> usize {
        self.blank.len() + self.evictable.len()
    }

    pub fn num_held(&self) -> usize {
        self.blocks.len() - self.num_free()
    }

    pub fn allocate(&mut self) -> Option<BlockId> {
        if self.claims.front().is_some_and(|claim| claim.lapses_at <= self.num_allocations) {
            let now = self.num_allocations;
            self.drop_claims(|claim| claim.lapses_at <= now);
        }
        let id = self.blank.pop().or_else(|| Some(self.evictable.pop_first()?.1))?;
        self.num_allocations += 1;
        let block = &mut self.blocks[id as usize];
        if let Some(hash) = block.hash.take() {
            self.cache.remove(&hash);
        }
        (block.num_holders, block.is_written) = (1, true);
        if block.num_claims > 0 {
            // One conversation then loses all its blocks before another loses any.
            self.drop_claims(|claim| claim.blocks.contains(&id));
        }
        Some(id)
    }

    fn cached(&self, prefix: &[BlockHash]) -> impl Iterator<Item = BlockId> {
        prefix.iter().map_while(|hash| self.cache.get(hash).copied())
    }

    /// The free blocks that [such a table](Self::allocate_table) takes.
    pub fn num_needed(&self, prefix: &[BlockHash], len: usize) -> usize {
        len - self.cached(prefix).filter(|&id| self.blocks[id as usize].num_holders > 0).count()
    }

    /// Takes a table of `len` blocks that starts with as many of `prefix` as are cached, and gives their count too.
    /// The caller has checked that enough are free.
    pub fn allocate_table(&mut self, prefix: &[BlockHash], len: usize) -> (Vec<BlockId>, usize) {
        let mut table: Vec<_> = self.cached(prefix).collect();
        for &id in &table {
            let block = &mut self.blocks[id as usize];
            if block.num_holders == 0 {
                self.evictable.remove(&block.rank());
            }
            block.num_holders += 1;
        }
        self.drop_claims(|claim| {
            table.get(claim.num_identifying - 1) == Some(&claim.blocks[claim.num_identifying - 1])
        });
        let num_cached = table.len();
        table.resize_with(len, || self.allocate().expect("the free blocks were counted"));
        (table, num_cached)
    }

    /// Offers a held, full block to later sequences, unless another block already has the same content.
    pub fn publish(&mut self, id: BlockId, hash: BlockHash) {
        let block = &mut self.blocks[id as usize];
        if !block.is_condemned && *self.cache.entry(hash).or_insert(id) == id {
            block.hash = Some(hash);
        }
    }

    pub fn release(&mut self, table: Vec<BlockId>) {
        // The end goes first and so is evicted first: a block is no use without those before it.
        for id in table.into_iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.num_holders -= 1;
            match (block.num_holders, block.hash) {
                (0, None) => {
                    self.blank.push(id);
                    self.to_wipe.extend(block.is_condemned.then_some(id));
                }
                (0, Some(_)) => {
                    self.num_releases += 1;
                    block.released_at = self.num_releases;
                    self.evictable.insert(block.rank(), id);
                }
                _ => {}
            }
        }
    }

    /// Keeps the cached blocks of `prefix` in preference to others, until a sequence reuses the first
    /// `num_identifying`.
    pub fn claim(&mut self, prefix: &[BlockHash], num_identifying: usize) {
        let blocks: Vec<_> = prefix.iter().map_while(|hash| self.cache.get(hash).copied()).collect();
        if blocks.is_empty() {
            return;
        }
        self.count_claim(&blocks, 1);
        self.claims.push_back(Claim {
            num_identifying: num_identifying.clamp(1, blocks.len()),
            lapses_at: self.num_allocations + CLAIM_LIFETIME_IN_POOLS * self.blocks.len() as u64,
            blocks,
        });
        if self.claims.len() > MAX_CLAIMS
            && let Some(oldest) = self.claims.pop_front()
        {
            self.count_claim(&oldest.blocks, -1);
        }
    }

    fn drop_claims(&mut self, is_over: impl Fn(&Claim) -> bool) {
        let mut claims = std::mem::take(&mut self.claims);
        claims.retain(|claim| {
            let is_over = is_over(claim);
            if is_over {
                self.count_claim(&claim.blocks, -1);
            }
            !is_over
        });
        self.claims = claims;
    }

    fn count_claim(&mut self, ids: &[BlockId], change: i32) {
        for &id in ids {
            let block = &mut self.blocks[id as usize];
            let before = block.rank();
            block.num_claims = block.num_claims.wrapping_add_signed(change);
            if block.num_holders == 0 && block.rank() != before {
                self.evictable.remove(&before);
                self.evictable.insert(block.rank(), id);
            }
        }
    }

    /// Empties the cache, and condemns every block that was written.
    pub fn clear_cache(&mut self) {
        self.drop_claims(|_| true);
        self.cache.clear();
        self.blank.extend(std::mem::take(&mut self.evictable).into_values());
        for (id, block) in (0..).zip(&mut self.blocks) {
            (block.hash, block.is_condemned) = (None, block.is_written);
            self.to_wipe.extend((block.is_condemned && block.num_holders == 0).then_some(id));
        }
    }

    /// Condemns held blocks that are not in the cache.
    pub fn condemn(&mut self, ids: &[BlockId]) {
        ids.iter().for_each(|&id| self.blocks[id as usize].is_condemned = true);
    }

    /// The condemned blocks that have come free, which the caller then wipes.
    pub fn take_blocks_to_wipe(&mut self) -> Vec<BlockId> {
        let mut ids = std::mem::take(&mut self.to_wipe);
        ids.retain(|&id| {
            let block = &mut self.blocks[id as usize];
            // One that was taken again meanwhile stays condemned, and comes back with its release.
            let is_due = block.is_condemned && block.num_holders == 0;
            if is_due {
                *block = Block::default();
            }
            is_due
        });
        ids
    }

    /// Checks the books against every table in use.
    #[cfg(test)]
    pub fn assert_matches<'a>(&self, tables: impl Iterator<Item = &'a [BlockId]>) {
        let mut num_holders = vec![0; self.blocks.len()];
        tables.flatten().for_each(|&id| num_holders[id as usize] += 1);
        let mut num_listings = vec![0; self.blocks.len()];
        self.blank.iter().chain(self.evictable.values()).for_each(|&id| num_listings[id as usize] += 1);
        let mut num_claims = vec![0; self.blocks.len()];
        self.claims.iter().flat_map(|claim| &claim.blocks).for_each(|&id| num_claims[id as usize] += 1);
        assert!(self.evictable.iter().all(|(rank, &id)| self.blocks[id as usize].rank() == *rank));
        for (id, block) in self.blocks.iter().enumerate() {
            assert_eq!(block.num_claims, num_claims[id], "claims on block {id}");
            assert!(block.num_claims == 0 || block.hash.is_some(), "block {id} is claimed but not cached");
            assert_eq!(block.num_holders, num_holders[id], "holders of block {id}");
            assert_eq!(num_listings[id], u32::from(block.num_holders == 0), "free listings of block {id}");
        }
        assert!(self.cache.iter().all(|(hash, &id)| self.blocks[id as usize].hash == Some(*hash)));
    }
}
