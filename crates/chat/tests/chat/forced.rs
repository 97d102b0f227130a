//! Tokens that a grammar forces, which the engine adds without a step each.

use pavio_chat::{Conversation, ResponseFormat, TokenId, ToolChoice, ToolFormat};
use serde_json::{Value, json};

use crate::model::*;

fn schema() -> Value {
    let properties =
        json!({"is_raining_today": {"type": "boolean"}, "nearest_large_city": {"enum": ["Lisbon", "Porto"]}});
    json!({"type": "object", "properties": properties, "required": ["is_raining_today", "nearest_large_city"]})
}

/// A whole reply that takes the highest id wherever it has a choice, and how many masks it needed.
fn generate(format: ToolFormat, request: &Conversation, skips_forced: bool) -> (Vec<TokenId>, usize) {
    let chat = model_for(format);
    let mut constraint = chat.prepare(request).unwrap().output.constraint().unwrap();
    let (mut tokens, mut num_masks) = (Vec::new(), 0);
    while !tokens.last().is_some_and(|token| chat.stop_tokens().contains(token)) {
        assert!(tokens.len() < 200, "no end to {:?}", chat.decode(&tokens));
        let mut next = if skips_forced { constraint.forced() } else { Vec::new() };
        if next.is_empty() {
            let mask = constraint.allowed().unwrap();
            next.extend((0..chat.vocab_size() as TokenId).rfind(|&id| is_allowed(&mask, id)));
            num_masks += 1;
        }
        next.iter().for_each(|&token| constraint.accept(token).unwrap());
        tokens.extend(next);
    }
    assert_eq!(constraint.has_called(), !request.tools.is_empty());
    // As under `ignore_eos`.
    assert_eq!(constraint.forced(), tokens[tokens.len() - 1..]);
    (tokens, num_masks)
}

#[test]
fn they_are_what_the_masks_allow_and_save_most_steps() {
    let answer = Conversation {
        response_format: ResponseFormat::JsonSchema { schema: schema(), strict: true },
        ..ask("Hi")
    };
    let call = Conversation {
        tools: vec![tool("f", schema())],
        tool_choice: ToolChoice::Function("f".into()),
        ..ask("Hi")
    };
    let calls = ToolFormat::ALL.map(|format| (format, &call));
    for (format, request) in calls.into_iter().chain([(ToolFormat::SmolLm2, &answer)]) {
        let request = Conversation { reasoning_effort: "none".parse().ok(), ..request.clone() };
        let (tokens, num_masks) = generate(format, &request, true);
        assert_eq!(tokens, generate(format, &request, false).0, "{format}");
        assert!(num_masks * 2 < tokens.len(), "{format}: {num_masks} masks for {} tokens", tokens.len());
    }
}

#[test]
fn nothing_is_forced_while_the_model_may_think_or_choose_a_call() {
    let response_format =
        ResponseFormat::JsonSchema { schema: json!({"const": "a long answer"}), strict: true };
    let answer = Conversation { response_format, ..ask("Hi") };
    let forced = |chat: &pavio_chat::Chat, request| {
        chat.prepare(request).unwrap().output.constraint().unwrap().forced()
    };
    assert!(!forced(&SMOLLM2, &answer).is_empty());
    assert!(forced(model("hermes"), &answer).is_empty());
    assert!(
        forced(&SMOLLM2, &Conversation { tools: vec![tool("f", schema())], ..answer.clone() }).is_empty()
    );
}
