//! A real tokenizer under any template, and a stand-in for the engine that writes what a test asks.

use std::path::PathBuf;
use std::sync::LazyLock;

use pavio_chat::{
    Chat, Conversation, Delta, LoadError, Message, Options, Output, ResponseFormat, Role, TokenId, Tool,
    ToolFormat,
};
use pavio_model::Source;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::Value;

pub const IM_START: TokenId = 1;
pub const IM_END: TokenId = 2;

pub static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| Source::find("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap().folder().to_owned());

pub static SMOLLM2: LazyLock<Chat> = LazyLock::new(|| Chat::load(&FOLDER, &Options::default()).unwrap());

/// Each fixture template, with the format that it is written in.
pub static MODELS: LazyLock<[(&str, ToolFormat, Chat); 10]> = LazyLock::new(|| {
    let templates = [
        ("hermes", ToolFormat::Hermes),
        ("tagged", ToolFormat::QwenXml),
        ("single_call", ToolFormat::Llama3),
        ("short_ids", ToolFormat::Mistral),
        ("named_calls", ToolFormat::MistralArgs),
        ("asks_for_list", ToolFormat::Granite),
        ("channels", ToolFormat::Harmony),
        ("marked", ToolFormat::Gemma4),
        ("alternating", ToolFormat::Generic),
        ("python", ToolFormat::Generic),
    ];
    templates.map(|(name, format)| {
        let template = fixture(&format!("templates/{name}.jinja"));
        let options = Options { template: Some(template), tool_format: None };
        let markers = match format {
            ToolFormat::Harmony => "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
            ToolFormat::Gemma4 => {
                "<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|\"|>"
            }
            _ => return (name, format, Chat::load(&FOLDER, &options).unwrap()),
        };
        // Gemma 4's GGUF files do not call its markers special.
        let tokenizer = tokenizer(|it| add_tokens(it, markers, format == ToolFormat::Harmony));
        let folder = folder(&[("tokenizer.json", &tokenizer), ("config.json", r#"{"eos_token_id": 2}"#)]);
        (name, format, Chat::load(folder.path(), &options).unwrap())
    })
});

fn add_tokens(tokenizer: &mut Value, markers: &str, is_special: bool) {
    for (id, text) in (49152..).zip(markers.split(' ')) {
        let mut marker = tokenizer["added_tokens"][0].clone();
        (marker["id"], marker["content"], marker["special"]) = (id.into(), text.into(), is_special.into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(marker);
    }
}

pub fn model(template: &str) -> &'static Chat {
    &MODELS.iter().find(|(name, ..)| *name == template).unwrap().2
}

pub fn model_for(format: ToolFormat) -> &'static Chat {
    MODELS.iter().find(|(_, its_format, _)| *its_format == format).map_or(&SMOLLM2, |(.., chat)| chat)
}

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The real `tokenizer.json`, after `edit` has changed it.
pub fn tokenizer(edit: impl FnOnce(&mut Value)) -> String {
    let mut tokenizer =
        serde_json::from_slice(&std::fs::read(FOLDER.join("tokenizer.json")).unwrap()).unwrap();
    edit(&mut tokenizer);
    tokenizer.to_string()
}

pub fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

/// Loads a folder of `files` and the real tokenizer, after `edit` has changed it.
pub fn load(files: &[(&str, &str)], edit: impl FnOnce(&mut Value)) -> Result<Chat, LoadError> {
    let tokenizer = tokenizer(edit);
    let folder = folder(&[&[("tokenizer.json", tokenizer.as_str())], files].concat());
    Chat::load(folder.path(), &Options::default())
}

pub fn ask(question: &str) -> Conversation {
    Conversation { messages: vec![Message::new(Role::User, question)], ..Conversation::default() }
}

pub fn formatted(schema: &Value, strict: bool) -> Conversation {
    Conversation {
        response_format: ResponseFormat::JsonSchema { schema: schema.clone(), strict },
        ..ask("Hi")
    }
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters: Some(parameters), ..Tool::default() }
}

pub fn prompt(chat: &Chat, request: &Conversation) -> String {
    chat.decode(&chat.prepare(request).unwrap().prompt).unwrap()
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
}

impl Reply {
    pub fn parse(output: &Output, tokens: &[TokenId]) -> Self {
        let mut parser = output.parser();
        let mut deltas: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
        deltas.extend(parser.finish());
        let mut reply = Self::default();
        for delta in deltas {
            match delta {
                Delta::Reasoning(text) => reply.reasoning += &text,
                Delta::Content(text) => reply.content += &text,
                Delta::CallStart { index, name } => {
                    assert_eq!(index, reply.calls.len());
                    reply.calls.push((name, String::new()));
                }
                Delta::CallArguments { index, text } => {
                    assert_eq!(index + 1, reply.calls.len());
                    reply.calls[index].1 += &text;
                }
            }
        }
        assert_eq!(parser.num_calls(), reply.calls.len());
        reply
    }

    pub fn json_calls(&self) -> Vec<(&str, Value)> {
        let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
        self.calls.iter().map(|(name, arguments)| (name.as_str(), parse(arguments))).collect()
    }
}

pub fn is_allowed(mask: &Option<Vec<u32>>, token: TokenId) -> bool {
    mask.as_ref().is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
}

fn may_end(chat: &Chat, mask: &Option<Vec<u32>>) -> bool {
    chat.stop_tokens().iter().any(|&token| is_allowed(mask, token))
}

/// The ordinary tokens that `text` begins with, longest first.
pub fn prefixes(chat: &Chat, text: &[u8]) -> Vec<TokenId> {
    static BY_FIRST_BYTE: LazyLock<Vec<Vec<TokenId>>> = LazyLock::new(|| {
        let mut tokens = vec![Vec::new(); 256];
        (17..SMOLLM2.vocab_size() as TokenId)
            .for_each(|id| tokens[usize::from(SMOLLM2.token_bytes(id)[0])].push(id));
        tokens
    });
    let added = SMOLLM2.vocab_size() as TokenId..chat.vocab_size() as TokenId;
    let candidates = BY_FIRST_BYTE[usize::from(text[0])].iter().copied().chain(added);
    let mut tokens: Vec<_> = candidates.filter(|&id| text.starts_with(chat.token_bytes(id))).collect();
    tokens.sort_by_key(|&id| std::cmp::Reverse(chat.token_bytes(id).len()));
    tokens
}

/// Writes `text` and ends the turn, as far as the constraint allows. The error is the text that it refused.
pub fn write(chat: &Chat, request: &Conversation, text: &str) -> Result<Reply, String> {
    let output = chat.prepare(request).unwrap().output;
    let mut constraint = output.constraint().expect("a constraint");
    let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
    while !rest.is_empty() {
        let mask = constraint.allowed().unwrap();
        let token = prefixes(chat, rest).into_iter().find(|&token| is_allowed(&mask, token));
        let token = token.ok_or_else(|| String::from_utf8_lossy(rest).into_owned())?;
        constraint.accept(token).unwrap();
        rest = &rest[chat.token_bytes(token).len()..];
        tokens.push(token);
    }
    if !may_end(chat, &constraint.allowed().unwrap()) {
        return Err(String::new());
    }
    Ok(Reply::parse(&output, &[&tokens[..], &[IM_END]].concat()))
}

/// Writes `start`, then random allowed tokens, most of them with punctuation, until the turn may end.
pub fn ramble(chat: &Chat, request: &Conversation, start: &str, seed: u64) -> Reply {
    static PUNCTUATED: LazyLock<Vec<TokenId>> = LazyLock::new(|| {
        let is_punctuated =
            |&id: &TokenId| SMOLLM2.token_bytes(id).iter().any(|byte| b"\"{}[]<>,\\".contains(byte));
        (17..SMOLLM2.vocab_size() as TokenId).filter(is_punctuated).collect()
    });
    let mut random = StdRng::seed_from_u64(seed);
    let mut output = chat.prepare(request).unwrap().output;
    // Random tokens never end their reasoning.
    output.fit_reasoning(10);
    let mut constraint = output.constraint().expect("a constraint");
    let mut tokens = Vec::new();
    // Bare text ends only at a closing tag, which chance would never write.
    let is_marked = chat.tool_format() == Some(ToolFormat::Gemma4);
    let closing = chat.encode(if is_marked { "<|\"|>" } else { "\n</parameter>\n" }, false).unwrap();
    let mut planned = chat.encode(start, false).unwrap();
    let num_given = planned.len();
    for _ in 0..4000 {
        let mask = constraint.allowed().unwrap();
        if tokens.len() > num_given && may_end(chat, &mask) && random.random_bool(0.6) {
            return Reply::parse(&output, &tokens);
        }
        let allowed = |id: &TokenId| is_allowed(&mask, *id);
        if planned.is_empty() && random.random_bool(0.2) {
            planned.clone_from(&closing);
        }
        if !planned.first().is_some_and(allowed) {
            planned = PUNCTUATED.iter().copied().filter(allowed).collect();
            if planned.is_empty() || random.random_bool(0.4) {
                planned = (17..chat.vocab_size() as TokenId).filter(allowed).collect();
            }
            planned = planned.choose(&mut random).copied().into_iter().collect();
        }
        if planned.is_empty() {
            assert!(may_end(chat, &mask), "a dead end after {:?}", chat.decode(&tokens));
            return Reply::parse(&output, &tokens);
        }
        let token = planned.remove(0);
        constraint.accept(token).unwrap_or_else(|error| panic!("{error} after {:?}", chat.decode(&tokens)));
        tokens.push(token);
    }
    panic!("no end to {:?}", chat.decode(&tokens));
}
