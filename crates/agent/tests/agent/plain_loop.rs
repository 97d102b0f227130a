//! The loop is the same for every model: it passes on what the model and the tools say, and guesses nothing.

use pavio_agent::{Decision, Outcome, Tool};
use serde_json::json;

use crate::server::*;

#[tokio::test]
async fn an_answer_stands_whatever_its_words() {
    let read = calls(&[("read_file", json!({"path": "hours.txt"}))]);
    for (question, before, answer) in [
        ("What does console.log do?", None, "It prints to the console."),
        ("What are the opening times?", Some(&read), "From 9 to 17."),
        ("Where is order 7?", None, "I don't have access to your orders."),
        ("Explain it.", Some(&read), "The function `read_file` reads a file."),
        ("Quote the typo.", Some(&read), "48 * 37 = 1618"),
        ("Reply in JSON.", None, r#"{"answer": "42"}"#),
    ] {
        let server = Server::script(before.cloned().into_iter().chain([says(answer)])).await;
        let agent = server.agent().tool(logging_tool("read_file", &Log::default())).build().unwrap();
        assert_eq!(agent.run(question).await.unwrap().answer(), Some(answer));
        assert_eq!(server.requests().len(), 1 + usize::from(before.is_some()));
    }
}

#[tokio::test]
async fn arguments_are_never_changed_and_a_result_comes_alone() {
    let server = Server::script([computes("2+3*4"), says("Done.")]).await;
    server.agent().build().unwrap().run("What is (2+3)*4?").await.unwrap();
    assert_eq!(server.texts(1), ["What is (2+3)*4?", "", "14"]);
}

#[tokio::test]
async fn a_call_is_made_again_for_as_long_as_it_brings_news() {
    for statuses in
        [&["queued", "running", "done"][..], &["running", "running", "running", "packing", "packing", "done"]]
    {
        let polls = Log::default();
        let status = Tool::with_schema("status", "For tests.", json!({"type": "object"}), move |_| {
            polls.push(());
            std::future::ready(Ok(statuses[polls.all().len() - 1]))
        });
        let script = vec![calls(&[("status", json!({}))]); statuses.len()];
        let server = Server::script(script.into_iter().chain([says("It is done.")])).await;
        let run = server.bare().tool(status.read_only()).build().unwrap().run("Wait.").await.unwrap();
        assert_eq!((run.record().tools.len(), &*server.last_text(statuses.len())), (statuses.len(), "done"));
    }
}

#[tokio::test]
async fn the_same_calls_with_the_same_results_are_a_loop_which_the_writer_may_end() {
    for picks in [&["1+1"; 4][..], &["1+1", "5", "1+1", "5", "1+1"]] {
        for (last, outcome) in
            [(says("Two."), Outcome::Answered), (says(" "), Outcome::Loop), (computes("1+1"), Outcome::Loop)]
        {
            let server = Server::script(picks.iter().map(|pick| computes(pick)).chain([last])).await;
            let run = server.agent().build().unwrap().run("What is 1+1?").await.unwrap();
            assert_eq!((run.outcome(), run.record().tools.len()), (Some(outcome), picks.len()));
            assert!(server.requests()[picks.len()].get("tools").is_none());
            assert_has(server.last_text(picks.len()), "Result of calculate({\"expression\":\"1+1\"}):\n2");
        }
    }
}

#[tokio::test]
async fn a_model_that_keeps_asking_for_one_side_effect_gets_it_once() {
    let (server, log) = (Server::with(|_| calls(&[("pay", json!({"to": "ana"}))])).await, Log::default());
    let agent = server.bare().tool(logging_tool("pay", &log).with_side_effects());
    let agent = agent.on_approval(|_| async { Some(Decision::Approve) }).build().unwrap();
    assert_eq!((agent.run("Pay.").await.unwrap().outcome(), log.all().len()), (Some(Outcome::Loop), 1));
}

#[tokio::test]
async fn a_new_tool_needs_approval_until_it_is_marked_read_only() {
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    struct Nothing {}
    let typed = Tool::new("act", "For tests.", |_: Nothing| async { Ok("done") });
    let untyped = Tool::with_schema("act", "For tests.", json!({"type": "object"}), |_| async { Ok("done") });
    let parked = Outcome::AwaitingApproval;
    for (tool, outcome) in
        [(typed.clone(), parked), (untyped, parked), (typed.read_only(), Outcome::Answered)]
    {
        let server = Server::script([calls(&[("act", json!({}))]), says("ok")]).await;
        assert_eq!(
            server.bare().tool(tool).build().unwrap().run("Go").await.unwrap().outcome(),
            Some(outcome)
        );
    }
}

#[tokio::test]
async fn the_temperature_is_the_models_own_unless_it_is_given() {
    let server =
        Server::script([says("ok"), says("ok"), refuses(400, "'temperature' does not support 0.7")]).await;
    server.agent().build().unwrap().run("Go").await.unwrap();
    let given = server.agent().temperature(0.7).build().unwrap();
    given.run("Go").await.unwrap();
    assert_eq!(
        server.requests().iter().map(|it| it.get("temperature")).collect::<Vec<_>>(),
        [None, Some(&json!(0.7))]
    );
    assert_has(given.run("Go").await.unwrap().record().error.unwrap(), "does not support 0.7");
    assert_has(server.agent().temperature(f64::NAN).build().unwrap_err().to_string(), "temperature");
}
