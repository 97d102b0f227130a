//! Drawing tokens from logits.
//!
//! A draw is a race: each token that the filters keep gets the time `-ln(1 - u) / p`, where `p` is its
//! probability and `u` is [`uniform`] of the draw's key and the token, and the earliest wins. That samples `p`
//! exactly, needs no sort and no running sum, and gives the same token on every device unless rounding
//! decides a near tie.

use super::Logprobs;

/// A change to one token's logit: divide it by `penalty` if positive or multiply it if negative, then add `bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub token: u32,
    pub penalty: f32,
    pub bias: f32,
}

/// How to draw from one row of logits. The fields apply in this order. Tokens that tie at a filter's
/// boundary are all kept.
#[derive(Clone, Debug)]
pub struct Draw {
    pub row: usize,
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    /// The allowed tokens: bit `id % 32` of word `id / 32`. Missing words are zero.
    pub mask: Option<Vec<u32>>,
    /// 0 takes the highest logit, and the lowest id among equals.
    pub temperature: f32,
    /// Keeps the `top_k` likeliest. 0 is off.
    pub top_k: usize,
    /// Of those, keeps the fewest likeliest that hold this share of their probability. 1 is off.
    pub top_p: f32,
    /// Keeps those at least this share as likely as the likeliest.
    pub min_p: f32,
    /// The only source of randomness. It should be well mixed.
    pub key: u64,
}

impl Draw {
    /// Takes the likeliest token of a row.
    pub fn greedy(row: usize) -> Self {
        Self {
            row,
            adjustments: Vec::new(),
            mask: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            key: 0,
        }
    }
}

/// What a round of sampling gave.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampled {
    /// For each draw. A NaN logit is never drawn, and a draw gives `None` if nothing can be.
    pub tokens: Vec<Option<u32>>,
    /// For each query.
    pub logprobs: Vec<Logprobs>,
}

/// A number in (0, 1) that depends on `key` and `token` alone.
#[inline(always)]
pub(crate) fn uniform(key: u64, token: u32) -> f32 {
    #[inline(always)]
    fn mix(mut x: u32) -> u32 {
        x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
        x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
        x ^ (x >> 16)
    }
    let bits = mix(mix(token ^ key as u32).wrapping_add((key >> 32) as u32));
    // A float is finest near 0, which is where an unlikely token has to land to win.
    (((bits >> 1) as i32 as f32 + 0.5) / 2_147_483_648.0).min(0.999_999_94)
}
