//! Decides which tokens each step computes. It has no tensors, I/O or clock.
//!
//! Sequences are served in order of arrival. A sequence is admitted with blocks for all the tokens that it has,
//! so only growth can exhaust the pool; then the youngest is preempted, and later computes again whatever the
//! cache has lost. The pool holds one whole context, so the oldest always advances.

#[cfg(test)]
mod tests;

use std::{collections::VecDeque, ops::Range};

use pavio_kernels::{BLOCK_SIZE, StepLimits};

use crate::{
    TokenId,
    block_pool::{BlockHash, BlockId, BlockPool},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(pub u64);

pub struct Sequence {
    pub id: SequenceId,
    /// The prompt, and then what was generated.
    pub tokens: Vec<TokenId>,
    pub blocks: Vec<BlockId>,
    /// Whether every token needs its logits, which rules out the cache. It lasts until a token is appended.
    pub wants_all_logits: bool,
    /// Whether its blocks may enter the cache.
    is_cacheable: bool,
    /// Tokens whose keys and values are in `blocks`, or will be when the scheduled step has run.
    num_computed_tokens: usize,
    /// The scope's root, and then the hashes of as many full blocks as were needed so far.
    hashes: Vec<BlockHash>,
}

impl Sequence {
    pub fn new(id: SequenceId, prompt: Vec<TokenId>, cache_scope: &[u8], wants_all_logits: bool) -> Self {
        let hashes = vec![BlockHash::root(cache_scope)];
        Self {
            id,
            tokens: prompt,
            blocks: Vec::new(),
            wants_all_logits,
            is_cacheable: true,
            num_computed_tokens: 0,
            hashes,
        }
    }

    /// The hashes of the first `num_blocks`, which are full.
    fn block_hashes(&mut self, num_blocks: usize) -> &[BlockHash] {
        for index in self.hashes.len() - 1..num_blocks {
            self.hashes.push(self.hashes[index].child(&self.tokens[index * BLOCK_SIZE..][..BLOCK_SIZE]));
        }
        &self.hashes[1..=num_blocks]
    }
}

/// One sequence's share of a step.
pub struct Work<'a> {
    pub sequence: &'a Sequence,
    /// The positions to compute.
    pub positions: Range<usize>,
}

impl Work<'_> {
    /// Whether the step gives the logits of the next token, so that the sequence must then grow or be removed.
    pub fn reaches_end(&self) -> bool {
        self.positions.end == self.sequence.tokens.len()
    }

    /// How many of the last positions need logits.
    pub fn num_logits(&self) -> usize {
        if self.sequence.wants_all_logits { self.positions.len() } else { usize::from(self.reaches_end()) }
    }
}

pub struct Scheduler {
    limits: StepLimits,
    pool: BlockPool,
    /// Oldest first, and all older than those that wait.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    num_preemptions: u64,
}

impl Scheduler {
    pub fn new(num_blocks: usize, limits: StepLimits) -> Self {
        assert!(limits.max_context <= num_blocks * BLOCK_SIZE && limits.max_sequences <= limits.max_tokens);
        let pool = BlockPool::new(num_blocks);
        Self { limits, pool, running: Vec::new(), waiting: VecDeque::new(), num_preemptions: 0 }
    }

    /// Queues a sequence, which must never grow past the context.
    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    /// Plans a step, which must then run: its blocks are offered to the cache at once, so that sequences that
    /// arrive together compute their common prefix once.
    pub fn schedule(&mut self) -> Vec<Work<'_>> {
        let (mut budget, mut planned) = (self.limits.max_tokens, Vec::new());
        let num_preemptions = self.num_preemptions;
        // Only the youngest can be in the middle of its prompt, so the others never wait for its budget.
        while budget > 0 {
            let index = planned.len();
            let is_ready = match index < self.running.len() {
                true => self.grow(index),
                false => self.num_preemptions == num_preemptions && self.admit(),
            };
            if !is_ready {
                break;
            }
            planned.push(self.advance(index, &mut budget));
        }
        self.running.iter().zip(planned).map(|(sequence, positions)| Work { sequence, positions }).collect()
    }

    /// Gives a running sequence a block for each token, and says whether it is still running.
    fn grow(&mut self, index: usize) -> bool {
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.blocks.len() * BLOCK_SIZE >= sequence.tokens.len() {
                return true;
            }
            match self.pool.allocate() {
                Some(block) => sequence.blocks.push(block),
                None => self.preempt_youngest(),
            }
        }
        false
    }

    fn preempt_youngest(&mut self) {
        let mut sequence = self.running.pop().expect("a running sequence asked for a block");
        self.pool.release(std::mem::take(&mut sequence.blocks));
        self.waiting.push_front(sequence);
        self.num_preemptions += 1;
    }

    /// Starts the oldest waiting sequence if it fits. None may pass it, or a long prompt could starve.
    fn admit(&mut self) -> bool {
        let has_seat = self.running.len() < self.limits.max_sequences;
        let Some(sequence) = self.waiting.front_mut().filter(|_| has_seat) else { return false };
        let num_tokens = sequence.tokens.len();
        // The last token is always computed, for its logits.
        let num_reusable = if sequence.wants_all_logits { 0 } else { (num_tokens - 1) / BLOCK_SIZE };
        let table =
            self.pool.allocate_table(sequence.block_hashes(num_reusable), num_tokens.div_ceil(BLOCK_SIZE));
        let Some((blocks, num_cached)) = table else { return false };
        (sequence.blocks, sequence.num_computed_tokens) = (blocks, num_cached * BLOCK_SIZE);
        self.running.extend(self.waiting.pop_front());
        true
    }

    fn advance(&mut self, index: usize, budget: &mut usize) -> Range<usize> {
        let sequence = &mut self.running[index];
        let start = sequence.num_computed_tokens;
        let mut end = sequence.tokens.len().min(start + *budget);
        *budget -= end - start;
        if sequence.wants_all_logits {
            // Logits are wide, so such a sequence gets few rows and closes the step.
            (end, *budget) = (end.min(start + self.limits.max_sequences), 0);
        }
        sequence.num_computed_tokens = end;
        if sequence.is_cacheable {
            for full in start / BLOCK_SIZE..end / BLOCK_SIZE {
                self.pool.publish(sequence.blocks[full], sequence.block_hashes(full + 1)[full]);
            }
        } else {
            self.pool.condemn(&sequence.blocks[start / BLOCK_SIZE..]);
        }
        start..end
    }

    /// Extends a sequence whose [`Work`] reached its end.
    pub fn append(&mut self, id: SequenceId, token: TokenId) {
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id).expect("it has just run");
        sequence.tokens.push(token);
        sequence.wants_all_logits = false;
    }

    /// Ends a sequence, whether it runs or waits. Its full blocks stay in the cache.
    pub fn remove(&mut self, id: SequenceId) {
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => self.pool.release(self.running.remove(index).blocks),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
    }

    /// Forgets every cached prefix. The sequences that are here go on, but leave nothing in the cache.
    pub fn clear_cache(&mut self) {
        self.pool.clear_cache();
        self.running.iter_mut().chain(&mut self.waiting).for_each(|sequence| sequence.is_cacheable = false);
    }

    /// Free blocks that still hold something from before the cache was cleared.
    pub fn take_blocks_to_wipe(&mut self) -> Vec<BlockId> {
        self.pool.take_blocks_to_wipe()
    }

    pub fn num_running(&self) -> usize {
        self.running.len()
    }

    pub fn num_waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn num_held_blocks(&self) -> usize {
        self.pool.num_held()
    }

    pub fn num_preemptions(&self) -> u64 {
        self.num_preemptions
    }
}
