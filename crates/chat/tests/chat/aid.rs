//! The help with tools that a catalog entry can ask for.

use pavio_chat::{Chat, Conversation, Message, Role};

use crate::model::*;
use crate::prompts::{calling, history, result};

fn aided(mut request: Conversation, instructions: Option<&str>) -> (Chat, Conversation) {
    let mut chat = load(&[("chat_template.jinja", "{{ messages[0].content }}")], |_| ()).unwrap();
    chat.set_tool_aid(instructions.map(str::to_owned));
    chat.apply_tool_aid(&mut request);
    (chat, request)
}

fn texts(request: &Conversation) -> Vec<&str> {
    request.messages.iter().map(|message| message.content.as_str()).collect()
}

#[test]
fn it_is_off_until_asked_for_and_then_instructs_marks_results_and_allows_one_call() {
    let exchange = history([calling(&[("a", "{}")]), result("a", "7")]);
    let (plain_chat, plain) = aided(exchange.clone(), None);
    assert_eq!((texts(&plain), plain.parallel_tool_calls), (vec!["Hi", "", "7"], None));

    let (chat, request) = aided(exchange, Some("Go slowly."));
    assert_eq!(texts(&request), ["Go slowly.", "Hi", "", "<tool_response>\n7\n</tool_response>"]);
    assert_eq!((request.messages[0].role, request.parallel_tool_calls), (Role::System, Some(false)));
    assert_ne!(chat.template_fingerprint(), plain_chat.template_fingerprint());
}

#[test]
fn a_request_keeps_its_own_system_prompt_and_parallel_calls_and_one_without_tools_gets_no_instructions() {
    let mut own = Conversation { parallel_tool_calls: Some(true), ..history([]) };
    own.messages.insert(0, Message::new(Role::System, "Answer in French."));
    let (_, own) = aided(own, Some("Go slowly."));
    assert_eq!((texts(&own), own.parallel_tool_calls), (vec!["Answer in French.", "Hi"], Some(true)));
    assert_eq!(texts(&aided(ask("Hi"), Some("Go slowly.")).1), ["Hi"]);
}
