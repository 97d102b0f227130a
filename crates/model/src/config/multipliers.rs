//! Granite's constant factors.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f32")]
struct Factor(f32);

impl Default for Factor {
    fn default() -> Self {
        Self(1.0)
    }
}

impl TryFrom<f32> for Factor {
    type Error = String;

    fn try_from(factor: f32) -> Result<Self, String> {
        (factor.is_normal() && factor > 0.0)
            .then_some(Self(factor))
            .ok_or_else(|| format!("{factor} is not above 0"))
    }
}

/// As `config.json` has them. In other families each is 1.
///
/// Whatever a layer adds to the residual stream is multiplied by `residual_multiplier`. The decoder holds the stream
/// divided by that instead, which costs no work: only norms read it, and of a norm only the epsilon has a scale.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Multipliers {
    embedding_multiplier: Factor,
    attention_multiplier: Factor,
    residual_multiplier: Factor,
    logits_scaling: Factor,
}

impl Multipliers {
    pub fn of_embeddings(self) -> f32 {
        self.embedding_multiplier.0 / self.residual_multiplier.0
    }

    pub fn of_scores(self) -> f32 {
        self.attention_multiplier.0
    }

    pub fn of_norm_eps(self) -> f32 {
        self.residual_multiplier.0.powi(-2)
    }

    pub fn of_logits(self) -> f32 {
        self.logits_scaling.0.recip()
    }
}
