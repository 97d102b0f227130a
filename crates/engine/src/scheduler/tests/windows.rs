//! Layers with a sliding window, in Gemma 3's proportion: five groups of them to one that sees all.

use super::*;

const WINDOW: CacheKind = CacheKind::Window(1024);
const GEMMA: [CacheKind; 6] = [CacheKind::Full, WINDOW, WINDOW, WINDOW, WINDOW, WINDOW];

#[test]
fn a_pool_runs_three_times_the_contexts_that_it_would_without_windows() {
    let (len, max_tokens) = (32_000, 2048);
    let mut world = World::with_groups(&GEMMA, GEMMA.len() * len / BLOCK_SIZE, max_tokens, 8);
    (0..3).for_each(|scope| _ = world.add(Ask { scope, ..ask(1, len - 200, 200) }));
    world.step(Step::default());
    assert_eq!(world.scheduler.running().len(), 3);
    while world.live.values().any(|live| live.tokens.len() == len - 200) {
        world.step(Step::default());
    }
    assert_eq!(world.scheduler.num_preemptions(), 0);
}

#[test]
fn a_prompt_resumes_wherever_the_blocks_of_its_window_are_still_cached() {
    let mut world = World::with_groups(&GEMMA, 2000, 256, 8);
    let forking_at =
        |fork: usize| Ask { prompt: [vec![1; fork], vec![fork as u32; 8]].concat(), ..Ask::default() };
    assert_eq!(world.cost(ask(1, 4000, 0)), 4000);
    assert_eq!([4000, 2000, 160].map(|fork| world.cost(forking_at(fork))), [8, 8, 8]);
}

#[test]
fn a_conversation_resumes_although_the_blocks_behind_its_window_were_evicted() {
    // One context takes 250 blocks of the full group and up to 81 of each window.
    let mut world = World::with_groups(&GEMMA, 700, 256, 8);
    assert_eq!(world.cost(ask(1, 4000, 0)), 4000);
    assert_eq!(world.cost(ask(1, 4100, 0)), 100);
    assert_eq!(world.cost(ask(1, 2001, 0)), 2001, "no window is left there");
}

#[test]
fn a_conversation_that_awaits_a_result_keeps_its_window() {
    let next_turn_cost = |will_return| {
        let mut world = World::with_groups(&GEMMA, 1200, 256, 8);
        world.cost(Ask { will_return, ..ask(1, 4000, 40) });
        world.cost(ask(2, 3000, 0));
        // The template has written the end of the prompt, and the reply, in another way.
        world.cost(Ask { prompt: [vec![1; 3995], vec![7; 105]].concat(), ..Ask::default() })
    };
    assert_eq!([true, false].map(next_turn_cost), [16 + 100, 4100]);
}
