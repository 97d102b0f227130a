//! Which layers have the gated delta rule, and of what size.

use pavio_kernels::{CONVOLUTION_WIDTH, DeltaHeads};
use serde::Deserialize;

use super::{LayerType, MAX_COUNT, Size};
use crate::ModelError;

/// The keys of `config.json` that bear on it.
#[derive(Deserialize)]
#[serde(default)]
pub(super) struct WrittenDelta {
    linear_conv_kernel_dim: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_num_key_heads: Size<MAX_COUNT>,
    linear_num_value_heads: Size<MAX_COUNT>,
    full_attention_interval: Size<MAX_COUNT>,
    layer_types: Option<Vec<LayerType>>,
}

/// As in transformers.
impl Default for WrittenDelta {
    fn default() -> Self {
        Self {
            linear_conv_kernel_dim: 4,
            linear_key_head_dim: 128,
            linear_value_head_dim: 128,
            linear_num_key_heads: Size(16),
            linear_num_value_heads: Size(32),
            full_attention_interval: Size(4),
            layer_types: None,
        }
    }
}

impl WrittenDelta {
    pub fn heads(&self) -> Result<DeltaHeads, ModelError> {
        if self.linear_conv_kernel_dim != CONVOLUTION_WIDTH {
            return Err(ModelError::Unsupported(format!(
                "the model's linear_conv_kernel_dim is {}; Pavio runs {CONVOLUTION_WIDTH}",
                self.linear_conv_kernel_dim
            )));
        }
        let heads = DeltaHeads {
            num_key: self.linear_num_key_heads.0,
            num_value: self.linear_num_value_heads.0,
            key_dim: self.linear_key_head_dim,
            value_dim: self.linear_value_head_dim,
            is_tiled: false,
        };
        heads.check().map_err(|error| ModelError::Unsupported(error.to_string()))?;
        Ok(heads)
    }

    /// `None` if the list of layers is too short.
    pub fn is_recurrent(&self, layer: usize) -> Option<bool> {
        match &self.layer_types {
            Some(types) => Some(*types.get(layer)? == LayerType::Linear),
            None => Some(!(layer + 1).is_multiple_of(self.full_attention_interval.0)),
        }
    }
}
