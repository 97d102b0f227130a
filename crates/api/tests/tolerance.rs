//! Replies as compatible servers really write them, and requests as OpenAI wants them.

use pavio_api::{ChatChunk, ChatCompletion, ErrorResponse, FinishReason, ResponseFormat, ToolChoice};
use serde_json::{from_value, json, to_value};

#[test]
fn a_call_is_read_whatever_its_id_and_arguments_are() {
    let reply: ChatCompletion = from_value(json!({
        "created": 1.5,
        "choices": [{"finish_reason": "eos", "message": {"role": null, "content": null, "tool_calls": [
            {"id": null, "type": null, "function": {"name": "a", "arguments": {"x": 1}}},
            {"id": 7, "function": {"name": "b", "arguments": null}, "extra_content": {"signature": "s"}},
        ]}}],
        "usage": {"prompt_tokens": 3, "completion_tokens": null, "prompt_tokens_details": null},
    }))
    .unwrap();
    assert_eq!(reply.choices[0].finish_reason, Some(FinishReason::Other("eos".to_owned())));
    assert_eq!(reply.usage.unwrap().prompt_tokens, 3);
    assert_eq!(
        to_value(&reply.choices[0].message).unwrap(),
        json!({"role": "assistant", "content": null, "tool_calls": [
            {"id": "", "type": "function", "function": {"name": "a", "arguments": "{\"x\":1}"}},
            {"id": "7", "type": "function", "function": {"name": "b", "arguments": ""}, "extra_content": {"signature": "s"}},
        ]})
    );
}

#[test]
fn a_chunk_may_lack_nearly_everything() {
    let chunk: ChatChunk = from_value(json!({"object": "", "choices": [
        {"finish_reason": "", "delta": {"content": [{"type": "text", "text": "Hi"}], "tool_calls": [{"function": null}]}},
        {"finish_reason": "length", "delta": null},
    ]}))
    .unwrap();
    let [first, second] = &chunk.choices[..] else { panic!("{chunk:?}") };
    assert_eq!((first.delta.content.as_deref(), first.delta.tool_calls[0].index), (Some("Hi"), 0));
    assert_eq!((&first.finish_reason, &second.finish_reason), (&None, &Some(FinishReason::Length)));
}

#[test]
fn an_error_may_be_a_string_or_have_a_numeric_code() {
    let read = |body| from_value::<ErrorResponse>(body).map(|response| response.error);
    assert_eq!(read(json!({"error": "busy"})).unwrap().message, "busy");
    assert_eq!(read(json!({"error": {"code": 503}})).unwrap().code.as_deref(), Some("503"));
    assert!(read(json!({"choices": []})).is_err());
}

#[test]
fn choices_and_formats_are_written_as_they_are_read() {
    let named = json!({"type": "function", "function": {"name": "a"}});
    let among = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}});
    for choice in [json!("none"), json!("required"), named, among] {
        assert_eq!(to_value(from_value::<ToolChoice>(choice.clone()).unwrap()).unwrap(), choice);
    }
    let schema = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": {}, "strict": true}});
    for format in [json!({"type": "json_object"}), schema] {
        assert_eq!(to_value(from_value::<ResponseFormat>(format.clone()).unwrap()).unwrap(), format);
    }
}
