//! A running sequence's recurrent state: how far each step settles it, and where snapshots are taken.
//!
//! A prompt can resume only from a snapshot, so they are taken where a later prompt is likely to part from this one.

use std::collections::VecDeque;

use pavio_kernels::{BLOCK_SIZE, MAX_UNSETTLED, StateStep};

use crate::{PromptOutline, block_hash::BlockHash, state_pool::StatePool};

/// A template ends a prompt with a few tokens that open the reply, and may write them otherwise once the reply is past.
const OPENING_TOKENS: usize = 8;

/// A snapshot in the middle of a prompt may cost a step, and so does waiting for one. Either must save these blocks.
const MIN_SAVED_BLOCKS: usize = 4;

/// Where a snapshot is to be taken.
#[derive(Clone, Copy)]
struct Mark {
    num_blocks: usize,
    hash: BlockHash,
    is_lasting: bool,
}

/// What the cache has of a sequence that starts, in blocks.
#[derive(Clone, Copy)]
pub struct Cached {
    /// Those that it need not compute.
    pub num_resumed: usize,
    /// Those that an earlier sequence began with too.
    pub num_known: usize,
}

pub struct Recurrence {
    /// That of the scheduled step.
    step: StateStep,
    /// Ascending, and all past what is settled.
    marks: VecDeque<Mark>,
}

impl Recurrence {
    /// `hashes` are those of all the sequence's full blocks.
    pub fn start(
        hashes: &[BlockHash],
        cached: Cached,
        prompt_len: usize,
        outline: PromptOutline,
        pool: &mut StatePool,
    ) -> Self {
        let mark =
            |num_blocks: usize, is_lasting| Mark { num_blocks, hash: hashes[num_blocks - 1], is_lasting };
        let before_reply = prompt_len.saturating_sub(OPENING_TOKENS) / BLOCK_SIZE;
        let (mut forks, mut marks) = ([outline.preamble_len / BLOCK_SIZE, cached.num_known], VecDeque::new());
        forks.sort_unstable();
        let mut last = cached.num_resumed;
        for fork in forks.map(|fork| fork.min(before_reply)) {
            if fork >= last + MIN_SAVED_BLOCKS {
                marks.push_back(mark(fork, true));
                last = fork;
            }
        }
        // A template drops a turn's reasoning when the next turn opens, which so parts from all that the turn added.
        marks.extend((before_reply > last).then(|| mark(before_reply, !outline.continues_turn)));

        let (slot, num_settled) =
            (pool.resume(&hashes[..cached.num_resumed]), cached.num_resumed * BLOCK_SIZE);
        Self { step: StateStep { slot, num_settled, settles: num_settled }, marks }
    }

    pub fn step(&self) -> StateStep {
        self.step
    }

    /// Whether it is about to take a snapshot that is worth waiting for, to a sequence with these blocks.
    pub fn will_serve(&self, hashes: &[BlockHash], num_resumed: usize) -> bool {
        let is_on_its_way = |mark: &Mark| hashes.get(mark.num_blocks - 1) == Some(&mark.hash);
        self.marks.iter().any(|mark| mark.num_blocks >= num_resumed + MIN_SAVED_BLOCKS && is_on_its_way(mark))
    }

    /// Plans a step up to `end` of a sequence of `len` tokens, and gives the end that it may have.
    pub fn advance(&mut self, end: usize, len: usize) -> usize {
        // The last token may have to be computed again, for its logits.
        let certain = end.min(len - 1) / BLOCK_SIZE;
        self.step.settles =
            self.marks.front().map_or(certain, |mark| mark.num_blocks.min(certain)) * BLOCK_SIZE;
        end.min(self.furthest_end())
    }

    /// That of the scheduled step with its draft.
    pub fn furthest_end(&self) -> usize {
        self.step.settles + MAX_UNSETTLED
    }

    /// Takes note that the scheduled step has run.
    pub fn finish_step(&mut self, is_cacheable: bool, pool: &mut StatePool) {
        self.step.num_settled = self.step.settles;
        let reached = self.marks.pop_front_if(|mark| mark.num_blocks * BLOCK_SIZE == self.step.settles);
        if let Some(Mark { hash, is_lasting, .. }) = reached.filter(|_| is_cacheable) {
            pool.save(self.step.slot, hash, is_lasting);
        }
    }

    /// Gives up the slot, and leaves a snapshot of where it had come to. `hashes` reach at least that far.
    pub fn release(mut self, hashes: &[BlockHash], is_cacheable: bool, pool: &mut StatePool) {
        self.finish_step(is_cacheable, pool);
        if let Some(&hash) = hashes[..self.step.settles / BLOCK_SIZE].last().filter(|_| is_cacheable) {
            pool.save(self.step.slot, hash, false);
        }
        pool.release(self.step.slot, !is_cacheable);
    }
}
