//! How Gemma 4's layers differ from each other.

use std::collections::BTreeMap;

use pavio_kernels::{Heads, Projections};
use serde::Deserialize;

use super::{MAX_COUNT, MAX_WIDTH, Size};

/// The keys of `config.json` that bear on it.
#[derive(Deserialize)]
pub(super) struct WrittenGemma4 {
    /// These two are for the layers without a window, as Google publishes them.
    global_head_dim: Size<MAX_COUNT>,
    num_global_key_value_heads: Option<Size<MAX_COUNT>>,
    /// transformers saves this in their place.
    per_layer_config: Option<BTreeMap<String, WrittenHeads>>,
    attention_k_eq_v: Option<bool>,
    num_kv_shared_layers: Option<usize>,
    use_double_wide_mlp: Option<bool>,
    hidden_size_per_layer_input: Option<u16>,
    vocab_size_per_layer_input: Option<u32>,
    num_hidden_layers: usize,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenHeads {
    head_dim: Option<Size<MAX_COUNT>>,
    num_key_value_heads: Option<Size<MAX_COUNT>>,
}

/// A second embedding, of which each layer gets a slice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerInputsConfig {
    pub vocab_size: usize,
    /// Of a slice.
    pub width: usize,
}

impl WrittenGemma4 {
    pub fn heads(&self, usual: Heads, layer: usize, slides: bool) -> Heads {
        let own = match &self.per_layer_config {
            Some(layers) => layers.iter().find(|(index, _)| index.parse() == Ok(layer)).map(|(_, own)| *own),
            None => (!slides).then(|| WrittenHeads {
                head_dim: Some(self.global_head_dim),
                num_key_value_heads: self
                    .num_global_key_value_heads
                    .filter(|_| self.attention_k_eq_v == Some(true)),
            }),
        };
        own.map_or(usual, |own| Heads {
            num_kv: own.num_key_value_heads.map_or(usual.num_kv, |size| size.0),
            dim: own.head_dim.map_or(usual.dim, |size| size.0),
            ..usual
        })
    }

    fn shares_keys(&self, layer: usize) -> bool {
        self.num_kv_shared_layers.unwrap_or(0) >= self.num_hidden_layers - layer
    }

    pub fn projections(&self, layer: usize, slides: bool) -> Projections {
        match self.attention_k_eq_v {
            _ if self.shares_keys(layer) => Projections::Q,
            Some(true) if !slides => Projections::Qk,
            _ => Projections::Qkv,
        }
    }

    pub fn mlp_width(&self, usual: usize, layer: usize) -> usize {
        if self.use_double_wide_mlp == Some(true) && self.shares_keys(layer) { 2 * usual } else { usual }
    }

    pub fn layer_inputs(&self) -> Option<LayerInputsConfig> {
        let vocab_size = self.vocab_size_per_layer_input.unwrap_or(0).clamp(1, MAX_WIDTH) as usize;
        self.hidden_size_per_layer_input
            .filter(|&width| width > 0)
            .map(|width| LayerInputsConfig { vocab_size, width: width.into() })
    }
}
