//! Draws with every filter, which must give the very tokens of the reference, and their logprobs.

use candle_core::{DType, Device, Result, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::Trial;
use crate::{Adjustment, Draw, Logprobs, Query, Scored, reference, sample};

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

fn check_vocabulary(
    trial: &Trial,
    rng: &mut StdRng,
    num_tokens: usize,
    width: usize,
    num_draws: usize,
) -> Result<()> {
    let mut logits: Vec<f32> = (0..4 * width).map(|_| rng.random_range(-6.0..6.0)).collect();
    // One row is full of ties, one is all negative, and one has a few likely tokens.
    logits[..width].iter_mut().for_each(|logit| *logit = (*logit * 4.0).round() / 4.0);
    logits[width..2 * width].iter_mut().for_each(|logit| *logit -= 20.0);
    logits[2 * width..3 * width]
        .iter_mut()
        .step_by(width / 10)
        .for_each(|logit| *logit = 14.0 + *logit / 4.0);
    let draws: Vec<Draw> = (0..num_draws)
        .map(|_| Draw {
            row: rng.random_range(0..4),
            adjustments: (0..pick(rng, &[0, 0, 40, 1500]))
                .map(|at| Adjustment { token: at * 7, penalty: 1.3, bias: rng.random_range(-3.0..3.0) })
                .collect(),
            mask: rng
                .random_bool(0.3)
                .then(|| (0..rng.random_range(0..width / 24)).map(|_| rng.random()).collect()),
            temperature: pick(rng, &[0.0, 0.2, 1.0, 1.0, 2.0]),
            top_k: pick(rng, &[0, 0, 0, 1, 5, 50, 1024, 2000, usize::MAX]),
            top_p: pick(rng, &[1.0, 1.0, 0.9, 0.3, 0.0]),
            min_p: pick(rng, &[0.0, 0.0, 0.0, 0.1, 1.0]),
            key: rng.random(),
        })
        .collect();
    let row = |index: usize| &logits[index * width..][..width];
    let tokens: Vec<_> =
        draws.iter().map(|draw| reference::sample(&row(draw.row)[..num_tokens], draw)).collect();
    let given =
        [20, 20, 5, 0].into_iter().enumerate().map(|(row, num_top)| (row, Scored::Token(17), num_top));
    let drawn =
        (0..num_draws).filter(|&at| tokens[at].is_some()).map(|at| (draws[at].row, Scored::Drawn(at), 1));
    let queries =
        given.chain(drawn.take(4)).map(|(row, scored, num_top)| Query { row, scored, num_top, num_tokens });
    let queries: Vec<_> = queries.collect();

    let on_host = Tensor::from_slice(&logits, (4, width), &Device::Cpu)?;
    let on_card = trial.upload(&on_host, DType::F32)?;
    let got = sample(trial.gpu, &on_card, num_tokens, &draws, &queries)?;
    trial.require((got.tokens.len(), got.logprobs.len()), (num_draws, queries.len()), "the results")?;
    for ((draw, got), expected) in draws.iter().zip(got.tokens).zip(&tokens) {
        trial.require(
            got,
            *expected,
            &format!("{:?}", Draw { adjustments: vec![], mask: None, ..draw.clone() }),
        )?;
    }
    for (query, got) in queries.iter().zip(got.logprobs) {
        let parts = |Logprobs { logprob, top }| {
            let (ids, numbers): (Vec<_>, Vec<_>) = top.into_iter().chain([(0, logprob)]).unzip();
            Result::Ok((ids, Tensor::new(numbers, &Device::Cpu)?.unsqueeze(0)?))
        };
        let (got, expected, case) =
            (parts(got)?, parts(query.answer(row(query.row), &tokens))?, format!("{query:?}"));
        trial.require(got.0, expected.0, &case)?;
        trial.compare(&got.1.into(), &expected.1, super::tolerance(DType::F32), &case)?;
    }
    trial.compare(&on_card, &on_host, 0.0, "the logits after the draws")
}

pub(super) fn draws(trial: &Trial) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(2);
    // Fewer tokens than a block has threads, a few for each, and Qwen3's vocabulary.
    let sizes = [(203, 203, 150), (3001, 3072, 150), (151_669, 151_936, 24)];
    sizes.into_iter().try_for_each(|(num_tokens, width, num_draws)| {
        check_vocabulary(trial, &mut rng, num_tokens, width, num_draws)
    })
}

pub(super) fn served(trial: &Trial) -> Result<()> {
    check_vocabulary(trial, &mut StdRng::seed_from_u64(2), 3001, 3072, 32)
}
