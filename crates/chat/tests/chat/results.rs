//! Which result a model takes for which call.

use pavio_chat::{Message, Role};

use crate::model::*;
use crate::prompts::{calling, history, result};

fn assert_shown_alike(sent: &[Message], in_order: &[Message]) {
    for chat in MODELS.iter().map(|(.., chat)| chat).chain([&*SMOLLM2]) {
        assert_eq!(prompt(chat, &history(sent.to_vec())), prompt(chat, &history(in_order.to_vec())));
    }
}

#[test]
fn results_are_shown_in_the_order_of_their_calls() {
    let calls = calling(&[("a", r#"{"n": 1}"#), ("b", r#"{"n": 2}"#), ("c", r#"{"n": 3}"#)]);
    let [a, b, c] = [result("a", "first"), result("b", "second"), result("c", "third")];
    let in_order = [calls.clone(), a.clone(), b.clone(), c.clone()];
    let text = prompt(&SMOLLM2, &history(in_order.clone()));
    assert!(text.rfind("first") < text.rfind("second") && text.rfind("second") < text.rfind("third"));
    let sent = [calls, c, a, b];
    assert_shown_alike(&sent, &in_order);
    // The next turn uses the same ids again.
    assert_shown_alike(&[sent.clone(), sent].concat(), &[in_order.clone(), in_order].concat());
}

#[test]
fn calls_in_messages_of_their_own_count_as_one_round() {
    let [a, b] = ["a", "b"].map(|id| calling(&[(id, "{}")]));
    let (first, second) = (result("a", "first"), result("b", "second"));
    let text = prompt(&SMOLLM2, &history([a, b, second, first]));
    assert!(text.rfind("first") < text.rfind("second"), "{text}");
}

#[test]
fn a_missing_result_keeps_its_place() {
    let calls = calling(&[("a", "{}"), ("b", "{}"), ("c", "{}")]);
    let in_order = [calls.clone(), result("a", "No result yet."), result("b", "second")];
    assert_shown_alike(&[calls, result("b", "second")], &in_order);
}

#[test]
fn results_with_one_id_or_none_keep_their_order() {
    let mut calls = calling(&[("0", "{}"), ("0", "{}")]);
    calls.tool_calls[1].name = "g".into();
    let text = prompt(&SMOLLM2, &history([calls.clone(), result("0", "first"), result("0", "second")]));
    assert!(text.contains("f returned:\nfirst\n\nThe function g returned:\nsecond"), "{text}");
    let text = prompt(&SMOLLM2, &history([calls, Message::new(Role::Tool, "first"), result("x", "second")]));
    assert!(text.contains("returned:\nfirst\n\nThe function returned:\nsecond"), "{text}");
}
