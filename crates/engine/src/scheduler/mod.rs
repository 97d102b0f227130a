//! Decides which tokens each step computes. It has no tensors, I/O or clock.
//!
//! A step serves the streams first, then prompts, then drafts with whatever rows are still worth using. Scopes share
//! each part equally. `admission` decides which sequences run at all, by what `shares` says that each scope holds.
//! `background` has the rules for those that nobody is waiting for.

mod admission;
pub mod background;
mod block_tables;
mod recurrence;
mod sequence;
mod shares;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use pavio_kernels::{BlockMove, StateChange, StateCounts, StepLimits};
use pavio_model::CacheKind;

use self::recurrence::Cached;
pub use self::sequence::{Sequence, SequenceId};
use crate::{
    TokenId,
    block_hash::BlockHash,
    block_pool::{BlockId, BlockPool},
    speculation::Guess,
    state_pool::StatePool,
};

/// While streams run, prompts get one in this many of a step's rows, which bounds the gap between a stream's tokens.
const PROMPT_SHARE_BESIDE_STREAMS: usize = 4;

/// The most rows of one stream that a CUDA graph takes.
const MAX_STREAM_ROWS: usize = 16;

/// The steps that a scope goes without running before it is overdue, and those that it then streams undisturbed.
/// Fewer would spend more on reading a preempted prompt again than on its reply.
const TURN_STEPS: usize = 256;

/// What sequences keep their contexts in.
struct Pools {
    blocks: BlockPool,
    /// If the model has recurrent layers.
    states: Option<StatePool>,
}

impl Pools {
    fn cached(&self, prefix: &[BlockHash]) -> Cached {
        let num_known = self.blocks.num_cached(prefix);
        let num_resumed =
            self.states.as_ref().map_or(num_known, |states| states.num_resumable(&prefix[..num_known]));
        Cached { num_resumed, num_known }
    }
}

pub struct Scheduler {
    limits: StepLimits,
    /// See [`Pace::cheap_rows`](crate::Pace::cheap_rows).
    cheap_rows: f32,
    max_background_rows: usize,
    pools: Pools,
    /// Those of one scope are in order of arrival.
    running: Vec<Sequence>,
    /// By scope. No line is empty, and each sequence is younger than those of its scope that run.
    waiting: BTreeMap<BlockHash, BTreeMap<SequenceId, Sequence>>,
    turn_steps: usize,
    /// Admissions and turns at reading a prompt, so far.
    num_reads: u64,
    num_preemptions: u64,
}

impl Scheduler {
    pub fn new(num_blocks: usize, groups: &[CacheKind], limits: StepLimits, cheap_rows: usize) -> Self {
        let of_context = groups.iter().map(|kind| kind.most_blocks(limits.max_context, limits.max_tokens));
        assert!(of_context.sum::<usize>() <= num_blocks && limits.max_sequences <= limits.max_tokens);
        Self {
            limits,
            cheap_rows: cheap_rows as f32,
            max_background_rows: background::max_rows(cheap_rows),
            pools: Pools { blocks: BlockPool::new(num_blocks, groups), states: None },
            running: Vec::new(),
            waiting: BTreeMap::new(),
            turn_steps: TURN_STEPS,
            num_reads: 0,
            num_preemptions: 0,
        }
    }

    /// For a model with recurrent layers. It has no windows, whose blocks might be gone where a snapshot is.
    pub fn with_states(mut self, num_snapshots: usize) -> Self {
        assert!(self.pools.blocks.groups().iter().all(|&kind| kind == CacheKind::Full));
        self.pools.states =
            Some(StatePool::new(StateCounts { num_slots: self.limits.max_sequences, num_snapshots }));
        self
    }

    pub fn with_host_blocks(mut self, num_blocks: usize) -> Self {
        self.pools.blocks.offload_to_host(num_blocks);
        self
    }

    /// Queues a sequence, which must never grow past the context.
    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.entry(sequence.scope).or_default().insert(sequence.id, sequence);
    }

    /// Plans a step, which must then run: its blocks are offered to the cache at once, so that sequences that
    /// arrive together compute their common prefix once. `guess` is asked for what may follow a sequence's tokens.
    pub fn schedule(&mut self, guess: impl FnMut(SequenceId) -> Vec<Guess>) -> Vec<&Sequence> {
        self.running.iter_mut().for_each(|sequence| sequence.finish_step(&mut self.pools));
        self.grow();
        for _ in 0..self.limits.max_sequences {
            if !self.admit(true) {
                break;
            }
        }
        let mut num_rows = self.serve_streams();
        num_rows += self.read_prompts(num_rows);
        self.add_drafts(num_rows, guess);
        self.count_waits();
        self.running.iter().filter(|sequence| !sequence.positions.is_empty()).collect()
    }

    fn take_running(&mut self, id: SequenceId) -> Option<Sequence> {
        let index = self.running.iter().position(|sequence| sequence.id == id)?;
        Some(self.running.remove(index))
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
        let is_paused = self.is_background_paused();
        let is_served = |sequence: &Sequence| sequence.is_streaming && !(is_paused && sequence.is_background);
        let (mut num_streams, mut forced) = (0, BTreeMap::new());
        for stream in self.running.iter().filter(|sequence| is_served(sequence)) {
            num_streams += 1;
            *forced.entry(stream.scope).or_default() += stream.num_uncomputed().saturating_sub(1);
        }
        let max_tokens = self.limits.max_tokens;
        let has_readers = self.running.iter().any(|sequence| !sequence.is_streaming);
        let num_kept_back = if has_readers { max_tokens.div_ceil(PROMPT_SHARE_BESIDE_STREAMS) } else { 0 };
        // Every stream gets a row, and the scopes divide the rest.
        let mut spare_rows = shares::divide(max_tokens.saturating_sub(num_streams + num_kept_back), forced);
        let mut num_rows = 0;
        for stream in self.running.iter_mut().filter(|sequence| is_served(sequence)) {
            let num_spare = spare_rows.entry(stream.scope).or_default();
            let num_taken = stream.advance(1 + *num_spare, &mut self.pools.blocks);
            *num_spare -= num_taken.saturating_sub(1);
            num_rows += num_taken;
            stream.spend_turn();
        }
        num_rows
    }

    /// Gives the rows used. Each scope has at most one reader, and they take turns to go first.
    fn read_prompts(&mut self, num_stream_rows: usize) -> usize {
        let StepLimits { max_tokens, max_sequences, .. } = self.limits;
        let allowance = match num_stream_rows {
            0 => max_tokens,
            _ => max_tokens.div_ceil(PROMPT_SHARE_BESIDE_STREAMS).min(max_tokens - num_stream_rows),
        };
        let (mut num_rows, is_paused) = (0, self.is_background_paused());
        while num_rows < allowance {
            while num_rows > 0 && self.admit(false) {}
            let num_background_rows = if is_paused { 0 } else { self.num_free_background_rows() };
            // A reader stops short of its allowance where a snapshot is to be taken.
            let readers = self
                .running
                .iter_mut()
                .filter(|sequence| sequence.is_reading() && sequence.positions.is_empty())
                .filter(|sequence| !sequence.is_background || num_background_rows > 0);
            let Some(reader) = readers.min_by_key(|sequence| sequence.last_read) else { break };
            // What another reader leaves over is no turn: it may be a single row.
            if num_rows == 0 {
                self.num_reads += 1;
                reader.last_read = self.num_reads;
            }
            let num_left = allowance - num_rows;
            let num_offered = if reader.is_background { num_left.min(num_background_rows) } else { num_left };
            if reader.wants_all_logits {
                // Logits are wide, so such a sequence gets few rows and is the step's last.
                return num_rows + reader.advance(max_sequences.min(num_offered), &mut self.pools.blocks);
            }
            match reader.fit_to_images(num_offered, max_tokens - num_stream_rows - num_rows) {
                0 => break,
                num_fitted => num_rows += reader.advance(num_fitted, &mut self.pools.blocks),
            }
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
            if self.running[index].push_draft(token, &mut self.pools.blocks, self.limits.max_tokens) {
                (num_rows, num_expected) = (num_rows + 1, num_expected + chance);
            }
        }
    }

    /// Extends a sequence whose step reached its end, or replaces its stand-in.
    pub fn extend(&mut self, id: SequenceId, tokens: &[TokenId]) {
        // One with a stand-in may have been preempted meanwhile.
        let waiting = self.waiting.values_mut().filter_map(|line| line.get_mut(&id));
        let sequence = self.running.iter_mut().chain(waiting).find(|sequence| sequence.id == id);
        sequence.expect("it has just run").extend(tokens, &mut self.pools.blocks);
    }

    /// Extends a sequence by a stand-in, so that the next step can be planned before its token is known.
    /// [`extend`](Self::extend) must give that token before the step after.
    pub fn anticipate(&mut self, id: SequenceId) {
        self.extend(id, &[]);
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id).expect("it has just run");
        sequence.tokens.push(0);
        sequence.has_stand_in = true;
    }

    /// For a sequence whose step reached its end but drew no token: the next step computes its last logits again.
    pub fn repeat_last_token(&mut self, id: SequenceId) {
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id);
        sequence.expect("it has just run").repeat_last_token();
    }

    /// Ends a sequence, whether it runs or waits. Its full blocks stay in the cache, and if its conversation
    /// `will_return` they are the last to be evicted.
    pub fn remove(&mut self, id: SequenceId, will_return: bool) {
        let Some(mut sequence) = self.take_running(id) else { return drop(self.take_waiting(id)) };
        if will_return {
            sequence.claim_blocks(&mut self.pools.blocks);
        }
        sequence.release(&mut self.pools);
    }

    /// Forgets every cached prefix. The sequences that are here go on, but leave nothing in the cache.
    pub fn clear_cache(&mut self) {
        self.pools.blocks.clear_cache();
        self.pools.states.iter_mut().for_each(StatePool::clear_cache);
        let waiting = self.waiting.values_mut().flat_map(BTreeMap::values_mut);
        self.running.iter_mut().chain(waiting).for_each(|sequence| sequence.is_cacheable = false);
    }

    /// What must be copied between the device and the host, in order, before anything else changes the blocks.
    pub fn take_block_moves(&mut self) -> Vec<BlockMove> {
        self.pools.blocks.take_moves()
    }

    /// Free blocks that still hold something from before the cache was cleared.
    pub fn take_blocks_to_wipe(&mut self) -> Vec<BlockId> {
        self.pools.blocks.take_blocks_to_wipe()
    }

    /// What must be done to the recurrent states, in order, before the next step runs.
    pub fn take_state_changes(&mut self) -> Vec<StateChange> {
        self.pools.states.as_mut().map(StatePool::take_changes).unwrap_or_default()
    }

    /// One that runs.
    pub fn sequence(&self, id: SequenceId) -> &Sequence {
        self.running.iter().find(|sequence| sequence.id == id).expect("it runs")
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = SequenceId> {
        self.running.iter().map(|sequence| sequence.id)
    }

    pub fn waiting(&self) -> impl Iterator<Item = SequenceId> {
        self.waiting.values().flat_map(BTreeMap::keys).copied()
    }

    pub fn num_held_blocks(&self) -> usize {
        self.pools.blocks.num_held()
    }

    pub fn num_preemptions(&self) -> u64 {
        self.num_preemptions
    }
}
