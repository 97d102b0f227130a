use std::{collections::HashMap, fs, path::Path};

use candle_core::{DType, Device, Tensor};
use pavio_model::{AdapterConfig, AdapterWeights, ModelError, Source};
use serde_json::json;

use crate::{assert_refused, edit_tensors, fixture, model};

const QUERY_A: &str = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight";

fn read(folder: &Path, base: &str) -> Result<AdapterWeights, ModelError> {
    let base = Source::find(fixture(base).to_str().unwrap())?;
    AdapterWeights::read(&AdapterConfig::read(folder)?, &base.config()?, &base.checkpoint()?)
}

fn edited(name: &str, edit: impl FnOnce(&mut HashMap<String, Tensor>)) -> Result<AdapterWeights, ModelError> {
    let folder = model(&format!("adapters/{name}"), json!({}));
    edit_tensors(&folder.path().join("adapter_model.safetensors"), edit);
    read(folder.path(), "families/qwen2")
}

#[test]
fn a_tensor_that_matches_no_module_is_refused_by_name() {
    for name in [
        "base_model.model.model.layers.2.self_attn.q_proj.lora_A.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_E",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_magnitude_vector",
        "base_model.model.score.weight",
    ] {
        let extra = edited("lora", |all| drop(all.insert(name.to_owned(), all[QUERY_A].clone())));
        assert_refused(extra, &[name, "no module"]);
    }
}

#[test]
fn an_adapter_that_is_not_whole_is_refused() {
    let without = |name, part: &str| edited(name, |all| all.retain(|key, _| !key.contains(part)));
    assert_refused(without("lora", QUERY_A), &["layers.0.self_attn.q_proj", "no tensor"]);
    assert_refused(without("lora", "layers.1."), &["layers.1.self_attn.q_proj", "no tensor"]);
    assert_refused(without("lora", ""), &["no tensor"]);
    assert_refused(without("dora", "magnitude"), &["no magnitudes"]);
    assert_refused(without("one-layer", "model.norm"), &["model.norm", "no tensor"]);
    assert_refused(without("tied-tokens", "token_adapter"), &["embed_tokens", "no tensor"]);

    let with = |tensor: Tensor| edited("lora", |all| drop(all.insert(QUERY_A.to_owned(), tensor)));
    assert_refused(with(Tensor::zeros(0, DType::F32, &Device::Cpu).unwrap()), &[QUERY_A, "DeepSpeed"]);
    assert_refused(with(Tensor::full(f32::NAN, (2, 32), &Device::Cpu).unwrap()), &[QUERY_A, "NaN"]);
}

#[test]
fn an_adapter_for_another_base_is_refused() {
    assert_refused(read(&fixture("adapters/lora"), "tiny-llama"), &["q_proj.lora_A", "[2, 32]", "[2, 64]"]);
    assert_refused(read(&fixture("adapters/fused"), "families/qwen2"), &["gate_up_proj", "no module"]);
    let folder = model("adapters/saved-tables", json!({"modules_to_save": ["embed_tokens"]}));
    let path = folder.path().join("adapter_model.safetensors");
    edit_tensors(&path, |all| all.retain(|name, _| !name.contains("lm_head")));
    assert_refused(read(folder.path(), "families/mistral"), &["67 tokens", "save_embedding_layers"]);
}

#[test]
fn settings_that_change_the_computation_are_refused() {
    let with = |changes| read(model("adapters/lora", changes).path(), "families/qwen2");
    assert_refused(with(json!({"peft_type": "IA3"})), &["IA3", "merge_and_unload"]);
    assert_refused(with(json!({"task_type": "SEQ_CLS"})), &["SEQ_CLS"]);
    assert_refused(with(json!({"init_lora_weights": "pissa_niter_4"})), &["pissa", "weight_conversion"]);
    assert_refused(with(json!({"alora_invocation_tokens": [1]})), &["alora_invocation_tokens"]);
    assert_refused(with(json!({"use_novel": true})), &["use_novel"]);
    assert_refused(with(json!({"r": 4})), &["[4, 32]"]);
    assert_refused(with(json!({"rank_pattern": {"(": 2}})), &["adapter_config.json"]);
    assert!(
        with(json!({"use_novel": false, "novel_group_size": 16, "target_modules": ".*(?<!x)_proj"})).is_ok()
    );
}

#[test]
fn an_untrained_adapter_is_announced() {
    assert!(edited("lora", |_| ()).unwrap().notes.is_empty());
    let untrained = edited("lora", |all| {
        for (_, tensor) in all.iter_mut().filter(|it| it.0.contains("lora_B")) {
            *tensor = tensor.zeros_like().unwrap();
        }
    });
    assert!(untrained.unwrap().notes[0].contains("answers like the base"));
}

#[test]
fn pickles_and_ambiguous_folders_are_refused() {
    let folder = model("adapters/lora", json!({}));
    let (path, source) = (folder.path(), Source::find(folder.path().to_str().unwrap()).unwrap());
    assert_eq!(source.adapter().unwrap().unwrap().base(), Some(("../../families/qwen2", None)));
    fs::rename(path.join("adapter_model.safetensors"), path.join("adapter_model.bin")).unwrap();
    assert_refused(read(path, "families/qwen2"), &["pickled", "save_pretrained"]);
    fs::write(path.join("model.safetensors"), "").unwrap();
    assert_refused(source.adapter(), &["both a whole model and an adapter"]);
}

#[test]
fn an_adapter_on_experts_that_is_not_whole_or_replaces_one_is_refused() {
    let edited = |edit: &dyn Fn(&mut HashMap<String, Tensor>)| {
        let folder = model("adapters/experts", json!({}));
        edit_tensors(&folder.path().join("adapter_model.safetensors"), edit);
        read(folder.path(), "families/qwen3-moe")
    };
    let without = |part: &str| edited(&|all| all.retain(|key, _| !key.contains(part)));
    assert_refused(
        without("layers.3.mlp.experts.base_layer"),
        &["layers.3.mlp.experts.gate_up_proj", "no tensor"],
    );
    assert_refused(without("layers.1.mlp.gate."), &["layers.1.mlp.gate", "no tensor"]);
    let name = "base_model.model.model.layers.1.mlp.experts.0.up_proj.weight";
    let whole = Tensor::zeros((8, 32), DType::F32, &Device::Cpu).unwrap();
    assert_refused(edited(&|all| drop(all.insert(name.to_owned(), whole.clone()))), &[name, "no module"]);
}
