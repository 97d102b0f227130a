use std::sync::atomic::{AtomicU32, Ordering};

use pavio_agent::{Budget, Decimal, Outcome, Price, Tool};
use serde_json::{Value, json};

use crate::server::*;

fn price(text: &str) -> Price {
    text.parse().unwrap()
}

fn amount(text: &str) -> Decimal {
    text.parse().unwrap()
}

/// Never answers, and bills the most that it could: a token for each byte of the messages, and all of `max_tokens`.
async fn spendthrift() -> Server {
    let count = AtomicU32::new(0);
    Server::with(move |request| {
        let Reply::Body(mut body) = computes(&count.fetch_add(1, Ordering::Relaxed).to_string()) else {
            unreachable!()
        };
        let input = request["messages"].to_string().len() + request["tools"].to_string().len();
        body["usage"] = json!({"prompt_tokens": input, "completion_tokens": request["max_tokens"]});
        Reply::Body(body)
    })
    .await
}

#[tokio::test]
async fn cost_is_exact_and_priced_by_the_model_asked_for() {
    let server = Server::script([computes("1"), says("ok")]).await;
    let agent =
        server.agent().price("m", price("0.10,0.40")).price("m-2026", price("99,99")).build().unwrap();
    assert_eq!(json!(agent.run("Go").await.unwrap().record())["cost"], "0.000028");
}

#[tokio::test]
async fn published_prices_are_used_and_a_missing_one_is_announced() {
    let models =
        json!([{"id": "a", "pricing": {"input": "2", "output": "3.5", "currency": "BRL"}}, {"id": "b"}]);
    let server = Server::listing(models, |_| says("ok")).await;
    let record = async |agent: pavio_agent::Builder| agent.build().unwrap().run("Go").await.unwrap().record();

    let published = record(server.bare().model("a")).await;
    assert_eq!((published.cost, published.currency.as_deref()), (amount("0.000235"), Some("BRL")));
    assert_eq!(record(server.bare().model("a").price("a", price("1,1"))).await.cost, amount("0.00011"));
    assert_has(record(server.bare().model("a").currency("usd")).await.error.unwrap(), "prices a in BRL");
    assert_eq!(server.notices(), "");
    assert_eq!(record(server.bare().model("b")).await.unpriced_models, ["b"]);
    assert_has(server.notices(), "no price is known for b");
}

#[tokio::test]
async fn a_cap_that_was_asked_for_needs_a_price_for_every_model() {
    let server = Server::with(|_| says("ok")).await;
    let capped = server.bare().limits(limits(|limits| limits.max_cost = amount("0.01")));
    let half_priced = capped.clone().price("m", price("1,1")).writer_model("large");
    for (agent, model) in
        [(capped, "m"), (server.bare().budget(Budget::new(amount("1"))), "m"), (half_priced, "large")]
    {
        let record = agent.build().unwrap().run("Go").await.unwrap().record();
        assert!(record.outcome == Some(Outcome::Failed) && record.lacks_price());
        assert_has(record.error.unwrap(), &format!("no price is known for {model},"));
    }
    assert!(server.requests().is_empty());
}

#[tokio::test]
async fn missing_usage_is_estimated_and_flagged() {
    for usage in [Value::Null, json!({"prompt_tokens": 0, "completion_tokens": 0})] {
        let reply =
            Reply::Body(json!({"choices": [{"message": {"content": "x".repeat(30)}}], "usage": usage}));
        let server = Server::script([reply]).await;
        let agent = server.bare().default_price(price("1,1")).build().unwrap();
        let record = agent.run("y".repeat(300)).await.unwrap().record();
        assert!(record.usage_estimated && record.cost > Decimal::ZERO);
        assert!((100..150).contains(&record.input_tokens) && record.output_tokens == 10, "{record:?}");
        assert_has(server.notices(), "estimated");
    }
}

#[tokio::test]
async fn turns_run_out_at_eight_and_more_can_be_granted() {
    let server = spendthrift().await;
    let run = server.agent().build().unwrap().run("Go").await.unwrap();
    assert_eq!((run.outcome(), server.requests().len()), (Some(Outcome::MaxTurns), 8));
    let more = server.agent().limits(limits(|limits| limits.max_turns = 10)).build().unwrap();
    assert_eq!(more.resume(run).await.unwrap().record().turns, 10);
}

#[tokio::test]
async fn the_cost_limit_is_never_overspent() {
    for (cap, requests) in [("0", 0), ("0.001", 0), ("0.02", 1), ("0.2", 2), ("0.50", 3)] {
        let server = spendthrift().await;
        let agent = server
            .agent()
            .default_price(price("10,40"))
            .limits(limits(|limits| limits.max_cost = amount(cap)));
        let record = agent.build().unwrap().run("Go").await.unwrap().record();
        assert_eq!((record.outcome, server.requests().len()), (Some(Outcome::MaxCost), requests), "{cap}");
        assert!(record.cost <= amount(cap), "{} of {cap}", record.cost);
        assert!(server.requests().last().is_none_or(|last| last["max_tokens"].as_u64() < Some(4096)));
    }
}

#[tokio::test]
async fn the_token_limit_is_never_passed() {
    for cap in [10, 2000, 9000] {
        let agent = spendthrift().await.agent().limits(limits(|limits| limits.max_tokens = cap));
        let record = agent.build().unwrap().run("Go").await.unwrap().record();
        assert_eq!(record.outcome, Some(Outcome::MaxTokens));
        assert!(record.input_tokens + record.output_tokens <= cap);
    }
}

#[tokio::test]
async fn an_answer_that_is_cut_short_names_the_limit_that_cut_it() {
    let server = Server::with(|_| message(json!({"content": "It is"}), "length")).await;
    for (rate, outcome) in [("0,1", Outcome::MaxTokens), ("0,1000", Outcome::MaxCost)] {
        let run = server.agent().default_price(price(rate)).build().unwrap().run("Go").await.unwrap();
        assert_eq!((run.outcome(), run.answer()), (Some(outcome), Some("It is")));
    }
}

#[tokio::test]
async fn concurrent_runs_never_overspend_a_shared_budget() {
    let budget = Budget::new(amount("1"));
    let agent =
        spendthrift().await.agent().default_price(price("10,40")).budget(budget.clone()).build().unwrap();
    let runs = futures::future::try_join_all((0..50).map(|_| agent.run("Go"))).await.unwrap();
    let spent: Decimal = runs.iter().map(|run| run.record().cost).sum();
    assert!(amount("0.98") < spent && spent <= amount("1"), "{spent}");
    assert_eq!(budget.left(), amount("1") - spent);
}

#[tokio::test]
async fn others_reservations_delay_a_run_and_do_not_stop_it() {
    // Each request reserves about 0.17 and costs 0.0014, so only one fits at a time.
    let server = Server::with(|_| says("ok")).await;
    let agent =
        server.bare().default_price(price("10,40")).budget(Budget::new(amount("0.25"))).build().unwrap();
    let runs = futures::future::try_join_all((0..20).map(|_| agent.run("Go"))).await.unwrap();
    assert!(runs.iter().all(|run| run.answer() == Some("ok")));
    assert!(server.requests().iter().all(|request| request["max_tokens"] == 4096));
}

#[tokio::test]
async fn keep_last_drops_whole_exchanges_and_keeps_the_question() {
    let pair = calls(&["2", "3"].map(|n| ("calculate", json!({"expression": n}))));
    let server = Server::script([computes("1"), pair, says("ok")]).await;
    server.agent().system("Be brief.").keep_last(1).build().unwrap().run("Go").await.unwrap();
    assert_eq!(server.texts(2), ["Be brief.", "Go", "", "2", "3"]);
}

#[tokio::test]
async fn a_big_result_is_summarised_once_and_that_costs() {
    let big =
        Tool::with_schema("big", "Long.", json!({"type": "object"}), |_| async { Ok("word ".repeat(100)) });
    let server =
        Server::script([calls(&[("big", json!({}))]), says("Words."), computes("1"), says("ok")]).await;
    let agent = server.agent().tool(big.read_only()).summarise_over(100).summary_model("cheap");
    let agent = agent.price("m", price("10,10")).price("cheap", price("1,1")).build().unwrap();
    let record = agent.run("Go").await.unwrap().record();

    assert_eq!(server.requests()[1]["model"], "cheap");
    assert_has(server.last_text(1), "word word");
    assert_eq!(server.texts(3)[2..], ["Summary of the result:\nWords.", "", "1"]);
    assert_eq!((record.turns, record.cost), (3, amount("0.00341")));
}

#[tokio::test]
async fn a_cheap_model_picks_and_a_large_one_writes() {
    let server = Server::script([computes("6*7"), says("draft"), says("It is 42.")]).await;
    let agent = server.agent().writer_model("large").price("m", price("1,1")).price("large", price("10,10"));
    let run = agent.build().unwrap().run("Go").await.unwrap();
    assert_eq!(run.answer(), Some("It is 42."));
    let usage: Vec<_> =
        run.record().usage.into_iter().map(|usage| (usage.model, usage.cost.unwrap())).collect();
    assert_eq!(usage, [("m".into(), amount("0.00022")), ("large".into(), amount("0.0011"))]);
    assert!(server.requests()[2].get("tools").is_none());
}

#[tokio::test]
async fn lost_replies_cannot_pass_a_cap() {
    for (own, shared) in [("0.2", "9"), ("9", "0.2")] {
        let (server, budget) =
            (Server::with(|_| Reply::Events(Vec::new())).await, Budget::new(amount(shared)));
        let agent = server.bare().default_price(price("0,40")).budget(budget.clone());
        let agent = agent.limits(limits(|limits| limits.max_cost = amount(own))).build().unwrap();
        let record = agent.run("Go").await.unwrap().record();
        let granted: Vec<_> = server.requests().iter().map(|request| request["max_tokens"].clone()).collect();
        assert_eq!(granted, [4096, 904]);
        assert_eq!((record.outcome, record.cost), (Some(Outcome::MaxCost), amount("0.2")));
        assert_eq!(budget.left(), amount(shared) - amount("0.2"));
    }
}
