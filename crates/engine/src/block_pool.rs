//! KV blocks: who holds them, and which of them the prefix cache can hand out again.

use std::collections::{BTreeMap, HashMap, VecDeque, hash_map::Entry};

use pavio_kernels::{BLOCK_SIZE, BlockMove, NO_BLOCK};
use pavio_model::{CacheKind, MAX_CACHE_GROUPS};

use crate::{
    block_hash::BlockHash,
    host_pool::{HostPool, Withdrawn},
};

pub type BlockId = u32;

/// A claim lapses once the pool has been filled this often, so that abandoned conversations do not keep it forever.
const CLAIM_LIFETIME_IN_POOLS: u64 = 4;
const MAX_CLAIMS: usize = 1024;

#[derive(Clone, Default)]
struct Block {
    num_holders: u32,
    /// What it holds and for which cache group, while the cache offers it.
    content: Option<(BlockHash, usize)>,
    released_at: u64,
    num_claims: u32,
    /// Whether its memory may hold keys and values.
    is_written: bool,
    /// Whether those are to be wiped as soon as nobody holds it.
    must_wipe: bool,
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
    /// A sequence that reuses the block of this index and hash is the conversation, come back.
    identity: (usize, BlockHash),
    lapses_at: u64,
}

/// Each block is held, blank or evictable.
pub struct BlockPool {
    groups: Vec<CacheKind>,
    blocks: Vec<Block>,
    /// A stack, so that memory that was touched is used again before any that was not.
    blank: Vec<BlockId>,
    /// Cached blocks that nobody holds: the unclaimed first, and of each kind the longest unused first.
    evictable: BTreeMap<(bool, u64), BlockId>,
    /// Oldest first.
    claims: VecDeque<Claim>,
    /// The block of each cache group, or [`NO_BLOCK`]. No entry has only those.
    cache: HashMap<BlockHash, [BlockId; MAX_CACHE_GROUPS]>,
    num_allocations: u64,
    num_releases: u64,
    to_wipe: Vec<BlockId>,
    host: HostPool,
}

impl BlockPool {
    pub fn new(num_blocks: usize, groups: &[CacheKind]) -> Self {
        Self {
            groups: groups.to_vec(),
            blocks: vec![Block::default(); num_blocks],
            blank: (0..num_blocks as BlockId).rev().collect(),
            evictable: BTreeMap::new(),
            cache: HashMap::new(),
            claims: VecDeque::new(),
            num_allocations: 0,
            num_releases: 0,
            to_wipe: Vec::new(),
            host: HostPool::default(),
        }
    }

    /// Cached blocks are evicted to the host's memory, which holds this many.
    pub fn offload_to_host(&mut self, num_blocks: usize) {
        self.host = HostPool::new(num_blocks);
    }

    pub fn groups(&self) -> &[CacheKind] {
        &self.groups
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
        if let Some((hash, group)) = block.content.take()
            && let Entry::Occupied(mut offered) = self.cache.entry(hash)
        {
            offered.get_mut()[group] = NO_BLOCK;
            if *offered.get() == [NO_BLOCK; MAX_CACHE_GROUPS] {
                offered.remove();
            }
            self.host.offload(id, (hash, group));
        }
        (block.num_holders, block.is_written) = (1, true);
        if block.num_claims > 0 {
            // One conversation then loses all its blocks before another loses any.
            self.drop_claims(|claim| claim.blocks.contains(&id));
        }
        Some(id)
    }

    /// How many blocks of `prefix` a sequence need not compute. A window needs only those that the next token sees.
    pub fn num_cached(&self, prefix: &[BlockHash]) -> usize {
        // For each group, where its unbroken run of cached blocks starts.
        let mut run_starts = [0; MAX_CACHE_GROUPS];
        let mut num_cached = 0;
        for (hash, end) in prefix.iter().zip(1..) {
            let offered = self.offered(hash);
            let mut can_resume = true;
            for (group, kind) in self.groups.iter().enumerate() {
                if offered[group] == NO_BLOCK && !self.host.has((*hash, group)) {
                    if *kind == CacheKind::Full {
                        return num_cached;
                    }
                    run_starts[group] = end;
                }
                can_resume &= run_starts[group] <= kind.first_block(end * BLOCK_SIZE);
            }
            if can_resume {
                num_cached = end;
            }
        }
        num_cached
    }

    fn offered(&self, hash: &BlockHash) -> [BlockId; MAX_CACHE_GROUPS] {
        self.cache.get(hash).copied().unwrap_or([NO_BLOCK; MAX_CACHE_GROUPS])
    }

    /// A group's blocks for those hashes, or [`NO_BLOCK`] where the device has none.
    pub fn cached(&self, group: usize, hashes: &[BlockHash]) -> impl Iterator<Item = BlockId> {
        hashes.iter().map(move |hash| self.offered(hash)[group])
    }

    pub fn is_held(&self, id: BlockId) -> bool {
        id != NO_BLOCK && self.blocks[id as usize].num_holders > 0
    }

    /// Holds the blocks of each group's hashes, which are all [cached](Self::num_cached). The pool has free blocks for
    /// those that come back from the host.
    pub fn hold_cached(&mut self, hashes: &[&[BlockHash]]) -> Vec<Vec<BlockId>> {
        let of_group = |(group, hashes): (usize, &&[BlockHash])| self.cached(group, hashes).collect();
        let mut tables: Vec<Vec<_>> = hashes.iter().enumerate().map(of_group).collect();
        // Making room for one must evict none of the others, from the device or from the host.
        let mut offloaded = Vec::<(usize, usize, Withdrawn)>::new();
        for (group, table) in tables.iter().enumerate() {
            for (index, &id) in table.iter().enumerate() {
                match self.host.withdraw((hashes[group][index], group)) {
                    Some(withdrawn) => offloaded.push((group, index, withdrawn)),
                    None => self.hold(id),
                }
            }
        }
        for (group, index, withdrawn) in offloaded {
            let id = self.allocate().expect("the free blocks were counted");
            self.host.restore(withdrawn, id);
            self.publish(id, hashes[group][index], group);
            tables[group][index] = id;
        }
        tables
    }

    fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.num_holders == 0 {
            self.evictable.remove(&block.rank());
        }
        block.num_holders += 1;
    }

    /// Offers a held, full block to later sequences, unless another block already has the same content.
    pub fn publish(&mut self, id: BlockId, hash: BlockHash, group: usize) {
        let block = &mut self.blocks[id as usize];
        if block.must_wipe {
            return;
        }
        let offered = &mut self.cache.entry(hash).or_insert([NO_BLOCK; MAX_CACHE_GROUPS])[group];
        if *offered == NO_BLOCK {
            (*offered, block.content) = (id, Some((hash, group)));
            self.host.forget((hash, group));
        }
    }

    /// The cached ones among them are evicted in this order.
    pub fn release(&mut self, ids: impl IntoIterator<Item = BlockId>) {
        for id in ids {
            let block = &mut self.blocks[id as usize];
            block.num_holders -= 1;
            match (block.num_holders, block.content) {
                (0, None) => {
                    self.blank.push(id);
                    self.to_wipe.extend(block.must_wipe.then_some(id));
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

    /// Keeps what resuming `prefix` needs in preference to other blocks, until a sequence reuses the first
    /// `num_identifying` blocks of it. That sequence may part from it anywhere after those.
    pub fn claim(&mut self, prefix: &[BlockHash], num_identifying: usize) {
        let prefix = &prefix[..self.num_cached(prefix)];
        if prefix.is_empty() {
            return;
        }
        let last_identifying = num_identifying.clamp(1, prefix.len()) - 1;
        let mut blocks = Vec::new();
        for (group, kind) in self.groups.iter().enumerate() {
            let needed = &prefix[kind.first_block(last_identifying * BLOCK_SIZE)..];
            blocks.extend(self.cached(group, needed).filter(|&id| id != NO_BLOCK));
        }
        self.count_claim(&blocks, 1);
        self.claims.push_back(Claim {
            identity: (last_identifying, prefix[last_identifying]),
            lapses_at: self.num_allocations + CLAIM_LIFETIME_IN_POOLS * self.blocks.len() as u64,
            blocks,
        });
        if self.claims.len() > MAX_CLAIMS
            && let Some(oldest) = self.claims.pop_front()
        {
            self.count_claim(&oldest.blocks, -1);
        }
    }

    /// Ends the claims of the conversation that a sequence which reuses `prefix` continues.
    pub fn redeem_claims(&mut self, prefix: &[BlockHash]) {
        self.drop_claims(|Claim { identity: (index, hash), .. }| prefix.get(*index) == Some(hash));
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

    /// Empties the cache, and has every block that was written wiped once it is free.
    pub fn clear_cache(&mut self) {
        self.drop_claims(|_| true);
        self.cache.clear();
        self.host.clear();
        self.blank.extend(std::mem::take(&mut self.evictable).into_values());
        for (id, block) in (0..).zip(&mut self.blocks) {
            (block.content, block.must_wipe) = (None, block.is_written);
            self.to_wipe.extend((block.must_wipe && block.num_holders == 0).then_some(id));
        }
    }

    /// For held blocks that are not in the cache.
    pub fn wipe_on_release(&mut self, ids: &[BlockId]) {
        ids.iter().for_each(|&id| self.blocks[id as usize].must_wipe = true);
    }

    pub fn take_moves(&mut self) -> Vec<BlockMove> {
        self.host.take_moves()
    }

    /// The blocks that have come free and that the caller must now wipe.
    pub fn take_blocks_to_wipe(&mut self) -> Vec<BlockId> {
        let mut ids = std::mem::take(&mut self.to_wipe);
        ids.retain(|&id| {
            let block = &mut self.blocks[id as usize];
            // One that was taken again meanwhile keeps its mark, and comes back with its release.
            let is_due = block.must_wipe && block.num_holders == 0;
            if is_due {
                *block = Block::default();
            }
            is_due
        });
        ids
    }

    /// Checks the books against every table in use.
    #[cfg(test)]
    pub fn assert_matches(&self, held: impl Iterator<Item = BlockId>) {
        let mut num_holders = vec![0; self.blocks.len()];
        held.for_each(|id| num_holders[id as usize] += 1);
        let mut num_listings = vec![0; self.blocks.len()];
        self.blank.iter().chain(self.evictable.values()).for_each(|&id| num_listings[id as usize] += 1);
        let mut num_claims = vec![0; self.blocks.len()];
        self.claims.iter().flat_map(|claim| &claim.blocks).for_each(|&id| num_claims[id as usize] += 1);
        assert!(self.evictable.iter().all(|(rank, &id)| self.blocks[id as usize].rank() == *rank));
        for (id, block) in self.blocks.iter().enumerate() {
            assert_eq!(block.num_claims, num_claims[id], "claims on block {id}");
            assert!(block.num_claims == 0 || block.content.is_some(), "block {id} is claimed but not cached");
            assert_eq!(block.num_holders, num_holders[id], "holders of block {id}");
            assert_eq!(num_listings[id], u32::from(block.num_holders == 0), "free listings of block {id}");
        }
        for (&hash, offered) in &self.cache {
            let offered: Vec<_> = offered.iter().enumerate().filter(|&(_, &id)| id != NO_BLOCK).collect();
            assert!(!offered.is_empty());
            assert!(
                offered.iter().all(|&(group, &id)| self.blocks[id as usize].content == Some((hash, group)))
            );
        }
    }
}
