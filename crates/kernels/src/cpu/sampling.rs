//! Sampling without sorting the vocabulary.

use candle_core::{Result, Tensor, bail};

use super::{
    Cpu, Shared,
    simd::{self, Kernel, Simd},
    with_slice,
};
use crate::spec::{Draw, uniform};

pub fn sample(cpu: &Cpu, logits: &Tensor, num_tokens: usize, draws: &[Draw]) -> Result<Vec<Option<u32>>> {
    let (num_rows, width) = logits.dims2()?;
    if num_tokens > width || draws.iter().any(|draw| draw.row >= num_rows) {
        bail!("a draw lies outside logits of shape {:?}", logits.dims());
    }
    with_slice(logits, |logits| {
        let mut tokens = vec![None; draws.len()];
        // SAFETY: there is a task for each draw.
        unsafe {
            cpu.run(
                draws.len(),
                &Sample { logits, width, num_tokens, draws, tokens: Shared(tokens.as_mut_ptr()) },
            )
        };
        Ok(tokens)
    })
}

struct Sample<'a> {
    logits: &'a [f32],
    width: usize,
    num_tokens: usize,
    draws: &'a [Draw],
    tokens: Shared<Option<u32>>,
}

impl Kernel for Sample<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let draw = &self.draws[task];
        let logits = self.logits[draw.row * self.width..][..self.num_tokens].to_vec();
        // SAFETY: this task alone writes its draw's token.
        unsafe { self.tokens.slice(task, 1)[0] = draw_from::<S>(logits, draw) };
    }
}

#[inline(always)]
fn draw_from<S: Simd>(mut logits: Vec<f32>, draw: &Draw) -> Option<u32> {
    for change in &draw.adjustments {
        if let Some(logit) = logits.get_mut(change.token as usize) {
            *logit =
                if *logit > 0.0 { *logit / change.penalty } else { *logit * change.penalty } + change.bias;
        }
    }
    if let Some(mask) = &draw.mask {
        for (index, logits) in logits.chunks_mut(32).enumerate() {
            let word = mask.get(index).copied().unwrap_or(0);
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    let highest = simd::max(&logits);
    if highest == f32::NEG_INFINITY {
        return None;
    }
    if draw.temperature == 0.0 || highest == f32::INFINITY {
        return logits.iter().position(|&logit| logit == highest).map(|id| id as u32);
    }

    // Probabilities relative to the likeliest token's.
    let mut weights = logits;
    for weight in &mut weights {
        *weight = simd::larger(0.0, simd::exp::<S>((*weight - highest) / draw.temperature));
    }
    let mut floor = f32::MIN_POSITIVE;
    if (1..weights.len()).contains(&draw.top_k) {
        floor = highest_floor(&weights, floor, draw.top_k as f32, |_| 1.0);
    }
    if draw.top_p < 1.0 {
        let total = simd::sum(&weights, |weight| if weight >= floor { weight } else { 0.0 });
        floor = highest_floor(&weights, floor, draw.top_p * total, |weight| weight);
    }
    floor = floor.max(draw.min_p);

    let (mut winner, mut earliest) = (None, f32::INFINITY);
    for (index, weights) in weights.chunks(64).enumerate() {
        let mut uniforms = [0.0; 64];
        let mut has_chance = false;
        // A time is at least `u / weight`, which rules out nearly every token without a logarithm.
        for (at, (u, &weight)) in uniforms.iter_mut().zip(weights).enumerate() {
            *u = uniform(draw.key, (index * 64 + at) as u32);
            has_chance |= (weight >= floor) & (*u < earliest * weight);
        }
        if !has_chance {
            continue;
        }
        for (at, (u, &weight)) in uniforms.iter().zip(weights).enumerate() {
            let time = -(-u).ln_1p() / weight;
            if weight >= floor && time < earliest {
                (winner, earliest) = (Some((index * 64 + at) as u32), time);
            }
        }
    }
    winner
}

/// The highest floor in `lowest..=1` such that `measure` of the weights that reach it adds up to `needed`.
#[inline(always)]
fn highest_floor(weights: &[f32], lowest: f32, needed: f32, measure: impl Fn(f32) -> f32) -> f32 {
    // Positive floats are ordered as their bits are.
    let (mut enough, mut too_high) = (lowest.to_bits(), 1.0_f32.to_bits() + 1);
    while too_high - enough > 1 {
        let floor = f32::from_bits(enough.midpoint(too_high));
        if simd::sum(weights, |weight| if weight >= floor { measure(weight) } else { 0.0 }) >= needed {
            enough = floor.to_bits();
        } else {
            too_high = floor.to_bits();
        }
    }
    f32::from_bits(enough)
}
