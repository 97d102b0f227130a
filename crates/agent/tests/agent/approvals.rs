use pavio_agent::{Builder, Decision, Error, Outcome, Run, Store};
use serde_json::{Value, json};

use crate::server::*;

fn shop(server: &Server, log: &Log<Value>) -> Builder {
    server.bare().tool(logging_tool("refund", log).with_side_effects()).tool(logging_tool("look", log))
}

fn two_refunds() -> Reply {
    calls(&[("refund", json!({"order": 1})), ("refund", json!({"order": 2}))])
}

#[tokio::test]
async fn a_decision_binds_to_one_call() {
    let (server, log) = (Server::script([two_refunds(), says("ok")]).await, Log::default());
    let agent = shop(&server, &log).build().unwrap();
    let run = agent.run("Go").await.unwrap();
    assert_eq!(
        (run.outcome(), run.pending().len(), log.all().len()),
        (Some(Outcome::AwaitingApproval), 2, 0)
    );

    let run: Run = serde_json::from_str(&serde_json::to_string(&run).unwrap()).unwrap();
    let run = agent.decide(run, "call_2", Decision::Approve).await.unwrap();
    assert_eq!(log.all(), [json!({"order": 2})]);
    assert_eq!(
        (run.outcome(), &run.pending()[0].arguments),
        (Some(Outcome::AwaitingApproval), &json!({"order": 1}))
    );
    let again = agent.decide(run.clone(), "call_2", Decision::Approve).await.unwrap_err();
    assert_has(again.to_string(), "these do: call_1");

    let run = agent.decide(run, "call_1", Decision::Deny).await.unwrap();
    assert_eq!((run.answer(), log.all().len()), (Some("ok"), 1));
    assert_has(&server.texts(1)[2], "Error: The user denied");
}

#[tokio::test]
async fn an_approval_does_not_cover_a_later_call_under_the_same_id() {
    let refund = |order: u8| {
        message(json!({"tool_calls": [call("x", "refund", json!({"order": order}))]}), "tool_calls")
    };
    let (server, log) = (Server::script([refund(1), refund(2)]).await, Log::default());
    let agent = shop(&server, &log).build().unwrap();
    let run = agent.decide(agent.run("Go").await.unwrap(), "x", Decision::Approve).await.unwrap();
    assert_eq!((log.all(), run.pending()[0].id.as_str()), (vec![json!({"order": 1})], "call_2"));
}

#[tokio::test]
async fn a_stale_copy_of_a_stored_run_cannot_approve_twice() {
    let (server, log, folder) =
        (Server::script([two_refunds()]).await, Log::default(), tempfile::tempdir().unwrap());
    let agent = shop(&server, &log).store(Store::new(&folder)).build().unwrap();
    let run = agent.run("Go").await.unwrap();
    let approve = || agent.decide(run.clone(), "call_1", Decision::Approve);
    let (first, second) = tokio::join!(approve(), approve());
    assert!(first.is_ok() != second.is_ok());
    assert!(matches!(approve().await, Err(Error::NotPending { .. })));
    assert_eq!(log.all().len(), 1);
}

#[tokio::test]
async fn calls_keep_their_order_around_a_side_effect_and_it_is_not_repeated() {
    let (look, refund) = (("look", json!({"at": 1})), ("refund", json!({"order": 1})));
    let script = [calls(&[look.clone(), refund.clone(), look]), calls(&[refund]), says("ok")];
    let (server, log) = (Server::script(script).await, Log::default());
    let agent = shop(&server, &log).on_approval(|_| async { Some(Decision::Approve) }).build().unwrap();
    assert_eq!(agent.run("Go").await.unwrap().answer(), Some("ok"));
    assert_eq!(log.all(), [json!({"at": 1}), json!({"order": 1}), json!({"at": 1})]);
}

#[tokio::test]
async fn a_dry_run_shows_side_effects_and_makes_none_even_when_resumed() {
    let script = [calls(&[("look", json!({}))]), refuses(400, "no"), two_refunds(), says("ok")];
    let (server, log) = (Server::script(script).await, Log::default());
    let agent = shop(&server, &log).on_approval(|_| async { Some(Decision::Approve) });
    let failed = agent.clone().dry_run(true).build().unwrap().run("Go").await.unwrap();
    let record = agent.build().unwrap().resume(failed).await.unwrap().record();
    assert_eq!((record.outcome, record.dry_run_calls.len()), (Some(Outcome::Answered), 2));
    assert_eq!((log.all(), record.tools), (vec![json!({})], vec!["look".to_owned()]));
}
