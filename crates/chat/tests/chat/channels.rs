//! Harmony's messages, and Gemma 4's thought channel.

use pavio_chat::{
    Chat, Conversation, LoadError, Message, Options, ResponseFormat, Role, ToolCall, ToolFormat,
};
use serde_json::json;

use crate::model::*;

const THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

fn with_tool(request: Conversation) -> Conversation {
    Conversation { tools: vec![tool("f", json!({"type": "object"}))], ..request }
}

fn with_effort(effort: &str) -> Conversation {
    Conversation { reasoning_effort: effort.parse().ok(), ..ask("Hi") }
}

#[test]
fn each_channel_has_its_place_in_the_reply() {
    let text = format!(
        "{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>Done."
    );
    let expected = Reply { reasoning: "Hm.".into(), content: "Wait.\n\nDone.".into(), calls: vec![] };
    assert_eq!(write(model("channels"), &with_tool(ask("Hi")), &text), Ok(expected));
}

#[test]
fn a_call_names_its_recipient_before_or_after_its_channel() {
    for header in [
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f",
        "<|channel|>analysis to=functions.f json",
    ] {
        let text = format!(r#"{THOUGHT}{header}<|message|>{{"a": "<|end|>"}}"#);
        let reply = write(model("channels"), &with_tool(ask("Hi")), &text).unwrap();
        assert_eq!((&*reply.content, reply.json_calls()), ("", vec![("f", json!({"a": "<|end|>"}))]));
    }
}

#[test]
fn arguments_may_have_no_spaces() {
    let text = format!(r#"{THOUGHT}<|channel|>commentary to=functions.f<|message|>{{"a":"b","c":[1,2]}}"#);
    let reply = write(model("channels"), &with_tool(ask("Hi")), &text).unwrap();
    assert_eq!(reply.json_calls(), [("f", json!({"a": "b", "c": [1, 2]}))]);
}

#[test]
fn only_a_header_that_the_request_allows_may_come() {
    for text in [
        "Hello",
        "<|channel|>commentary to=functions.f",
        "<|channel|>analysis to=python",
        THOUGHT,
        &format!("{THOUGHT}{THOUGHT}"),
        "<|channel|>final<|message|>a<|end|><|start|>",
    ] {
        assert!(write(model("channels"), &ask("Hi"), text).is_err(), "{text}");
    }
    assert_eq!(
        write(model("channels"), &ask("Hi"), "<|channel|>final<|message|>a<|end|>").unwrap().content,
        "a"
    );
}

#[test]
fn a_formatted_answer_follows_its_header() {
    let request = Conversation { response_format: ResponseFormat::JsonObject, ..ask("Hi") };
    for header in ["<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"] {
        let answer = r#"{"a": "<|end|>"}"#;
        assert_eq!(
            write(model("channels"), &request, &format!("{THOUGHT}{header}{answer}")).unwrap().content,
            answer
        );
        assert!(write(model("channels"), &request, &format!("{THOUGHT}{header}a")).is_err());
    }
}

#[test]
fn the_end_of_a_message_does_not_end_the_reply() {
    let stops = |name| -> Vec<_> {
        model(name).stop_tokens().iter().map(|&id| model(name).decode(&[id]).unwrap()).collect()
    };
    assert_eq!(stops("channels"), ["<|im_end|>", "<|return|>", "<|call|>"]);
    assert_eq!(stops("marked"), ["<|im_end|>", "<turn|>", "<|tool_response>"]);
}

#[test]
fn the_effort_reaches_the_template_and_bounds_the_analysis() {
    let chat = model("channels");
    for (effort, shown) in
        [("none", "low"), ("minimal", "low"), ("high", "high"), ("max", "high"), ("", "medium")]
    {
        assert!(prompt(chat, &with_effort(effort)).contains(&format!("Reasoning: {shown}\n")), "{effort}");
    }
    let rest = "<|end|><|start|>assistant<|channel|>final<|message|>a";
    let thinking = |num_words| format!("<|channel|>analysis<|message|>{}{rest}", " the".repeat(num_words));
    assert!(write(chat, &with_effort("none"), &thinking(1)).is_err());
    assert!(write(chat, &with_effort("minimal"), &thinking(127)).is_ok());
    assert!(write(chat, &with_effort("minimal"), &thinking(128)).is_err());
}

#[test]
fn words_beside_a_call_join_the_reasoning_where_the_template_has_no_place_for_them() {
    let mut request = with_tool(ask("Hi"));
    let call = ToolCall { id: "1".into(), name: "f".into(), arguments: "{}".into() };
    request.messages.extend([
        Message {
            reasoning: Some("Hm.".into()),
            tool_calls: vec![call],
            ..Message::new(Role::Assistant, "Wait.")
        },
        Message { tool_call_id: Some("1".into()), ..Message::new(Role::Tool, "4") },
    ]);
    assert!(prompt(model("channels"), &request).contains("analysis<|message|>Hm.\n\nWait.<|end|>"));
    assert!(
        prompt(model("marked"), &request).contains("<|channel>thought\nHm.\n\nWait.\n<channel|><|tool_call>")
    );
}

#[test]
fn gemma_thinks_when_it_is_asked_to() {
    let text = "<|channel>thought\nHm.\n<channel|>Done.";
    let expected = Reply { reasoning: "Hm.".into(), content: "Done.".into(), calls: vec![] };
    assert_eq!(write(model("marked"), &with_effort("low"), text), Ok(expected));
    assert!(!model("marked").prepare(&ask("Hi")).unwrap().output.is_constrained());
}

#[test]
fn a_message_cannot_forge_a_marker() {
    for name in ["channels", "marked"] {
        let chat = model(name);
        let markers = chat.decode(&Vec::from_iter(49152..chat.vocab_size() as u32)).unwrap();
        let count = |text| chat.prepare(&ask(text)).unwrap().prompt.iter().filter(|&&id| id >= 49152).count();
        assert_eq!(count(&markers), count("plain"), "{name}");
    }
}

#[test]
fn harmony_and_its_template_go_together() {
    for (template, format) in [("channels", ToolFormat::Hermes), ("hermes", ToolFormat::Harmony)] {
        let template = Some(fixture(&format!("templates/{template}.jinja")));
        let loaded = Chat::load(&FOLDER, &Options { template, tool_format: Some(format) });
        assert!(matches!(loaded, Err(LoadError::OtherChannels(_))));
    }
}
