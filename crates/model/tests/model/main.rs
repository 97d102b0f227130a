//! Reading, refusing and planning, on copies of small checkpoints that transformers saved.

mod checkpoint;
mod config;
mod plan;

use std::{fs, path::Path};

use pavio_kernels::{DType, Precision};
use serde_json::Value;
use tempfile::TempDir;

const BF16: Precision = Precision { dtype: DType::BF16, quantization: None, has_int8_cache: false };

/// A copy of a fixture, with `changes` merged into its `config.json`.
fn model(name: &str, changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/fixtures").join(name).read_dir().unwrap()
    {
        let entry = entry.unwrap();
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, config.to_string()).unwrap();
    folder
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, parts: &[&str]) {
    let message = result.err().expect("it must be refused").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
