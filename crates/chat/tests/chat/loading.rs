//! Model folders as publishers and fine-tuning runs leave them.

use pavio_chat::{Conversation, LoadError};
use serde_json::json;

use crate::model::*;

#[test]
fn the_template_is_found_wherever_it_is_saved() {
    let hermes = std::fs::read_to_string(fixture("templates/hermes.jinja")).unwrap();
    let list = json!([{"name": "tool_use", "template": hermes}, {"name": "default", "template": "listed"}]);
    let config = json!({"chat_template": list, "eos_token": "<|im_end|>"}).to_string();
    let named = ("tokenizer_config.json", config.as_str());
    let windows = ("chat_template.jinja", "\u{feff}{% if true %}\r\nfile\r\n{% endif %}\r\n");
    assert_eq!(prompt(&load(&[named, windows], |_| ()).unwrap(), &ask("Hi")), "file\n");
    let json = ("chat_template.json", r#"{"chat_template": "json"}"#);
    assert_eq!(prompt(&load(&[json], |_| ()).unwrap(), &ask("Hi")), "json");

    let chat = load(&[named], |_| ()).unwrap();
    assert_eq!(prompt(&chat, &ask("Hi")), "listed");
    let with_tools = Conversation { tools: vec![tool("f", json!({}))], ..ask("Hi") };
    assert_eq!(prompt(&chat, &with_tools), prompt(model("hermes"), &with_tools));
}

#[test]
fn stop_tokens_are_the_union_of_four_sources() {
    let files = [
        ("config.json", r#"{"eos_token_id": 3}"#),
        ("generation_config.json", r#"{"eos_token_id": [3, 4]}"#),
        ("special_tokens_map.json", r#"{"eos_token": {"content": "<|endoftext|>"}}"#),
        ("chat_template.jinja", "{% for m in messages %}{{ m.content }}\n<file_sep>{% endfor %}"),
    ];
    assert_eq!(load(&files, |_| ()).unwrap().stop_tokens(), [3, 4, 0, 5]);
}

#[test]
fn there_is_one_bos_and_no_truncation() {
    let files = [
        ("tokenizer_config.json", r#"{"bos_token": "<|im_start|>"}"#),
        ("chat_template.jinja", "{{ bos_token }}{{ messages[0].content }}"),
    ];
    let chat = load(&files, |tokenizer| {
        let single =
            json!([{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let bos = json!({"id": "bos", "ids": [IM_START], "tokens": ["<|im_start|>"]});
        tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": {"bos": bos}});
        tokenizer["truncation"] =
            json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    });
    let chat = chat.unwrap();
    let expected = [&[IM_START], &SMOLLM2.encode("one two three", false).unwrap()[..]].concat();
    assert_eq!(chat.prepare(&ask("one two three")).unwrap().prompt, expected);
    assert_eq!(chat.encode("one two three", true).unwrap(), expected);
    assert_eq!(chat.encode("<|im_start|>one two three", true).unwrap(), expected);
}

#[test]
fn a_sentencepiece_reply_loses_its_leading_space() {
    let files =
        [("config.json", r#"{"eos_token_id": 2}"#), ("chat_template.jinja", "{{ messages[0].content }}")];
    let chat = load(&files, |tokenizer| {
        let vocab =
            json!({"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5, "<0xC3>": 6, "<0xA9>": 7});
        let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
        *tokenizer = json!({
            "added_tokens": [],
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
            "decoder": {"type": "Sequence", "decoders": [replace, {"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a"], "byte_fallback": true},
        });
    });
    let prepared = chat.unwrap().prepare(&ask("a é")).unwrap();
    assert_eq!(prepared.prompt, [5, 3, 6, 7]);
    assert_eq!(Reply::parse(&prepared.output, &[5, 3, 6, 7, 2]).content, "a é");
}

#[test]
fn added_runs_of_spaces_are_written_as_spaces() {
    let chat = load(&[], |tokenizer| {
        let mut spaces = tokenizer["added_tokens"][0].clone();
        (spaces["id"], spaces["content"], spaces["special"]) = (1.into(), "▁▁".into(), false.into());
        let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
        *tokenizer = json!({
            "added_tokens": [spaces],
            "decoder": {"type": "Sequence", "decoders": [replace, {"type": "ByteFallback"}]},
            "model": {"type": "BPE", "vocab": {"a": 0, "▁▁": 1}, "merges": []},
        });
    });
    assert_eq!(chat.unwrap().token_bytes(1), b"  ");
}

#[test]
fn a_base_model_completes_but_does_not_chat() {
    let chat = load(&[], |_| ()).unwrap();
    assert_eq!(chat.decode(&chat.encode("Olá", true).unwrap()).unwrap(), "Olá");
    assert!(chat.prepare(&ask("Hi")).err().unwrap().message.contains("--chat-template"));
}

#[test]
fn a_broken_template_is_an_error() {
    assert!(matches!(load(&[("chat_template.jinja", "{% if %}")], |_| ()), Err(LoadError::Template(_))));
    let endless = "{% if spin %}{% for a in range(9999) %}{{ 'a' * 999999 and '' }}{% endfor %}{% endif %}";
    let mut request = ask("Hi");
    request.template_kwargs.insert("spin".into(), true.into());
    let error = load(&[("chat_template.jinja", endless)], |_| ()).unwrap().prepare(&request).err().unwrap();
    assert!(error.message.contains("fuel"), "{error}");
}
