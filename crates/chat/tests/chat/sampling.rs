//! The sampling settings that a model's files give.

use std::path::Path;

use pavio_chat::{Chat, Options};
use serde_json::{Value, json};

use crate::model::*;

type Settings = (Option<f32>, Option<f32>, Option<usize>, Option<f32>, Option<f32>);

fn settings(chat: &Chat) -> Settings {
    let defaults = chat.sampling_defaults();
    (defaults.temperature(), defaults.top_p, defaults.top_k, defaults.min_p, defaults.repetition_penalty)
}

#[test]
fn an_adapters_settings_come_before_its_bases() {
    // Qwen2.5's.
    let config =
        r#"{"do_sample": true, "repetition_penalty": 1.05, "temperature": 0.7, "top_p": 0.8, "top_k": 20}"#;
    let base = load(&[("generation_config.json", config)], |_| ()).unwrap();
    assert_eq!(settings(&base), (Some(0.7), Some(0.8), Some(20), None, Some(1.05)));
    assert_eq!(settings(&SMOLLM2), Settings::default());

    let adapter =
        |config| base.for_adapter(folder(&[("generation_config.json", config)]).path(), &Options::default());
    assert!(adapter(config).unwrap().is_none());
    let own = adapter(r#"{"do_sample": false, "top_k": -1, "top_p": null, "min_p": 0.1}"#).unwrap().unwrap();
    assert_eq!(settings(&own), (Some(0.0), Some(0.8), Some(0), Some(0.1), Some(1.05)));
    let error = adapter(r#"{"top_p": "high"}"#).err().unwrap().to_string();
    assert!(error.contains("generation_config.json") && error.contains("`top_p`"), "{error}");
}

#[test]
fn a_gguf_file_has_them_under_other_names() {
    let models = std::fs::read_to_string(fixture("sentencepiece.jsonl")).unwrap();
    let mut metadata =
        serde_json::from_str::<Value>(models.lines().next().unwrap()).unwrap()["metadata"].take();
    for (name, value) in [("temp", json!(0.6)), ("top_k", json!(20)), ("penalty_repeat", json!(1.1))] {
        metadata[format!("general.sampling.{name}")] = value;
    }
    let chat =
        Chat::from_gguf(Path::new("a.gguf"), metadata.as_object().unwrap(), &Options::default()).unwrap();
    assert_eq!(settings(&chat), (Some(0.6), None, Some(20), None, Some(1.1)));
}
