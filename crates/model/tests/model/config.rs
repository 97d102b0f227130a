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
    assert_refused(read(json!({"model_type": "mamba"})), &["mamba", "llama", "qwen3"]);
    assert_refused(read(json!({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}})), &["novel"]);
    assert_refused(read(json!({"rope_parameters": {"rope_theta": "big"}})), &["rope_theta"]);
    assert_refused(read(json!({"attention_bias": true})), &["attention_bias"]);
    assert_refused(read(json!({"hidden_act": "gelu"})), &["gelu"]);
    assert_refused(read(json!({"quantization_config": {"quant_method": "awq"}})), &["--quantize"]);
    assert_refused(read(json!({"num_attention_heads": 0})), &["num_attention_heads"]);
    assert_refused(read(json!({"num_key_value_heads": 3})), &["3 KV heads"]);
}

#[test]
fn a_mistyped_name_lists_the_catalog() {
    for name in ["smollm", "./missing/folder", "/missing", ""] {
        assert_refused(Source::find(name), &["smollm2-135m"]);
    }
}
