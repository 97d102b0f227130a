//! What a choice's biases and penalties do to the logits. It is kept up token by token, since under a repetition penalty
//! it covers the whole prompt.

use std::collections::HashMap;

use pavio_kernels::Adjustment;

use crate::{SamplingParams, TokenId};

pub struct Adjustments {
    /// Sorted by token.
    list: Vec<Adjustment>,
    /// For each token that was generated: its bias in the request, and how often.
    generated: HashMap<TokenId, (f32, u32)>,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
}

impl Adjustments {
    pub fn new(sampling: &SamplingParams, prompt: &[TokenId]) -> Self {
        let &SamplingParams { repetition_penalty, frequency_penalty, presence_penalty, .. } = sampling;
        let mut penalised = if repetition_penalty == 1.0 { Vec::new() } else { prompt.to_vec() };
        penalised.sort_unstable();
        penalised.dedup();
        let list =
            penalised.into_iter().map(|token| Adjustment { token, penalty: repetition_penalty, bias: 0.0 });
        let mut adjustments = Self {
            list: list.collect(),
            generated: HashMap::new(),
            repetition_penalty,
            frequency_penalty,
            presence_penalty,
        };
        for &(token, bias) in &sampling.logit_bias {
            entry(&mut adjustments.list, token).bias += bias;
        }
        adjustments
    }

    /// Notes that `token` was generated.
    pub fn count(&mut self, token: TokenId) {
        if (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) == (1.0, 0.0, 0.0) {
            return;
        }
        let adjustment = entry(&mut self.list, token);
        let (bias, count) = self.generated.entry(token).or_insert((adjustment.bias, 0));
        *count += 1;
        adjustment.penalty = self.repetition_penalty;
        adjustment.bias = -self.frequency_penalty * *count as f32 - self.presence_penalty + *bias;
    }

    pub fn to_vec(&self) -> Vec<Adjustment> {
        self.list.clone()
    }
}

fn entry(list: &mut Vec<Adjustment>, token: TokenId) -> &mut Adjustment {
    let at = list.binary_search_by_key(&token, |it| it.token).unwrap_or_else(|at| {
        list.insert(at, Adjustment { token, penalty: 1.0, bias: 0.0 });
        at
    });
    &mut list[at]
}
