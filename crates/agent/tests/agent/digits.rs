//! A number with more digits than a float holds reaches its tool, the history and the answer whole.

use pavio_agent::{Decision, Protocol, Run, Tool};
use serde_json::json;

use crate::declared_tools::{command, echo, http};
use crate::server::*;

const ICCID: &str = "89550312345678901234";

/// A call of `tool` as the API has it, with its arguments as an object, and in the JSON protocol.
fn ways_to_call(tool: &str, arguments: &str) -> [(Protocol, Reply); 3] {
    let native = message(json!({"tool_calls": [call("a", tool, arguments.into())]}), "tool_calls");
    let function = format!(r#"{{"name": "{tool}", "arguments": {arguments}}}"#);
    let as_object =
        format!(r#"{{"choices": [{{"message": {{"tool_calls": [{{"function": {function}}}]}}}}]}}"#);
    [
        (Protocol::Native, native),
        (Protocol::Native, Reply::Text(as_object)),
        (Protocol::Json, says(&function)),
    ]
}

#[cfg(unix)]
#[tokio::test]
async fn every_kind_of_tool_gets_the_digits_even_from_a_stored_run() {
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    struct Card {
        iccid: u128,
    }
    let (host, folder) = (listen(echo()).await, tempfile::tempdir().unwrap());
    let parameters = json!({"iccid": {"type": "integer"}, "fee": {"type": "number"}});
    let request =
        |url: String, method| http(json!({"url": url, "method": method, "parameters": parameters})).unwrap();
    let program = json!({"command": ["echo", "{iccid}", "{fee}"], "parameters": parameters});
    let fee = "12345678901234567.89";
    for (tool, result) in [
        (Tool::new("typed", "For tests.", |card: Card| async move { Ok(card.iccid) }), ICCID.to_owned()),
        (
            Tool::with_schema("any", "For tests.", json!({"type": "object"}), |it| async move {
                Ok(it["iccid"].clone())
            }),
            ICCID.into(),
        ),
        (command(program, folder.path()).unwrap(), format!("{ICCID} {fee}")),
        (request(format!("{host}/{{iccid}}"), "DELETE"), format!("DELETE /{ICCID}?fee={fee} ")),
        (request(host.clone(), "POST"), format!(r#"POST / {{"fee":{fee},"iccid":{ICCID}}}"#)),
    ] {
        for (protocol, reply) in ways_to_call(tool.name(), &format!(r#"{{"iccid": {ICCID}, "fee": {fee}}}"#))
        {
            let server = Server::script([reply, says(r#"{"answer": "ok"}"#)]).await;
            let agent = server.bare().protocol(protocol).tool(tool.clone()).build().unwrap();
            let parked: Run = serde_json::from_value(json!(agent.run("Go").await.unwrap())).unwrap();
            let pending = parked.pending().remove(0);
            assert_eq!(pending.arguments["iccid"], ICCID);
            agent.decide(parked, &pending.id, Decision::Approve).await.unwrap();
            assert_eq!(server.last_text(1), result);
            assert_eq!(
                server.requests()[1].to_string().matches(ICCID).count(),
                2,
                "the history has the call as it was"
            );
        }
    }
}

#[tokio::test]
async fn a_typed_answer_keeps_its_digits() {
    let server =
        Server::script([says(&format!("{{\n \"iccid\": {ICCID}, \"note\": \"a  \\\" 1\"\n}}"))]).await;
    let schema = json!({"properties": {"iccid": {"type": "integer"}}});
    let run = server.bare().answer_schema(schema).build().unwrap().run("Go").await.unwrap();
    assert_eq!(run.answer().unwrap(), format!(r#"{{"iccid":{ICCID},"note":"a  \" 1"}}"#));
    assert_eq!(run.record().answer.unwrap()["iccid"], ICCID);
}
