//! Drives the scheduler against a model of the device, whose KV slots hold a digest of what was computed there.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
};

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Action {
    /// Prompts of a family agree up to `fork`, and so share blocks.
    Add {
        family: u32,
        fork: usize,
        len: usize,
        num_new: usize,
        scope: u8,
        wants_all_logits: bool,
    },
    Cancel(usize),
    ClearCache,
    Step,
}

struct Live {
    scope: u8,
    final_len: usize,
}

struct World {
    scheduler: Scheduler,
    slots: HashMap<usize, u64>,
    /// By id, which is the order of arrival.
    live: BTreeMap<u64, Live>,
    num_added: u64,
    num_computed: usize,
}

/// What each position's slot must hold: it depends on the scope and on every token up to there.
fn digests(scope: u8, tokens: &[TokenId]) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    scope.hash(&mut hasher);
    let digest = |token: &TokenId| {
        token.hash(&mut hasher);
        hasher.finish()
    };
    tokens.iter().map(digest).collect()
}

impl World {
    fn new(num_blocks: usize, max_tokens: usize, max_sequences: usize) -> Self {
        let limits = StepLimits { max_tokens, max_sequences, max_context: num_blocks * BLOCK_SIZE };
        let scheduler = Scheduler::new(num_blocks, limits);
        Self { scheduler, slots: HashMap::new(), live: BTreeMap::new(), num_added: 0, num_computed: 0 }
    }

    fn add(&mut self, prompt: Vec<TokenId>, num_new: usize, scope: u8, wants_all_logits: bool) {
        let final_len = (prompt.len() + num_new).min(self.scheduler.limits.max_context);
        self.num_added += 1;
        self.live.insert(self.num_added, Live { scope, final_len });
        self.scheduler.add(Sequence::new(SequenceId(self.num_added), prompt, &[scope], wants_all_logits));
    }

    fn act(&mut self, action: &Action) {
        match *action {
            Action::Add { family, fork, len, num_new, scope, wants_all_logits } => {
                let own = 100 + self.num_added as u32;
                let len = len.min(self.scheduler.limits.max_context);
                let prompt = (0..len).map(|at| if at < fork { family } else { own }).collect();
                self.add(prompt, num_new, scope, wants_all_logits);
            }
            Action::Cancel(nth) => {
                if let Some(&id) = self.live.keys().nth(nth) {
                    self.live.remove(&id);
                    self.scheduler.remove(SequenceId(id));
                }
            }
            Action::ClearCache => self.scheduler.clear_cache(),
            Action::Step => self.step(),
        }
        let wiped = self.scheduler.take_blocks_to_wipe();
        self.slots.retain(|slot, _| !wiped.contains(&((slot / BLOCK_SIZE) as BlockId)));
        let Scheduler { pool, running, waiting, .. } = &self.scheduler;
        pool.assert_matches(running.iter().chain(waiting).map(|sequence| sequence.blocks.as_slice()));
        let ids = running.iter().chain(waiting).map(|sequence| &sequence.id.0);
        assert!(ids.eq(self.live.keys()), "sequences keep their order of arrival");
    }

    fn step(&mut self) {
        let limits = self.scheduler.limits;
        let step = self.scheduler.schedule();
        let oldest = step.first().map(|work| work.sequence.id.0);
        assert_eq!(oldest, self.live.keys().next().copied(), "the oldest sequence always advances");
        assert!(step.len() <= limits.max_sequences && step.iter().all(|work| !work.positions.is_empty()));
        assert!(step.iter().map(|work| work.positions.len()).sum::<usize>() <= limits.max_tokens);
        assert!(step.iter().map(Work::num_logits).sum::<usize>() <= 2 * limits.max_sequences);

        let slot = |work: &Work, at: usize| {
            work.sequence.blocks[at / BLOCK_SIZE] as usize * BLOCK_SIZE + at % BLOCK_SIZE
        };
        let expected = |work: &Work| digests(self.live[&work.sequence.id.0].scope, &work.sequence.tokens);
        let mut written = HashMap::new();
        for work in &step {
            let expected = expected(work);
            for at in work.positions.clone() {
                assert!(written.insert(slot(work, at), expected[at]).is_none(), "a slot is written twice");
            }
        }
        self.num_computed += written.len();
        self.slots.extend(written);
        for work in &step {
            for (at, digest) in expected(work).iter().enumerate().take(work.positions.end) {
                assert_eq!(
                    self.slots.get(&slot(work, at)),
                    Some(digest),
                    "a sequence reads another's context"
                );
            }
        }

        let ended = step.iter().filter(|work| work.reaches_end());
        let ended: Vec<_> =
            ended.map(|work| (work.sequence.id, work.positions.end, work.sequence.tokens[0])).collect();
        let num_scheduled = step.len();
        assert_eq!(num_scheduled, self.scheduler.num_running(), "no running sequence sits a step out");
        for (id, len, token) in ended {
            if len == self.live[&id.0].final_len {
                self.live.remove(&id.0);
                self.scheduler.remove(id);
            } else {
                self.scheduler.append(id, token);
            }
        }
    }

    /// The oldest sequence computes a token in each step and is never preempted, which bounds the steps.
    fn drain(&mut self) {
        for _ in 0..self.live.values().map(|live| live.final_len).sum() {
            self.act(&Action::Step);
        }
        assert!(self.live.is_empty(), "a sequence starves");
        assert_eq!(self.scheduler.num_held_blocks(), 0, "blocks leak");
    }
}

fn action() -> impl Strategy<Value = Action> {
    let add = (0..3_u32, 0..120_usize, 1..100_usize, 0..60_usize, 0..2_u8, prop::bool::weighted(0.1))
        .prop_map(|(family, fork, len, num_new, scope, wants_all_logits)| Action::Add {
            family,
            fork,
            len,
            num_new,
            scope,
            wants_all_logits,
        });
    let cancel = (0..6_usize).prop_map(Action::Cancel);
    prop_oneof![9 => add, 3 => cancel, 1 => Just(Action::ClearCache), 36 => Just(Action::Step)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_leak_no_double_use_no_starvation(
        num_blocks in 1..24_usize,
        max_sequences in 1..8_usize,
        spare_tokens in 0..70_usize,
        actions in prop::collection::vec(action(), 0..150),
        ends_by_clearing: bool,
    ) {
        let mut world = World::new(num_blocks, max_sequences + spare_tokens, max_sequences);
        actions.iter().for_each(|action| world.act(action));
        if ends_by_clearing {
            world.act(&Action::ClearCache);
        }
        world.drain();
        prop_assert!(!ends_by_clearing || world.slots.is_empty(), "keys and values outlast a cleared cache");
    }
}

#[test]
fn a_common_prefix_is_computed_once_in_each_scope() {
    let mut world = World::new(64, 24, 8);
    for scope in [0, 0, 0, 1] {
        world.add(vec![7; 50], 0, scope, false);
    }
    world.drain();
    assert_eq!(world.num_computed, 50 + 2 + 2 + 50);
}

#[test]
fn the_longest_unused_prefix_is_evicted_from_its_end() {
    let mut world = World::new(6, 256, 8);
    let mut cost = |token, len| {
        let before = world.num_computed;
        world.add(vec![token; len], 0, 0, false);
        world.drain();
        world.num_computed - before
    };
    assert_eq!([cost(1, 48), cost(2, 32), cost(3, 32)], [48, 32, 32]);
    assert_eq!(cost(1, 48), 16, "the third prompt took one blank block and the first one's last");
}

#[test]
fn running_out_of_blocks_preempts_the_youngest() {
    let mut world = World::new(4, 256, 8);
    world.add(vec![1; 32], 20, 0, false);
    world.add(vec![2; 32], 20, 0, false);
    world.act(&Action::Step);
    world.act(&Action::Step);
    assert_eq!((world.scheduler.num_preemptions(), world.scheduler.waiting[0].id), (1, SequenceId(2)));
    world.drain();
}
