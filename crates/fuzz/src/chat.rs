//! Requests, and what a model writes, with SmolLM2's tokenizer under each tool format.

use std::sync::LazyLock;

use pavio_chat::{Chat, Conversation, Delta, Message, Options, Output, Role, TokenId, Tool, ToolFormat};
use pavio_model::Source;
use serde_json::json;

const CHANNELS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../chat/tests/fixtures/templates/channels.jinja");

static CHATS: LazyLock<[Chat; ToolFormat::ALL.len()]> = LazyLock::new(|| {
    let source = Source::find("smollm2-135m").unwrap();
    let load = |format| {
        let template = (format == ToolFormat::Harmony).then(|| CHANNELS.into());
        Chat::load(source.folder(), &Options { template, tool_format: Some(format) })
    };
    ToolFormat::ALL.map(|format| load(format).unwrap())
});

static OUTPUTS: LazyLock<Vec<Output>> = LazyLock::new(|| {
    let parameters =
        json!({"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "array"}}});
    let request = Conversation {
        messages: vec![Message::new(Role::User, "Olá")],
        tools: vec![Tool { name: "f".into(), parameters: Some(parameters), ..Tool::default() }],
        stop: vec!["fim".into(), "ção".into()],
        ..Conversation::default()
    };
    CHATS.iter().map(|chat| chat.prepare(&request).unwrap().output).collect()
});

/// How a reply is cut into tokens must not change what the client gets.
pub fn reply(text: &str) {
    let chat = &CHATS[0];
    let Ok(whole) = chat.encode(text, false) else { return };
    let pieces = text.chars().map(|it| chat.encode(it.encode_utf8(&mut [0; 4]), false).unwrap_or_default());
    let pieces: Vec<_> = pieces.flatten().collect();
    for output in &*OUTPUTS {
        let parsed = parse(output, &whole);
        // A special token is not its spelling.
        if !text.contains('<') || whole.iter().all(|&token| token > 16) {
            assert_eq!(parsed, parse(output, &pieces));
        }
    }
}

/// The reasoning, the content, and the calls, each joined.
fn parse(output: &Output, tokens: &[TokenId]) -> [String; 3] {
    let (mut parser, mut joined) = (output.parser(), <[String; 3]>::default());
    let deltas: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
    for delta in deltas.into_iter().chain(parser.finish()) {
        match delta {
            Delta::Reasoning(text) => joined[0] += &text,
            Delta::Content(text) => joined[1] += &text,
            Delta::CallStart { index, name } => joined[2] += &format!("\n{index} {name} "),
            Delta::CallArguments { text, .. } => joined[2] += &text,
        }
    }
    joined
}

/// A body for `route`, through its converter, its checks, its template and its grammars.
pub fn request(route: &str, bytes: &[u8]) {
    let Some(mut request) = pavio_server::read_body(route, bytes) else { return };
    request.max_context = Some(4096);
    let _ = CHATS[bytes.len() % CHATS.len()].prepare(&request);
}
