use std::time::{Duration, Instant};

use pavio_agent::{Agent, Outcome, Protocol, Tool, ToolError};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::server::*;

fn tool<Fut>(name: &str, body: fn() -> Fut) -> Tool
where
    Fut: Future<Output = Result<String, ToolError>> + Send + 'static,
{
    Tool::with_schema(name, "For tests.", json!({"type": "object"}), move |_| body()).read_only()
}

#[tokio::test]
async fn every_fault_of_a_call_goes_back_flagged() {
    let tools = [
        tool("fails", || async { Err("The disk is full.".into()) }),
        tool("panics", || async { panic!("on purpose") }),
        tool("hangs", std::future::pending).with_timeout(Duration::from_millis(20)),
        tool("silent", || async { Ok(String::new()) }),
        tool("verbose", || async { Ok("é".repeat(30_000)) }),
    ];
    for (name, arguments, expected) in [
        ("shell", "{}", "Error: Unknown tool \"shell\". The tools are: calculate, fails,"),
        ("", "{}", "Error: Unknown tool"),
        ("calculate", r#"{"expression": "#, "Error: Bad arguments: they are not valid JSON"),
        ("calculate", "[1]", "Error: Bad arguments: they are not a JSON object"),
        ("calculate", "{}", "Error: Bad arguments: \"expression\" is a required property"),
        ("calculate", r#"{"expression": 1}"#, "Bad arguments: expression: 1 is not of type \"string\""),
        ("calculate", r#"{"expression": "9**9**9"}"#, "Error: The result is out of range"),
        ("fails", "{}", "Error: The disk is full."),
        ("panics", "{}", "Error: The tool crashed."),
        ("hangs", "{}", "Error: The tool timed out"),
        ("silent", "{}", "Done, with no output."),
        ("verbose", "{}", "é\n[Cut: these are the first 20000 of 30000 characters.]"),
    ] {
        let reply = message(json!({"tool_calls": [call("a", name, arguments.into())]}), "tool_calls");
        let server = Server::script([reply, says("ok")]).await;
        let run = server.agent().tools(tools.clone()).build().unwrap().run("Go").await.unwrap();
        assert_eq!(run.answer(), Some("ok"));
        assert_has(server.last_text(1), expected);
        let echoed = &server.requests()[1]["messages"][1]["tool_calls"][0]["function"]["arguments"];
        assert!(serde_json::from_str::<Value>(echoed.as_str().unwrap()).unwrap().is_object());
    }
}

#[tokio::test]
async fn a_reply_that_breaks_the_json_protocol_is_fed_back() {
    for (text, expected) in [
        ("[1, 2]", "not an object"),
        ("42", "not an object"),
        (r#""hello""#, "not an object"),
        ("null", "not an object"),
        (r#"{"tool": "calc"#, "not valid JSON"),
        ("I think so.", "not valid JSON"),
        ("", "not valid JSON"),
        (r#"{"thought": "hm"}"#, "neither"),
    ] {
        let server = Server::script([says(text), says(r#"{"answer": "ok"}"#)]).await;
        let run = server.agent().protocol(Protocol::Json).build().unwrap().run("Go").await.unwrap();
        assert_eq!(run.answer(), Some("ok"));
        assert!(server.last_text(1).starts_with("Error: "));
        assert_has(server.last_text(1), expected);
    }
}

#[tokio::test]
async fn a_call_cut_off_by_length_is_never_run() {
    let native = message(json!({"tool_calls": [call("a", "note", "{}".into())]}), "length");
    let text = message(json!({"content": r#"{"tool": "note", "arguments": {}}"#}), "length");
    for (protocol, cut) in
        [(Protocol::Native, native), (Protocol::Native, text.clone()), (Protocol::Json, text)]
    {
        let (server, log) = (Server::script([cut, says(r#"{"answer": "ok"}"#)]).await, Log::default());
        let agent = server.bare().protocol(protocol).tool(logging_tool("note", &log)).build().unwrap();
        assert_eq!(agent.run("Go").await.unwrap().outcome(), Some(Outcome::Answered));
        assert!(log.all().is_empty());
        assert_has(server.last_text(1), "cut off");
    }
}

#[tokio::test]
async fn nothing_that_the_model_writes_crashes_a_run() {
    let pieces = r#"(\{|\}|\[|\]|:|,|"|"tool"|"name"|"calculate"|"arguments"|"answer"|null|1|é|😀|```|</?think>|<tool_call>|\\| ){0,12}"#;
    let mut runner = TestRunner::deterministic();
    let replies: Vec<_> = (0..800)
        .map(|n| {
            let text = pieces.new_tree(&mut runner).unwrap().current();
            let finish = if n % 11 == 0 { "length" } else { "stop" };
            let calls = if n % 3 == 0 {
                json!([call(&text, ["calculate", &text][n % 2], json!(text))])
            } else {
                json!([])
            };
            message(json!({"content": text, "tool_calls": calls}), finish)
        })
        .collect();
    let server = Server::script(replies).await;
    let agents =
        [Protocol::Native, Protocol::Json].map(|protocol| server.agent().protocol(protocol).build().unwrap());
    for agent in agents.iter().cycle().take(100) {
        let record = agent.run("Go").await.unwrap().record();
        assert!(record.turns <= 8 && record.outcome != Some(Outcome::Failed), "{record:?}");
    }
}

#[tokio::test]
async fn only_the_request_is_retried_and_retry_after_is_honoured() {
    let broken = Reply::Events(vec![json!({"choices": [{"delta": {"content": "par"}}]}).to_string()]);
    let slow_down = Reply::Error(429, json!({"message": "slow down"}), Some("1.5"));
    let script = [calls(&[("note", json!({}))]), broken, slow_down, refuses(500, "oops"), says("ok")];
    let (server, log, started) = (Server::script(script).await, Log::default(), Instant::now());
    let run = server.bare().tool(logging_tool("note", &log)).build().unwrap().run("Go").await.unwrap();

    assert_eq!((run.answer(), run.record().turns, log.all().len()), (Some("ok"), 2, 1));
    assert!(started.elapsed() >= Duration::from_millis(1500));
    assert!(server.requests()[1..].windows(2).all(|pair| pair[0] == pair[1]));
    assert!(run.record().usage_estimated && run.record().input_tokens > 200, "the lost reply is charged");
}

#[tokio::test]
async fn what_a_retry_cannot_mend_fails_at_once_with_its_cause() {
    let quota = json!({"message": "no credit", "type": "insufficient_quota", "code": "insufficient_quota"});
    for (reply, cause) in [
        (Reply::Error(429, quota, None), "insufficient_quota"),
        (refuses(401, "bad key"), "401 Unauthorized: bad key"),
        (refuses(400, "the context length is 8; your tools take 90"), "context length"),
        (
            Reply::Error(429, json!("later"), Some("Fri, 31 Dec 2100 23:59:59 GMT")),
            "would pass the time limit",
        ),
    ] {
        let server = Server::script([reply]).await;
        let record = server.agent().build().unwrap().run("Go").await.unwrap().record();
        assert_eq!((record.outcome, server.requests().len()), (Some(Outcome::Failed), 1));
        assert_has(record.error.unwrap(), cause);
    }
}

#[tokio::test]
async fn a_server_that_refuses_max_tokens_past_its_context_is_asked_for_less() {
    for (room, outcome, last) in [(1500, Outcome::Answered, 1024), (0, Outcome::Failed, 64)] {
        let server = Server::with(move |request| match request["max_tokens"].as_u64().unwrap() {
            asked if asked <= room => says("ok"),
            asked => refuses(
                400,
                &format!("The maximum context length is 2048. You requested {asked} output tokens."),
            ),
        })
        .await;
        let run = server.agent().build().unwrap().run("Go").await.unwrap();
        assert_eq!(run.outcome(), Some(outcome));
        assert_eq!(server.requests().pop().unwrap()["max_tokens"], last);
    }
}

#[tokio::test]
async fn retries_end_and_the_failed_run_can_be_resumed() {
    let script = [computes("1")].into_iter().chain(vec![refuses(503, "busy"); 5]).chain([says("ok")]);
    let server = Server::script(script).await;
    let agent = server.agent().build().unwrap();
    let failed = agent.run("Go").await.unwrap();
    assert_eq!((failed.outcome(), server.requests().len()), (Some(Outcome::Failed), 6));
    let record = agent.resume(failed).await.unwrap().record();
    assert_eq!((record.outcome, record.tools.len(), record.error), (Some(Outcome::Answered), 1, None));
}

#[tokio::test]
async fn the_time_limit_ends_a_wait_for_the_server_or_a_tool() {
    for first in [Reply::Hang, calls(&[("hangs", json!({}))])] {
        let server = Server::script([first]).await;
        let agent = server.bare().tool(tool("hangs", std::future::pending));
        let agent =
            agent.limits(limits(|limits| limits.max_time = Duration::from_millis(300))).build().unwrap();
        assert_has(agent.run("Go").await.unwrap().record().error.unwrap(), "time limit");
    }
}

#[tokio::test]
async fn with_several_models_one_must_be_named() {
    let server = Server::listing(json!([{"id": "a"}, {"id": "b"}]), |_| says("ok")).await;
    assert_has(
        server.bare().build().unwrap().run("Go").await.unwrap().record().error.unwrap(),
        "name one: a, b",
    );
    assert_eq!(server.bare().model("b").build().unwrap().run("Go").await.unwrap().answer(), Some("ok"));

    let server =
        Server::listing(json!([{"id": "e", "type": "embedding"}, {"id": "b"}]), |_| says("ok")).await;
    assert_eq!(server.bare().build().unwrap().run("Go").await.unwrap().record().model, "b");
}

#[test]
fn a_wrong_definition_is_refused_before_any_run() {
    let named = |name: &str| logging_tool(name, &Log::default());
    let fault = |tools: Vec<Tool>| {
        Agent::builder("http://localhost/v1").tools(tools).build().unwrap_err().to_string()
    };
    assert_has(fault(vec![named("two words")]), "its name must be");
    assert_has(fault(vec![named("a"), named("a")]), "two tools are named");
    assert_has(
        fault(vec![Tool::new("a", "Takes a number.", |n: u8| async move { Ok(n) })]),
        "must be an object",
    );
    assert_has(Agent::builder("localhost:8000").build().unwrap_err().to_string(), "should look like");
}

#[tokio::test]
async fn a_whole_number_reaches_the_tool_as_an_integer() {
    let log = Log::default();
    logging_tool("note", &log).call(json!({"n": 1042.0, "all": [-3.0, 2.5, "1.0"]})).await.unwrap();
    assert_eq!(log.all(), [json!({"n": 1042, "all": [-3, 2.5, "1.0"]})]);
}

#[tokio::test]
async fn an_answer_schema_must_constrain_and_may_come_wrapped() {
    let wrapped = json!({"name": "count", "strict": true, "schema": {"type": "object", "required": ["n"]}});
    for schema in [json!({"type": "json_schema", "json_schema": wrapped}), wrapped] {
        let server = Server::script([says("{}"), says(r#"{"n":1}"#)]).await;
        let run = server.bare().answer_schema(schema).build().unwrap().run("Go").await.unwrap();
        assert_eq!(run.answer(), Some(r#"{"n":1}"#));
    }
    let builder = Agent::builder("http://localhost/v1").answer_schema(json!({"name": "string"}));
    assert_has(builder.build().unwrap_err().to_string(), "constrains nothing");
}
