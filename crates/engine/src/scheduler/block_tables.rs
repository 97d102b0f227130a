//! The blocks that one sequence holds: a table for each cache group.

use std::ops::Range;

use pavio_kernels::{BLOCK_SIZE, NO_BLOCK};
use pavio_model::CacheKind;

use crate::{
    block_hash::BlockHash,
    block_pool::{BlockId, BlockPool},
};

/// How far a sequence has come, which decides the blocks that it must hold.
#[derive(Clone, Copy)]
pub struct Progress {
    pub num_computed: usize,
    pub len: usize,
    pub max_step_tokens: usize,
}

impl Progress {
    fn held_blocks(self, kind: CacheKind) -> Range<usize> {
        kind.held_blocks(self.num_computed, self.len, self.max_step_tokens)
    }
}

/// One cache group's blocks, by their index in the sequence.
pub struct BlockTable {
    kind: CacheKind,
    /// [`NO_BLOCK`] up to `first_held`.
    ids: Vec<BlockId>,
    first_held: usize,
}

impl AsRef<[BlockId]> for BlockTable {
    fn as_ref(&self) -> &[BlockId] {
        &self.ids
    }
}

/// Empty while its sequence waits.
#[derive(Default)]
pub struct BlockTables(Vec<BlockTable>);

impl BlockTables {
    /// The free blocks that [`resume`](Self::resume) and then [`grow`](Self::grow) take.
    pub fn num_needed(cached: &[BlockHash], progress: Progress, pool: &BlockPool) -> usize {
        let of_group = |(group, &kind)| {
            let wanted = progress.held_blocks(kind);
            let num_shared =
                pool.cached(group, &cached[wanted.start..]).filter(|&id| pool.is_held(id)).count();
            wanted.len() - num_shared
        };
        pool.groups().iter().enumerate().map(of_group).sum()
    }

    /// Takes from the cache what a sequence needs of the blocks that [are there](BlockPool::num_cached).
    pub fn resume(cached: &[BlockHash], pool: &mut BlockPool) -> Self {
        let kinds = pool.groups().to_vec();
        let first_held = |kind: CacheKind| kind.first_block(cached.len() * BLOCK_SIZE);
        let held = pool.hold_cached(&Vec::from_iter(kinds.iter().map(|&kind| &cached[first_held(kind)..])));
        let table = |(kind, held): (CacheKind, Vec<BlockId>)| {
            let first_held = first_held(kind);
            BlockTable { kind, ids: [vec![NO_BLOCK; first_held], held].concat(), first_held }
        };
        Self(kinds.into_iter().zip(held).map(table).collect())
    }

    pub fn by_group(&self) -> &[BlockTable] {
        &self.0
    }

    pub fn held(&self) -> impl Iterator<Item = BlockId> {
        self.0.iter().flat_map(|table| &table.ids[table.first_held..]).copied()
    }

    /// Lets go of the blocks that no token from `position` on sees. They stay in the cache until they are evicted.
    pub fn slide(&mut self, position: usize, pool: &mut BlockPool) {
        for table in &mut self.0 {
            let first_seen = table.kind.first_block(position).max(table.first_held);
            let passed = &mut table.ids[table.first_held..first_seen];
            pool.release(passed.iter_mut().map(|id| std::mem::replace(id, NO_BLOCK)));
            table.first_held = first_seen;
        }
    }

    /// Takes new blocks until it has all that it must hold, and says whether the pool had enough.
    pub fn grow(&mut self, progress: Progress, pool: &mut BlockPool) -> bool {
        for table in &mut self.0 {
            while table.ids.len() < progress.held_blocks(table.kind).end {
                let Some(id) = pool.allocate() else { return false };
                table.ids.push(id);
            }
        }
        true
    }

    /// Offers the full blocks at `index` to the cache.
    pub fn publish(&self, index: usize, hash: BlockHash, pool: &mut BlockPool) {
        self.0.iter().enumerate().for_each(|(group, table)| pool.publish(table.ids[index], hash, group));
    }

    /// Has the blocks from that of `position` on wiped once they are free.
    pub fn wipe_on_release(&self, position: usize, pool: &mut BlockPool) {
        for table in &self.0 {
            pool.wipe_on_release(table.ids.get(position / BLOCK_SIZE..).unwrap_or_default());
        }
    }

    pub fn release(&mut self, pool: &mut BlockPool) {
        // The end goes first and so is evicted first: a block is no use without those before it.
        let len = self.0.iter().map(|table| table.ids.len()).max().unwrap_or(0);
        let by_index =
            (0..len).rev().flat_map(|index| self.0.iter().filter_map(move |table| table.ids.get(index)));
        pool.release(by_index.copied().filter(|&id| id != NO_BLOCK));
        self.0.clear();
    }
}
