//! A GGUF file holds the value heads of the gated delta rule in another order than an adapter was trained on.

use candle_core::{Device, Result, Tensor};

use crate::{
    ModelConfig,
    config::{MixerConfig, Module, Role},
};

/// For each of a matrix's rows or columns, the trainer's that it holds.
pub(super) enum Tiling {
    None,
    Rows(Tensor),
    Columns(Tensor),
}

impl Tiling {
    pub fn of(config: &ModelConfig, module: &Module) -> Result<Self> {
        let (layer, role) = module.slot;
        let heads = match config.layers[layer].mixer {
            MixerConfig::Delta(heads) if heads.is_tiled => heads,
            _ => return Ok(Self::None),
        };
        // The value heads, each `dim` long, are the last of `len`.
        let order = |len: usize, dim: usize| {
            let first = len - heads.num_value * dim;
            let trained = (0..heads.num_value)
                .map(|head| head % heads.num_key * heads.group_size() + head / heads.num_key);
            let indices =
                (0..first).chain(trained.flat_map(|head| first + head * dim..first + (head + 1) * dim));
            Tensor::from_iter(indices.map(|index| index as u32), &Device::Cpu)
        };
        Ok(match (role, &module.shape[..]) {
            (Role::Qkv, &[len, _]) => {
                Self::Rows(order(len, if len == heads.num_value { 1 } else { heads.value_dim })?)
            }
            (Role::AttentionOutput, &[_, len]) => Self::Columns(order(len, heads.value_dim)?),
            _ => Self::None,
        })
    }

    /// Reorders a tensor whose first dimension is the matrix's outputs.
    pub fn by_output(&self, tensor: Tensor) -> Result<Tensor> {
        if let Self::Rows(order) = self { tensor.index_select(order, 0) } else { Ok(tensor) }
    }

    /// Reorders a tensor whose second dimension is the matrix's inputs.
    pub fn by_input(&self, tensor: Tensor) -> Result<Tensor> {
        if let Self::Columns(order) = self { tensor.index_select(order, 1) } else { Ok(tensor) }
    }
}
