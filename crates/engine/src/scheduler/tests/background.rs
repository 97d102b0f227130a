//! The background fills the engine, and is in nobody's way.

use super::{world::CHEAP_ROWS, *};

fn fill_background(world: &mut World, count: u32, len: usize, num_new: usize) {
    (0..count).for_each(|index| _ = world.add(Ask { is_background: true, ..ask(100 + index, len, num_new) }));
}

fn steps_to_finish(world: &mut World, ask: Ask) -> usize {
    let id = world.add(ask);
    std::iter::from_fn(|| world.live.contains_key(&id).then(|| world.step(Step::default()))).count()
}

proptest! {
    #![proptest_config(seeded(150))]

    /// Whether it holds every seat or every block, and although it is of the same scope.
    #[test]
    fn a_request_takes_as_many_steps_beside_it_as_alone(
        num_blocks in 32..80_usize,
        max_sequences in 1..8_usize,
        background_len in 1..500_usize,
        num_steps_before in 0..60_usize,
        len in 1..400_usize,
        num_new in 0..40_usize,
    ) {
        let [mut idle, mut busy] = [(); 2].map(|()| World::new(num_blocks, 64, max_sequences));
        fill_background(&mut busy, 20, background_len, 100);
        (0..num_steps_before).for_each(|_| _ = busy.step(Step::default()));
        let request = ask(1, len, num_new);
        prop_assert_eq!(steps_to_finish(&mut busy, request.clone()), steps_to_finish(&mut idle, request));
        busy.drain();
    }
}

#[test]
fn its_steps_are_short_and_full() {
    let mut world = World::new(1024, 512, 64);
    fill_background(&mut world, 100, 70, 30);
    for _ in 0..200 {
        assert_eq!(world.step(Step::default()).values().sum::<usize>(), 2 * CHEAP_ROWS);
    }
}
