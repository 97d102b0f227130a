//! A model of the device's recurrent states, and where conversations resume on it.

use std::collections::HashMap;

use pavio_kernels::{MAX_UNSETTLED, StateStep};

use super::*;

/// Each holds digests of tokens, which depend on all the tokens before.
#[derive(Default)]
pub struct States {
    settled: HashMap<u32, u64>,
    journals: HashMap<(u32, usize), u64>,
    snapshots: HashMap<u32, u64>,
}

impl States {
    pub fn change(&mut self, changes: Vec<StateChange>) {
        for change in changes {
            match change {
                StateChange::Save { slot, snapshot } => {
                    _ = self.snapshots.insert(snapshot, self.settled[&slot])
                }
                StateChange::Restore { snapshot, slot } => {
                    _ = self.settled.insert(slot, self.snapshots[&snapshot])
                }
                StateChange::WipeSlot(slot) => {
                    self.settled.remove(&slot);
                    self.journals.retain(|key, _| key.0 != slot);
                }
                StateChange::WipeSnapshot(snapshot) => _ = self.snapshots.remove(&snapshot),
            }
        }
    }

    /// A step from `start` to the end of `digests`.
    pub fn advance(
        &mut self,
        StateStep { slot, num_settled, settles }: StateStep,
        start: usize,
        digests: &[u64],
    ) {
        assert!(
            num_settled <= start.min(settles) && (settles..=settles + MAX_UNSETTLED).contains(&digests.len())
        );
        assert!(num_settled == 0 || self.settled[&slot] == digests[num_settled - 1], "a wrong state");
        for (at, &digest) in digests.iter().enumerate().skip(num_settled) {
            let held = self.journals.insert((slot, at % MAX_UNSETTLED), digest);
            assert!(at >= start || held == Some(digest), "a wrong journal");
        }
        self.settled.extend(digests[..settles].last().map(|&digest| (slot, digest)));
    }

    pub fn is_empty(&self) -> bool {
        self.settled.is_empty() && self.journals.is_empty() && self.snapshots.is_empty()
    }
}

const SYSTEM: (TokenId, usize) = (1, 200);

/// A prompt of runs of equal tokens after the system prompt. The reply is 40 of the system prompt's.
fn turn(runs: &[(TokenId, usize)], continues_turn: bool) -> Ask {
    let prompt = [&[SYSTEM], runs].concat().into_iter().flat_map(|(token, len)| vec![token; len]).collect();
    Ask {
        prompt,
        num_new: 40,
        outline: PromptOutline { preamble_len: SYSTEM.1, continues_turn },
        ..Ask::default()
    }
}

/// The tokens of its prompt that come from the cache.
fn num_cached(world: &mut World, ask: Ask) -> usize {
    ask.prompt.len() + ask.num_new - world.cost(ask)
}

#[test]
fn a_conversation_resumes_after_a_tool_and_where_its_reasoning_was_dropped() {
    // Fewer snapshots than the tool calls leave.
    let mut world = World::new(512, 256, 4).with_states(5);
    let mut history = vec![(2, 100)];
    assert_eq!(num_cached(&mut world, turn(&history, false)), 0);
    for call in 0..6 {
        history.extend([(1, 40), (10 + call, 24)]);
        assert_eq!(num_cached(&mut world, turn(&history, true)), 336 + 64 * call as usize, "the reply's end");
    }
    let rewritten = turn(&[(2, 98), (3, 150)], false);
    assert_eq!(num_cached(&mut world, rewritten), 288, "the end of the first question");
    assert_eq!(num_cached(&mut world, turn(&[(4, 100)], false)), 192, "the end of the system prompt");
}

#[test]
fn prompts_that_arrive_together_compute_their_common_prefix_once() {
    let mut world = World::new(512, 256, 8).with_states(4);
    (0..8).for_each(|index| _ = world.add(Ask { num_new: 0, ..turn(&[(10 + index, 10)], false) }));
    world.drain();
    assert_eq!(world.num_computed, 210 + 7 * (210 - 192));
}

#[test]
fn a_prefix_that_two_prompts_share_serves_the_third() {
    let mut world = World::new(512, 256, 8).with_states(8);
    let cached = [3, 4, 5].map(|question| num_cached(&mut world, turn(&[(2, 300), (question, 100)], false)));
    assert_eq!(cached, [0, 192, 496]);
}

#[test]
fn a_snapshot_before_the_reply_costs_no_step_and_a_right_draft_no_second_pass() {
    let mut world = World::new(64, 256, 8).with_states(4);
    world.add(ask(1, 100, 40));
    let step = Step { num_right_guesses: 7, chance: 1.0, ..Step::default() };
    let rows = [(); 5].map(|()| world.step(step).values().sum::<usize>());
    assert_eq!(rows, [100 + 7, 8, 8, 8, 8]);
}

#[test]
fn a_preempted_sequence_resumes_from_its_state() {
    let mut world = World::new(12, 256, 8).with_states(8);
    [1, 2].into_iter().for_each(|token| _ = world.add(ask(token, 40, 60)));
    world.drain();
    assert_eq!((world.scheduler.num_preemptions(), world.num_computed), (1, 2 * 100 + 16));
}
