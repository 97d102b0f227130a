//! Drives the scheduler against a model of the device, whose KV slots hold a digest of what was computed there.
//! Whatever must hold of every step is asserted here.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
};

use pavio_kernels::BLOCK_SIZE;

use super::{super::*, states::States};
use crate::PromptOutline;

pub const CHEAP_ROWS: usize = 12;
/// Short, so that sequences fall overdue in small tests.
pub const TURN_STEPS: usize = 12;
const WRONG_TOKEN: TokenId = 99;

/// A sequence generates its prompt's first token over and over, so sequences can share generated blocks too.
#[derive(Clone, Debug, Default)]
pub struct Ask {
    pub prompt: Vec<TokenId>,
    pub num_new: usize,
    pub scope: u8,
    pub adapter: Option<u8>,
    pub wants_all_logits: bool,
    pub will_return: bool,
    pub is_background: bool,
    pub outline: PromptOutline,
}

/// What every sequence meets in a step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub num_right_guesses: usize,
    pub num_wrong_guesses: usize,
    pub chance: f32,
    pub num_forced: usize,
    pub overlaps: bool,
}

pub struct Live {
    pub ask: Ask,
    pub tokens: Vec<TokenId>,
    final_len: usize,
}

pub struct World {
    pub scheduler: Scheduler,
    /// Each with the cache group that wrote it.
    pub slots: HashMap<usize, (usize, u64)>,
    /// The same for the blocks in the host's memory.
    pub host_slots: HashMap<usize, (usize, u64)>,
    pub states: States,
    pub live: BTreeMap<SequenceId, Live>,
    /// The sequences whose tokens are read after the next step is planned.
    unread: Vec<SequenceId>,
    pub num_added: u64,
    pub num_computed: usize,
}

/// What each position's slot must hold: it depends on the scope, the adapter and every token up to there.
fn digests<'a>(ask: &Ask, tokens: impl Iterator<Item = &'a TokenId>) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    (ask.scope, ask.adapter).hash(&mut hasher);
    let digest = |token: &TokenId| {
        token.hash(&mut hasher);
        hasher.finish()
    };
    tokens.map(digest).collect()
}

impl World {
    pub fn new(num_blocks: usize, max_tokens: usize, max_sequences: usize) -> Self {
        Self::with_groups(&[CacheKind::Full], num_blocks, max_tokens, max_sequences)
    }

    /// Its context is the longest that the pool holds, up to one of as many blocks.
    pub fn with_groups(
        groups: &[CacheKind],
        num_blocks: usize,
        max_tokens: usize,
        max_sequences: usize,
    ) -> Self {
        let needed = |context| groups.iter().map(|kind| kind.most_blocks(context, max_tokens)).sum::<usize>();
        let max_context =
            (1..=num_blocks * BLOCK_SIZE).rfind(|&context| needed(context) <= num_blocks).unwrap();
        let limits = StepLimits { max_tokens, max_sequences, max_context };
        Self {
            scheduler: Scheduler {
                turn_steps: TURN_STEPS,
                ..Scheduler::new(num_blocks, groups, limits, CHEAP_ROWS)
            },
            slots: HashMap::new(),
            host_slots: HashMap::new(),
            states: States::default(),
            live: BTreeMap::new(),
            unread: Vec::new(),
            num_added: 0,
            num_computed: 0,
        }
    }

    pub fn with_states(self, num_snapshots: usize) -> Self {
        Self { scheduler: self.scheduler.with_states(num_snapshots), ..self }
    }

    pub fn with_host_blocks(self, num_blocks: usize) -> Self {
        Self { scheduler: self.scheduler.with_host_blocks(num_blocks), ..self }
    }

    fn move_blocks(&mut self) {
        let slots = |from: u32, to: u32| {
            (0..BLOCK_SIZE).map(move |at| (from as usize * BLOCK_SIZE + at, to as usize * BLOCK_SIZE + at))
        };
        for change in self.scheduler.take_block_moves() {
            match change {
                BlockMove::Offload { block, host_block } => {
                    self.host_slots.extend(slots(block, host_block).map(|(from, to)| (to, self.slots[&from])))
                }
                BlockMove::Restore { host_block, block } => {
                    self.slots.extend(slots(host_block, block).map(|(from, to)| (to, self.host_slots[&from])))
                }
                BlockMove::WipeHost { num_blocks } => {
                    self.host_slots.retain(|slot, _| slot / BLOCK_SIZE >= num_blocks as usize)
                }
            }
        }
    }

    pub fn add(&mut self, mut ask: Ask) -> SequenceId {
        let max_context = self.scheduler.limits.max_context;
        ask.prompt.truncate(max_context);
        self.num_added += 1;
        let (id, scope) = (SequenceId(self.num_added), BlockHash::root(&[ask.scope]));
        let root = ask.adapter.map_or(scope, |adapter| scope.adapted([adapter; 32]));
        let mut sequence = Sequence::new(id, ask.prompt.clone(), scope, root, ask.wants_all_logits);
        sequence.outline = ask.outline;
        if ask.is_background {
            sequence.move_to_background();
        }
        self.scheduler.add(sequence);
        let final_len = (ask.prompt.len() + ask.num_new).min(max_context);
        self.live.insert(id, Live { tokens: ask.prompt.clone(), final_len, ask });
        id
    }

    pub fn end(&mut self, id: SequenceId) {
        self.scheduler.remove(id, self.live.remove(&id).unwrap().ask.will_return);
    }

    /// Wipes what is due, and checks the books.
    pub fn settle(&mut self) {
        self.move_blocks();
        self.states.change(self.scheduler.take_state_changes());
        let wiped = self.scheduler.take_blocks_to_wipe();
        self.slots.retain(|slot, _| !wiped.contains(&((slot / BLOCK_SIZE) as BlockId)));
        let Scheduler { pools: Pools { blocks: pool, .. }, running, waiting, .. } = &self.scheduler;
        let all = || running.iter().chain(waiting.values().flat_map(BTreeMap::values));
        pool.assert_matches(all().flat_map(|sequence| sequence.blocks.held()));
        let mut ids: Vec<_> = all().map(|sequence| sequence.id).collect();
        ids.sort();
        assert!(ids.iter().eq(self.live.keys()), "a sequence is lost or doubled");
        for sequence in running {
            let first_waiting = waiting.get(&sequence.scope).map(|line| *line.keys().next().unwrap());
            assert!(first_waiting.is_none_or(|id| id > sequence.id), "a scope keeps its order of arrival");
        }
    }

    /// The oldest sequence of each scope, if it runs and is alone or holds less than an equal share of the pool. Only
    /// the growth of an overdue sequence comes before those.
    fn safe_from_preemption(&self) -> Vec<SequenceId> {
        let Scheduler { running, pools: Pools { blocks: pool, .. }, limits, .. } = &self.scheduler;
        let foreground = self.live.iter().filter(|(_, live)| !live.ask.is_background);
        let oldest: BTreeMap<_, _> = foreground.rev().map(|(&id, live)| (live.ask.scope, id)).collect();
        let is_modest = |it: &Sequence| {
            let most = |kind: &CacheKind| kind.most_blocks(it.tokens.len(), limits.max_tokens);
            let num_blocks = it.blocks.held().count().max(pool.groups().iter().map(most).sum());
            num_blocks < pool.num_blocks() / oldest.len() && !running.iter().any(Sequence::is_overdue)
        };
        let firsts = running.iter().filter(|it| oldest.values().any(|&id| id == it.id));
        firsts.filter(|it| oldest.len() == 1 || is_modest(it)).map(|it| it.id).collect()
    }

    /// Gives the rows of each sequence that took part.
    pub fn step(&mut self, step: Step) -> BTreeMap<SequenceId, usize> {
        let limits = self.scheduler.limits;
        let groups = self.scheduler.pools.blocks.groups().to_vec();
        let safe = self.safe_from_preemption();
        let planned = self.scheduler.schedule(|id| {
            let right = std::iter::repeat_n(self.live[&id].tokens[0], step.num_right_guesses);
            let tokens = right.chain(std::iter::repeat_n(WRONG_TOKEN, step.num_wrong_guesses));
            tokens.map(|token| Guess { token, chance: step.chance }).collect()
        });
        let planned: Vec<_> = planned.iter().map(|it| it.id).collect();
        self.move_blocks();
        self.states.change(self.scheduler.take_state_changes());
        let planned: Vec<_> = planned.into_iter().map(|id| self.scheduler.sequence(id)).collect();

        let rows: BTreeMap<_, _> =
            planned.iter().map(|it| (it.id, it.positions.len() + it.draft.len())).collect();
        assert_eq!(rows.is_empty(), self.live.is_empty(), "a step does nothing");
        assert!(rows.len() <= limits.max_sequences && rows.values().sum::<usize>() <= limits.max_tokens);
        assert!(planned.iter().map(|it| it.num_logits()).sum::<usize>() <= 2 * limits.max_sequences);
        assert!(planned.iter().all(|it| it.positions.end + it.draft.len() <= limits.max_context));
        if planned.iter().any(|it| it.is_streaming) {
            let num_read: usize =
                planned.iter().filter(|it| !it.is_streaming).map(|it| it.positions.len()).sum();
            assert!(num_read <= limits.max_tokens.div_ceil(4), "prompts stall the streams");
        }

        let slot = |it: &Sequence, group: usize, at: usize| {
            it.blocks.by_group()[group].as_ref()[at / BLOCK_SIZE] as usize * BLOCK_SIZE + at % BLOCK_SIZE
        };
        let expected = |it: &Sequence| {
            let Live { ask, tokens, .. } = &self.live[&it.id];
            assert_eq!(it.has_stand_in, self.unread.contains(&it.id));
            let drawn = it.has_stand_in.then_some(&tokens[0]);
            let mut digests = digests(ask, tokens.iter().chain(drawn).chain(&it.draft));
            digests.truncate(it.positions.end + it.draft.len());
            digests
        };
        let mut written = HashMap::new();
        for sequence in &planned {
            for (at, digest) in expected(sequence).into_iter().enumerate().skip(sequence.positions.start) {
                for group in 0..groups.len() {
                    let earlier = written.insert(slot(sequence, group, at), (group, digest));
                    assert!(earlier.is_none(), "a slot is written twice");
                }
            }
        }
        self.num_computed += written.len() / groups.len();
        self.slots.extend(written);
        for sequence in &planned {
            let expected = expected(sequence);
            sequence
                .state_step()
                .into_iter()
                .for_each(|state| self.states.advance(state, sequence.positions.start, &expected));
            for (group, kind) in groups.iter().enumerate() {
                let first_seen =
                    kind.window().map_or(0, |window| (sequence.positions.start + 1).saturating_sub(window));
                for (at, &digest) in expected.iter().enumerate().skip(first_seen) {
                    let read = self.slots.get(&slot(sequence, group, at));
                    assert_eq!(read, Some(&(group, digest)), "a sequence reads a wrong context");
                }
            }
        }

        let ends = planned.iter().filter(|it| it.reaches_end());
        let ends: Vec<_> = ends.map(|it| (it.id, it.positions.end, it.draft.len())).collect();
        let running = &self.scheduler.running;
        let mut streams = running.iter().filter(|it| it.is_streaming && !it.is_background);
        assert!(streams.all(|it| rows.contains_key(&it.id)), "a stream sits out");
        let has_first_token_due = planned.iter().any(|it| !it.is_background && !it.is_streaming);
        assert!(
            !(has_first_token_due && planned.iter().any(|it| it.is_background)),
            "the background delays a prompt"
        );
        assert!(safe.iter().all(|&id| running.iter().any(|it| it.id == id)), "a modest scope is preempted");

        for id in std::mem::take(&mut self.unread) {
            self.generate(id, 1 + step.num_forced);
        }
        for (id, position, num_drafted) in ends {
            let Some(live) = self.live.get(&id).filter(|live| live.tokens.len() == position) else {
                continue;
            };
            if step.overlaps && num_drafted == 0 && position < live.final_len {
                self.scheduler.anticipate(id);
                self.unread.push(id);
            } else {
                self.generate(id, 1 + num_drafted.min(step.num_right_guesses) + step.num_forced);
            }
        }
        self.settle();
        rows
    }

    fn generate(&mut self, id: SequenceId, num_tokens: usize) {
        let Some(live) = self.live.get_mut(&id) else { return };
        let room = live.final_len - live.tokens.len();
        let tokens = vec![live.tokens[0]; num_tokens.min(room)];
        live.tokens.extend(&tokens);
        if room > 0 {
            self.scheduler.extend(id, &tokens);
        }
        if num_tokens > room {
            self.end(id);
        }
    }

    /// Some sequence computes a token in each step, and few tokens are computed twice.
    pub fn drain(&mut self) {
        let num_tokens: usize = self.live.values().map(|live| live.final_len + 1).sum();
        let mut num_steps_left = num_tokens * self.scheduler.limits.max_sequences.max(2);
        while !self.live.is_empty() {
            num_steps_left = num_steps_left.checked_sub(1).expect("a sequence starves");
            self.step(Step::default());
        }
        assert_eq!(self.scheduler.num_held_blocks(), 0, "blocks leak");
    }

    /// The rows that a request takes on its own.
    pub fn cost(&mut self, ask: Ask) -> usize {
        let before = self.num_computed;
        self.add(ask);
        self.drain();
        self.num_computed - before
    }
}
