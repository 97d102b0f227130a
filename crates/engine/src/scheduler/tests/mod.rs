mod background;
mod fairness;
mod states;
mod windows;
mod world;

use pavio_kernels::BLOCK_SIZE;
use proptest::{prelude::*, test_runner::RngSeed};

use self::world::{Ask, Step, World};
use super::*;
use crate::PromptOutline;

#[derive(Clone, Debug)]
enum Action {
    /// Prompts of a family agree up to `fork`, and so share blocks.
    Add {
        family: u32,
        fork: usize,
        len: usize,
        ask: Ask,
    },
    Cancel(usize),
    ClearCache,
    Step(Step),
}

fn act(world: &mut World, action: Action) {
    match action {
        Action::Add { family, fork, len, ask } => {
            let own = 100 + world.num_added as u32;
            world.add(Ask {
                prompt: (0..len).map(|at| if at < fork { family } else { own }).collect(),
                ..ask
            });
        }
        Action::Cancel(nth) => {
            if let Some(&id) = world.live.keys().nth(nth) {
                world.end(id);
            }
        }
        Action::ClearCache => world.scheduler.clear_cache(),
        Action::Step(step) => _ = world.step(step),
    }
    world.settle();
}

/// Usually 0.
fn sometimes(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![3 => Just(0), 1 => 1..=most]
}

prop_compose! {
    fn add()(
        family in 0..3_u32,
        fork in 0..120_usize,
        len in 1..100_usize,
        num_new in 0..60_usize,
        scope in prop_oneof![Just(0), 0..3_u8],
        adapter in prop::option::weighted(0.2, 0..2_u8),
        wants_all_logits in prop::bool::weighted(0.1),
        will_return: bool,
        is_background in prop::bool::weighted(0.2),
        outline in (0..120_usize, any::<bool>()),
    ) -> Action {
        let outline = PromptOutline { preamble_len: outline.0, continues_turn: outline.1 };
        let ask = Ask { prompt: Vec::new(), num_new, scope, adapter, wants_all_logits, will_return, is_background, outline };
        Action::Add { family, fork, len, ask }
    }
}

prop_compose! {
    fn step()(
        num_right_guesses in sometimes(20),
        num_wrong_guesses in sometimes(20),
        chance in 0.0..1.5_f32,
        num_forced in sometimes(20),
        overlaps: bool,
    ) -> Action {
        Action::Step(Step { num_right_guesses, num_wrong_guesses, chance: chance.min(1.0), num_forced, overlaps })
    }
}

fn action() -> impl Strategy<Value = Action> {
    let cancel = (0..6_usize).prop_map(Action::Cancel);
    prop_oneof![12 => add(), 2 => cancel, 1 => Just(Action::ClearCache), 36 => step()]
}

fn groups() -> impl Strategy<Value = Vec<CacheKind>> {
    let kind = prop_oneof![1 => Just(CacheKind::Full), 3 => (1..50_usize).prop_map(CacheKind::Window)];
    prop_oneof![Just(vec![CacheKind::Full]), prop::collection::vec(kind, 1..4)]
}

fn ask(token: TokenId, len: usize, num_new: usize) -> Ask {
    Ask { prompt: vec![token; len], num_new, ..Ask::default() }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(1200))]

    #[test]
    fn no_leak_no_double_use_no_starvation(
        groups in groups(),
        blocks_per_group in 1..24_usize,
        max_sequences in 1..8_usize,
        spare_tokens in 0..70_usize,
        actions in prop::collection::vec(action(), 0..150),
        ends_by_clearing: bool,
        num_host_blocks in prop_oneof![Just(0), 1..40_usize],
        num_snapshots in prop::option::weighted(0.6, 0..6_usize),
    ) {
        let mut world = World::with_groups(&groups, blocks_per_group * groups.len(), max_sequences + spare_tokens, max_sequences)
            .with_host_blocks(num_host_blocks);
        if let Some(num_snapshots) = num_snapshots.filter(|_| groups.iter().all(|&kind| kind == CacheKind::Full)) {
            world = world.with_states(num_snapshots);
        }
        actions.into_iter().for_each(|action| act(&mut world, action));
        if ends_by_clearing {
            act(&mut world, Action::ClearCache);
        }
        world.drain();
        prop_assert!(!ends_by_clearing || world.slots.is_empty(), "keys and values outlast a cleared cache");
        prop_assert!(!ends_by_clearing || world.host_slots.is_empty(), "the host's blocks outlast a cleared cache");
        prop_assert!(!ends_by_clearing || world.states.is_empty(), "a state outlasts a cleared cache");
    }
}

#[test]
fn a_common_prefix_is_computed_once_in_each_scope_under_each_adapter() {
    let mut world = World::new(64, 24, 8);
    for (scope, adapter) in [(0, None), (1, None), (0, None), (0, Some(1)), (0, None), (0, Some(1))] {
        world.add(Ask { scope, adapter, ..ask(7, 50, 0) });
    }
    world.drain();
    assert_eq!(world.num_computed, 50 + 50 + 2 + 50 + 2 + 2);
}

#[test]
fn a_long_prompt_is_read_in_small_pieces_only_while_a_stream_runs() {
    let mut world = World::new(128, 256, 8);
    let stream = world.add(ask(1, 4, 2));
    world.step(Step::default());
    let long = world.add(ask(2, 1000, 0));
    let steps = [(); 3].map(|()| world.step(Step::default()));
    let beside = BTreeMap::from([(stream, 1), (long, 64)]);
    assert_eq!(steps, [beside.clone(), beside, BTreeMap::from([(long, 256)])]);
}

#[test]
fn forced_tokens_leave_prompts_their_share() {
    let mut world = World::new(512, 256, 16);
    let forcing = Step { num_forced: 31, ..Step::default() };
    (0..8).for_each(|index| _ = world.add(ask(index, 4, 500)));
    (0..2).for_each(|_| _ = world.step(forcing));
    let other = world.add(Ask { scope: 1, ..ask(50, 1000, 0) });
    let rows = world.step(forcing);
    assert_eq!((rows[&other], rows.values().sum::<usize>()), (64, 256));
}

#[test]
fn streams_are_displaced_only_if_that_makes_room() {
    let num_preemptions = |num_blocks: usize| {
        // The four share ten blocks, and have one each of their own.
        let mut world = World::new(32, 256, 8);
        (0..4).for_each(|_| _ = world.add(ask(1, 10 * BLOCK_SIZE + 1, 8)));
        (0..2).for_each(|_| _ = world.step(Step::default()));
        world.add(Ask { scope: 1, ..ask(2, num_blocks * BLOCK_SIZE, 0) });
        world.drain();
        world.scheduler.num_preemptions()
    };
    assert_eq!([18, 19, 21, 22].map(num_preemptions), [0, 1, 3, 0]);
}

#[test]
fn drafts_shrink_as_the_batch_fills_and_as_their_chance_falls() {
    let num_drafted = |num_streams: usize, chance| {
        let mut world = World::new(256, 256, 64);
        (0..num_streams).for_each(|_| _ = world.add(ask(1, 1, 100)));
        world.step(Step::default());
        let rows = world.step(Step { num_wrong_guesses: 4, chance, ..Step::default() });
        rows.values().sum::<usize>() - num_streams
    };
    assert_eq!([1, 8, 64].map(|num_streams| num_drafted(num_streams, 0.25)), [4, 0, 0]);
    assert_eq!([1, 8, 64].map(|num_streams| num_drafted(num_streams, 0.9)), [4, 32, 0]);
}

#[test]
fn a_right_draft_is_not_computed_again() {
    let mut world = World::new(16, 256, 8);
    world.add(ask(1, 10, 40));
    let step = Step { num_right_guesses: 7, chance: 1.0, ..Step::default() };
    let rows = [(); 5].map(|()| world.step(step).values().sum::<usize>());
    assert_eq!(rows, [10 + 7, 8, 8, 8, 8]);
    world.drain();
    assert_eq!(world.cost(ask(1, 50, 0)), 2, "its blocks entered the cache");
}

#[test]
fn the_longest_unused_prefix_is_evicted_from_its_end() {
    let mut world = World::new(6, 256, 8);
    let mut cost = |token, len| world.cost(ask(token, len, 0));
    assert_eq!([cost(1, 48), cost(2, 32), cost(3, 32)], [48, 32, 32]);
    assert_eq!(cost(1, 48), 16, "the third prompt took one blank block and the first one's last");
}

#[test]
fn a_conversation_that_awaits_a_result_outlasts_finished_ones() {
    let next_turn_cost = |turns: &[bool], num_others| {
        let mut world = World::new(8, 256, 8);
        turns.iter().for_each(|&will_return| _ = world.cost(Ask { will_return, ..ask(1, 49, 0) }));
        (0..num_others).for_each(|index| _ = world.cost(ask(100 + index, 48, 0)));
        world.cost(ask(1, 49, 0))
    };
    assert_eq!([next_turn_cost(&[true], 4), next_turn_cost(&[false], 4)], [1, 49]);
    assert_eq!(next_turn_cost(&[true, false], 4), 49, "it came back, and finished");
    assert_eq!(next_turn_cost(&[true], 20), 49, "it was abandoned");
}

#[test]
fn running_out_of_blocks_preempts_the_youngest() {
    let mut world = World::new(4, 256, 8);
    let [_, youngest] = [1, 2].map(|token| world.add(ask(token, 32, 20)));
    world.step(Step::default());
    world.step(Step::default());
    assert_eq!((world.scheduler.num_preemptions(), world.scheduler.waiting().next()), (1, Some(youngest)));
    world.drain();
}

#[test]
fn an_evicted_prefix_comes_back_from_the_host_for_as_long_as_that_holds_it() {
    let next_turn_cost = |num_host_blocks, has_states: bool| {
        let world = World::new(8, 256, 8).with_host_blocks(num_host_blocks);
        let mut world = if has_states { world.with_states(64) } else { world };
        world.cost(ask(1, 97, 0));
        (0..4).for_each(|index| _ = world.cost(ask(100 + index, 64, 0)));
        world.cost(ask(1, 97, 0))
    };
    // The card ends with 8 of the 22 blocks. The prompt's last are the first to leave the host.
    assert_eq!([0, 8, 12, 14].map(|num_blocks| next_turn_cost(num_blocks, false)), [97, 97, 33, 1]);
    assert_eq!(next_turn_cost(14, true), 17, "a snapshot lies some tokens before the end of the prompt");
}
