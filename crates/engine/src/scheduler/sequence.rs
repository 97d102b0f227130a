//! One sequence's tokens and blocks, and its share of a step.

use std::{ops::Range, sync::Arc};

use pavio_kernels::{BLOCK_SIZE, StateStep};

use super::{
    Pools,
    block_tables::{BlockTables, Progress},
    recurrence::{Cached, Recurrence},
};
use crate::{ImageRun, PromptOutline, TokenId, block_hash::BlockHash, block_pool::BlockPool, image};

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
    pub outline: PromptOutline,
    pub images: Arc<[ImageRun]>,
    /// While it runs on a model with recurrent layers.
    recurrence: Option<Recurrence>,
    /// The positions that the scheduled step computes, besides the draft's.
    pub positions: Range<usize>,
    /// Guesses at the next tokens, which the scheduled step computes too.
    pub draft: Vec<TokenId>,
    /// Whose share of the engine it uses.
    pub(super) scope: BlockHash,
    pub(super) is_background: bool,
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
            outline: PromptOutline::default(),
            images: Arc::default(),
            recurrence: None,
            positions: 0..0,
            draft: Vec::new(),
            scope,
            is_background: false,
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

    /// It then stands in a line apart from its scope's others, and still shares their cached blocks.
    pub fn move_to_background(&mut self) {
        (self.scope, self.is_background) = (self.scope.child(&[]), true);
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

    /// What the scheduled step does to its recurrent state.
    pub fn state_step(&self) -> Option<StateStep> {
        self.recurrence.as_ref().map(Recurrence::step)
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
    pub(super) fn num_needed_blocks(&mut self, pools: &Pools, max_step_tokens: usize) -> usize {
        let (len, Cached { num_resumed, .. }) = (self.tokens.len(), self.cached(pools));
        let progress = Progress { num_computed: num_resumed * BLOCK_SIZE, len, max_step_tokens };
        BlockTables::num_needed(self.block_hashes(num_resumed), progress, &pools.blocks)
    }

    /// Whether one of `running` is about to save it much of its prompt. A snapshot, unlike a block, is offered only
    /// after its step.
    pub(super) fn awaits_snapshot(&mut self, running: &[Self], pools: &Pools) -> bool {
        let is_background = self.is_background;
        let worth_the_wait =
            running.iter().filter(|other| other.is_cacheable && other.is_background <= is_background);
        let mut recurrences = worth_the_wait.filter_map(|other| other.recurrence.as_ref());
        recurrences.any(|other| {
            let hashes = self.reusable_hashes();
            other.will_serve(hashes, pools.cached(hashes).num_resumed)
        })
    }

    /// Takes the blocks for its prompt and its state, from the cache where it can. The pool has
    /// [enough](Self::num_needed_blocks).
    pub(super) fn start(&mut self, pools: &mut Pools, max_step_tokens: usize) {
        let (cached, prompt_len, outline) = (self.cached(pools), self.num_prompt_tokens, self.outline);
        self.blocks = BlockTables::resume(self.block_hashes(cached.num_resumed), &mut pools.blocks);
        pools.blocks.redeem_claims(self.block_hashes(cached.num_known));
        if let Some(states) = &mut pools.states {
            let hashes = self.block_hashes(self.tokens.len() / BLOCK_SIZE);
            self.recurrence = Some(Recurrence::start(hashes, cached, prompt_len, outline, states));
        }
        (self.num_published_blocks, self.num_computed_tokens) =
            (cached.num_resumed, cached.num_resumed * BLOCK_SIZE);
        self.is_streaming = false;
        assert!(self.grow(&mut pools.blocks, max_step_tokens), "the free blocks were counted");
    }

    fn cached(&mut self, pools: &Pools) -> Cached {
        pools.cached(self.reusable_hashes())
    }

    fn reusable_hashes(&mut self) -> &[BlockHash] {
        // The last token is always computed, for its logits.
        self.block_hashes(if self.wants_all_logits { 0 } else { (self.tokens.len() - 1) / BLOCK_SIZE })
    }

    /// Takes note that its step has run, and lets go of the blocks that its windows have left behind.
    pub(super) fn finish_step(&mut self, pools: &mut Pools) {
        self.positions = 0..0;
        self.blocks.slide(self.num_computed_tokens, &mut pools.blocks);
        if let Some((recurrence, states)) = self.recurrence.as_mut().zip(pools.states.as_mut()) {
            recurrence.finish_step(self.is_cacheable, states);
        }
    }

    /// Takes the blocks that its next step needs, and says whether the pool had them.
    pub(super) fn grow(&mut self, pool: &mut BlockPool, max_step_tokens: usize) -> bool {
        let progress =
            Progress { num_computed: self.num_computed_tokens, len: self.tokens.len(), max_step_tokens };
        self.blocks.grow(progress, pool)
    }

    pub(super) fn release(&mut self, pools: &mut Pools) {
        self.blocks.release(&mut pools.blocks);
        if let Some((recurrence, states)) = self.recurrence.take().zip(pools.states.as_mut()) {
            let (is_cacheable, num_settled_blocks) =
                (self.is_cacheable, recurrence.step().settles / BLOCK_SIZE);
            recurrence.release(self.block_hashes(num_settled_blocks), is_cacheable, states);
        }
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

    /// `num_rows`, unless a step of as many would end within an image that cannot be divided. It then ends before the
    /// image, or if that comes first and `most` rows reach, after it.
    pub(super) fn fit_to_images(&self, num_rows: usize, most: usize) -> usize {
        let (start, end) = (self.num_computed_tokens, self.num_computed_tokens + num_rows);
        match image::within(&self.images, end..end + 1) {
            [run] if run.is_indivisible && run.positions.start > start => run.positions.start - start,
            [run] if run.is_indivisible => {
                Some(run.positions.end - start).filter(|&len| len <= most).unwrap_or(0)
            }
            _ => num_rows,
        }
    }

    /// Schedules at most `num_rows` of the tokens that it has, and gives their count.
    pub(super) fn advance(&mut self, num_rows: usize, pool: &mut BlockPool) -> usize {
        let (start, len) = (self.num_computed_tokens, self.tokens.len());
        let end = len.min(start + num_rows);
        self.positions =
            start..self.recurrence.as_mut().map_or(end, |recurrence| recurrence.advance(end, len));
        self.num_computed_tokens = self.positions.end;
        self.publish(pool);
        if !self.is_cacheable {
            self.blocks.wipe_on_release(start, pool);
        }
        self.positions.len()
    }

    /// Schedules one more guess, or says that there is no room for it.
    pub(super) fn push_draft(
        &mut self,
        token: TokenId,
        pool: &mut BlockPool,
        max_step_tokens: usize,
    ) -> bool {
        let position = self.tokens.len() + self.draft.len();
        if self.recurrence.as_ref().is_some_and(|recurrence| position >= recurrence.furthest_end()) {
            return false;
        }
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
            let positions = index * BLOCK_SIZE..(index + 1) * BLOCK_SIZE;
            let of_tokens = self.hashes[index].child(&self.tokens[positions.clone()]);
            let images = image::within(&self.images, positions).iter();
            self.hashes.push(images.fold(of_tokens, |hash, run| hash.showing(run.hash, run.positions.start)));
        }
        &self.hashes[1..][..num_blocks]
    }
}
