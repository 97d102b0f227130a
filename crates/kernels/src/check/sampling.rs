//! Draws with every filter, which must give the very tokens of the reference.

use candle_core::{DType, Device, Result, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::Trial;
use crate::{Adjustment, Draw, reference, sample};

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

pub(super) fn draws(trial: &Trial) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(2);
    // Fewer tokens than a block has threads, a few for each, and Qwen3's vocabulary.
    for (num_tokens, width, num_draws) in [(203, 203, 150), (3001, 3072, 150), (151_669, 151_936, 24)] {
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
                adjustments: (0..pick(&mut rng, &[0, 0, 40, 1500]))
                    .map(|at| Adjustment { token: at * 7, penalty: 1.3, bias: rng.random_range(-3.0..3.0) })
                    .collect(),
                mask: rng
                    .random_bool(0.3)
                    .then(|| (0..rng.random_range(0..width / 24)).map(|_| rng.random()).collect()),
                temperature: pick(&mut rng, &[0.0, 0.2, 1.0, 1.0, 2.0]),
                top_k: pick(&mut rng, &[0, 0, 0, 1, 5, 50, 1024, 2000, usize::MAX]),
                top_p: pick(&mut rng, &[1.0, 1.0, 0.9, 0.3, 0.0]),
                min_p: pick(&mut rng, &[0.0, 0.0, 0.0, 0.1, 1.0]),
                key: rng.random(),
            })
            .collect();

        let on_host = Tensor::from_slice(&logits, (4, width), &Device::Cpu)?;
        let on_card = trial.upload(&on_host, DType::F32)?;
        for (draw, got) in draws.iter().zip(sample(trial.gpu, &on_card, num_tokens, &draws)?) {
            let expected = reference::sample(&logits[draw.row * width..][..num_tokens], draw);
            trial.require(
                got,
                expected,
                &format!("{:?}", Draw { adjustments: vec![], mask: None, ..draw.clone() }),
            )?;
        }
        trial.compare(&on_card, &on_host, 0.0, "the logits after the draws")?;
    }
    Ok(())
}
