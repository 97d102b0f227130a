//! `config.json`, as the parameters of the one decoder. Whatever would change the model's answers and is not
//! implemented is refused.

mod delta;
mod experts;
mod family;
mod footprint;
mod gguf;
mod layer;
mod layout;
mod multipliers;
mod rope;
mod text;

use std::{collections::BTreeMap, num::NonZeroU32, path::Path};

use candle_core::DType;
use pavio_kernels::{BlockFormat, DeltaHeads, Heads, Mixture, Quantization};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{CacheLayout, Checkpoint, ModelError, error::read_json, packing::Packing};
use delta::WrittenDelta;
use experts::WrittenExperts;
use family::{Biases, Family, Windows};
pub(crate) use layer::{FeedForwardConfig, LayerConfig, MixerConfig};
pub(crate) use layout::{Module, Role, Slot};
use multipliers::Multipliers;
use rope::RopeConfig;
use text::{activation, refuse_unimplemented, text_model};

/// Far above any real model's, and low enough that no product of sizes overflows.
const MAX_WIDTH: u32 = 1 << 24;
const MAX_COUNT: u32 = 1 << 12;

#[derive(Deserialize)]
struct Written {
    vocab_size: Size<MAX_WIDTH>,
    hidden_size: Size<MAX_WIDTH>,
    intermediate_size: Size<MAX_WIDTH>,
    num_hidden_layers: Size<MAX_COUNT>,
    num_attention_heads: Size<MAX_COUNT>,
    num_key_value_heads: Option<Size<MAX_COUNT>>,
    head_dim: Option<Size<MAX_COUNT>>,
    max_position_embeddings: Size<{ u32::MAX }>,
    rms_norm_eps: f32,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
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

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "NonZeroU32")]
struct Size<const MAX: u32>(usize);

impl<const MAX: u32> TryFrom<NonZeroU32> for Size<MAX> {
    type Error = String;

    fn try_from(size: NonZeroU32) -> Result<Self, String> {
        (size.get() <= MAX)
            .then_some(Self(size.get() as usize))
            .ok_or_else(|| format!("{size} is above {MAX}"))
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum LayerType {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention")]
    Linear,
}

#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// The `model_type`.
    pub family: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub heads: Heads,
    /// That of the layers which have experts, if any do.
    pub mixture: Option<Mixture>,
    pub max_positions: usize,
    /// The longest context to serve unasked. It is shorter than `max_positions` under longrope, where a longer one
    /// changes the answers to short prompts too.
    pub natural_context: usize,
    /// What `--dtype auto` means: `f16` for a model saved in it, else `bf16`.
    pub natural_dtype: DType,
    /// What `--quantize auto` means at least: `q8_0` for a model saved in FP8, so that it stays in 8 bits.
    pub natural_quantization: Option<Quantization>,
    /// Assumptions that the user should know of.
    pub notes: Vec<String>,
    pub cache: CacheLayout,
    pub(crate) kind: &'static Family,
    pub(crate) multipliers: Multipliers,
    pub(crate) norm_eps: f32,
    pub(crate) has_tied_embeddings: bool,
    pub(crate) layers: Vec<LayerConfig>,
    pub(crate) ropes: Vec<RopeConfig>,
    has_qkv_bias: bool,
    has_output_bias: bool,
    has_mlp_bias: bool,
    /// The matrices that the checkpoint already holds as blocks, by module.
    stored_formats: BTreeMap<String, BlockFormat>,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join("config.json");
        Self::parse(&path, &read_json(&path)?)
    }

    /// `path` is for messages.
    fn parse(path: &Path, outer: &Value) -> Result<Self, ModelError> {
        let packing = Packing::of(outer)?;
        let (family, json) = text_model(outer)?;
        refuse_unimplemented(&json)?;
        let written: Written = settings(path, &json)?;
        let (hidden_size, num_query) = (written.hidden_size.0, written.num_attention_heads.0);
        let heads = Heads {
            num_query,
            num_kv: written.num_key_value_heads.map_or(num_query, |size| size.0),
            dim: written.head_dim.map_or(hidden_size / num_query, |size| size.0),
        };
        if !num_query.is_multiple_of(heads.num_kv) || !heads.dim.is_multiple_of(2) || heads.dim == 0 {
            let cause =
                format!("{num_query} heads of size {} cannot share {} KV heads", heads.dim, heads.num_kv);
            return Err(ModelError::unreadable(path, cause));
        }

        let mut notes = Vec::new();
        if outer["auto_map"].is_object() {
            let name = family.model_type;
            notes.push(format!("the code that auto_map names is not run: this is transformers' own {name}"));
        }
        let scaled_by = written.query_pre_attn_scalar.filter(|_| family.is_gemma).unwrap_or(heads.dim as f32);
        let multipliers: Option<Multipliers> =
            family.has_multipliers.then(|| settings(path, &json)).transpose()?;
        let scale = multipliers.map_or(scaled_by.sqrt().recip(), Multipliers::of_scores);
        let multipliers = multipliers.unwrap_or_default();
        let (width, activation) = (written.intermediate_size.0, activation(&json, family)?);
        let experts: WrittenExperts = settings(path, &json)?;
        let mixture = experts.mixture(family.mixtures, activation);
        if let Some(Err(error)) = mixture.map(|mixture| mixture.routing.check()) {
            return Err(ModelError::Unsupported(error.to_string()));
        }
        let delta: Option<WrittenDelta> = family.is_hybrid.then(|| settings(path, &json)).transpose()?;
        if delta.is_none() && written.layer_types.iter().flatten().any(|&kind| kind == LayerType::Linear) {
            return Err(ModelError::unreadable(
                path,
                format!("a {} model has no linear_attention", family.model_type),
            ));
        }
        let (mut layers, mut ropes) = (Vec::new(), Vec::new());
        for index in 0..written.num_hidden_layers.0 {
            let unlisted =
                || ModelError::unreadable(path, format!("its list of layers has no entry for layer {index}"));
            let feed_forward = match mixture.filter(|_| !experts.is_dense(family.mixtures, index)) {
                Some(mixture) => FeedForwardConfig::Experts {
                    mixture,
                    shared_width: experts.shared_width(family.mixtures),
                },
                None => FeedForwardConfig::Dense { width, activation },
            };
            if let Some(delta) = &delta
                && delta.is_recurrent(index).ok_or_else(unlisted)?
            {
                layers.push(LayerConfig { mixer: MixerConfig::Delta(delta.heads()?), feed_forward });
                continue;
            }
            let (window, has_rope) = written.layer(family, index).ok_or_else(unlisted)?;
            let is_local = window.is_some() && matches!(family.windows, Windows::Patterned);
            let rope = match has_rope {
                true => RopeConfig::read(&json, family, is_local, heads.dim, &mut notes)?,
                false => RopeConfig::none(heads.dim),
            };
            let rope = ropes.iter().position(|known| *known == rope).unwrap_or_else(|| {
                ropes.push(rope);
                ropes.len() - 1
            });
            let mixer = MixerConfig::Attention { window, rope, scale, has_gates: family.is_hybrid };
            layers.push(LayerConfig { mixer, feed_forward });
        }
        if ropes.is_empty() {
            return Err(ModelError::Unsupported(
                "the model has no layer of attention, which Pavio needs".into(),
            ));
        }
        notes.dedup();
        let stretched = ropes.iter().map(|rope| rope.stretched_context.min(MAX_WIDTH as usize));
        let max_positions = stretched.fold(written.max_position_embeddings.0, usize::max);
        let originals = ropes.iter().filter_map(|rope| Some(rope.long.as_ref()?.0));

        let attention_bias = written.attention_bias == Some(true);
        let (has_qkv_bias, has_output_bias, has_mlp_bias) = match family.biases {
            Biases::Never => (false, false, false),
            Biases::Qkv => (true, false, false),
            Biases::Attention => (attention_bias, attention_bias, false),
            Biases::AttentionAndMlp => (attention_bias, attention_bias, written.mlp_bias == Some(true)),
        };
        // Gemma's activations overflow f16.
        let is_f16 = ["dtype", "torch_dtype"].iter().any(|key| outer[key] == "float16") && !family.is_gemma;
        let caches: Vec<_> = layers.iter().map(LayerConfig::cache).collect();
        let mut config = Self {
            natural_quantization: matches!(packing, Some(Packing::Fp8 { .. })).then_some(Quantization::Q8_0),
            family: family.model_type,
            vocab_size: written.vocab_size.0,
            hidden_size,
            intermediate_size: written.intermediate_size.0,
            num_layers: layers.len(),
            heads,
            mixture,
            max_positions,
            natural_context: originals.fold(max_positions, usize::min),
            natural_dtype: if is_f16 { DType::F16 } else { DType::BF16 },
            notes,
            cache: CacheLayout::new(&caches),
            kind: family,
            multipliers,
            norm_eps: written.rms_norm_eps * multipliers.of_norm_eps(),
            has_tied_embeddings: written.tie_word_embeddings == Some(true),
            layers,
            ropes,
            has_qkv_bias,
            has_output_bias,
            has_mlp_bias,
            stored_formats: BTreeMap::new(),
        };
        config.expect_formats(packing);
        Ok(config)
    }

    /// Lets the weights overrule `tie_word_embeddings`, as transformers does. Merging an adapter that trained the head
    /// of a tied model leaves such a checkpoint.
    pub fn fitted_to(mut self, checkpoint: &Checkpoint) -> Result<Self, ModelError> {
        self.note_formats(checkpoint);
        if self.has_tied_embeddings && checkpoint.has_distinct_head()? {
            self.has_tied_embeddings = false;
            self.notes
                .push("lm_head differs from the embedding, so it is used despite tie_word_embeddings".into());
        }
        Ok(self)
    }

    /// Those of the layers that have the gated delta rule, if any do.
    pub fn delta_heads(&self) -> Option<DeltaHeads> {
        self.layers.iter().find_map(|layer| match layer.mixer {
            MixerConfig::Delta(heads) => Some(heads),
            MixerConfig::Attention { .. } => None,
        })
    }

    /// The window of the layers that have one, and how many do.
    pub fn sliding_window(&self) -> Option<(usize, usize)> {
        let mut windows = self.layers.iter().filter_map(|layer| layer.cache()?.window());
        Some((windows.next()?, 1 + windows.count()))
    }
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
            Windows::Patterned => (true, !ends_period(self.sliding_window_pattern)),
        };
        let slides = match &self.layer_types {
            Some(types) if is_allowed => *types.get(index)? == LayerType::Sliding,
            _ => is_allowed && by_default,
        };
        Some((self.sliding_window.filter(|&window| slides && window > 0), has_rope))
    }
}

/// Some of the keys of `config.json`. `path` is for messages.
fn settings<T: DeserializeOwned>(path: &Path, json: &Value) -> Result<T, ModelError> {
    serde_path_to_error::deserialize(json).map_err(|error| ModelError::unreadable(path, error))
}
