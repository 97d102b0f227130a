use pavio_model::{ModelConfig, Source};
use serde_json::{Value, json};

use crate::{assert_refused, model};

fn read(changes: Value) -> Result<ModelConfig, pavio_model::ModelError> {
    ModelConfig::read(model("tiny-llama", changes).path())
}

#[test]
fn older_spellings_of_rope_mean_the_same() {
    let scaling = |key: &str| {
        json!({key: "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64})
    };
    let expected = format!("{:?}", read(json!({})).unwrap());
    for key in ["type", "rope_type"] {
        let older = read(json!({"rope_parameters": null, "rope_theta": 500, "rope_scaling": scaling(key)}));
        assert_eq!(format!("{:?}", older.unwrap()), expected);
    }
}

#[test]
fn a_missing_theta_is_announced() {
    assert!(read(json!({"rope_parameters": null})).unwrap().notes[0].contains("rope_theta"));
}

#[test]
fn a_byte_order_mark_changes_nothing() {
    let folder = model("tiny-qwen3", json!({}));
    let path = folder.path().join("config.json");
    std::fs::write(&path, format!("\u{feff}{}\r\n", std::fs::read_to_string(&path).unwrap())).unwrap();
    assert_eq!(ModelConfig::read(folder.path()).unwrap().heads.dim, 128);
}

#[test]
fn what_would_change_the_answers_is_refused() {
    assert_refused(read(json!({"model_type": "mamba"})), &["mamba", "llama", "qwen3", "phi3", "gemma3"]);
    assert_refused(read(json!({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}})), &["novel"]);
    assert_refused(read(json!({"rope_parameters": {"rope_theta": "big"}})), &["rope_theta"]);
    assert_refused(read(json!({"model_type": "novel", "auto_map": {}})), &["never runs a model's own code"]);
    assert_refused(read(json!({"final_logit_softcapping": 30.0})), &["final_logit_softcapping"]);
    assert_refused(read(json!({"partial_rotary_factor": 0.5})), &["partial_rotary_factor"]);
    let short_list = json!({"rope_type": "longrope", "short_factor": [1.0], "long_factor": [1.0]});
    assert_refused(read(json!({"rope_parameters": short_list})), &["short_factor must list 32"]);
    assert_refused(read(json!({"model_type": "mistral", "layer_types": ["full_attention"]})), &["layer 1"]);
    assert_refused(read(json!({"num_hidden_layers": 4_000_000_000u32})), &["num_hidden_layers"]);
    assert_refused(read(json!({"hidden_act": "gelu"})), &["gelu"]);
    assert_refused(read(json!({"quantization_config": {"quant_method": "awq"}})), &["awq", "--quantize"]);
    assert_refused(read(json!({"num_attention_heads": 0})), &["num_attention_heads"]);
    assert_refused(read(json!({"num_key_value_heads": 3})), &["3 KV heads"]);
}

#[test]
fn scalings_set_the_context() {
    let context =
        |rope| read(json!({"rope_parameters": rope})).map(|it| (it.natural_context, it.max_positions));
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200});
    assert_eq!(context(yarn).unwrap(), (800, 800));
    let longrope = json!({"rope_type": "longrope", "short_factor": vec![1.0; 32], "long_factor": vec![2.0; 32],
        "original_max_position_embeddings": 64});
    assert_eq!(context(longrope).unwrap(), (64, 256));
}

/// Gemma 3 4B's own file, which leaves most of the text model to transformers' defaults.
#[test]
fn a_multimodal_config_is_filled_in() {
    let folder = tempfile::tempdir().unwrap();
    let json = json!({"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": {"model_type": "gemma3_text",
        "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0}}});
    std::fs::write(folder.path().join("config.json"), json.to_string()).unwrap();
    let config = ModelConfig::read(folder.path()).unwrap();
    assert_eq!((config.num_weights() / 10_000_000, config.sliding_window()), (388, Some((1024, 29))));
}

#[test]
fn a_trainers_output_folder_points_to_its_last_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["checkpoint-900", "checkpoint-1000"] {
        std::fs::create_dir(folder.path().join(name)).unwrap();
        std::fs::write(folder.path().join(name).join("config.json"), "{}").unwrap();
    }
    assert_refused(Source::find(folder.path().to_str().unwrap()).unwrap().config(), &["checkpoint-1000"]);
}

#[test]
fn a_mistyped_name_lists_the_catalog() {
    for name in ["smollm", "./missing/folder", "/missing", "", "missing/file.gguf", "a/b/../c.gguf"] {
        assert_refused(Source::find(name), &["smollm2-135m"]);
    }
}

/// The shape is Qwen3-30B-A3B's, whose card gives 30.5B weights.
#[test]
fn a_published_mixture_has_its_published_size() {
    let qwen = json!({"model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true});
    assert_eq!(read(qwen).unwrap().num_weights() / 100_000_000, 305);
}

#[test]
fn impossible_mixtures_and_multipliers_are_refused() {
    let read = |changes| ModelConfig::read(model("families/granitemoe", changes).path());
    assert_refused(read(json!({"num_experts_per_tok": 6})), &["6 of 5 experts"]);
    assert_refused(read(json!({"num_experts_per_tok": 0})), &["0 of 5 experts"]);
    assert_refused(read(json!({"num_local_experts": 1_u64 << 40})), &["up to 1024"]);
    assert_refused(read(json!({"residual_multiplier": 0})), &["residual_multiplier", "not above 0"]);
}

#[test]
fn packings_that_blocks_cannot_hold_are_refused_with_their_cause() {
    let groups =
        |weights| json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}});
    for (settings, cause) in [
        (json!({"quant_method": "gptq", "bits": 8, "group_size": 128}), "gptq to 8 bits"),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": true}), "desc_act"),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 16}), "groups of 16"),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}), "gemv layout"),
        (groups(json!({"type": "float", "num_bits": 4})), "floats of 4 bits"),
        (groups(json!({"type": "int", "num_bits": 4, "group_size": 128, "actorder": "group"})), "reordered"),
        (json!({"load_in_4bit": true}), "bitsandbytes"),
    ] {
        let folder = model("tiny-llama", json!({"quantization_config": settings}));
        assert_refused(ModelConfig::read(folder.path()), &[cause, "GGUF"]);
    }
}
