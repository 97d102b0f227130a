use std::{fs, path::Path, process::Command};

use pavio_kernels::{Backend, DeviceChoice};
use pavio_model::{Checkpoint, Decoder, MemoryPlan, MemoryRequest, ModelConfig, ModelError};
use serde_json::json;

use crate::{BF16, assert_refused, model};

fn load(folder: &Path) -> Result<Decoder, ModelError> {
    let (backend, config) = (Backend::open(DeviceChoice::Cpu, Some(1)).unwrap(), ModelConfig::read(folder)?);
    let request = MemoryRequest {
        is_gpu: false,
        free_bytes: 1 << 30,
        precision: BF16,
        kv_bytes: None,
        max_context: None,
    };
    Decoder::load(
        &backend,
        BF16,
        &config,
        &Checkpoint::open(folder)?,
        &MemoryPlan::new(&config, request).unwrap(),
    )
}

#[test]
fn a_file_cut_anywhere_is_detected() {
    let folder = model("tiny-qwen3", json!({}));
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    for len in [0, 5, 8, 100, whole.len() / 2, whole.len() - 1] {
        fs::write(&path, &whole[..len]).unwrap();
        assert_refused(
            load(folder.path()),
            &["model.safetensors is damaged or incomplete", &format!("{len} bytes")],
        );
    }
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(load(folder.path()), &["git lfs pull"]);
    fs::rename(&path, folder.path().join("pytorch_model.bin")).unwrap();
    assert_refused(load(folder.path()), &["pickled", "save_pretrained"]);
}

#[test]
fn a_missing_or_foreign_shard_is_named() {
    let folder = model("tiny-llama", json!({}));
    let shard =
        folder.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let shard = shard.filter(|name| name.starts_with("model-00002")).last().unwrap();
    fs::remove_file(folder.path().join(&shard)).unwrap();
    assert_refused(load(folder.path()), &[&shard]);
    let index = json!({"weight_map": {"lm_head.weight": "../other.safetensors"}});
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(load(folder.path()), &["outside the folder"]);
}

#[test]
fn weights_and_config_must_agree() {
    let load = |name, changes| load(model(name, changes).path());
    assert_refused(load("tiny-llama", json!({"num_hidden_layers": 3})), &["model.layers.2.", "missing"]);
    assert_refused(load("tiny-llama", json!({"num_hidden_layers": 1})), &["model.layers.1.", "no place"]);
    assert_refused(load("tiny-llama", json!({"vocab_size": 201})), &["embed_tokens", "[200, 64]"]);
    assert_refused(load("tiny-qwen3", json!({"model_type": "llama"})), &["k_norm"]);
    assert_refused(load("tiny-qwen3", json!({"tie_word_embeddings": false})), &["lm_head.weight is missing"]);
    assert!(
        load("tiny-llama", json!({"tie_word_embeddings": true})).is_ok(),
        "a tied model may keep its head"
    );
}

#[test]
fn the_fingerprint_is_what_sha256sum_gives() {
    let folder = model("tiny-llama", json!({}));
    let ours = || Checkpoint::open(folder.path()).unwrap().fingerprint(&folder.path().join("memo")).unwrap();
    let theirs = || {
        let script = "sha256sum config.json *.safetensors | cut -c-64 | sha256sum";
        let output = Command::new("sh").args(["-c", script]).current_dir(folder.path()).output().unwrap();
        String::from_utf8(output.stdout[..64].to_vec()).unwrap()
    };
    let before = theirs();
    assert_eq!([ours(), ours()], [before.as_str(); 2]);
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    assert!(ours() == theirs() && ours() != before);
}
