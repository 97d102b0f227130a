//! `config.json`, as the parameters of the one decoder. Whatever would change the model's answers and is not
//! implemented is refused.

mod delta;
mod experts;
mod family;
mod footprint;
mod gemma4;
mod gguf;
mod layer;
mod layers;
mod layout;
mod module;
mod multipliers;
mod rope;
mod text;

use std::{collections::BTreeMap, num::NonZeroU32, path::Path};

use candle_core::DType;
use pavio_kernels::{BlockFormat, DeltaHeads, Heads, Mixture, Quantization};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{CacheLayout, Checkpoint, ModelError, error::read_json, packing::Packing};
use family::{Biases, Family};
pub(crate) use gemma4::LayerInputsConfig;
use gemma4::WrittenGemma4;
pub(crate) use layer::{AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig};
use layers::LayerReader;
pub(crate) use module::{DRAFT_HEAD, Module, Role, Slot};
use multipliers::Multipliers;
use rope::RopeConfig;
use text::{refuse_unimplemented, text_model};

/// Far above any real model's, and low enough that no product of sizes overflows.
pub(crate) const MAX_WIDTH: u32 = 1 << 24;
pub(crate) const MAX_COUNT: u32 = 1 << 12;

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "NonZeroU32")]
pub(crate) struct Size<const MAX: u32>(pub usize);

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
    /// Gemma 4's layers without a window have others.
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
    /// The most tokens of an image that one step must compute together.
    pub longest_image: usize,
    pub(crate) kind: &'static Family,
    pub(crate) multipliers: Multipliers,
    pub(crate) layer_inputs: Option<LayerInputsConfig>,
    /// Logits become `cap * tanh(logit / cap)`.
    pub(crate) logit_cap: Option<f32>,
    pub(crate) norm_eps: f32,
    pub(crate) has_tied_embeddings: bool,
    pub(crate) layers: Vec<LayerConfig>,
    /// That of the draft head, if it is used. It is counted after the others.
    pub(crate) draft_layer: Option<LayerConfig>,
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
        refuse_unimplemented(&json, family)?;
        let mut reader = LayerReader::new(path, &json, family)?;
        let (layers, heads) = (reader.layers()?, reader.heads());
        let LayerReader { written, multipliers, gemma4, mixture, ropes, mut notes, .. } = reader;
        let (hidden_size, multipliers) = (written.hidden_size.0, multipliers.unwrap_or_default());
        notes.dedup();
        if outer["auto_map"].is_object() {
            let name = family.model_type;
            notes.insert(
                0,
                format!("the code that auto_map names is not run: this is transformers' own {name}"),
            );
        }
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
            cache: CacheLayout::new(&caches)
                .map_err(|fault| ModelError::Unsupported(format!("the model {fault}")))?,
            layer_inputs: gemma4.as_ref().and_then(WrittenGemma4::layer_inputs),
            logit_cap: written.final_logit_softcapping.filter(|&cap| cap > 0.0),
            longest_image: 0,
            kind: family,
            multipliers,
            norm_eps: written.rms_norm_eps * multipliers.of_norm_eps(),
            has_tied_embeddings: written.tie_word_embeddings == Some(true),
            layers,
            draft_layer: None,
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

    /// The same model with the draft head that its weights have. `None` if they have none, or only a part of one.
    pub fn with_draft_head(&self, checkpoint: &Checkpoint) -> Option<Self> {
        let layer = *self
            .layers
            .iter()
            .rfind(|it| it.attention().is_some())
            .filter(|_| self.delta_heads().is_some())?;
        let caches: Vec<_> = self.layers.iter().chain([&layer]).map(LayerConfig::cache).collect();
        let config =
            Self { draft_layer: Some(layer), cache: CacheLayout::new(&caches).ok()?, ..self.clone() };
        checkpoint.mismatches(&config).is_empty().then_some(config)
    }

    pub fn has_draft_head(&self) -> bool {
        self.draft_layer.is_some()
    }

    /// One of the model's, or the draft head's after them.
    pub(crate) fn layer(&self, index: usize) -> &LayerConfig {
        self.layers.get(index).or(self.draft_layer.as_ref()).expect("the layer exists")
    }

    /// Those of the layers that have the gated delta rule, if any do.
    pub fn delta_heads(&self) -> Option<DeltaHeads> {
        self.layers.iter().find_map(|layer| match layer.mixer {
            MixerConfig::Delta(heads) => Some(heads),
            MixerConfig::Attention(_) => None,
        })
    }

    /// The window of the layers that have one, and how many do.
    pub fn sliding_window(&self) -> Option<(usize, usize)> {
        let mut windows = self.layers.iter().filter_map(|layer| layer.attention()?.window);
        Some((windows.next()?, 1 + windows.count()))
    }
}

/// Some of the keys of `config.json`. `path` is for messages.
pub(crate) fn settings<T: DeserializeOwned>(path: &Path, json: &Value) -> Result<T, ModelError> {
    serde_path_to_error::deserialize(json).map_err(|error| ModelError::unreadable(path, error))
}
