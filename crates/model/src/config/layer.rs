//! One layer of a decoder, as a configuration describes it.

use pavio_kernels::{Activation, DeltaHeads, Heads, Mixture};

use crate::CacheKind;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerConfig {
    pub mixer: MixerConfig,
    pub feed_forward: FeedForwardConfig,
}

/// The part in which a token learns of those before it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MixerConfig {
    Attention {
        /// A token sees this many of the last, itself included.
        window: Option<usize>,
        /// An index into [`ModelConfig::ropes`](super::ModelConfig::ropes).
        rope: usize,
        /// Multiplies the scores.
        scale: f32,
        /// `q_proj` also gives a gate for each element of the output.
        has_gates: bool,
    },
    /// The gated delta rule.
    Delta(DeltaHeads),
}

/// The part that treats each token by itself.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FeedForwardConfig {
    /// A gated MLP.
    Dense { width: usize, activation: Activation },
    Experts {
        mixture: Mixture,
        /// That of the shared expert.
        shared_width: Option<usize>,
    },
}

impl LayerConfig {
    /// A bound on the numbers that it holds for one row, beside the residual stream.
    pub fn row_width(&self, hidden_size: usize, heads: Heads) -> usize {
        let mixer = match self.mixer {
            MixerConfig::Attention { has_gates, .. } => {
                2 * (heads.qkv_width() + usize::from(has_gates) * heads.num_query * heads.dim)
            }
            MixerConfig::Delta(heads) => heads.input_width() + heads.output_width(),
        };
        let feed_forward = match self.feed_forward {
            FeedForwardConfig::Dense { width, .. } => 3 * width,
            FeedForwardConfig::Experts { mixture: Mixture { routing, width, .. }, shared_width } => {
                let shared = shared_width.map_or(0, |width| hidden_size + 3 * width);
                routing.num_logits() + routing.num_chosen * (2 * hidden_size + 3 * width) + shared
            }
        };
        mixer + feed_forward
    }

    /// `None` if it keeps a state instead of blocks.
    pub fn cache(&self) -> Option<CacheKind> {
        match self.mixer {
            MixerConfig::Attention { window, .. } => Some(window.map_or(CacheKind::Full, CacheKind::Window)),
            MixerConfig::Delta(_) => None,
        }
    }
}
