//! One layer of a decoder, as a configuration describes it.

use pavio_kernels::{Activation, Heads, Mixture};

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
    },
}

/// The part that treats each token by itself.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FeedForwardConfig {
    /// A gated MLP.
    Dense {
        width: usize,
        activation: Activation,
    },
    Experts(Mixture),
}

impl LayerConfig {
    /// A bound on the numbers that it holds for one row, beside the residual stream.
    pub fn row_width(&self, hidden_size: usize, heads: Heads) -> usize {
        let mixer = match self.mixer {
            MixerConfig::Attention { .. } => 2 * heads.qkv_width(),
        };
        let feed_forward = match self.feed_forward {
            FeedForwardConfig::Dense { width, .. } => 3 * width,
            FeedForwardConfig::Experts(Mixture { routing, width, .. }) => {
                routing.num_experts + routing.num_chosen * (2 * hidden_size + 3 * width)
            }
        };
        mixer + feed_forward
    }

    pub fn cache(&self) -> CacheKind {
        match self.mixer {
            MixerConfig::Attention { window, .. } => window.map_or(CacheKind::Full, CacheKind::Window),
        }
    }
}
