//! A GGUF file's metadata, as the `config.json` that llama.cpp's converter made it from.

use candle_core::DType;
use serde_json::{Value, json};

use super::{MixerConfig, ModelConfig};
use crate::{
    ModelError,
    checkpoint::{Encoding, Gguf},
};

/// Keys of `config.json`, and theirs under the architecture's prefix.
const KEYS: [(&str, &str); 28] = [
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("max_position_embeddings", "context_length"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("sliding_window", "attention.sliding_window"),
    ("rope_theta", "rope.freq_base"),
    ("rope_local_base_freq", "rope.freq_base_swa"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("full_attention_interval", "full_attention_interval"),
    ("norm_topk_prob", "expert_weights_norm"),
    ("num_kv_shared_layers", "attention.shared_kv_layers"),
    ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ("embedding_multiplier", "embedding_scale"),
    ("attention_multiplier", "attention.scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
];

impl ModelConfig {
    pub(crate) fn from_gguf(file: &Gguf) -> Result<Self, ModelError> {
        let model_type = match file.architecture() {
            "gemma3" => "gemma3_text",
            "qwen3moe" => "qwen3_moe",
            "qwen35" => "qwen3_5_text",
            "qwen35moe" => "qwen3_5_moe_text",
            "gemma4" => "gemma4_text",
            "gpt-oss" => "gpt_oss",
            same => same,
        };
        if model_type.starts_with("granite") && file.get("rope.scaling.finetuned") == false {
            return Err(ModelError::Unsupported(
                "the model is a Granite without RoPE, which Pavio cannot run".into(),
            ));
        }
        let mut json = json!({
            "model_type": model_type,
            "num_hidden_layers": file.num_layers(),
            "vocab_size": file.tensors.get("token_embd.weight").map(|table| table.shape[0]),
            "tie_word_embeddings": !file.tensors.contains_key("output.weight"),
            "attention_bias": file.tensors.contains_key("blk.0.attn_output.bias"),
            "mlp_bias": file.tensors.contains_key("blk.0.ffn_down.bias"),
            "is_causal": file.get("attention.causal"),
            "sliding_window": null,
            // llama.cpp does so where the file does not say.
            "norm_topk_prob": true,
            "rope_scaling": rope_scaling(file)?,
        });
        for (ours, theirs) in KEYS.into_iter().filter(|(_, theirs)| !file.get(theirs).is_null()) {
            json[ours] = file.get(theirs).clone();
        }
        let number = |key| file.get(key).as_f64();
        let divided =
            number("embedding_length").zip(number("attention.head_count")).map(|(all, by)| all / by);
        let head_dim = number("attention.key_length").or(divided);
        if let Some((rotated, whole)) = number("rope.dimension_count").zip(head_dim) {
            // The half keeps the product with the head's size from rounding down.
            json["partial_rotary_factor"] =
                if rotated == whole { 1.0 } else { (rotated + 0.5) / whole }.into();
        }
        if let Some((all, count)) = number("ssm.inner_size").zip(number("ssm.time_step_rank")) {
            json["linear_value_head_dim"] = ((all / count) as u64).into();
        }
        if let Some(layers) = file.get("attention.recurrent_layers").as_array() {
            let kind = |is_recurrent: &Value| {
                if is_recurrent == true { "linear_attention" } else { "full_attention" }
            };
            json["layer_types"] = layers.iter().map(kind).collect();
        }
        if let Some(layers) = file.get("attention.rope_pattern").as_array() {
            json["no_rope_layers"] = layers.iter().map(|has_rope| u8::from(has_rope == true)).collect();
        }
        match file.get("attention.sliding_window_pattern") {
            Value::Array(layers) => {
                let kind =
                    |slides: &Value| if slides == true { "sliding_attention" } else { "full_attention" };
                json["layer_types"] = layers.iter().map(kind).collect();
            }
            period @ Value::Number(_) => json["sliding_window_pattern"] = period.clone(),
            _ => {}
        }
        if file.architecture() == "gemma4" {
            add_gemma4_keys(file, &mut json);
        }
        // The file does not say. Only Gemma 3 27B differs, and llama.cpp too knows it by its depth.
        json["query_pre_attn_scalar"] =
            if json["num_hidden_layers"] == 62 { divided } else { head_dim }.into();
        if file.tensors.values().any(|tensor| tensor.encoding == Encoding::Floats(DType::F16)) {
            json["dtype"] = "float16".into();
        }

        let mut config = Self::parse(&file.path, &json)?;
        for layer in &mut config.layers {
            if let MixerConfig::Delta(heads) = &mut layer.mixer {
                heads.is_tiled = heads.group_size() > 1;
            }
        }
        config.note_formats(&file.checkpoint());
        Ok(config)
    }
}

/// Its file lists some sizes for each layer, and leaves other settings to be told from its tensors.
fn add_gemma4_keys(file: &Gguf, json: &mut Value) {
    let of_layer = |key: &str, layer: usize| file.get(key).get(layer).unwrap_or(file.get(key)).clone();
    let num_layers = file.get("attention.sliding_window_pattern").as_array().map_or(0, Vec::len);
    let width = |layer| of_layer("feed_forward_length", layer);
    let heads = (0..num_layers).map(|layer| {
        let slides = of_layer("attention.sliding_window_pattern", layer) == true;
        let head_dim = file.get(if slides { "attention.key_length_swa" } else { "attention.key_length" });
        (
            layer.to_string(),
            json!({"head_dim": head_dim, "num_key_value_heads": of_layer("attention.head_count_kv", layer)}),
        )
    });
    let has = |layer: usize, module: &str| file.tensors.contains_key(&format!("blk.{layer}.{module}.weight"));
    json["per_layer_config"] = heads.collect();
    json["num_key_value_heads"] = of_layer("attention.head_count_kv", 0);
    json["head_dim"] = file.get("attention.key_length_swa").clone();
    json["attention_k_eq_v"] =
        (0..num_layers).any(|layer| has(layer, "attn_k") && !has(layer, "attn_v")).into();
    json["intermediate_size"] = width(0);
    json["use_double_wide_mlp"] = (width(0) != width(num_layers.saturating_sub(1))).into();
    json["enable_moe_block"] = has(0, "ffn_gate_inp").into();
    json["vocab_size_per_layer_input"] =
        file.tensors.get("per_layer_token_embd.weight").map(|table| table.shape[0]).into();
}

fn rope_scaling(file: &Gguf) -> Result<Value, ModelError> {
    let factors = |name: &str| {
        file.tensors
            .get(name)
            .map(|it| Ok::<_, ModelError>(it.read_all()?.flatten_all()?.to_vec1::<f32>()?))
            .transpose()
    };
    let magnitude = file.get("rope.scaling.attn_factor").as_f64().unwrap_or(1.0);
    // llama3 scaling arrives as a factor for each pair, which is longrope with one list for every length.
    let fixed = factors("rope_freqs.weight")?;
    let short = factors("rope_factors_short.weight")?.or(fixed.clone());
    if let Some((short, long)) = short.zip(factors("rope_factors_long.weight")?.or(fixed)) {
        return Ok(
            json!({"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": magnitude}),
        );
    }
    let factor = ["rope.scaling.factor", "rope.scale_linear"].iter().find_map(|key| file.get(key).as_f64());
    Ok(match (file.get("rope.scaling.type").as_str(), factor.filter(|&factor| factor != 0.0)) {
        (Some("none"), _) | (None | Some("linear"), None) => Value::Null,
        (kind, factor) => json!({
            "rope_type": kind.unwrap_or("linear"),
            "factor": factor,
            "attention_factor": file.get("rope.scaling.yarn_attn_factor"),
            "beta_fast": file.get("rope.scaling.yarn_beta_fast"),
            "beta_slow": file.get("rope.scaling.yarn_beta_slow"),
            // Older files do not say, and gpt-oss was trained without.
            "truncate": file.get("rope.scaling.yarn_truncate").as_bool().unwrap_or(file.architecture() != "gpt-oss"),
        }),
    })
}
