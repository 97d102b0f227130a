//! `config.json`, as the parameters of the one decoder. Whatever would change the model's answers and is not
//! implemented is refused.

use std::{f32::consts::TAU, num::NonZeroU32, path::Path};

use candle_core::DType;
use pavio_kernels::{Heads, Precision};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{ModelError, error::read_json};

/// What sets a family apart from Llama, and the defaults that transformers gives it.
struct Family {
    model_type: &'static str,
    has_qk_norm: bool,
    /// `None` divides the hidden size among the heads.
    default_head_dim: Option<usize>,
}

const FAMILIES: [Family; 2] = [
    Family { model_type: "llama", has_qk_norm: false, default_head_dim: None },
    Family { model_type: "qwen3", has_qk_norm: true, default_head_dim: Some(128) },
];

#[derive(Deserialize)]
struct Written {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub family: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub heads: Heads,
    pub max_positions: usize,
    /// What `--dtype auto` means: `f16` for a model saved in it, else `bf16`.
    pub natural_dtype: DType,
    /// Assumptions that the user should know of.
    pub notes: Vec<String>,
    pub(crate) norm_eps: f32,
    pub(crate) has_qk_norm: bool,
    pub(crate) has_tied_embeddings: bool,
    pub(crate) inverse_frequencies: Vec<f32>,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join("config.json");
        let json: Value = read_json(&path)?;
        let family =
            FAMILIES.iter().find(|family| json["model_type"] == family.model_type).ok_or_else(|| {
                let known = FAMILIES.map(|family| family.model_type).join(" and ");
                ModelError::Unsupported(format!(
                    "config.json has the model_type {}; Pavio runs {known}",
                    json["model_type"]
                ))
            })?;
        refuse_unimplemented(&json)?;
        let written: Written =
            serde_path_to_error::deserialize(&json).map_err(|error| ModelError::unreadable(&path, error))?;
        let size = |size: NonZeroU32| size.get() as usize;
        let (hidden_size, num_query) = (size(written.hidden_size), size(written.num_attention_heads));
        let heads = Heads {
            num_query,
            num_kv: written.num_key_value_heads.map_or(num_query, size),
            dim: written.head_dim.map(size).or(family.default_head_dim).unwrap_or(hidden_size / num_query),
        };
        if !num_query.is_multiple_of(heads.num_kv) || !heads.dim.is_multiple_of(2) || heads.dim == 0 {
            let cause =
                format!("{num_query} heads of size {} cannot share {} KV heads", heads.dim, heads.num_kv);
            return Err(ModelError::unreadable(&path, cause));
        }
        let mut notes = Vec::new();
        let is_f16 = ["dtype", "torch_dtype"].iter().any(|key| json[key] == "float16");
        Ok(Self {
            family: family.model_type,
            vocab_size: size(written.vocab_size),
            hidden_size,
            intermediate_size: size(written.intermediate_size),
            num_layers: size(written.num_hidden_layers),
            heads,
            max_positions: size(written.max_position_embeddings),
            natural_dtype: if is_f16 { DType::F16 } else { DType::BF16 },
            norm_eps: written.rms_norm_eps,
            has_qk_norm: family.has_qk_norm,
            has_tied_embeddings: written.tie_word_embeddings,
            inverse_frequencies: inverse_frequencies(&json, heads.dim, &mut notes)?,
            notes,
        })
    }

    /// The memory that the loaded weights take, but for the norms' few bytes.
    pub fn weight_bytes(&self, precision: Precision) -> u64 {
        let (hidden, heads) = (self.hidden_size, self.heads);
        let layer = precision.matrix_bytes(heads.qkv_width(), hidden)
            + precision.matrix_bytes(hidden, heads.num_query * heads.dim)
            + precision.matrix_bytes(2 * self.intermediate_size, hidden)
            + precision.matrix_bytes(hidden, self.intermediate_size);
        let num_tables = if self.has_tied_embeddings { 1 } else { 2 };
        self.num_layers as u64 * layer + num_tables * precision.matrix_bytes(self.vocab_size, hidden)
    }
}

fn refuse_unimplemented(json: &Value) -> Result<(), ModelError> {
    if !json["quantization_config"].is_null() {
        return Err(ModelError::Unsupported(
            "config.json has a quantization_config; serve the unquantized model, with --quantize to save memory".into(),
        ));
    }
    let implemented = [
        ("hidden_act", Value::from("silu")),
        ("attention_bias", false.into()),
        ("mlp_bias", false.into()),
        ("use_sliding_window", false.into()),
        ("partial_rotary_factor", 1.0.into()),
    ];
    match implemented.iter().find(|(key, value)| !json[key].is_null() && json[key] != *value) {
        Some((key, value)) => Err(ModelError::Unsupported(format!(
            "config.json sets {key} to {}; Pavio runs only models where it is {value}",
            json[key]
        ))),
        None => Ok(()),
    }
}

/// Reads RoPE from `rope_parameters` (transformers 5), or from `rope_theta` and `rope_scaling`.
fn inverse_frequencies(json: &Value, dim: usize, notes: &mut Vec<String>) -> Result<Vec<f32>, ModelError> {
    let mut rope = Map::from_iter([("rope_theta".to_owned(), json["rope_theta"].clone())]);
    for key in ["rope_parameters", "rope_scaling"] {
        rope.extend(json[key].as_object().cloned().unwrap_or_default());
    }
    let rope = Value::Object(rope);
    let number = |key: &str| {
        let positive = rope[key].as_f64().filter(|&number| number > 0.0).map(|number| number as f32);
        positive.ok_or_else(|| {
            ModelError::Unsupported(format!(
                "RoPE's {key} in config.json is {}; set it to a positive number",
                rope[key]
            ))
        })
    };
    let theta = if rope["rope_theta"].is_null() {
        notes.push("config.json has no rope_theta, so it is 10000, as in transformers".to_owned());
        10_000.0
    } else {
        number("rope_theta")?
    };
    let plain = (0..dim / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / dim as f32));
    let kind =
        ["rope_type", "type"].iter().filter_map(|key| rope[key].as_str()).find(|&kind| kind != "default");
    match kind {
        None => Ok(plain.collect()),
        Some("linear") => {
            let factor = number("factor")?;
            Ok(plain.map(|frequency| frequency / factor).collect())
        }
        Some("llama3") => {
            let (factor, original) = (number("factor")?, number("original_max_position_embeddings")?);
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            // Pairs that turn often within the original context keep their speed; those that hardly turn slow down.
            let scale = |frequency: f32| {
                let kept = ((original * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            Ok(plain.map(scale).collect())
        }
        Some(other) => Err(ModelError::Unsupported(format!(
            "config.json asks for `{other}` RoPE scaling; Pavio has default, linear and llama3"
        ))),
    }
}
