//! The gated delta rule in steps, against the same over each whole sequence.

use candle_core::{DType, Result, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{FORMATS, Trial, floats, load, model::logits, random, rows_of, tolerance};
use crate::{
    Activation, BLOCK_SIZE, Batch, CONVOLUTION_WIDTH, Caches, DeltaHeads, DeltaRule, GateKind, Gates,
    RmsNorm, Runner, StagedBatch, StateChange, StateCounts, StateStep, StateStore, StepLimits, reference,
};

const NUM_TOKENS: usize = 50;
const NUM_SLOTS: usize = 3;
const LIMITS: StepLimits = StepLimits { max_tokens: 128, max_sequences: NUM_SLOTS, max_context: 128 };
const NORM_EPS: f32 = 0.01;

/// For each sequence of a step: its slot, its position, its number of tokens, and the position to settle.
type Step = &'static [(usize, usize, usize, usize)];

/// Prompts in pieces, streams across the end of a block, rejected drafts, and journals that are full.
const STEPS: [Step; 6] = [
    &[(1, 0, 1, 0), (0, 0, 53, 32)],
    &[(0, 53, 11, 32), (1, 1, 14, 0)],
    &[(0, 64, 1, 64), (1, 15, 9, 0)],
    &[(1, 17, 3, 16), (0, 64, 2, 64)],
    &[(1, 18, 1, 16)],
    &[(0, 66, 20, 80), (1, 19, 13, 32)],
];
/// Slot 2 has slot 0's state from the snapshot, and slot 1 starts again.
const AFTER_A_SNAPSHOT: [Step; 2] =
    [&[(2, 80, 2, 80), (1, 0, 3, 0)], &[(2, 82, 1, 80), (0, 85, 1, 80), (1, 3, 1, 0)]];

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    heads: DeltaHeads,
    has_norm: bool,
}

/// A layer's weights on the CPU. Its inputs are looked up by token, so that decode steps run as graphs.
struct Weights {
    inputs: Tensor,
    convolution: Tensor,
    rates: Tensor,
    biases: Tensor,
    norm: Tensor,
}

impl Weights {
    /// The heads' memories last from a token or two to hundreds.
    fn new(heads: DeltaHeads) -> Result<Self> {
        Ok(Self {
            inputs: random(1, &[NUM_TOKENS, heads.input_width()])?,
            convolution: random(2, &[heads.num_channels(), CONVOLUTION_WIDTH])?,
            rates: random(3, &[heads.num_value])?.affine(1.5, -2.0)?.exp()?.neg()?,
            biases: random(4, &[heads.num_value])?,
            norm: random(5, &[heads.value_dim])?,
        })
    }

    fn expected(&self, Case { heads, has_norm, .. }: Case, tokens: &[u32]) -> Result<Tensor> {
        let inputs = reference::embed(&self.inputs, tokens)?;
        let outputs = reference::delta_rule(heads, &inputs, &self.convolution, &self.rates, &self.biases)?;
        if !has_norm {
            return Ok(outputs);
        }
        let normed = reference::rms_norm(&outputs.reshape(((), heads.value_dim))?, &self.norm, NORM_EPS)?;
        let gates = Gates {
            first_column: 0,
            run_len: heads.output_width(),
            stride: 0,
            kind: GateKind::Activated(Activation::Silu),
        };
        reference::apply_gates(&normed.reshape(outputs.shape())?, &inputs, gates)
    }
}

impl Case {
    fn check(self, trial: &Trial) -> Result<()> {
        let (gpu, heads, precision) = (trial.gpu, self.heads, floats(self.dtype));
        let weights = Weights::new(heads)?;
        let rule = DeltaRule::new(gpu, heads, &weights.convolution, &weights.rates, &weights.biases)?;
        let norm =
            self.has_norm.then(|| RmsNorm::new(gpu, precision, &weights.norm, NORM_EPS)).transpose()?;
        let (inputs, dtype) =
            (load(gpu, floats(DType::F32), &weights.inputs)?, gpu.activation_dtype(precision));
        let forward = |store: &mut StateStore, batch: &StagedBatch| {
            let input = inputs.embed(batch, NUM_TOKENS)?.to_dtype(dtype)?;
            store.advance(1, &input, &rule, norm.as_ref(), batch)?.to_dtype(DType::F32).map(Some)
        };
        let mut store = StateStore::new(
            gpu,
            precision,
            heads,
            2,
            StateCounts { num_slots: NUM_SLOTS, num_snapshots: 2 },
        )?;
        let mut runner = Runner::with_caches(gpu, LIMITS, Caches { num_groups: 1, has_state: true })?;
        runner.warm_up(&mut |batch| forward(&mut store, batch))?;

        // Each slot's tokens, and how many of them are settled.
        let (mut sequences, mut rng) = (vec![(Vec::new(), 0); NUM_SLOTS], StdRng::seed_from_u64(6));
        for (index, step) in STEPS.into_iter().chain(AFTER_A_SNAPSHOT).enumerate() {
            if index == STEPS.len() {
                store.change(StateChange::Save { slot: 0, snapshot: 1 })?;
                store.change(StateChange::WipeSlot(2))?;
                store.change(StateChange::WipeSnapshot(0))?;
                store.change(StateChange::Restore { snapshot: 1, slot: 2 })?;
                sequences[2] = sequences[0].clone();
            }
            let (mut batch, mut expected) = (Batch::default(), Vec::new());
            for &(slot, position, len, settles) in step {
                let (tokens, num_settled) = &mut sequences[slot];
                tokens.truncate(position);
                tokens.extend((0..len).map(|_| rng.random_range(0..NUM_TOKENS as u32)));
                batch.push(&tokens[position..], position, &[[0; LIMITS.max_context / BLOCK_SIZE]], len);
                let num_settled = std::mem::replace(num_settled, settles).min(position);
                batch.give_state(StateStep { slot: slot as u32, num_settled, settles });
                expected.push(rows_of(&weights.expected(self, tokens)?, position..position + len)?);
            }
            let got = logits(runner.run(&batch, &mut |batch| forward(&mut store, batch))?)?;
            let case = format!("step {index} of {self:?}");
            // Errors in the state add up over the tokens.
            trial.compare(
                &got,
                &Tensor::cat(&expected, 0)?,
                tolerance(dtype) + tolerance(DType::F32),
                &case,
            )?;
        }
        trial.require(runner.num_graph_replays(), if gpu.is_gpu() { 6 } else { 0 }, "graphs with states")
    }
}

pub(super) fn states(trial: &Trial) -> Result<()> {
    let heads = |num_key, num_value, key_dim, value_dim, is_tiled| DeltaHeads {
        num_key,
        num_value,
        key_dim,
        value_dim,
        is_tiled,
    };
    let shapes = [heads(1, 2, 128, 128, false), heads(2, 6, 16, 80, true), heads(2, 4, 48, 16, false)];
    for (dtype, heads) in FORMATS.into_iter().zip(shapes) {
        Case { dtype, heads, has_norm: true }.check(trial)?;
    }
    Case { dtype: DType::F32, heads: heads(3, 3, 32, 32, true), has_norm: false }.check(trial)?;
    if !trial.is_small {
        // Qwen3.5 27B's.
        Case { dtype: DType::BF16, heads: heads(16, 48, 128, 128, false), has_norm: true }.check(trial)?;
    }
    Ok(())
}

/// Two of the model's key heads, with their value heads.
pub(super) fn served(trial: &Trial, dtype: DType, heads: DeltaHeads) -> Result<()> {
    let heads = DeltaHeads { num_key: 2, num_value: 2 * heads.group_size(), ..heads };
    Case { dtype, heads, has_norm: true }.check(trial)
}
