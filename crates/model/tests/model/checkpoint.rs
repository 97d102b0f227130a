use std::{fs, path::Path, process::Command, thread, time::Duration};

use pavio_kernels::{Backend, DeviceChoice, Precision, Quantization};
use pavio_model::{
    AdapterConfig, AdapterWeights, Checkpoint, Decoder, MemoryPlan, MemoryRequest, ModelConfig, ModelError,
    Source,
};
use serde_json::json;

use crate::{BF16, assert_refused, edit_tensors, fixture, model};

fn load(folder: &Path) -> Result<Decoder, ModelError> {
    let (backend, config) = (Backend::open(DeviceChoice::Cpu, Some(1)).unwrap(), ModelConfig::read(folder)?);
    let request = MemoryRequest {
        is_gpu: false,
        free_bytes: 1 << 30,
        host_bytes: 0,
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
    assert_refused(load("tiny-llama", json!({"attention_bias": true})), &["q_proj.bias is missing"]);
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

/// Changes one weight that lies in no first row, in place, and keeps the file's size and date as `cp -p` would.
fn change_one_weight(path: &Path) {
    let (mut bytes, date) = (fs::read(path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let end = header.info("model.layers.0.mlp.up_proj.weight").unwrap().data_offsets.1;
    // Its sign.
    bytes[8 + header_len + end - 1] ^= 0x80;
    fs::write(path, bytes).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_modified(date).unwrap();
}

/// A file that has only just been written is never remembered.
fn let_files_settle() {
    thread::sleep(Duration::from_millis(150));
}

#[test]
fn a_remembered_digest_serves_only_the_same_bytes() {
    let folder = model("tiny-qwen3", json!({}));
    let (path, memo) = (folder.path().join("model.safetensors"), folder.path().join("memo"));
    let fingerprint = |memo: &Path| Checkpoint::open(folder.path()).unwrap().fingerprint(memo).unwrap();
    let_files_settle();
    let before = fingerprint(&memo);

    // A false digest shows whether the memo is believed. The samples stay, so that the stamp alone must tell.
    let mut known: serde_json::Value = serde_json::from_slice(&fs::read(&memo).unwrap()).unwrap();
    known[path.canonicalize().unwrap().to_str().unwrap()]["sha256"] = "false".into();
    let plant = || fs::write(&memo, known.to_string()).unwrap();
    plant();
    assert_ne!(fingerprint(&memo), before);
    change_one_weight(&path);
    let after = fingerprint(&memo);
    assert!(after != before && after == fingerprint(Path::new("")));
    change_one_weight(&path);
    plant();
    assert_eq!(fingerprint(&memo), before);
}

#[test]
fn weights_that_change_once_they_are_open_get_no_fingerprint() {
    let folder = model("tiny-qwen3", json!({}));
    let_files_settle();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert!(checkpoint.check_unchanged().is_ok());
    change_one_weight(&folder.path().join("model.safetensors"));
    assert_refused(checkpoint.fingerprint(Path::new("")), &["model.safetensors changed while"]);
    assert_refused(checkpoint.check_unchanged(), &["model.safetensors changed while"]);
}

#[test]
fn weights_saved_under_torch_compile_load() {
    for (plain, wrapped) in [("model.", "_orig_mod.model."), (".mlp.", "._orig_mod.mlp.")] {
        let folder = model("tiny-qwen3", json!({}));
        let path = folder.path().join("model.safetensors");
        edit_tensors(&path, |all| {
            *all = all.drain().map(|it| (it.0.replace(plain, wrapped), it.1)).collect()
        });
        assert!(load(folder.path()).is_ok());
        let name = "model.layers.0.mlp.up_proj.weight";
        edit_tensors(&path, |all| {
            drop(all.insert(name.to_owned(), all[&name.replace(plain, wrapped)].clone()))
        });
        assert_refused(load(folder.path()), &[name, "saved twice"]);
    }
}

#[test]
fn an_adapter_saved_under_torch_compile_loads_with_its_patterns() {
    let base = Source::find(fixture("families/qwen2").to_str().unwrap()).unwrap();
    let read = |wrapped: &str, changes| {
        let folder = model("adapters/lora", changes);
        edit_tensors(&folder.path().join("adapter_model.safetensors"), |all| {
            *all = all.drain().map(|it| (it.0.replace("base_model.model.", wrapped), it.1)).collect();
        });
        let settings = AdapterConfig::read(folder.path())?;
        AdapterWeights::read(&settings, &base.config()?, &base.checkpoint()?).map(|it| it.describe())
    };
    let plain = read("base_model.model.", json!({})).unwrap();
    assert_eq!(read("_orig_mod.base_model.model.", json!({})).unwrap(), plain);
    for pattern in [r"_orig_mod\.model\.layers\..*", "^_orig_mod.model.layers.*"] {
        let ranks = json!({"r": 64, "rank_pattern": {pattern: 2}});
        assert_eq!(read("base_model.model._orig_mod.", ranks).unwrap(), plain);
    }
}

#[test]
fn a_tied_model_may_have_saved_only_its_head() {
    let folder = model("tiny-qwen3", json!({}));
    edit_tensors(&folder.path().join("model.safetensors"), |tensors| {
        let table = tensors.remove("model.embed_tokens.weight").unwrap();
        tensors.insert("lm_head.weight".to_owned(), table);
    });
    assert!(load(folder.path()).is_ok());
}

#[test]
fn nans_and_infinities_are_found() {
    let folder = model("tiny-qwen3", json!({}));
    let non_finite = || Checkpoint::open(folder.path()).unwrap().non_finite().unwrap();
    assert!(non_finite().is_empty());
    let spoilt = ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"];
    edit_tensors(&folder.path().join("model.safetensors"), |tensors| {
        for (name, by) in spoilt.into_iter().zip([f64::NAN, f64::INFINITY]) {
            tensors.insert(name.to_owned(), (&tensors[name] + by).unwrap());
        }
    });
    assert_eq!(non_finite(), spoilt);
}

#[test]
fn quantized_weights_are_written_once_and_again_when_the_weights_change() {
    let (folder, cache) = (model("tiny-qwen3", json!({})), tempfile::tempdir().unwrap());
    let (config, path) = (ModelConfig::read(folder.path()).unwrap(), folder.path().join("model.safetensors"));
    let precision = Precision { quantization: Some(Quantization::Q4K), ..BF16 };
    let memo = folder.path().join("memo");
    let quantize =
        |cache: &Path| Checkpoint::open(folder.path()).unwrap().quantized(&config, precision, cache, &memo);
    let cached = || {
        assert!(quantize(cache.path()).unwrap().mismatches(&config).is_empty());
        let [file] = &cache.path().read_dir().unwrap().flatten().collect::<Vec<_>>()[..] else { panic!() };
        (file.path(), file.metadata().unwrap().modified().unwrap(), fs::read(file.path()).unwrap())
    };
    let_files_settle();
    let first = cached();
    let header_len = 8 + u64::from_le_bytes(first.2[..8].try_into().unwrap());
    // Loaded, each of the 128 blocks of Q4_K has its factors in 16 bytes and not in 12.
    assert_eq!(first.2.len() as u64 - header_len + 128 * 4, config.weight_bytes(precision));
    assert!(cached() == first);

    fs::write(&first.0, &first.2[..first.2.len() / 2]).unwrap();
    assert!(cached().2 == first.2, "a file that was cut short is written again");

    change_one_weight(&path);
    assert!(cached().2[header_len as usize..] != first.2[header_len as usize..]);
    assert_refused(quantize(&path), &["cannot keep the quantized weights"]);
}

#[test]
fn experts_are_checked_one_by_one_however_they_are_saved() {
    const FUSED: &str = "model.layers.1.block_sparse_moe.input_linear.weight";
    let mismatches = |edit: &dyn Fn(candle_core::Tensor) -> (&'static str, candle_core::Tensor)| {
        let folder = model("families/granitemoe", json!({}));
        edit_tensors(&folder.path().join("model.safetensors"), |all| {
            let (name, tensor) = edit(all.remove(FUSED).unwrap());
            all.insert(name.to_owned(), tensor);
        });
        Checkpoint::open(folder.path()).unwrap().mismatches(&ModelConfig::read(folder.path()).unwrap())
    };
    assert!(mismatches(&|same| ("model.layers.1.block_sparse_moe.experts.gate_up_proj", same)).is_empty());
    assert_eq!(
        mismatches(&|all| (FUSED, all.narrow(0, 0, 4).unwrap().force_contiguous().unwrap())),
        ["gate", "up"].map(|it| format!("model.layers.1.mlp.experts.4.{it}_proj.weight is missing"))
    );
}
