//! Whatever scope 0 sends, the others get their share.

use super::{world::TURN_STEPS, *};

fn run(world: &mut World, num_steps: usize) {
    (0..num_steps).for_each(|_| _ = world.step(Step::default()));
}

fn num_running(world: &World, scope: u8) -> usize {
    world.scheduler.running().filter(|id| world.live[id].ask.scope == scope).count()
}

/// Distinct prompts, or the choices of one.
fn flood(world: &mut World, count: u32, are_choices: bool, len: usize, num_new: usize) {
    for index in 0..count {
        world.add(ask(if are_choices { 100 } else { 100 + index }, len, num_new));
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    /// Whether seats or blocks run out, to many sequences or to a single one that takes the whole pool.
    #[test]
    fn a_flood_from_one_scope_does_not_hold_up_another(
        num_blocks in 32..80_usize,
        max_sequences in 2..8_usize,
        count in prop_oneof![1..3_u32, Just(128)],
        are_choices: bool,
        flood_len in prop_oneof![1..200_usize, 200..1280_usize],
        num_steps_before in 0..30_usize,
        len in 1..32_usize,
    ) {
        let mut world = World::new(num_blocks, 64, max_sequences);
        flood(&mut world, count, are_choices, flood_len, 200);
        run(&mut world, num_steps_before);
        let id = world.add(Ask { scope: 1, ..ask(1, len, 4) });
        // Two turns of 16 rows for its prompt, as many for the other's, and its tokens.
        run(&mut world, 2 + 2 + 4);
        prop_assert!(!world.live.contains_key(&id));
    }

    #[test]
    fn a_scope_gets_half_the_rows_for_prompts_whatever_the_length_of_the_others(
        flood_len in 1..130_usize,
        wants_all_logits: bool,
    ) {
        let mut world = World::new(256, 64, 8);
        for index in 0..100 {
            world.add(Ask { wants_all_logits, ..ask(100 + index, flood_len, 0) });
        }
        let id = world.add(Ask { scope: 1, ..ask(1, 10 * 64, 0) });
        run(&mut world, 2 * 10);
        prop_assert!(!world.live.contains_key(&id));
    }

    #[test]
    fn a_scope_within_its_share_of_seats_and_blocks_runs_whole_and_is_never_preempted(
        count in 4..40_u32,
        are_choices: bool,
        flood_len in 1..400_usize,
        num_steps_before in 0..30_usize,
    ) {
        // The flood's first sequence never passes half the pool either.
        let mut world = World::new(64, 256, 8);
        flood(&mut world, count, are_choices, flood_len, 100);
        run(&mut world, num_steps_before);
        (0..4).for_each(|index| _ = world.add(Ask { scope: 1, ..ask(index, 60, 60) }));
        run(&mut world, 12);
        for _ in 0..45 {
            prop_assert_eq!(num_running(&world, 1), 4);
            run(&mut world, 1);
        }
    }

    /// The others are within their shares, so they pass it and displace it for as long as they may.
    #[test]
    fn a_sequence_that_needs_the_whole_pool_is_not_starved_by_small_ones(
        periods in prop::array::uniform2(1..30_usize),
        num_new in 1..20_usize,
    ) {
        let mut world = World::new(32, 64, 4);
        let large = world.add(ask(1, 32 * BLOCK_SIZE - 30, 30));
        // Three turns, each after a wait, the end of the small ones and its prompt.
        for step in 0..3 * (TURN_STEPS + 2 * (num_new + 2) + 8 + TURN_STEPS) {
            for (scope, period) in (1..).zip(periods) {
                if step % period == 0 {
                    world.add(Ask { scope, ..ask(100 + step as u32, 20, num_new) });
                }
            }
            run(&mut world, 1);
        }
        prop_assert!(!world.live.contains_key(&large));
    }
}

#[test]
fn busy_scopes_settle_at_equal_shares() {
    let mut world = World::new(256, 64, 6);
    for (scope, expected) in [(0, [6, 0, 0]), (1, [3, 3, 0]), (2, [2, 2, 2])] {
        (0..10).for_each(|_| _ = world.add(Ask { scope, ..ask(1, 4, 100) }));
        run(&mut world, 4);
        assert_eq!([0, 1, 2].map(|scope| num_running(&world, scope)), expected);
    }
    assert_eq!(world.scheduler.num_preemptions(), 3 + 2, "no seat changes hands twice");
}

#[test]
fn a_full_pool_preempts_the_scope_with_the_most_blocks_not_the_most_sequences() {
    let mut world = World::new(32, 1024, 8);
    let large = [1, 2].map(|token| world.add(ask(token, 14 * BLOCK_SIZE - 8, 8)));
    (0..4).for_each(|index| _ = world.add(Ask { scope: 1, ..ask(10 + index, BLOCK_SIZE, 8) }));
    run(&mut world, 4);
    assert_eq!(Vec::from_iter(world.scheduler.waiting()), [large[1]]);
}

#[test]
fn a_prompt_that_waits_for_room_keeps_no_small_one_waiting() {
    let mut world = World::new(32, 64, 8);
    world.add(Ask { scope: 1, ..ask(1, 40, 100) });
    run(&mut world, 1);
    let large = world.add(ask(2, 31 * BLOCK_SIZE, 0));
    world.add(Ask { scope: 2, ..ask(3, 8, 2) });
    run(&mut world, 3);
    assert_eq!((world.live.len(), Vec::from_iter(world.scheduler.waiting())), (2, vec![large]));
}

#[test]
fn scopes_divide_the_rows_for_forced_tokens() {
    let mut world = World::new(512, 256, 64);
    (0..40).for_each(|index| _ = world.add(ask(index, 1, 500)));
    let other = world.add(Ask { scope: 1, ..ask(50, 1, 500) });
    let forcing = Step { num_forced: 31, ..Step::default() };
    world.step(forcing);
    let rows = world.step(forcing);
    assert_eq!((rows[&other], rows.values().sum::<usize>()), (32, 256));
}
