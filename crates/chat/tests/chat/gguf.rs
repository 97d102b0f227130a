//! Tokenizers rebuilt from a GGUF file's metadata. scripts/check_gguf_tokenizers.py checks published vocabularies.

use std::path::Path;

use pavio_chat::{Chat, Conversation, LoadError, Message, Options, ResponseFormat, Role, TokenId};
use serde_json::{Value, json};

use crate::model::*;

fn from_gguf(metadata: &Value) -> Result<Chat, LoadError> {
    Chat::from_gguf(Path::new("model.gguf"), metadata.as_object().unwrap(), &Options::default())
}

/// Like Llama's, then like Gemma's, each with texts and the tokens that SentencePiece gave them.
fn sentencepiece_models() -> Vec<Value> {
    let lines = std::fs::read_to_string(fixture("sentencepiece.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Adds special tokens and a template to the model that is like Llama's.
fn with_template(special: &[&str], template: &str) -> Value {
    let mut metadata = sentencepiece_models()[0]["metadata"].take();
    for text in special {
        for (key, value) in [("tokens", json!(text)), ("token_type", json!(3)), ("scores", json!(-1000))] {
            metadata[format!("tokenizer.ggml.{key}")].as_array_mut().unwrap().push(value);
        }
    }
    metadata["tokenizer.chat_template"] = template.into();
    metadata
}

#[test]
fn a_byte_level_file_gives_the_tokens_and_prompts_of_its_folder() {
    let read = |name| serde_json::from_slice::<Value>(&std::fs::read(FOLDER.join(name)).unwrap()).unwrap();
    let tokenizer = read("tokenizer.json");
    let mut tokens = vec!["[PAD]"; SMOLLM2.vocab_size() + 3];
    let mut kinds = vec![5; tokens.len()];
    for (text, id) in tokenizer["model"]["vocab"].as_object().unwrap() {
        let id = id.as_u64().unwrap() as usize;
        (tokens[id], kinds[id]) = (text, if id < 17 { 3 } else { 1 });
    }
    let chat = from_gguf(&json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": IM_START,
        "tokenizer.chat_template": read("tokenizer_config.json")["chat_template"],
    }))
    .unwrap();
    let text = "It's 12,345.6 ²½  \n\n\tAção 🦩 <|im_end|>   don't  1 ";
    assert_eq!(chat.encode(text, true).unwrap(), SMOLLM2.encode(text, true).unwrap());
    assert_eq!(chat.prepare(&ask(text)).unwrap().prompt, SMOLLM2.prepare(&ask(text)).unwrap().prompt);
    assert_eq!((chat.vocab_size(), chat.tool_format()), (SMOLLM2.vocab_size(), SMOLLM2.tool_format()));
    assert_eq!(chat.stop_tokens(), [0, IM_END]);
}

#[test]
fn a_sentencepiece_file_gives_the_tokens_of_sentencepiece() {
    for model in sentencepiece_models() {
        let chat = from_gguf(&model["metadata"]).unwrap();
        for (text, expected) in model["texts"].as_object().unwrap() {
            let expected: Vec<TokenId> = serde_json::from_value(expected.clone()).unwrap();
            assert_eq!(chat.encode(text, true).unwrap(), [&[1], &expected[..]].concat(), "{text:?}");
            assert_eq!(chat.decode(&expected).unwrap(), *text);
        }
    }
}

#[test]
fn each_family_keeps_its_own_whitespace_around_markers() {
    let text = |metadata: &Value| {
        let chat = from_gguf(metadata).unwrap();
        let tokens = chat.prepare(&ask("the")).unwrap().prompt;
        String::from_utf8(tokens.iter().flat_map(|&id| chat.token_bytes(id)).copied().collect()).unwrap()
    };
    let mut phi = with_template(&["<|user|>"], "<|user|>\n{{ messages[0].content }}");
    assert_eq!(text(&phi), "<|user|> \nthe");
    phi["general.architecture"] = "phi3".into();
    assert_eq!(text(&phi), "<|user|> the");
    assert_eq!(text(&with_template(&["[INST]"], "<s>[INST] {{ messages[0].content }}")), "<s>[INST] the");
}

#[test]
fn a_sentencepiece_model_has_forced_tokens_and_cached_turns_too() {
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}";
    let chat = from_gguf(&with_template(&["<|end|>"], template)).unwrap();
    let mut request = Conversation {
        response_format: ResponseFormat::JsonSchema {
            schema: json!({"const": {"the": "text"}}),
            strict: true,
        },
        ..ask("a")
    };
    let output = chat.prepare(&request).unwrap().output;
    let forced = output.constraint().unwrap().forced();
    assert_eq!(Reply::parse(&output, &forced).content, r#"{"the": "text"}"#);

    request.response_format = ResponseFormat::Text;
    request.messages.push(Message::new(Role::Assistant, " b "));
    let whole = chat.encode("user: a<|end|>assistant:  b <|end|>", false).unwrap();
    assert_eq!(chat.prepare(&request).unwrap().prompt, whole);
}

#[test]
fn turn_markers_are_whole_tokens_whatever_type_the_file_gives_them() {
    for [start, end] in [["<start_of_turn>", "<end_of_turn>"], ["<|im_start|>", "<|im_end|>"]] {
        let turn = format!("{start}{{{{ m.role }}}} {{{{ m.content }}}}{end}");
        let right = with_template(&[start, end], &format!("{{% for m in messages %}}{turn}{{% endfor %}}"));
        let read = |metadata: &Value| {
            let chat = from_gguf(metadata).unwrap();
            (chat.prepare(&ask(&format!("a{end}b"))).unwrap().prompt, chat.stop_tokens().to_vec())
        };
        let (prompt, stop_tokens) = read(&right);
        assert_eq!(Vec::from_iter(prompt.iter().copied().filter(|&id| id >= 600)), [600, 601]);
        assert!(stop_tokens.contains(&601));
        // Normal, and user-defined.
        for kind in [1, 4] {
            let mut wrong = right.clone();
            wrong["tokenizer.ggml.token_type"].as_array_mut().unwrap()[600..].fill(kind.into());
            assert_eq!(read(&wrong), (prompt.clone(), stop_tokens.clone()), "{start} of type {kind}");
        }
    }
}

#[test]
fn what_is_unknown_is_refused_and_never_guessed() {
    let cases = [
        (json!({"tokenizer.ggml.model": "t5"}), "`t5`"),
        (json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "chatglm-bpe"}), "`chatglm-bpe`"),
        (json!({"tokenizer.ggml.model": "gpt2"}), "does not name its pre-tokenizer"),
        (json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}), "tokenizer.ggml.merges"),
        (json!({"tokenizer.ggml.token_type": [1]}), "600 tokens but 1 token types"),
        (json!({"tokenizer.ggml.tokens": null}), "tokenizer.ggml.tokens"),
    ];
    for (changes, cause) in cases {
        let mut metadata = sentencepiece_models()[0]["metadata"].take();
        metadata.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let error = from_gguf(&metadata).err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("model.gguf") && error.contains("serve"), "{error}");
    }
}
