//! Finds the text model in `config.json`, and refuses the settings that Pavio cannot run.

use pavio_kernels::Activation;
use serde_json::{Value, json};

use super::family::{FAMILIES, Family};
use crate::ModelError;

/// The family, and the settings of the model's text part over the family's defaults.
pub(super) fn text_model(outer: &Value) -> Result<(&'static Family, Value), ModelError> {
    let model_type = outer["model_type"].as_str().unwrap_or_default();
    // Idefics3, which SmolVLM is, takes a text model of any family.
    let wraps_any = model_type == "idefics3";
    let model_type =
        if wraps_any { outer["text_config"]["model_type"].as_str().unwrap_or("llama") } else { model_type };
    let names = |family: &Family| [family.multimodal_type, Some(family.model_type)].into_iter().flatten();
    let Some(family) = FAMILIES.iter().find(|family| names(family).any(|name| name == model_type)) else {
        let known: Vec<_> = FAMILIES.iter().flat_map(names).chain(["idefics3"]).collect();
        let code = if outer["auto_map"].is_object() { ", and never runs a model's own code" } else { "" };
        return Err(ModelError::Unsupported(format!(
            "the model's architecture is {}; Pavio runs {}{code}",
            outer["model_type"],
            known.join(", ")
        )));
    };
    let written = if family.model_type == model_type && !wraps_any { outer } else { &outer["text_config"] };
    let mut json = json!({"rms_norm_eps": 1e-6});
    for (key, value) in [&(family.defaults)(), written].into_iter().filter_map(Value::as_object).flatten() {
        json[key] = value.clone();
    }
    if !written["rope_scaling"].is_null() && written["rope_parameters"].is_null() {
        json["rope_parameters"] = Value::Null;
    }
    if let Some(is_tied) = outer.get("tie_word_embeddings") {
        json["tie_word_embeddings"] = is_tied.clone();
    }
    Ok((family, json))
}

pub(super) fn refuse_unimplemented(json: &Value, family: &Family) -> Result<(), ModelError> {
    // Gemma 4 lets only the tokens of an image see each other.
    let is_set = |key: &&str| !json[key].is_null() && json[key] != false && json[key] != "vision";
    let only_gemmas = (!family.is_gemma).then_some("final_logit_softcapping");
    let mut unimplemented =
        ["attn_logit_softcapping", "use_bidirectional_attention"].into_iter().chain(only_gemmas);
    let key = unimplemented.find(is_set).or((json["is_causal"] == false).then_some("is_causal"));
    match key {
        Some(key) => Err(ModelError::Unsupported(format!(
            "the model sets {key} to {}, which Pavio cannot run",
            json[key]
        ))),
        None => Ok(()),
    }
}

pub(super) fn activation(json: &Value, family: &Family) -> Result<Activation, ModelError> {
    if family.is_gpt_oss {
        return Ok(Activation::ClampedSwiglu);
    }
    let (key, default) =
        if family.is_gemma { ("hidden_activation", "gelu_pytorch_tanh") } else { ("hidden_act", "silu") };
    match json[key].as_str().unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        other => Err(ModelError::Unsupported(format!(
            "the model's {key} is {other}; Pavio has silu and gelu_pytorch_tanh"
        ))),
    }
}
