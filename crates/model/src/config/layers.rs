//! Reads `config.json` into a list of layers.

use std::path::Path;

use pavio_kernels::{Activation, Heads, Mixture, Projections};
use serde::Deserialize;
use serde_json::Value;

use super::{
    AttentionConfig, FeedForwardConfig, LayerConfig, LayerType, MAX_COUNT, MAX_WIDTH, MixerConfig, Size,
    delta::WrittenDelta,
    experts::WrittenExperts,
    family::{Family, Mixtures, Windows},
    gemma4::WrittenGemma4,
    multipliers::Multipliers,
    rope::RopeConfig,
    settings,
    text::activation,
};
use crate::ModelError;

/// The keys that most families have.
#[derive(Deserialize)]
pub(super) struct Written {
    pub vocab_size: Size<MAX_WIDTH>,
    pub hidden_size: Size<MAX_WIDTH>,
    pub intermediate_size: Size<MAX_WIDTH>,
    num_hidden_layers: Size<MAX_COUNT>,
    num_attention_heads: Size<MAX_COUNT>,
    num_key_value_heads: Option<Size<MAX_COUNT>>,
    head_dim: Option<Size<MAX_COUNT>>,
    pub max_position_embeddings: Size<{ u32::MAX }>,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: Option<bool>,
    pub attention_bias: Option<bool>,
    pub mlp_bias: Option<bool>,
    pub final_logit_softcapping: Option<f32>,
    query_pre_attn_scalar: Option<f32>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    sliding_window_pattern: Option<Size<MAX_COUNT>>,
    layer_types: Option<Vec<LayerType>>,
    /// Despite the name, 1 for a layer with RoPE.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<Size<MAX_COUNT>>,
}

impl Written {
    /// A layer's window, and whether it has RoPE. `None` if a list of layers is too short.
    fn layer(&self, family: &Family, index: usize) -> Option<(Option<usize>, bool)> {
        let ends_period =
            |period: Option<Size<MAX_COUNT>>| period.is_some_and(|it| (index + 1).is_multiple_of(it.0));
        let has_rope = match (family.windows, &self.no_rope_layers) {
            (Windows::WithoutRope, Some(listed)) => *listed.get(index)? != 0,
            (Windows::WithoutRope, None) => !ends_period(self.no_rope_layer_interval),
            _ => true,
        };
        let is_asked = self.use_sliding_window == Some(true);
        let (is_allowed, by_default) = match family.windows {
            Windows::Never => (false, false),
            Windows::Everywhere => (true, true),
            Windows::OnRequest => (is_asked, true),
            Windows::Upper => (is_asked, self.max_window_layers.is_some_and(|first| index >= first)),
            Windows::WithoutRope => (is_asked, !has_rope),
            Windows::Alternating => (true, index.is_multiple_of(2)),
            Windows::Patterned => (true, !ends_period(self.sliding_window_pattern)),
        };
        let slides = match &self.layer_types {
            Some(types) if is_allowed => *types.get(index)? == LayerType::Sliding,
            _ => is_allowed && by_default,
        };
        let slides = slides && !(family.is_gemma4 && index + 1 == self.num_hidden_layers.0);
        Some((self.sliding_window.filter(|&window| slides && window > 0), has_rope))
    }
}

pub(super) struct LayerReader<'a> {
    /// For messages.
    path: &'a Path,
    json: &'a Value,
    family: &'a Family,
    pub written: Written,
    pub multipliers: Option<Multipliers>,
    pub gemma4: Option<WrittenGemma4>,
    delta: Option<WrittenDelta>,
    experts: WrittenExperts,
    pub mixture: Option<Mixture>,
    activation: Activation,
    /// These two grow as the layers are read.
    pub ropes: Vec<RopeConfig>,
    pub notes: Vec<String>,
}

impl<'a> LayerReader<'a> {
    pub fn new(path: &'a Path, json: &'a Value, family: &'a Family) -> Result<Self, ModelError> {
        let (written, experts): (Written, WrittenExperts) = (settings(path, json)?, settings(path, json)?);
        if !family.is_hybrid && written.layer_types.iter().flatten().any(|&kind| kind == LayerType::Linear) {
            return Err(ModelError::unreadable(
                path,
                format!("a {} model has no linear_attention", family.model_type),
            ));
        }
        let activation = activation(json, family)?;
        let mixture = experts.mixture(family.mixtures, activation);
        if let Some(Err(error)) = mixture.map(|mixture| mixture.routing.check()) {
            return Err(ModelError::Unsupported(error.to_string()));
        }
        Ok(Self {
            multipliers: family.has_multipliers.then(|| settings(path, json)).transpose()?,
            gemma4: family.is_gemma4.then(|| settings(path, json)).transpose()?,
            delta: family.is_hybrid.then(|| settings(path, json)).transpose()?,
            ropes: Vec::new(),
            notes: Vec::new(),
            path,
            json,
            family,
            written,
            experts,
            mixture,
            activation,
        })
    }

    pub fn layers(&mut self) -> Result<Vec<LayerConfig>, ModelError> {
        let indices = 0..self.written.num_hidden_layers.0;
        indices
            .map(|index| {
                Ok(LayerConfig { mixer: self.mixer(index)?, feed_forward: self.feed_forward(index) })
            })
            .collect()
    }

    /// Those of the layers that have none of their own.
    pub fn heads(&self) -> Heads {
        let Written {
            hidden_size, num_attention_heads: Size(num_query), num_key_value_heads, head_dim, ..
        } = self.written;
        Heads {
            num_query,
            num_kv: num_key_value_heads.map_or(num_query, |size| size.0),
            dim: head_dim.map_or(hidden_size.0 / num_query, |size| size.0),
        }
    }

    fn mixer(&mut self, index: usize) -> Result<MixerConfig, ModelError> {
        let Self { path, family, .. } = *self;
        let unlisted =
            || ModelError::unreadable(path, format!("its list of layers has no entry for layer {index}"));
        if let Some(delta) = &self.delta
            && delta.is_recurrent(index).ok_or_else(unlisted)?
        {
            return Ok(MixerConfig::Delta(delta.heads()?));
        }
        let (window, has_rope) = self.written.layer(family, index).ok_or_else(unlisted)?;
        let (heads @ Heads { num_query, num_kv, dim }, projections) = match &self.gemma4 {
            Some(gemma4) => (
                gemma4.heads(self.heads(), index, window.is_some()),
                gemma4.projections(index, window.is_some()),
            ),
            None => (self.heads(), if family.is_hybrid { Projections::GatedQkv } else { Projections::Qkv }),
        };
        if !num_query.is_multiple_of(num_kv) || !dim.is_multiple_of(2) || dim == 0 {
            return Err(ModelError::unreadable(
                path,
                format!("{num_query} heads of size {dim} cannot share {num_kv} KV heads"),
            ));
        }
        let is_local = window.is_some() && matches!(family.windows, Windows::Patterned);
        let rope = match has_rope {
            true => RopeConfig::read(self.json, family, is_local, dim, &mut self.notes)?,
            false => RopeConfig::none(dim),
        };
        let rope = self.ropes.iter().position(|known| *known == rope).unwrap_or_else(|| {
            self.ropes.push(rope);
            self.ropes.len() - 1
        });
        let scale = match (self.multipliers, self.written.query_pre_attn_scalar) {
            _ if family.is_gemma4 => 1.0,
            (Some(multipliers), _) => multipliers.of_scores(),
            (None, scaled_by) => scaled_by.filter(|_| family.is_gemma).unwrap_or(dim as f32).sqrt().recip(),
        };
        Ok(MixerConfig::Attention(AttentionConfig { heads, projections, window, rope, scale }))
    }

    fn feed_forward(&self, index: usize) -> FeedForwardConfig {
        let (usual, kind) = (self.written.intermediate_size.0, self.family.mixtures);
        let width = self.gemma4.as_ref().map_or(usual, |gemma4| gemma4.mlp_width(usual, index));
        match (self.mixture.filter(|_| !self.experts.is_dense(kind, index)), kind) {
            (None, _) => FeedForwardConfig::Dense { width, activation: self.activation },
            (Some(mixture), Mixtures::BesideDense) => FeedForwardConfig::Both { width, mixture },
            (Some(mixture), _) => {
                FeedForwardConfig::Experts { mixture, shared_width: self.experts.shared_width(kind) }
            }
        }
    }
}
