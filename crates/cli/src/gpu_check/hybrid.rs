//! Writes Qwen3.5's shapes with random weights of 4 bits, as compressed-tensors would save them.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use pavio_model::{Checkpoint, ModelConfig};
use serde_json::{Value, json};

use super::{
    checkpoint::{END, write_tokenizer},
    noise::Noise,
};

const GROUP_SIZE: usize = 32;
/// That of the sixteen values of four bits.
const NIBBLE_DEVIATION: f32 = 4.6;

pub struct Hybrid {
    pub name: &'static str,
    config: &'static str,
    /// The share of a copy's bandwidth that one stream should reach.
    pub goal: f64,
}

pub const HYBRIDS: [Hybrid; 2] = [
    Hybrid {
        name: "27B",
        config: include_str!("../../../../models/shapes/qwen3.5-27b/config.json"),
        goal: 0.75,
    },
    Hybrid {
        name: "35B-A3B",
        config: include_str!("../../../../models/shapes/qwen3.5-35b-a3b/config.json"),
        goal: 0.55,
    },
];

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Whole,
    /// Every layer, but narrow.
    Narrow,
    /// Four narrow layers.
    Tiny,
}

impl Hybrid {
    pub fn write(&self, folder: &Path, scale: Scale) -> Result<ModelConfig> {
        let write_all = || {
            fs::create_dir_all(folder)?;
            fs::write(folder.join("config.json"), self.settings(scale)?.to_string())?;
            let config = ModelConfig::read(folder)?;
            write_tokenizer(folder, config.vocab_size)?;
            let tensors = config
                .tensor_shapes()
                .into_iter()
                .zip(0..)
                .flat_map(|((name, shape), seed)| tensors_of(name, &shape, seed));
            safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?;
            anyhow::Ok(config.fitted_to(&Checkpoint::open(folder)?)?)
        };
        write_all().with_context(|| {
            format!("cannot write a model to {}; pass a --work-dir with more room", folder.display())
        })
    }

    fn settings(&self, scale: Scale) -> Result<Value> {
        let mut text = serde_json::from_str::<Value>(self.config)?["text_config"].take();
        let weights = json!({"num_bits": 4, "type": "int", "symmetric": true, "strategy": "group", "group_size": GROUP_SIZE});
        text["quantization_config"] = json!({
            "quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": {"weights": weights}},
        });
        (text["eos_token_id"], text["tie_word_embeddings"]) = (END.into(), false.into());
        let narrow = [
            ("vocab_size", 512),
            ("hidden_size", 256),
            ("intermediate_size", 256),
            ("head_dim", 64),
            ("num_attention_heads", 4),
            ("num_key_value_heads", 1),
            ("linear_num_key_heads", 2),
            ("linear_num_value_heads", 8),
            ("linear_key_head_dim", 32),
            ("linear_value_head_dim", 32),
            ("num_experts", 32),
            ("moe_intermediate_size", 256),
            ("shared_expert_intermediate_size", 256),
            ("max_position_embeddings", 16_384),
        ];
        for (key, value) in narrow.into_iter().filter(|_| scale != Scale::Whole) {
            text.get_mut(key).into_iter().for_each(|setting| *setting = value.into());
        }
        if scale == Scale::Tiny {
            text["num_hidden_layers"] = 4.into();
            text["layer_types"].as_array_mut().into_iter().for_each(|kinds| kinds.truncate(4));
        }
        Ok(text)
    }
}

/// Every matrix is packed but the routers.
fn tensors_of(name: String, shape: &[usize], seed: u64) -> Vec<(String, Noise)> {
    match *shape {
        [num_outputs, num_inputs] if name.ends_with("gate.weight") => {
            vec![(name, Noise::matrix([num_outputs, num_inputs], 1.0, seed))]
        }
        [num_outputs, num_inputs] => {
            let deviation = 1.0 / NIBBLE_DEVIATION / (num_inputs as f32).sqrt();
            vec![
                (format!("{name}_packed"), Noise::words(&[num_outputs, num_inputs / 8], seed)),
                (
                    format!("{name}_scale"),
                    Noise::around(0.0, deviation, &[num_outputs, num_inputs / GROUP_SIZE], seed),
                ),
            ]
        }
        _ => vec![(name, Noise::around(0.0, 0.3, shape, seed))],
    }
}
