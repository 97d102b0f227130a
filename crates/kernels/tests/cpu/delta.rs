use candle_core::Tensor;
use pavio_kernels::{
    Backend, Batch, CONVOLUTION_WIDTH, Caches, DeltaHeads, DeltaRule, Runner, StateCounts, StateStep,
    StateStore, StepLimits, check::CHECKS,
};

use crate::{EXACT, array, backends, random, values};

const HEADS: DeltaHeads =
    DeltaHeads { num_key: 2, num_value: 4, key_dim: 32, value_dim: 48, is_tiled: false };
const LEN: usize = 70;

#[test]
fn the_delta_rule_matches_its_reference() {
    let check = CHECKS.iter().find(|check| check.name == "the gated delta rule").unwrap();
    for backend in backends() {
        assert_eq!(check.run(&backend, true).unwrap().num_comparisons, 36);
    }
}

/// The outputs of one sequence in steps of `step_len` tokens, each of which leaves at least `lag` unsettled.
fn in_steps(backend: &Backend, step_len: usize, lag: usize) -> Vec<f32> {
    let (convolution, rates) = (random(1, &[HEADS.num_channels(), CONVOLUTION_WIDTH]), random(2, &[4]));
    let rule =
        DeltaRule::new(backend, HEADS, &convolution, &rates.exp().unwrap().neg().unwrap(), &rates).unwrap();
    let mut store =
        StateStore::new(backend, EXACT, HEADS, 1, StateCounts { num_slots: 1, num_snapshots: 0 }).unwrap();
    let limits = StepLimits { max_tokens: LEN, max_sequences: 1, max_context: LEN };
    let mut runner = Runner::with_caches(backend, limits, Caches { num_groups: 1, has_state: true }).unwrap();
    let (inputs, mut outputs, mut num_settled) = (random(3, &[LEN, HEADS.input_width()]), Vec::new(), 0);
    for start in (0..LEN).step_by(step_len) {
        let (len, mut batch) = (step_len.min(LEN - start), Batch::default());
        let settles = (start + len).saturating_sub(lag) / 16 * 16;
        batch.push(&vec![0; len], start, &[[0; 5]], len);
        batch.give_state(StateStep { slot: 0, num_settled, settles });
        num_settled = settles;
        let input = array(&inputs.narrow(0, start, len).unwrap());
        let output = runner.run(&batch, &mut |batch| store.advance(0, &input, &rule, None, batch).map(Some));
        outputs.push(output.unwrap().unwrap().download().unwrap());
    }
    values(&Tensor::cat(&outputs, 0).unwrap())
}

#[test]
fn a_sequence_gets_the_same_bits_however_its_steps_fall() {
    for backend in backends() {
        let whole = in_steps(&backend, LEN, 0);
        for (step_len, lag) in [(1, 0), (1, 17), (7, 1), (23, 16)] {
            assert_eq!(in_steps(&backend, step_len, lag), whole, "{step_len} {lag} on {backend}");
        }
    }
}
