//! Grammars that are given as text, and replies that a request has begun.

use pavio_chat::{Conversation, Message, ResponseFormat, Role, TextGrammar, Tool, ToolChoice};
use serde_json::json;

use crate::calls::written;
use crate::model::{MODELS, SMOLLM2, ask, model, prompt, tool, write};

const SUMS: &str = r#"
?start: sum
sum: sum "+" term -> add  // as long as it likes
   | term
term: INT | "(" sum ")"
%import common.INT
%ignore " "
"#;

const PATCH: &str = r#"
start: "*** Begin" LF file+ "*** End" LF?
file: "*** Add: " /(.+)/ LF line~1..3
line: ("+" | "-") /(.*)/ LF
%import common (LF)
"#;

fn following(grammar: TextGrammar) -> Conversation {
    Conversation { response_format: ResponseFormat::Grammar(grammar), ..ask("Hi") }
}

#[test]
fn an_answer_follows_its_grammar() {
    let gbnf = "# nested lists\nroot ::= list\nlist ::= \"[\" (item (\", \" item)*)? \"]\"\nitem ::= list |\n  a-word\n\
                a-word ::= [a-zç/]{1,3} | \"\\\"a.\\n\"";
    let choices = ["sim", "sim, mas", "não"].map(String::from).into();
    let cases: [(_, &[&str], &[&str]); 4] = [
        (
            TextGrammar::Regex(r"^\d{5}-\d{3}|s/n$".into()),
            &["01310-100", "s/n"],
            &["01310-10", "0131a", "s/n."],
        ),
        (TextGrammar::Choice(choices), &["sim", "sim, mas", "não"], &["si", "sim,", "talvez"]),
        (TextGrammar::Lark(SUMS.into()), &["1 + (2+3)", "((((((((((((7))))))))))))"], &["1+", "(1", "a"]),
        (TextGrammar::Gbnf(gbnf.into()), &["[]", "[aç/, [[b]], \"a.\n]"], &["[abcd]", "[a,b]", "[\"ab\n]"]),
    ];
    for (grammar, allowed, refused) in cases {
        let request = following(grammar);
        for text in allowed {
            assert_eq!(write(&SMOLLM2, &request, text).map(|reply| reply.content).as_deref(), Ok(*text));
        }
        for text in refused {
            assert!(write(&SMOLLM2, &request, text).is_err(), "{text}");
        }
    }
}

#[test]
fn a_grammar_that_cannot_be_used_is_refused_with_its_cause() {
    let cases = [
        (TextGrammar::Regex("(a".into()), "unclosed group"),
        (TextGrammar::Regex("a".repeat(40_000)), "the limit is 32768"),
        (TextGrammar::Choice(Vec::new()), "no choices"),
        (TextGrammar::Lark("start: other".into()), "other"),
        (TextGrammar::Lark("start: %json {}".into()), "%json is not part of Lark"),
        (TextGrammar::Gbnf("root ::= other".into()), "`other` is not one of its rules"),
    ];
    for (grammar, cause) in cases {
        let message = SMOLLM2.prepare(&following(grammar)).err().expect(cause).message;
        assert!(message.contains(cause), "{message}");
    }
    let doubling = (0..30).map(|level| format!("r{level}: r{0} r{0}\n", level + 1));
    let huge = format!("start: r0\n{}r30: \"a\"", String::from_iter(doubling));
    for (rules, cause) in
        [(&*huge, "simplify it"), ("start: other", "`other` is not defined"), ("start: (\"a\"", "group")]
    {
        assert!(TextGrammar::Lark(rules.into()).to_pattern().unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn a_tools_text_follows_its_grammar_in_every_format() {
    let long_sum = ["1"; 40].join(" + ");
    let cases: [(_, &[&str], &[&str]); 3] = [
        (
            TextGrammar::Lark(PATCH.into()),
            &[
                "*** Begin\n*** Add: a.py\n+print(\"olá\\n\")\n-\t</x>\n*** End",
                "*** Begin\n*** Add: b\n+\n*** End\n",
            ],
            &[
                "*** Begin\n*** End",
                "*** Begin\n*** Add: a\nprint\n*** End",
                "*** Begin\n*** Add: a\n+\n+\n+\n+\n*** End",
            ],
        ),
        (TextGrammar::Lark(SUMS.into()), &["(1 + (2+3)) + 4", &long_sum], &["(1", "1 2"]),
        (TextGrammar::Regex(r"^(?s:.+)$".into()), &["a\n\"b\""], &[""]),
    ];
    for (grammar, allowed, refused) in cases {
        let schema = json!({"properties": {"input": {"type": "string"}}, "required": ["input"], "additionalProperties": false});
        let tools = vec![Tool {
            strict: true,
            text_pattern: Some(grammar.to_pattern().unwrap()),
            ..tool("run", schema)
        }];
        let request = Conversation { tools, tool_choice: ToolChoice::Required, ..ask("Hi") };
        for (name, format, chat) in &*MODELS {
            let call = |text: &str| {
                let arguments = json!({"input": text});
                let text = match *name {
                    // This format holds only JSON to a pattern.
                    "marked" => format!("<|tool_call>call:run{{input:{}}}<tool_call|>", arguments["input"]),
                    _ => written(*format, &[("run", arguments)]),
                };
                write(chat, &request, &text).map(|reply| reply.json_calls()[0].1["input"].clone())
            };
            for text in allowed {
                assert_eq!(call(text), Ok(json!(text)), "{name}");
            }
            for text in refused {
                assert!(call(text).is_err(), "{name}: {text}");
            }
            assert!(!prompt(chat, &request).contains("(?:"), "{name}");
        }
    }
}

#[test]
fn a_reply_that_the_request_began_goes_on_from_its_last_character() {
    let mut request = Conversation { continues_last: true, ..ask("Hi") };
    assert!(SMOLLM2.prepare(&request).err().unwrap().message.contains("only an assistant's text"));
    request.messages.push(Message::new(Role::Assistant, "Olá,<|im_end|> "));
    for (name, _, chat) in &*MODELS {
        assert!(prompt(chat, &request).ends_with("Olá,<|im_end|> "), "{name}");
        let prepared = chat.prepare(&request).unwrap();
        assert!(
            !prepared.prompt[prepared.prompt.len() - 4..].contains(&2),
            "{name}: the text ended its turn"
        );
        assert!(!prepared.output.is_constrained(), "{name}: it may still think");
    }
    assert!(prompt(model("channels"), &request).contains("<|channel|>final<|message|>Olá,"));
    request.response_format = ResponseFormat::JsonObject;
    assert!(SMOLLM2.prepare(&request).err().unwrap().message.contains("cannot be continued"));
}
