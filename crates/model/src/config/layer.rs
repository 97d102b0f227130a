//! One layer of a decoder, as a configuration describes it.

use pavio_kernels::{Activation, DeltaHeads, Heads, Mixture, Projections};

use crate::{CacheKind, cache::LayerCache};

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerConfig {
    pub mixer: MixerConfig,
    pub feed_forward: FeedForwardConfig,
}

/// The part in which a token learns of those before it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MixerConfig {
    Attention(AttentionConfig),
    /// The gated delta rule.
    Delta(DeltaHeads),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionConfig {
    pub heads: Heads,
    /// With queries alone, it takes the keys and values of the last layer with the same window that has any.
    pub projections: Projections,
    /// A token sees this many of the last, itself included.
    pub window: Option<usize>,
    /// An index into [`ModelConfig::ropes`](super::ModelConfig::ropes).
    pub rope: usize,
    /// Multiplies the scores.
    pub scale: f32,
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
    /// The sum of both, each between norms of its own.
    Both { width: usize, mixture: Mixture },
}

impl FeedForwardConfig {
    pub fn mixture(self) -> Option<Mixture> {
        match self {
            Self::Dense { .. } => None,
            Self::Experts { mixture, .. } | Self::Both { mixture, .. } => Some(mixture),
        }
    }

    pub fn activation(self) -> Activation {
        match self {
            Self::Dense { activation, .. } => activation,
            Self::Experts { mixture, .. } | Self::Both { mixture, .. } => mixture.activation,
        }
    }

    /// That of the MLP which every token takes.
    fn dense_width(self) -> Option<usize> {
        match self {
            Self::Dense { width, .. } | Self::Both { width, .. } => Some(width),
            Self::Experts { shared_width, .. } => shared_width,
        }
    }
}

impl LayerConfig {
    pub fn attention(&self) -> Option<AttentionConfig> {
        if let MixerConfig::Attention(attention) = self.mixer { Some(attention) } else { None }
    }

    /// A bound on the numbers that it holds for one row, beside the residual stream.
    pub fn row_width(&self, hidden_size: usize) -> usize {
        let mixer = match self.mixer {
            MixerConfig::Attention(AttentionConfig { heads, projections, .. }) => {
                projections.width(heads).max(heads.qkv_width()) * 2
            }
            MixerConfig::Delta(heads) => heads.input_width() + heads.output_width(),
        };
        let experts = self.feed_forward.mixture().map(|Mixture { routing, width, .. }| {
            routing.num_logits() + routing.num_chosen * (2 * hidden_size + 3 * width)
        });
        mixer + 3 * self.feed_forward.dense_width().unwrap_or(0) + experts.unwrap_or(0)
    }

    pub fn cache(&self) -> LayerCache {
        let Some(AttentionConfig { heads, projections, window, .. }) = self.attention() else {
            return LayerCache::State;
        };
        let kind = window.map_or(CacheKind::Full, CacheKind::Window);
        if projections == Projections::Q {
            LayerCache::Shared(kind, heads)
        } else {
            LayerCache::Blocks(kind, heads)
        }
    }
}
