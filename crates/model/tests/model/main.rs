//! Reading, refusing and planning, on copies of small checkpoints that transformers saved.

mod adapter;
mod checkpoint;
mod config;
mod gguf;
mod plan;
mod shapes;

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use candle_core::{Device, Tensor, safetensors};
use pavio_kernels::{DType, Precision};
use serde_json::Value;
use tempfile::TempDir;

const BF16: Precision = Precision { dtype: DType::BF16, quantization: None, has_int8_cache: false };

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/fixtures").join(name)
}

/// A copy of a model or an adapter, with `changes` merged into its configuration.
fn model(name: &str, changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fixture(name).read_dir().unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let path =
        folder.path().join(if name.starts_with("adapters/") { "adapter_config.json" } else { "config.json" });
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, config.to_string()).unwrap();
    folder
}

fn edit_tensors(path: &Path, edit: impl FnOnce(&mut HashMap<String, Tensor>)) {
    let mut tensors = safetensors::load(path, &Device::Cpu).unwrap();
    edit(&mut tensors);
    safetensors::save(&tensors, path).unwrap();
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, parts: &[&str]) {
    let message = result.err().expect("it must be refused").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
