//! The habits of hosted APIs, as their documentation and their users' reports give them.

use pavio_agent::{Outcome, Run};
use serde_json::{Value, json};

use crate::server::*;

#[tokio::test]
async fn reasoning_is_charged_wherever_it_is_counted() {
    let reasoning = |tokens: u32| json!({"reasoning_tokens": tokens});
    for (completion, total, details, charged) in [
        (10, json!(1000), json!(null), 1000),
        (10, json!(1000), reasoning(890), 1000),
        (10, json!(null), reasoning(890), 1000),
        (900, json!(1000), reasoning(890), 1000),
        (10, json!(110), json!(null), 110),
    ] {
        let usage = json!({"prompt_tokens": 100, "completion_tokens": completion, "total_tokens": total,
            "completion_tokens_details": details});
        let server = Server::script([Reply::Body(
            json!({"choices": [{"message": {"content": "ok"}}], "usage": usage}),
        )])
        .await;
        let agent = server.bare().default_price("1,1".parse().unwrap()).build().unwrap();
        let record = agent.run("Go").await.unwrap().record();
        assert_eq!(record.input_tokens + record.output_tokens, charged, "{usage}");
        assert_eq!(record.cost, pavio_agent::Decimal::new(charged as i64, 6));
    }
}

#[tokio::test]
async fn a_withheld_reply_is_a_failure_that_names_its_cause_and_calls_nothing() {
    let calling = json!({"tool_calls": [call("a", "calculate", json!({"expression": "1"}))]});
    let broken = json!({"message": {"content": "It is"}, "finish_reason": "error", "error": {"message": "Provider disconnected"}});
    for (reply, cause) in [
        (message(json!({"content": "It is"}), "content_filter"), "content_filter"),
        (message(calling, "content_filter"), "content_filter"),
        (Reply::Body(json!({"choices": [broken]})), "error: Provider disconnected"),
        (message(json!({"content": null, "refusal": "I cannot help."}), "stop"), "refusal: I cannot help."),
        (message(json!({"content": [{"type": "refusal", "refusal": "No."}]}), "stop"), "refusal: No."),
        (stream(&[json!({"refusal": "I can"}), json!({"refusal": "not."})], "stop"), "refusal: I cannot."),
        (stream(&[json!({"content": "It is"})], "error"), "with error"),
    ] {
        let server = Server::script([reply, message(json!({"content": "ok", "refusal": null}), "eos")]).await;
        let agent = server.agent().build().unwrap();
        let run = agent.run("Go").await.unwrap();
        assert_eq!((run.outcome(), run.answer(), run.record().tools.len()), (Some(Outcome::Failed), None, 0));
        assert_has(run.record().error.unwrap(), cause);
        assert_eq!(agent.resume(run).await.unwrap().answer(), Some("ok"));
    }
}

/// The fields beside its calls with which `reply` goes back, after the run has been stored and read again.
async fn sent_back(reply: Reply) -> Value {
    let server = Server::script([reply, refuses(400, "later"), says("ok")]).await;
    let agent = server.agent().build().unwrap();
    let stored: Run = serde_json::from_value(json!(agent.run("Go").await.unwrap())).unwrap();
    agent.resume(stored).await.unwrap();
    let mut message = server.requests()[2]["messages"][1].clone();
    message
        .as_object_mut()
        .unwrap()
        .retain(|name, _| !["role", "content", "tool_calls"].contains(&name.as_str()));
    message
}

#[tokio::test]
async fn reasoning_goes_back_as_it_came() {
    let calls = json!([call("a", "calculate", json!({"expression": "1"}))]);
    let signed = json!({"type": "reasoning.text", "text": "Let me add.", "index": 0, "signature": "c2ln"});
    let encrypted = json!({"type": "reasoning.encrypted", "data": "ZW5j", "index": 1});
    let open_router = json!({"reasoning": "Let me add.", "reasoning_details": [signed, encrypted]});
    for fields in
        [json!({"reasoning_content": ""}), json!({"reasoning": "Hm."}), open_router.clone(), json!({})]
    {
        let mut whole = fields.clone();
        (whole["tool_calls"], whole["annotations"]) = (calls.clone(), json!([]));
        assert_eq!(sent_back(message(whole, "tool_calls")).await, fields);
    }

    let piece = |text: &str| json!({"reasoning": text, "reasoning_details": [{"type": "reasoning.text", "text": text, "index": 0, "signature": ""}]});
    let signature = json!({"type": "reasoning.text", "index": 0, "signature": "c2ln"});
    let last = json!({"reasoning": null, "reasoning_details": [signature, encrypted], "tool_calls": calls});
    assert_eq!(sent_back(stream(&[piece("Let me"), piece(" add."), last], "tool_calls")).await, open_router);
}

#[tokio::test]
async fn a_gateways_error_shows_the_providers_own() {
    let error =
        json!({"message": "Provider returned error", "code": 400, "metadata": {"raw": "prompt is too long"}});
    let server = Server::script([Reply::Error(400, error, None)]).await;
    let record = server.agent().build().unwrap().run("Go").await.unwrap().record();
    assert_has(record.error.unwrap(), "Provider returned error: prompt is too long");
}

#[tokio::test]
async fn only_a_server_that_takes_no_tools_switches_the_protocol() {
    for (complaint, switches) in [
        ("library/gemma3:4b does not support tools", true),
        ("No endpoints found that support tool use.", true),
        ("tools is not supported in this model.", true),
        ("`tool calling` is not supported with this model", true),
        ("Function calling is not enabled for this model", true),
        ("Unrecognized request argument supplied: tools", true),
        ("\"auto\" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set", true),
        ("tools param requires --jinja flag", true),
        ("Invalid schema for function 'find': 'oneOf' is not supported.", false),
        ("Failed to call a function. Please adjust your prompt.", false),
        ("Function call is missing a thought_signature", false),
        ("tools.0.function.strict: Extra inputs are not permitted", false),
        ("An assistant message with 'tool_calls' must be followed by tool messages", false),
    ] {
        let server = Server::script([refuses(400, complaint), says(r#"{"answer": "ok"}"#)]).await;
        let agent = server.agent().build().unwrap();
        let run = agent.run("Go").await.unwrap();
        assert_eq!(run.outcome() == Some(Outcome::Answered), switches, "{complaint}");
        agent.run("Again").await.unwrap();
        assert_eq!(server.requests().pop().unwrap().get("tools").is_none(), switches, "{complaint}");
    }
}

#[tokio::test]
async fn a_rate_limit_is_tried_again_more_often_than_a_fault() {
    let server = Server::script(vec![refuses(429, "slow down"); 8].into_iter().chain([says("ok")])).await;
    assert_eq!(server.bare().build().unwrap().run("Go").await.unwrap().answer(), Some("ok"));
}
