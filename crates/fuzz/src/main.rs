//! Internal to Pavio: fuzz targets for the parsers that it wrote itself. `scripts/fuzz` runs them.
//!
//! They share one binary, which links once. No input may panic, and some targets check more.

#![no_main]

mod agent;
mod chat;

use std::sync::LazyLock;

use pavio_api::Price;
use pavio_chat::Chat;
use pavio_ledger::{Checkpoint, Day, Redactor};
use pavio_model::Source;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("PAVIO_FUZZ_TARGET").as_deref() {
    Ok("reply") => |bytes| chat::reply(&String::from_utf8_lossy(bytes)),
    Ok("request") => |bytes| chat::request("/v1/chat/completions", bytes),
    Ok("responses") => |bytes| chat::request("/v1/responses", bytes),
    Ok("messages") => |bytes| chat::request("/v1/messages", bytes),
    Ok("batch") => batch,
    Ok("agent") => |bytes| agent::run(&String::from_utf8_lossy(bytes)),
    Ok("calculate") => |bytes| agent::calculate(&String::from_utf8_lossy(bytes)),
    Ok("ledger") => |bytes| ledger(&String::from_utf8_lossy(bytes)),
    Ok("gguf") => gguf,
    _ => panic!("PAVIO_FUZZ_TARGET names no target; use scripts/fuzz"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

/// A file's parts are the file, however its bytes arrive.
fn batch(file: &[u8]) {
    let whole = pavio_server::read_batch_file(file, file.len().max(1));
    assert_eq!(whole, pavio_server::read_batch_file(file, 1 + file.len() % 7));
    assert!(whole.is_none_or(|parts| parts.iter().flat_map(|(bytes, _)| bytes).eq(file)));
}

/// Redaction, and what operators type.
fn ledger(text: &str) {
    const CPF: &str = "529.982.247-25";
    let redacted = Redactor::default().text(&format!("{text} e o CPF {CPF} e"));
    assert!(!redacted.ends_with(&format!("{CPF} e")), "the text before a CPF hid it");
    if let Ok(value) = serde_json::from_str(text) {
        Redactor::default().json(&value);
    }
    let _ = (Checkpoint::parse_all(text), text.parse::<Day>());
    if let Ok(price) = text.parse::<Price>() {
        price.cost(1 << 31, 1 << 31);
    }
}

/// A file's header, configuration and tokenizer.
fn gguf(bytes: &[u8]) {
    let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let Ok(source) = Source::find(file.path().to_str().unwrap()) else { return };
    let _ = (source.config(), source.checkpoint());
    if let Some((path, metadata)) = source.gguf() {
        let _ = Chat::from_gguf(path, metadata, &Default::default());
    }
}
