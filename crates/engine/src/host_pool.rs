//! Cached blocks that the device has evicted to the host's memory. A block is in one of the two places, never both.
//!
//! It moves no memory. It lists the moves that must be made, in order, before the next step.

use std::collections::{BTreeMap, HashMap};

use pavio_kernels::BlockMove;

use crate::block_hash::BlockHash;

/// A block's hash and its cache group.
pub type Content = (BlockHash, usize);

/// A block that has left the pool, and that nothing overwrites until it is [restored](HostPool::restore).
#[must_use]
pub struct Withdrawn(u32);

#[derive(Default)]
pub struct HostPool {
    num_blocks: u32,
    /// The first blocks, which may hold keys and values. The others have never been used.
    num_written: u32,
    /// Those among them that are free again.
    free: Vec<u32>,
    /// Each with its place in `by_age`.
    blocks: HashMap<Content, (u32, u64)>,
    by_age: BTreeMap<u64, Content>,
    num_offloads: u64,
    moves: Vec<BlockMove>,
}

impl HostPool {
    pub fn new(num_blocks: usize) -> Self {
        Self { num_blocks: num_blocks as u32, ..Self::default() }
    }

    pub fn has(&self, content: Content) -> bool {
        self.blocks.contains_key(&content)
    }

    /// Keeps what a block of the device holds, if need be in place of the oldest.
    pub fn offload(&mut self, block: u32, content: Content) {
        let Some(host_block) = self.allocate() else { return };
        self.num_offloads += 1;
        self.blocks.insert(content, (host_block, self.num_offloads));
        self.by_age.insert(self.num_offloads, content);
        self.moves.push(BlockMove::Offload { block, host_block });
    }

    fn allocate(&mut self) -> Option<u32> {
        if self.free.is_empty() && self.num_written < self.num_blocks {
            self.free.push(self.num_written);
            self.num_written += 1;
        }
        self.free.pop().or_else(|| Some(self.withdraw(*self.by_age.first_key_value()?.1)?.0))
    }

    pub fn withdraw(&mut self, content: Content) -> Option<Withdrawn> {
        let (host_block, age) = self.blocks.remove(&content)?;
        self.by_age.remove(&age);
        Some(Withdrawn(host_block))
    }

    pub fn restore(&mut self, Withdrawn(host_block): Withdrawn, block: u32) {
        self.moves.push(BlockMove::Restore { host_block, block });
        self.free.push(host_block);
    }

    /// For content that the device has computed again.
    pub fn forget(&mut self, content: Content) {
        let withdrawn = self.withdraw(content);
        self.free.extend(withdrawn.map(|it| it.0));
    }

    /// Forgets every block, and has it wiped.
    pub fn clear(&mut self) {
        let mut moves = std::mem::take(&mut self.moves);
        moves.extend((self.num_written > 0).then_some(BlockMove::WipeHost { num_blocks: self.num_written }));
        *self = Self { num_blocks: self.num_blocks, moves, ..Self::default() };
    }

    pub fn take_moves(&mut self) -> Vec<BlockMove> {
        std::mem::take(&mut self.moves)
    }
}
