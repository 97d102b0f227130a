//! Log-probabilities from a row of logits.

/// The most alternatives that a [`Query`] may ask for.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// Log-probabilities under the model's own distribution, before any bias, penalty, mask or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub logprob: f32,
    /// Likeliest first, and the lowest id first among equals.
    pub top: Vec<(u32, f32)>,
}

/// The token whose log-probability is wanted.
#[derive(Clone, Copy, Debug)]
pub enum Scored {
    Token(u32),
    /// What the draw of this index gives. If it gives none, the answer is NaN.
    Drawn(usize),
}

/// Asks for the [`Logprobs`] of one row.
#[derive(Clone, Copy, Debug)]
pub struct Query {
    pub row: usize,
    pub scored: Scored,
    pub num_top: usize,
    /// The alternatives are below this. Any ids past it only pad the vocabulary, but take their share of the probability
    /// as they did in training.
    pub num_tokens: usize,
}

impl Query {
    /// `drawn` is what the draws gave.
    pub(crate) fn answer(&self, logits: &[f32], drawn: &[Option<u32>]) -> Logprobs {
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        let logprob = |logit: f32| logit - highest - total.ln() as f32;
        let mut top: Vec<(u32, f32)> = Vec::with_capacity(self.num_top + 1);
        for (id, &logit) in (0..).zip(&logits[..self.num_tokens]) {
            if top.len() < self.num_top || top.last().is_some_and(|last| logit > last.1) {
                top.insert(top.partition_point(|other| other.1 >= logit), (id, logit));
                top.truncate(self.num_top);
            }
        }
        top.iter_mut().for_each(|entry| entry.1 = logprob(entry.1));
        let token = match self.scored {
            Scored::Token(token) => Some(token),
            Scored::Drawn(index) => drawn[index],
        };
        Logprobs { logprob: token.map_or(f32::NAN, |token| logprob(logits[token as usize])), top }
    }
}
