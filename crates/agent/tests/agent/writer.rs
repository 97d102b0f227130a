use pavio_agent::{Outcome, Protocol};
use serde_json::json;

use crate::server::*;

#[tokio::test]
async fn a_repeat_or_a_cycle_goes_to_the_writer() {
    for script in
        [vec![computes("1+1"), computes("1+1")], vec![computes("1+1"), computes("5"), computes("1+1")]]
    {
        let picks = script.len();
        let server = Server::script(script.into_iter().chain([says("Two.")])).await;
        let run = server.agent().build().unwrap().run("What is 1+1?").await.unwrap();
        assert_eq!((run.outcome(), run.answer()), (Some(Outcome::Answered), Some("Two.")));
        assert_eq!(run.record().tools.len(), picks - 1);
        assert!(server.requests()[picks].get("tools").is_none());
        assert_has(server.last_text(picks), "Result of calculate({\"expression\":\"1+1\"}):\n2");
        assert_has(server.last_text(picks), "What is 1+1?");
    }
}

#[tokio::test]
async fn the_outcome_is_loop_only_if_the_writer_gives_no_answer() {
    for writer in
        [says(" "), computes("1+1"), says(r#"{"tool": "calculate", "arguments": {"expression": "1+1"}}"#)]
    {
        let server = Server::script([computes("1+1"), computes("1+1"), writer]).await;
        let run = server.agent().build().unwrap().run("Go").await.unwrap();
        assert_eq!((run.outcome(), run.answer(), run.record().turns), (Some(Outcome::Loop), None, 3));
    }
}

#[tokio::test]
async fn a_typed_answer_is_checked_and_rewritten_until_it_fits() {
    #[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
    struct Total {
        total: u32,
    }
    let script =
        [computes("1+1"), says("It is 2."), says(r#"{"total": "2"}"#), says("```json\n{\"total\": 2}\n```")];
    let server = Server::script(script).await;
    let run = server.agent().answer_type::<Total>().build().unwrap().run("Go").await.unwrap();
    assert_eq!(run.answer_as::<Total>().unwrap(), Total { total: 2 });
    assert_eq!(run.record().answer, Some(json!({"total": 2})));
    assert_eq!(
        server.requests()[2]["response_format"]["json_schema"]["schema"]["required"],
        json!(["total"])
    );
    assert_has(server.last_text(3), r#"total: "2" is not of type "integer""#);
}

#[tokio::test]
async fn a_draft_that_narrates_or_miscalculates_goes_to_the_writer_which_is_corrected_once() {
    for draft in ["The function `calculate` returned 48.", "48 * 37 = 1618"] {
        let script = [computes("48"), says(draft), says("48 * 37 = 1856."), says("48 * 37 = 1775.")];
        let server = Server::script(script.clone()).await;
        assert_eq!(
            server.agent().build().unwrap().run("Go").await.unwrap().answer(),
            Some("48 * 37 = 1775.")
        );
        assert_has(server.last_text(3), "48 * 37 is 1776, not 1856");

        let hurried = Server::script(script).await.agent().limits(limits(|limits| limits.max_turns = 2));
        assert_eq!(hurried.build().unwrap().run("Go").await.unwrap().answer(), Some(draft));
    }
}

#[tokio::test]
async fn a_draft_that_skips_the_calculator_or_declines_by_rote_goes_to_the_writer() {
    let server =
        Server::script([calls(&[("count", json!({}))]), says("It is 24."), says("14 + 100 = 114.")]).await;
    let agent = server.agent().tool(logging_tool("count", &Log::default())).build().unwrap();
    assert_eq!(agent.run("Count, and add 100").await.unwrap().answer(), Some("14 + 100 = 114."));

    let server =
        Server::script([says("The query cannot be answered with the provided tools."), says("Oi!")]).await;
    assert_eq!(server.agent().build().unwrap().run("Olá").await.unwrap().answer(), Some("Oi!"));
    assert_eq!(server.texts(1), ["Olá"]);
}

#[tokio::test]
async fn the_writer_may_ask_once_for_a_fact_which_only_a_read_can_fetch() {
    for (protocol, pick, runs) in [
        (Protocol::Native, calls(&[("look", json!({"at": "b"}))]), 2),
        (Protocol::Json, says(r#"{"tool": "look", "arguments": {"at": "b"}}"#), 2),
        (Protocol::Native, calls(&[("look", json!({}))]), 1),
        (Protocol::Native, calls(&[("pay", json!({}))]), 1),
        (Protocol::Native, says("No tool fits."), 1),
    ] {
        let look = calls(&[("look", json!({}))]);
        let script = [look.clone(), look, says("Missing: look at b."), pick, says("Missing: more.")];
        let (server, log) = (Server::script(script).await, Log::default());
        let tools = [logging_tool("look", &log), logging_tool("pay", &log).with_side_effects()];
        let run = server.bare().protocol(protocol).tools(tools).build().unwrap().run("Go").await.unwrap();

        assert_eq!((run.answer(), log.all().len()), (Some("Missing: more."), runs));
        assert_eq!(server.last_text(3), "look at b.");
        assert_eq!(server.last_text(4).matches("Result of look").count(), runs);
        assert!(
            server.texts(2).concat().contains("Missing:") && !server.texts(4).concat().contains("Missing:")
        );
    }
}

#[tokio::test]
async fn an_answer_without_the_facts_has_them_fetched() {
    let plea = "I don't have access to your orders.";
    for (question, draft, need) in [
        ("Where is order 7?", plea, Some("Where is order 7?")),
        ("What port is in conf/app.ini?", "Usually 80.", Some("Read conf/app.ini.")),
        ("What is Node.js, at https://example.com/a.txt?", "A runtime.", None),
    ] {
        let script = [says(draft), calls(&[("read_file", json!({}))]), says("Found.")];
        let server = Server::script(script).await;
        let agent = server.bare().tool(logging_tool("read_file", &Log::default())).build().unwrap();
        assert_eq!(agent.run(question).await.unwrap().answer(), Some(need.map_or(draft, |_| "Found.")));
        if let Some(need) = need {
            assert_eq!(
                (&*server.last_text(1), &server.requests()[1]["tool_choice"]),
                (need, &json!("required"))
            );
        }
    }
}

#[tokio::test]
async fn a_miscopied_formula_is_mended_unless_the_model_insists() {
    let server = Server::script([computes("1 + 2 * 3"), computes("1 + 2 * 3"), says("Done.")]).await;
    server.agent().build().unwrap().run("What is (1 + 2) * 3?").await.unwrap();
    assert_has(server.last_text(1), "Result of calculate:\n9");
    assert_has(server.last_text(2), "Result of calculate:\n7");
}
