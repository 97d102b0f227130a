use std::sync::Arc;

use pavio_agent::{Event, Outcome, Protocol, Task, Tool};
use serde_json::json;

use crate::server::*;

#[tokio::test]
async fn a_native_run_sends_what_the_api_expects() {
    let server = Server::script([computes("6 * 7"), says("42")]).await;
    let agent = server.agent().api_key("sk-test").system("Be brief.").build().unwrap();
    let run = agent.run(Task::new("Six sevens?").subject("ana")).await.unwrap();

    let record = run.record();
    assert_eq!((record.outcome, run.answer(), record.turns), (Some(Outcome::Answered), Some("42"), 2));
    assert_eq!((record.model.as_str(), record.input_tokens, record.output_tokens), ("m", 200, 20));
    assert_eq!(record.tools, ["calculate"]);
    let request = &server.requests()[1];
    assert_eq!(
        request["messages"],
        json!([
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Six sevens?"},
            {"role": "assistant", "content": null, "tool_calls": [call("call_1", "calculate", r#"{"expression":"6 * 7"}"#.into())]},
            {"role": "tool", "content": "42", "tool_call_id": "call_1"},
        ])
    );
    assert_eq!([&request["max_tokens"], &request["user"]], [&json!(4096), &json!("ana")]);
    assert_eq!(server.header(1, "x-pavio-run"), run.id());
    assert_eq!(server.header(1, "authorization"), "Bearer sk-test");
    assert!(!format!("{agent:?} {}", json!(run)).contains("sk-test"));
}

#[tokio::test]
async fn with_no_tools_a_run_is_one_plain_call() {
    let server = Server::script([says(r#"{"answer": "kept as it is"}"#)]).await;
    let run = server.bare().build().unwrap().run("Hi").await.unwrap();
    assert_eq!(run.answer(), Some(r#"{"answer": "kept as it is"}"#));
    let request = json!({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4096});
    assert_eq!(server.requests(), [request]);
}

#[tokio::test]
async fn history_only_grows_at_its_end() {
    let text_call =
        |n: u32| says(&json!({"tool": "calculate", "arguments": {"expression": n.to_string()}}).to_string());
    for (protocol, script) in [
        (Protocol::Native, [computes("1"), computes("1/0"), computes("3"), says("ok")]),
        (Protocol::Json, [text_call(1), says("oops"), text_call(3), says(r#"{"answer": "ok"}"#)]),
    ] {
        let server = Server::script(script).await;
        let run = server.agent().protocol(protocol).build().unwrap().run("Go").await.unwrap();
        assert_eq!((run.answer(), run.record().turns), (Some("ok"), 4));
        for pair in server.requests().windows(2) {
            assert!(
                pair[1]["messages"].as_array().unwrap().starts_with(pair[0]["messages"].as_array().unwrap())
            );
            assert_eq!(pair[0]["tools"], pair[1]["tools"]);
        }
    }
}

#[tokio::test]
async fn odd_arguments_and_ids_are_mended_and_calls_run_under_finish_reason_stop() {
    let log = Log::default();
    let odd = [
        call("", "note", "".into()),
        call("same", "note", json!({"n": 1})),
        call("same", "note", r#"{"n": 2}"#.into()),
        call("; rm", "note", r#"{"n": 3}"#.into()),
    ];
    let server = Server::script([message(json!({"tool_calls": odd}), "stop"), says("ok")]).await;
    server.bare().tool(logging_tool("note", &log)).build().unwrap().run("Go").await.unwrap();

    assert_eq!(log.all(), [json!({}), json!({"n": 1}), json!({"n": 2}), json!({"n": 3})]);
    let messages = &server.requests()[1]["messages"];
    for (index, id) in ["call_1", "same", "call_3", "call_4"].into_iter().enumerate() {
        assert_eq!(messages[1]["tool_calls"][index]["id"], id);
        assert_eq!(messages[2 + index]["tool_call_id"], id);
    }
}

#[tokio::test]
async fn independent_calls_run_concurrently() {
    let barrier = Arc::new(tokio::sync::Barrier::new(3));
    let meet =
        Tool::with_schema("meet", "Waits for the others.", json!({"type": "object"}), move |arguments| {
            let barrier = Arc::clone(&barrier);
            async move {
                barrier.wait().await;
                Ok(arguments["n"].clone())
            }
        });
    let server = Server::script([calls(&[1, 2, 3].map(|n| ("meet", json!({"n": n})))), says("ok")]).await;
    server.bare().tool(meet.read_only()).build().unwrap().run("Go").await.unwrap();
    assert_eq!(server.texts(1)[2..], ["1", "2", "3"]);
}

#[tokio::test]
async fn streamed_calls_are_joined_however_they_are_indexed() {
    let part = |index: u8, id: Option<&str>, name: Option<&str>, arguments: &str| json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]});
    let (a, b, name) = (Some("a"), Some("b"), Some("note"));
    let (open, one, two) = (r#"{"n":"#, "1}", "2}");
    for parts in [
        [part(0, a, name, open), part(0, None, None, one), part(0, b, name, open), part(0, None, None, two)],
        [part(0, a, name, open), part(1, b, name, open), part(0, None, None, one), part(1, None, None, two)],
        [part(0, a, name, open), part(0, a, name, one), part(0, b, name, open), part(0, b, name, two)],
        [
            part(0, None, name, open),
            part(0, None, None, one),
            part(0, None, name, open),
            part(0, None, None, two),
        ],
    ] {
        let text = ["<thi", "nk>hm</think>\n", "Olá", ", você"].map(|text| json!({"content": text}));
        let server = Server::script([stream(&parts, "tool_calls"), stream(&text, "stop")]).await;
        let (log, shown) = (Log::default(), Log::<String>::default());
        let seen = shown.clone();
        let agent = server.bare().tool(logging_tool("note", &log)).stream(true).on_event(move |event| {
            if let Event::Text { text, .. } = event {
                seen.push(text.into());
            }
        });
        let run = agent.build().unwrap().run("Go").await.unwrap();
        assert_eq!(log.all(), [json!({"n": 1}), json!({"n": 2})], "{parts:?}");
        assert_eq!(shown.all(), ["Olá", ", você"]);
        assert_eq!((run.answer(), run.record().input_tokens), (Some("Olá, você"), 14));
    }
}

#[tokio::test]
async fn wrapped_json_is_unwrapped_at_no_cost() {
    let object = r#"{"tool": "calculate", "arguments": {"expression": "1+1"}}"#;
    for text in [
        format!("```json\n{object}\n```"),
        format!("Sure:\n```\n{object}```"),
        format!("<think>maybe {{\"answer\": 3}}</think>\n{object}"),
        format!("<think></think>```JSON\n{object}\n```"),
        format!("{object}\nResult: 3"),
        r#"<tool_call>{"name": "calculate", "arguments": "{\"expression\": \"1+1\"}"}</tool_call>"#.into(),
    ] {
        let server = Server::script([says(&text), says(r#"{"answer": "a ``` fence"}"#)]).await;
        let run = server.agent().protocol(Protocol::Json).build().unwrap().run("Go").await.unwrap();
        assert_eq!((run.answer(), run.record().turns), (Some("a ``` fence"), 2), "{text}");
        assert_eq!(server.last_text(1), "2");
    }
}

#[tokio::test]
async fn the_json_protocols_schema_admits_calls_and_answers_only() {
    let server = Server::script([says(r#"{"answer": "ok"}"#)]).await;
    server.agent().protocol(Protocol::Json).build().unwrap().run("Go").await.unwrap();
    let request = &server.requests()[0];
    assert!(request.get("tools").is_none());
    let fits = |value| jsonschema::is_valid(&request["response_format"]["json_schema"]["schema"], &value);
    assert!(
        fits(json!({"tool": "calculate", "arguments": {"expression": "1"}})) && fits(json!({"answer": "1"}))
    );
    assert!(
        !fits(json!({"tool": "shell", "arguments": {}}))
            && !fits(json!({"tool": "calculate", "arguments": {}}))
    );
}

#[tokio::test]
async fn auto_steps_down_to_what_the_server_takes_and_remembers_it() {
    let server = Server::with(|request| match request {
        _ if request.get("max_tokens").is_some() => {
            refuses(400, "'max_tokens' is not supported; use 'max_completion_tokens'")
        }
        _ if request.get("tools").is_some() => refuses(400, "this model does not support tools"),
        _ if request.get("response_format").is_some() => refuses(422, "response_format is not supported"),
        _ => says(r#"{"answer": "ok"}"#),
    })
    .await;
    let agent = server.agent().build().unwrap();
    let run = agent.run("Go").await.unwrap();
    assert_eq!((run.answer(), run.record().turns, server.requests().len()), (Some("ok"), 1, 5));
    assert_eq!(server.requests()[4]["max_completion_tokens"], 4096);
    assert_has(server.notices(), "using the JSON protocol");
    agent.run("Again").await.unwrap();
    assert_eq!(server.requests().len(), 6);

    let native = server.agent().protocol(Protocol::Native).build().unwrap().run("Go").await.unwrap();
    assert_has(native.record().error.unwrap(), "does not support tools");
}

#[tokio::test]
async fn a_call_that_the_server_left_in_the_text_is_made_but_other_json_is_an_answer() {
    let left = says(r#"<tool_call>[{"name": "calculate", "arguments": {"expression": "2*4"}}]</tool_call>"#);
    let server = Server::script([left, says(r#"{"name": "Ana"}"#)]).await;
    let run = server.agent().build().unwrap().run("Go").await.unwrap();
    assert_eq!(server.last_text(1), "8");
    assert_eq!(run.answer(), Some(r#"{"name": "Ana"}"#));
}

#[tokio::test]
async fn a_model_that_knows_only_the_json_protocol_works_under_auto() {
    let call = says(r#"{"tool": "calculate", "arguments": {"expression": "2*4"}}"#);
    let server = Server::script([call, says(r#"{"answer": "Eight."}"#)]).await;
    let run = server.agent().build().unwrap().run("Go").await.unwrap();
    assert_eq!((run.answer(), run.record().tools.len()), (Some("Eight."), 1));
}
