//! One sequence's tokens and blocks, and its share of a step.

use std::ops::Range;

use pavio_kernels::BLOCK_SIZE;

use super::block_tables::{BlockTables, Progress};
use crate::{TokenId, block_hash::BlockHash, block_pool::BlockPool};

/// Counts up in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub u64);

pub struct Sequence {
    pub id: SequenceId,
    /// The prompt, and then what was generated.
    pub tokens: Vec<TokenId>,
    /// Whether the last token only stands in for one that the device is still drawing.
    pub has_stand_in: bool,
    pub blocks: BlockTables,
    /// The positions that the scheduled step computes, besides the draft's.
    pub positions: Range<usize>,
    /// Guesses at the next tokens, which the scheduled step computes too.
    pub draft: Vec<TokenId>,
    /// Whose share of the engine it uses.
    pub(super) scope: BlockHash,
    /// Whether every token needs its logits, which rules out the cache. It lasts until the prompt has been read.
    pub(super) wants_all_logits: bool,
    /// Whether it has gained a token since it was admitted, so that its caller would notice a stall.
    pub(super) is_streaming: bool,
    /// Whether its blocks may enter the cache.
    pub(super) is_cacheable: bool,
    /// When it was admitted or last had a turn at reading its prompt, on the scheduler's count of those.
    pub(super) last_read: u64,
    /// The steps since its last turn in which its scope had nothing running.
    num_steps_waited: usize,
    /// The steps that it may still stream as one that is overdue.
    num_steps_owed: usize,
    num_prompt_tokens: usize,
    /// Tokens whose keys and values are in `blocks`, or will be when the scheduled step has run.
    num_computed_tokens: usize,
    num_published_blocks: usize,
    /// The root, and then the hashes of as many full blocks as were needed so far.
    hashes: Vec<BlockHash>,
}

impl Sequence {
    /// Its blocks descend from `root`: the scope itself, or the scope under an adapter.
    pub fn new(
        id: SequenceId,
        prompt: Vec<TokenId>,
        scope: BlockHash,
        root: BlockHash,
        wants_all_logits: bool,
    ) -> Self {
        Self {
            id,
            num_prompt_tokens: prompt.len(),
            tokens: prompt,
            has_stand_in: false,
            blocks: BlockTables::default(),
            positions: 0..0,
            draft: Vec::new(),
            scope,
            wants_all_logits,
            is_streaming: false,
            is_cacheable: true,
            last_read: 0,
            num_steps_waited: 0,
            num_steps_owed: 0,
            num_computed_tokens: 0,
            num_published_blocks: 0,
            hashes: vec![root],
        }
    }

    /// Whether the step gives the logits of the next token, so that the sequence must then grow or be removed.
    pub fn reaches_end(&self) -> bool {
        self.positions.end == self.tokens.len()
    }

    /// How many of the step's last rows, the draft's included, need logits.
    pub fn num_logits(&self) -> usize {
        match self.wants_all_logits {
            true => self.positions.len(),
            false => usize::from(self.reaches_end()) + self.draft.len(),
        }
    }

    /// Whether some of its prompt is still to be scheduled.
    pub(super) fn is_reading(&self) -> bool {
        !self.is_streaming && self.num_uncomputed() > 0
    }

    pub(super) fn num_uncomputed(&self) -> usize {
        self.tokens.len() - self.num_computed_tokens
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.num_steps_owed > 0
    }

    /// Counts a step in which its scope had nothing running. After `turn_steps` of them, it is owed as many.
    pub(super) fn wait(&mut self, turn_steps: usize) {
        self.num_steps_waited += usize::from(!self.is_overdue());
        if self.num_steps_waited == turn_steps {
            (self.num_steps_waited, self.num_steps_owed) = (0, turn_steps);
        }
    }

    /// Counts a step in which it streams.
    pub(super) fn spend_turn(&mut self) {
        self.num_steps_owed = self.num_steps_owed.saturating_sub(1);
    }

    /// The free blocks that it would take to start.
    pub(super) fn num_needed_blocks(&mut self, pool: &BlockPool, max_step_tokens: usize) -> usize {
        let len = self.tokens.len();
        let cached = self.cached_prefix(pool);
        let progress = Progress { num_computed: cached.len() * BLOCK_SIZE, len, max_step_tokens };
        BlockTables::num_needed(cached, progress, pool)
    }

    /// Takes the blocks for its prompt, from the cache where it can. The pool has [enough](Self::num_needed_blocks).
    pub(super) fn take_blocks(&mut self, pool: &mut BlockPool, max_step_tokens: usize) {
        let cached = self.cached_prefix(pool);
        (self.num_published_blocks, self.blocks) = (cached.len(), BlockTables::resume(cached, pool));
        self.num_computed_tokens = self.num_published_blocks * BLOCK_SIZE;
        self.is_streaming = false;
        assert!(self.grow(pool, max_step_tokens), "the free blocks were counted");
    }

    /// The hashes of the blocks that it need not compute.
    fn cached_prefix(&mut self, pool: &BlockPool) -> &[BlockHash] {
        // The last token is always computed, for its logits.
        let num_reusable = if self.wants_all_logits { 0 } else { (self.tokens.len() - 1) / BLOCK_SIZE };
        let reusable = self.block_hashes(num_reusable);
        &reusable[..pool.num_cached(reusable)]
    }

    /// Lets go of the blocks that its windows have left behind.
    pub(super) fn slide(&mut self, pool: &mut BlockPool) {
        self.blocks.slide(self.num_computed_tokens, pool);
    }

    /// Takes the blocks that its next step needs, and says whether the pool had them.
    pub(super) fn grow(&mut self, pool: &mut BlockPool, max_step_tokens: usize) -> bool {
        let progress =
            Progress { num_computed: self.num_computed_tokens, len: self.tokens.len(), max_step_tokens };
        self.blocks.grow(progress, pool)
    }

    pub(super) fn release_blocks(&mut self, pool: &mut BlockPool) {
        self.blocks.release(pool);
        (self.num_published_blocks, self.num_computed_tokens) = (0, 0);
    }

    /// Asks the pool to keep its blocks for the conversation's next turn.
    pub(super) fn claim_blocks(&mut self, pool: &mut BlockPool) {
        // A template may write a past reply differently from the model, so only the prompt is sure to come again.
        let num_identifying = self.num_prompt_tokens / BLOCK_SIZE;
        if self.is_cacheable {
            pool.claim(self.block_hashes(self.num_published_blocks), num_identifying);
        }
    }

    /// Schedules at most `num_rows` of the tokens that it has, and gives their count.
    pub(super) fn advance(&mut self, num_rows: usize, pool: &mut BlockPool) -> usize {
        let start = self.num_computed_tokens;
        self.positions = start..self.tokens.len().min(start + num_rows);
        self.num_computed_tokens = self.positions.end;
        self.publish(pool);
        if !self.is_cacheable {
            self.blocks.wipe_on_release(start, pool);
        }
        self.positions.len()
    }

    /// Schedules one more guess, or says that the pool has no room for it.
    pub(super) fn push_draft(
        &mut self,
        token: TokenId,
        pool: &mut BlockPool,
        max_step_tokens: usize,
    ) -> bool {
        let position = self.tokens.len() + self.draft.len();
        let progress = Progress { num_computed: self.positions.start, len: position + 1, max_step_tokens };
        let has_room = self.blocks.grow(progress, pool);
        if !self.is_cacheable {
            self.blocks.wipe_on_release(position, pool);
        }
        self.draft.extend(has_room.then_some(token));
        has_room
    }

    /// Adds what was generated. The part that the draft foresaw is computed already.
    pub(super) fn extend(&mut self, tokens: &[TokenId], pool: &mut BlockPool) {
        if std::mem::take(&mut self.has_stand_in) {
            self.tokens.pop();
        }
        // The last token needs its logits again, whatever the draft said.
        let foreseeable = &tokens[..tokens.len().saturating_sub(1)];
        let draft = std::mem::take(&mut self.draft);
        self.num_computed_tokens += draft.iter().zip(foreseeable).take_while(|(a, b)| a == b).count();
        self.tokens.extend(tokens);
        (self.is_streaming, self.wants_all_logits) = (true, false);
        self.publish(pool);
    }

    pub(super) fn repeat_last_token(&mut self) {
        self.draft.clear();
        self.num_computed_tokens -= 1;
    }

    fn publish(&mut self, pool: &mut BlockPool) {
        let num_known = self.num_computed_tokens.min(self.tokens.len() - usize::from(self.has_stand_in));
        while self.is_cacheable && self.num_published_blocks < num_known / BLOCK_SIZE {
            let index = self.num_published_blocks;
            let hash = self.block_hashes(index + 1)[index];
            self.blocks.publish(index, hash, pool);
            self.num_published_blocks += 1;
        }
    }

    /// The hashes of the first `num_blocks`, which are full.
    fn block_hashes(&mut self, num_blocks: usize) -> &[BlockHash] {
        for index in self.hashes.len() - 1..num_blocks {
            self.hashes.push(self.hashes[index].child(&self.tokens[index * BLOCK_SIZE..][..BLOCK_SIZE]));
        }
        &self.hashes[1..][..num_blocks]
    }
}
