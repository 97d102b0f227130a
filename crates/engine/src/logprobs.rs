//! Log-probabilities from a row of logits.

use crate::{Logprobs, TokenId};

/// Those of `token` and of the `num_top` likeliest of the first `num_tokens`. Any ids past those only pad the
/// vocabulary, but take their share of the probability as they did in training.
pub fn logprobs(logits: &[f32], token: TokenId, num_top: usize, num_tokens: usize) -> Logprobs {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
    let logprob = |logit: f32| logit - highest - total.ln() as f32;
    let mut top: Vec<(TokenId, f32)> = Vec::with_capacity(num_top + 1);
    for (id, &logit) in (0..).zip(&logits[..num_tokens]) {
        if top.len() < num_top || top.last().is_some_and(|last| logit > last.1) {
            top.insert(top.partition_point(|other| other.1 >= logit), (id, logit));
            top.truncate(num_top);
        }
    }
    top.iter_mut().for_each(|entry| entry.1 = logprob(entry.1));
    Logprobs { logprob: logprob(logits[token as usize]), top }
}
