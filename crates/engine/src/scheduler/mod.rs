//! Decides which tokens each step computes. It has no tensors, I/O or clock.
//!
//! A step serves the streams first, then prompts, then drafts with whatever rows are still worth using.
//!
//! Within a scope, sequences start in order of arrival and read their prompts one after another, so that each finds
//! in the cache what it shares with those before it. Between scopes, the one with the fewest sequences running goes
//! first, and their prompts are read in turns.
//!
//! A sequence is admitted with blocks for all the tokens that it has, so only growth can exhaust the pool. Then the
//! youngest of the largest scope is preempted, and later computes again whatever the cache has lost. That is never the
//! oldest of all, which is also first in line while it waits, and the pool holds one whole context: so none starves.

mod sequence;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use pavio_kernels::{BLOCK_SIZE, StepLimits};

pub use self::sequence::{Sequence, SequenceId};
use crate::{
    TokenId,
    block_pool::{BlockHash, BlockId, BlockPool},
    speculation::Guess,
};

/// While streams run, prompts get one in this many of a step's rows, which bounds the gap between a stream's tokens.
const PROMPT_SHARE_BESIDE_STREAMS: usize = 4;

/// The most rows of one stream that a CUDA graph takes.
const MAX_STREAM_ROWS: usize = 16;

/// What a scope has running.
#[derive(Clone, Copy, Default)]
struct Share {
    num_sequences: usize,
    is_reading: bool,
}

pub struct Scheduler {
    limits: StepLimits,
    /// See [`Pace::cheap_rows`](crate::Pace::cheap_rows).
    cheap_rows: f32,
    pool: BlockPool,
    running: Vec<Sequence>,
    /// By scope. No line is empty, and each sequence is younger than those of its scope that run.
    waiting: BTreeMap<BlockHash, BTreeMap<SequenceId, Sequence>>,
    num_turns: u64,
    num_preemptions: u64,
}

impl Scheduler {
    pub fn new(num_blocks: usize, limits: StepLimits, cheap_rows: usize) -> Self {
        assert!(limits.max_context <= num_blocks * BLOCK_SIZE && limits.max_sequences <= limits.max_tokens);
        Self {
            limits,
            cheap_rows: cheap_rows as f32,
            pool: BlockPool::new(num_blocks),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            num_turns: 0,
            num_preemptions: 0,
        }
    }

    /// Queues a sequence, which must never grow past the context.
    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.entry(sequence.scope).or_default().insert(sequence.id, sequence);
    }

    /// Plans a step, which must then run: its blocks are offered to the cache at once, so that sequences that
    /// arrive together compute their common prefix once. `guess` is asked for what may follow a sequence's tokens.
    pub fn schedule(&mut self, guess: impl FnMut(SequenceId) -> Vec<Guess>) -> Vec<&Sequence> {
        self.running.iter_mut().for_each(|sequence| sequence.positions = 0..0);
        let has_room = self.grow();
        while has_room && self.admit(true) {}
        let mut num_rows = self.serve_streams();
        num_rows += self.read_prompts(num_rows, has_room);
        self.add_drafts(num_rows, guess);
        self.running.iter().filter(|sequence| !sequence.positions.is_empty()).collect()
    }

    /// Gives the running sequences a slot for each token, and says whether that preempted none.
    fn grow(&mut self) -> bool {
        let num_running = self.running.len();
        while let Some(sequence) = self.running.iter_mut().find(|it| it.num_slots() < it.tokens.len()) {
            match self.pool.allocate() {
                Some(block) => sequence.blocks.push(block),
                None => _ = self.preempt_from_scope_above(0),
            }
        }
        self.running.len() == num_running
    }

    fn shares(&self) -> BTreeMap<BlockHash, Share> {
        let mut shares = BTreeMap::<_, Share>::new();
        for sequence in &self.running {
            let share = shares.entry(sequence.scope).or_default();
            share.num_sequences += 1;
            share.is_reading |= sequence.is_reading();
        }
        shares
    }

    /// Preempts the youngest sequence of the largest scope, if that has more than `num_sequences` running.
    fn preempt_from_scope_above(&mut self, num_sequences: usize) -> bool {
        let shares = self.shares();
        let ranked =
            self.running.iter().enumerate().map(|(at, it)| (shares[&it.scope].num_sequences, it.id, at));
        let Some((.., index)) = ranked.max().filter(|largest| largest.0 > num_sequences) else {
            return false;
        };
        let mut sequence = self.running.remove(index);
        sequence.release_blocks(&mut self.pool);
        self.add(sequence);
        self.num_preemptions += 1;
        true
    }

    /// Starts the sequence that is first in line, if it fits. None may pass it, or a long prompt could starve.
    /// With `may_displace`, scopes that would still run as many as its own make room for it, if they can.
    fn admit(&mut self, may_displace: bool) -> bool {
        if self.waiting.is_empty() {
            return false;
        }
        let shares = self.shares();
        let heads = self.waiting.iter().filter_map(|(scope, line)| {
            let share = shares.get(scope).copied().unwrap_or_default();
            (!share.is_reading).then_some((share.num_sequences, *line.keys().next()?, *scope))
        });
        let Some((num_sequences, id, scope)) = heads.min() else { return false };
        loop {
            let sequence =
                self.waiting.get_mut(&scope).and_then(|line| line.get_mut(&id)).expect("it is a head");
            if sequence.has_stand_in {
                return false;
            }
            if self.running.len() < self.limits.max_sequences && sequence.take_blocks(&mut self.pool) {
                self.num_turns += 1;
                sequence.last_turn = self.num_turns;
                let sequence = self.take_waiting(id);
                self.running.extend(sequence);
                return true;
            }
            if !may_displace {
                return false;
            }
            let num_missing = sequence.num_missing_blocks(&self.pool);
            let num_kept = num_sequences + 1;
            if self.num_blocks_above(num_kept) < num_missing || !self.preempt_from_scope_above(num_kept) {
                return false;
            }
        }
    }

    /// The blocks that would come free if each scope kept only its `num_kept` oldest sequences running.
    fn num_blocks_above(&self, num_kept: usize) -> usize {
        let has_place = |sequence: &Sequence| {
            self.running.iter().filter(|it| it.scope == sequence.scope && it.id < sequence.id).count()
                < num_kept
        };
        let displaced = self.running.iter().filter(|sequence| !has_place(sequence));
        self.pool.num_held_only_by(displaced.map(|sequence| sequence.blocks.as_slice()))
    }

    fn take_waiting(&mut self, id: SequenceId) -> Option<Sequence> {
        let sequence = self.waiting.values_mut().find_map(|line| line.remove(&id))?;
        if self.waiting[&sequence.scope].is_empty() {
            self.waiting.remove(&sequence.scope);
        }
        Some(sequence)
    }

    /// Gives the rows used. A stream has several tokens to compute after its constraint has forced some.
    fn serve_streams(&mut self) -> usize {
        // The prompts' share is kept back, and a row for each stream that is still to come.
        let mut num_unserved = self.running.iter().filter(|sequence| sequence.is_streaming).count();
        let max_tokens = self.limits.max_tokens;
        let allowance = match num_unserved < self.running.len() {
            true => num_unserved.max(max_tokens - max_tokens.div_ceil(PROMPT_SHARE_BESIDE_STREAMS)),
            false => max_tokens,
        };
        let mut num_rows = 0;
        for sequence in self.running.iter_mut().filter(|sequence| sequence.is_streaming) {
            num_unserved -= 1;
            num_rows += sequence.advance(allowance - num_rows - num_unserved, &mut self.pool);
        }
        num_rows
    }

    /// Gives the rows used.
    fn read_prompts(&mut self, num_stream_rows: usize, may_admit: bool) -> usize {
        let StepLimits { max_tokens, max_sequences, .. } = self.limits;
        let allowance = match num_stream_rows {
            0 => max_tokens,
            _ => max_tokens.div_ceil(PROMPT_SHARE_BESIDE_STREAMS).min(max_tokens - num_stream_rows),
        };
        let mut num_rows = 0;
        while num_rows < allowance {
            while may_admit && num_rows > 0 && self.admit(false) {}
            let readers = self.running.iter_mut().filter(|sequence| sequence.is_reading());
            let Some(reader) = readers.min_by_key(|sequence| sequence.last_turn) else { break };
            self.num_turns += 1;
            reader.last_turn = self.num_turns;
            if reader.wants_all_logits {
                // Logits are wide, so such a sequence gets few rows and is the step's last.
                return num_rows + reader.advance(max_sequences.min(allowance - num_rows), &mut self.pool);
            }
            num_rows += reader.advance(allowance - num_rows, &mut self.pool);
        }
        num_rows
    }

    /// Adds the likeliest guesses, for as long as each raises the tokens expected for the step's time.
    ///
    /// A step of `r` rows is taken to last `sqrt(cheap_rows² + r²)`: flat at first, then linear. So a lone stream
    /// checks long shots, and a full batch only near certainties.
    fn add_drafts(&mut self, mut num_rows: usize, mut guess: impl FnMut(SequenceId) -> Vec<Guess>) {
        let mut guesses = Vec::new();
        for (index, sequence) in self.running.iter().enumerate() {
            if sequence.reaches_end() && !sequence.has_stand_in && !sequence.wants_all_logits {
                let num_own = if sequence.is_streaming { sequence.positions.len() } else { 1 };
                let room = self.limits.max_context - sequence.tokens.len();
                let most = MAX_STREAM_ROWS.saturating_sub(num_own).min(room);
                guesses.extend(guess(sequence.id).into_iter().take(most).map(|guess| (index, guess)));
            }
        }
        // Chances never rise along a sequence, and the sort is stable, so each draft keeps its order.
        guesses.sort_by(|a, b| b.1.chance.total_cmp(&a.1.chance));

        let num_logits: usize = self.running.iter().map(Sequence::num_logits).sum();
        let max_rows = self.limits.max_tokens.min(num_rows + self.limits.max_logit_rows() - num_logits);
        let mut num_expected = num_rows as f32;
        for (index, Guess { token, chance }) in guesses {
            let rows = num_rows as f32;
            if num_rows == max_rows || chance * (self.cheap_rows.powi(2) + rows * rows) < num_expected * rows
            {
                break;
            }
            if self.running[index].push_draft(token, &mut self.pool) {
                (num_rows, num_expected) = (num_rows + 1, num_expected + chance);
            }
        }
    }

    /// Extends a sequence whose step reached its end, or replaces its stand-in.
    pub fn extend(&mut self, id: SequenceId, tokens: &[TokenId]) {
        // One with a stand-in may have been preempted meanwhile.
        let waiting = self.waiting.values_mut().filter_map(|line| line.get_mut(&id));
        let sequence = self.running.iter_mut().chain(waiting).find(|sequence| sequence.id == id);
        sequence.expect("it has just run").extend(tokens, &mut self.pool);
    }

    /// Extends a sequence by a stand-in, so that the next step can be planned before its token is known.
    /// [`extend`](Self::extend) must give that token before the step after.
    pub fn anticipate(&mut self, id: SequenceId) {
        self.extend(id, &[]);
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id).expect("it has just run");
        sequence.tokens.push(0);
        sequence.has_stand_in = true;
    }

    /// Ends a sequence, whether it runs or waits. Its full blocks stay in the cache, and if its conversation
    /// `will_return` they are the last to be evicted.
    pub fn remove(&mut self, id: SequenceId, will_return: bool) {
        let Some(index) = self.running.iter().position(|sequence| sequence.id == id) else {
            return drop(self.take_waiting(id));
        };
        let mut sequence = self.running.remove(index);
        if will_return {
            sequence.claim_blocks(&mut self.pool);
        }
        sequence.release_blocks(&mut self.pool);
    }

    /// Forgets every cached prefix. The sequences that are here go on, but leave nothing in the cache.
    pub fn clear_cache(&mut self) {
        self.pool.clear_cache();
        let waiting = self.waiting.values_mut().flat_map(BTreeMap::values_mut);
        self.running.iter_mut().chain(waiting).for_each(|sequence| sequence.is_cacheable = false);
    }

    /// Free blocks that still hold something from before the cache was cleared.
    pub fn take_blocks_to_wipe(&mut self) -> Vec<BlockId> {
        self.pool.take_blocks_to_wipe()
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = SequenceId> {
        self.running.iter().map(|sequence| sequence.id)
    }

    pub fn waiting(&self) -> impl Iterator<Item = SequenceId> {
        self.waiting.values().flat_map(BTreeMap::keys).copied()
    }

    pub fn num_held_blocks(&self) -> usize {
        self.pool.num_held()
    }

    pub fn num_preemptions(&self) -> u64 {
        self.num_preemptions
    }
}
