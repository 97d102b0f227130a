use std::fs;

use pavio_model::{ModelConfig, ModelError, Source};

use crate::{assert_refused, fixture};

fn read(bytes: &[u8]) -> Result<ModelConfig, ModelError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let source = Source::find(file.path().to_str().unwrap())?;
    source.checkpoint()?.non_finite()?;
    source.config()
}

/// The file, with the bytes that come `gap` after the first `marker` overwritten.
fn patched(marker: &str, gap: usize, with: &[u8]) -> Vec<u8> {
    let mut bytes = fs::read(fixture("gguf/qwen3.gguf")).unwrap();
    let at = bytes.windows(marker.len()).position(|it| it == marker.as_bytes()).unwrap() + marker.len() + gap;
    bytes[at..][..with.len()].copy_from_slice(with);
    bytes
}

#[test]
fn what_cannot_be_read_is_refused_with_the_remedy() {
    let whole = patched("GGUF", 0, &[]);
    assert_eq!(read(&whole).unwrap().family, "qwen3");
    for len in [20, 1000, whole.len() - 40] {
        assert_refused(read(&whole[..len]), &["damaged or incomplete", &format!("{len} bytes")]);
    }
    assert_refused(read(b"PK\x03\x04 a pickle"), &["is no GGUF file"]);
    assert_refused(read(b"version https://git-lfs.github.com/spec/v1\n"), &["git lfs pull"]);
    assert_refused(read(&patched("GGUF", 0, &[1])), &["version 2 or 3"]);
    assert_refused(read(&patched("general.architecture", 12, b"mamba")), &["mamba", "llama"]);
    assert_refused(
        read(&patched("token_embd.weight", 20, &[34])),
        &["token_embd.weight", "type 34", "Q4_K_M"],
    );
}

#[test]
fn no_damaged_byte_of_a_header_panics() {
    let whole = fs::read(fixture("gguf/llama3.gguf")).unwrap();
    let mut num_refused = 0;
    for at in (0..2200).step_by(3) {
        let mut bytes = whole.clone();
        bytes[at] = if at % 2 == 0 { 0xff } else { 0 };
        num_refused += usize::from(read(&bytes).is_err());
    }
    assert!(num_refused > 100, "{num_refused}");
}

#[test]
fn a_model_in_parts_opens_from_any_of_them_and_only_whole() {
    let (folder, name) = (tempfile::tempdir().unwrap(), |part| format!("qwen3moe-0000{part}-of-00003.gguf"));
    let path = |part| folder.path().join(name(part));
    let copy = |from, to| fs::copy(fixture("gguf/parts").join(name(from)), path(to)).unwrap();
    let open = |path: std::path::PathBuf| Source::find(path.to_str().unwrap());
    let fingerprint = |part| open(path(part))?.checkpoint()?.fingerprint(&folder.path().join("memo"));

    copy(1, 1);
    copy(2, 2);
    assert_refused(open(path(1)), &[&name(3), "is missing", "all 3 parts"]);
    copy(2, 3);
    assert_refused(open(path(1)), &[&name(3), "not the part that its name says"]);
    copy(3, 3);
    assert_eq!(open(path(2)).unwrap().config().unwrap().family, "qwen3_moe");
    let before = fingerprint(1).unwrap();
    assert_eq!(fingerprint(3).unwrap(), before);

    let mut last = fs::read(path(3)).unwrap();
    let at = last.len() - 100;
    last[at] ^= 1;
    fs::write(path(3), last).unwrap();
    assert_ne!(fingerprint(1).unwrap(), before);
    fs::rename(path(1), folder.path().join("renamed.gguf")).unwrap();
    assert_refused(open(folder.path().join("renamed.gguf")), &["one of 3 parts", "NAME-00001-of-00003.gguf"]);
}
