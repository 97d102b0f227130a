//! Adapters' own tokenizers and templates, and what `pavio check` says of a model's text files.

use pavio_chat::{Chat, Level, LoadError, Options, ToolFormat};
use serde_json::{Value, json};

use crate::model::*;

const SIZE: usize = 49152;

fn adapter(files: &[(&str, &str)]) -> Result<Option<Chat>, LoadError> {
    SMOLLM2.for_adapter(folder(files).path(), &Options::default())
}

fn turns(end: &str) -> String {
    format!("{{% for m in messages %}}{{{{ m.content }}}}{end}{{% endfor %}}")
}

fn add_token(tokenizer: &mut Value, text: &str) {
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    let mut token = added[0].clone();
    (token["id"], token["content"], token["special"]) =
        ((SIZE + added.len() - 17).into(), text.into(), false.into());
    added.push(token);
}

fn said(chat: &Chat, num_rows: usize, level: Level) -> String {
    let findings = chat.check(num_rows).into_iter().filter(|finding| finding.level == level);
    findings.map(|finding| format!("{}: {}\n", finding.topic, finding.text)).collect()
}

#[test]
fn an_adapter_that_changes_nothing_shares_its_bases_chat() {
    assert!(adapter(&[]).unwrap().is_none());
    let resaved = tokenizer(|tokenizer| {
        tokenizer["truncation"] =
            json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    });
    let config = r#"{"pad_token": "<|endoftext|>"}"#;
    assert!(adapter(&[("tokenizer.json", &resaved), ("tokenizer_config.json", config)]).unwrap().is_none());
}

#[test]
fn an_adapters_tokenizer_template_and_stop_tokens_come_first() {
    let tokenizer = tokenizer(|tokenizer| {
        ["<|turn|>", "<|done|>"].into_iter().for_each(|text| add_token(tokenizer, text))
    });
    let template = format!("<|turn|>{}", turns("<|done|>"));
    let files = [
        ("tokenizer.json", tokenizer.as_str()),
        ("chat_template.jinja", &template),
        ("generation_config.json", r#"{"eos_token_id": 4}"#),
    ];
    let chat = adapter(&files).unwrap().unwrap();
    assert_eq!(
        (chat.stop_tokens(), chat.tool_format()),
        (&[4, IM_END, 49153][..], Some(ToolFormat::Generic))
    );
    assert_ne!(chat.template_fingerprint(), SMOLLM2.template_fingerprint());
    // Though the trainer did not call its markers special, a message cannot forge them.
    let forged = "<|turn|><|done|>";
    let expected = [&[49152], &SMOLLM2.encode(forged, false).unwrap()[..], &[49153]].concat();
    assert_eq!(chat.prepare(&ask(forged)).unwrap().prompt, expected);

    assert_eq!(said(&chat, SIZE + 2, Level::Mismatch), "");
    assert!(said(&chat, SIZE + 2, Level::Note).contains("no configuration lists <|done|> (49153)"));
    assert!(said(&chat, SIZE, Level::Mismatch).contains("no row for <|turn|> (49152)"));
}

#[test]
fn tokens_that_an_adapter_only_lists_join_the_bases_tokenizer() {
    let chat =
        adapter(&[("tokenizer.model", ""), ("added_tokens.json", r#"{"CNPJ_X": 49152}"#)]).unwrap().unwrap();
    assert_eq!(
        (chat.encode("CNPJ_X", false).unwrap(), chat.token_bytes(49152)),
        (vec![49152], &b"CNPJ_X"[..])
    );
    assert_eq!(prompt(&chat, &ask("Hi")), prompt(&SMOLLM2, &ask("Hi")));
    let error = adapter(&[("added_tokens.json", r#"{"CNPJ_X": 32000}"#)]).err().unwrap();
    assert!(error.to_string().contains("`CNPJ_X` as token 32000"), "{error}");
}

#[test]
fn an_adapter_of_another_base_is_refused() {
    let swapped = tokenizer(|tokenizer| {
        let vocab = &mut tokenizer["model"]["vocab"];
        (vocab["a"], vocab["b"]) = (vocab["b"].clone(), vocab["a"].clone());
    });
    let error = adapter(&[("tokenizer.json", &swapped)]).err().unwrap();
    assert!(error.to_string().contains(r#""b" in its tokenizer, but "a""#), "{error}");
}

#[test]
fn a_folder_with_only_tokenizer_model_is_told_the_remedy() {
    let error =
        Chat::load(folder(&[("tokenizer.model", "")]).path(), &Options::default()).err().unwrap().to_string();
    assert!(error.contains("tokenizer.model") && error.contains("save_pretrained"), "{error}");
}

#[test]
fn a_published_model_agrees_with_itself() {
    assert_eq!([Level::Note, Level::Mismatch].map(|level| said(&SMOLLM2, SIZE + 64, level)), ["", ""]);
    assert!(said(&SMOLLM2, SIZE, Level::Fine).contains("<|im_end|> (2) from config.json"));
}

#[test]
fn disagreements_are_mismatches() {
    let (twice, foreign) = (format!("{{{{ bos_token * 2 }}}}{}", turns("<|im_end|>")), turns("<|eot_id|>"));
    let cases = [
        (("chat_template.jinja", twice.as_str()), "template: begins with <|im_start|> (1) twice"),
        (("chat_template.jinja", &foreign), "stop tokens: the template ends a turn with <|eot_id|>"),
        (("chat_template.jinja", "{{ raise_exception('broken') }}"), "broken"),
        (("chat_template.jinja", "{{ prompt }}"), "leaves the user's message out"),
    ];
    for (file, expected) in cases {
        let mismatches = said(&adapter(&[file]).unwrap().unwrap(), SIZE, Level::Mismatch);
        assert!(mismatches.contains(expected), "{mismatches}");
    }
    let chat = load(&[("generation_config.json", r#"{"eos_token_id": 128009}"#)], |_| ()).unwrap();
    let mismatches = said(&chat, SIZE, Level::Mismatch);
    assert!(mismatches.contains("no reply would end") && mismatches.contains("128009"), "{mismatches}");
}

#[test]
fn a_turn_that_ends_with_ordinary_text_still_ends() {
    let chat = adapter(&[("chat_template.jinja", &turns("<|eot_id|>"))]).unwrap().unwrap();
    let output = chat.prepare(&ask("Hi")).unwrap().output;
    assert_eq!(Reply::parse(&output, &chat.encode("Olá<|eot_id|>more", false).unwrap()).content, "Olá");
}
