//! Reasoning: who opens it, its budget, and the grammars that start after it.

use pavio_chat::{Conversation, ReasoningEffort, ResponseFormat, ToolChoice};
use serde_json::json;

use crate::model::*;

fn opened_by_template(mut request: Conversation) -> Conversation {
    request.template_kwargs.insert("opens_thinking".into(), true.into());
    request
}

fn json_request() -> Conversation {
    Conversation { response_format: ResponseFormat::JsonObject, ..ask("Hi") }
}

#[test]
fn the_model_or_the_template_opens_it() {
    for (request, answer) in [(ask("Hi"), "Hello."), (json_request(), r#"{"a": 1}"#)] {
        let expected = Ok(Reply { reasoning: "So {a}.".into(), content: answer.into(), calls: vec![] });
        let rest = format!("So {{a}}.\n</think>\n\n{answer}");
        assert_eq!(write(model("hermes"), &request, &format!("<think>\n{rest}")), expected);
        assert_eq!(write(model("hermes"), &opened_by_template(request.clone()), &rest), expected);
        assert_eq!(write(model("hermes"), &request, answer).unwrap().content, answer);
    }
}

#[test]
fn text_that_only_begins_like_the_tag_is_content() {
    for text in [" <thinker>", "<thi", "a <think>b</think>"] {
        assert_eq!(
            write(model("hermes"), &ask("Hi"), text),
            Ok(Reply { content: text.into(), ..Reply::default() })
        );
    }
}

#[test]
fn a_format_or_a_forced_call_binds_what_follows_it() {
    for text in ["<think>a</think>Hello", "<think>a</think>.{}", "<think>a</think>", "<think>a", "<thin{}"] {
        assert!(write(model("hermes"), &json_request(), text).is_err(), "{text}");
    }
    let request =
        Conversation { tools: vec![tool("f", json!({}))], tool_choice: ToolChoice::Required, ..ask("Hi") };
    let text = "<think>Not <tool_call> yet.</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
    let reply = write(model("hermes"), &request, text).unwrap();
    assert_eq!((&*reply.reasoning, reply.json_calls()), ("Not <tool_call> yet.", vec![("f", json!({}))]));
}

#[test]
fn a_spent_budget_closes_it() {
    let chat = model("hermes");
    let word = chat.encode(" hm", false).unwrap()[0];
    for (reasoning_effort, max_tokens, budget) in
        [(Some(ReasoningEffort::Minimal), 4096, 128), (None, 40, 20)]
    {
        let request = opened_by_template(Conversation { reasoning_effort, ..json_request() });
        let mut output = chat.prepare(&request).unwrap().output;
        output.fit_reasoning(max_tokens);
        let mut constraint = output.constraint().unwrap();
        let mut num_words = 0;
        while is_allowed(&constraint.allowed().unwrap(), word) {
            constraint.accept(word).unwrap();
            num_words += 1;
        }
        assert_eq!(num_words, budget);
        let thought = String::from_utf8_lossy(chat.token_bytes(word)).repeat(budget);
        assert_eq!(write(chat, &request, &format!("{thought}\n</think>\n\n{{}}")).unwrap().content, "{}");
    }
}

#[test]
fn no_effort_switches_it_off_in_the_template() {
    let request = Conversation { reasoning_effort: Some(ReasoningEffort::None), ..json_request() };
    assert!(prompt(model("hermes"), &request).ends_with("assistant\n<think></think>\n"));
    assert!(write(model("hermes"), &request, "<think>a</think>{}").is_err());
}
