//! Whole steps, run in ways that must agree.

use candle_core::{DType, Result, Tensor};

use super::{
    FORMATS, Trial, floats,
    model::{Model, Shape},
    tolerance,
};
use crate::{Batch, Draw, Heads, Precision, Quantization, Runner, StepLimits, Tiles};

const SHAPE: Shape = Shape {
    num_layers: 1,
    vocabulary: 101,
    width: 64,
    mlp_width: 96,
    heads: Heads { num_query: 2, num_kv: 1, dim: 64 },
};
const LIMITS: StepLimits = StepLimits { max_tokens: 256, max_sequences: 16, max_context: 256 };
const NUM_BLOCKS: usize = 32;

/// `len` tokens for each of the first sequences. Sequence `i` owns block `i`.
fn step(num_sequences: u32, position: usize, len: usize, num_logits: usize) -> Batch {
    let mut batch = Batch::default();
    for sequence in 0..num_sequences {
        let tokens: Vec<u32> =
            (position..position + len).map(|at| (7 * sequence + 31 * at as u32) % 101).collect();
        batch.push(&tokens, position, &[[sequence]], num_logits);
    }
    batch
}

/// A replay gives the very bits of an eager step.
fn check_replays(trial: &Trial, precision: Precision) -> Result<()> {
    let model = || Model::new(trial.gpu, precision, SHAPE, NUM_BLOCKS);
    let (mut replayed, mut eager) = (model()?, model()?);
    // Without a warm-up a runner has no graphs.
    let (mut runner, mut cold) = (replayed.warmed_up(LIMITS)?, Runner::new(trial.gpu, LIMITS)?);
    // Three buckets, each with plain steps of several sizes. Then drafts, and tokens that a grammar forced.
    let steps = [(16, 1, 1), (9, 1, 1), (8, 1, 1), (5, 1, 1), (2, 3, 3), (2, 5, 1), (1, 1, 1), (1, 1, 1)];
    let (mut position, adapter) = (0, replayed.adapter(7, 16)?);
    for (index, (num_sequences, len, num_logits)) in steps.into_iter().enumerate() {
        let mut batch = step(num_sequences, position, len, num_logits);
        if index % 2 == 1 {
            batch.adapt(&adapter);
        }
        let (got, expected) = (replayed.run(&mut runner, &batch)?, eager.run(&mut cold, &batch)?.download()?);
        let case = format!("{precision}, position {position}");
        trial.require(got.dims().0, batch.num_logit_rows(), &case)?;
        trial.compare(&got, &expected, 0.0, &case)?;
        position += len;
    }
    let num_replays = [&runner, &cold].map(Runner::num_graph_replays);
    trial.require(num_replays, [steps.len() as u64, 0], &format!("the replays in {precision}"))
}

pub(super) fn replays(trial: &Trial) -> Result<()> {
    let quantized =
        Precision { quantization: Some(Quantization::Q8_0), has_int8_cache: true, ..floats(DType::BF16) };
    FORMATS
        .map(floats)
        .into_iter()
        .chain([quantized])
        .try_for_each(|precision| check_replays(trial, precision))
}

pub(super) fn served(trial: &Trial, dtype: DType) -> Result<()> {
    check_replays(trial, floats(dtype))
}

/// One graph serves any mix of adapters, and gives each row what it gets in a step of its own.
pub(super) fn adapters(trial: &Trial) -> Result<()> {
    let mut model = Model::new(trial.gpu, floats(DType::F16), SHAPE, NUM_BLOCKS)?;
    let mut runner = model.warmed_up(LIMITS)?;
    let adapters =
        [None, Some(model.adapter(1, 16)?), Some(model.adapter(3, 4)?), Some(model.adapter(5, 64)?)];
    let mut run = |mix: &[usize]| {
        let mut batch = Batch::default();
        for (block, &adapter) in (0..).zip(mix) {
            batch.push(&[9], 0, &[[block]], 1);
            adapters[adapter].iter().for_each(|set| batch.adapt(set));
        }
        model.run(&mut runner, &batch)?.download()
    };
    let alone = (0..adapters.len()).map(|adapter| run(&[adapter])).collect::<Result<Vec<_>>>()?;
    let matters = (&alone[1] - &alone[0])?.abs()?.max_all()?.to_scalar::<f32>()? > 0.1;
    trial.require(matters, true, "an adapter changes the logits")?;
    for mix in [&[1, 0, 2, 3, 1][..], &[3, 3, 2, 0, 0, 1], &[2; 11], &[1, 2, 3, 0, 1, 2, 3, 0, 1, 2]] {
        let expected = Tensor::cat(&mix.iter().map(|&adapter| &alone[adapter]).collect::<Vec<_>>(), 0)?;
        trial.compare(&run(mix)?.into(), &expected, 4.0 * tolerance(DType::F16), &format!("{mix:?}"))?;
    }
    trial.require(runner.num_graph_replays(), 8, "the replays")
}

/// Steps that take their tokens from draws on the card give the text of steps that wait for each.
pub(super) fn overlaps(trial: &Trial) -> Result<()> {
    let generate = |overlaps: bool| {
        let mut model = Model::new(trial.gpu, floats(DType::BF16), SHAPE, NUM_BLOCKS)?;
        let (mut runner, mut text) = (model.warmed_up(LIMITS)?, Vec::new());
        let mut logits = model.run(&mut runner, &step(3, 0, 1, 1))?;
        for position in 1..12 {
            // The draws are in another order than the rows, and one of them can give no token.
            let draws = [2, 0, 1].map(|row| Draw {
                row,
                adjustments: Vec::new(),
                mask: (position == 5 && row == 0).then(Vec::new),
                temperature: 0.5,
                top_k: 0,
                top_p: 1.0,
                min_p: 0.0,
                key: 0x9e37_79b9_7f4a_7c15_u64.wrapping_mul((3 * position + row) as u64),
            });
            runner.sample(&logits, SHAPE.vocabulary, &draws, &[])?;
            let mut batch = Batch::default();
            for (block, index) in [(0, 1), (1, 2), (2, 0)] {
                match overlaps {
                    true => batch.push_drawn(index, position, &[[block]]),
                    false => {
                        batch.push(&[runner.sampled()?.tokens[index].unwrap_or(0)], position, &[[block]], 1)
                    }
                }
            }
            if position == 8 {
                batch.forbid_graph();
            }
            logits = model.run(&mut runner, &batch)?;
            text.push(runner.sampled()?.tokens);
        }
        Result::Ok((text, logits.download()?))
    };
    let ((text, logits), (expected_text, expected_logits)) = (generate(true)?, generate(false)?);
    trial.require(text, expected_text, "the tokens")?;
    trial.compare(&logits.into(), &expected_logits, 0.0, "the last logits")
}

pub(super) fn tile_sizes(trial: &Trial) -> Result<()> {
    let (mut prefill, mut draft, blocks) = (Batch::default(), Batch::default(), Vec::from_iter(0..16));
    prefill.push(&Vec::from_iter((0..150).map(|at| at % 101)), 0, &[&blocks], 3);
    draft.push(&Vec::from_iter(0..12), 150, &[&blocks], 12);
    let quantized = Precision { quantization: Some(Quantization::Q8_0), ..floats(DType::F16) };
    let mut models = [floats(DType::F16), quantized]
        .map(|it| Model::new(trial.gpu, it, SHAPE, NUM_BLOCKS))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let mut run = |tiles| {
        trial.gpu.set_tiles(tiles);
        let mut logits = Vec::new();
        for model in &mut models {
            let mut runner = Runner::new(trial.gpu, LIMITS)?;
            for batch in [&prefill, &draft] {
                logits.push(model.run(&mut runner, batch)?.download()?);
            }
        }
        Tensor::cat(&logits, 0)
    };
    let expected = run(Tiles::default())?;
    Tiles::variations().try_for_each(|(name, tiles)| {
        trial.compare(&run(tiles)?.into(), &expected, 4.0 * tolerance(DType::F16), &name)
    })
}
