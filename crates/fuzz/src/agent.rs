//! What an agent reads from a model.

use std::sync::{LazyLock, Mutex};

use axum::routing::post;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use pavio_agent::{Agent, Limits, Outcome, Protocol, tools};
use serde_json::json;
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
/// The stand-in model's replies, the next one last.
static REPLIES: Mutex<Vec<String>> = Mutex::new(Vec::new());

static AGENTS: LazyLock<[Agent; 2]> = LazyLock::new(|| {
    let reply = async || {
        let content = REPLIES.lock().unwrap().pop().unwrap_or_else(|| "Done.".into());
        Json(json!({"choices": [{"message": {"content": content}}]}))
    };
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    RUNTIME
        .spawn(axum::serve(listener, Router::new().route("/v1/chat/completions", post(reply))).into_future());
    [Protocol::Native, Protocol::Json].map(|protocol| {
        let mut limits = Limits::default();
        limits.max_turns = 5;
        Agent::builder(&url)
            .model("m")
            .protocol(protocol)
            .limits(limits)
            .tool(tools::calculate())
            .build()
            .unwrap()
    })
});

/// The text is the question, then the replies, with `|` between them. Nothing that a model writes may fail a run.
pub fn run(text: &str) {
    let (question, replies) = text.split_once('|').unwrap_or_default();
    for agent in &*AGENTS {
        *REPLIES.lock().unwrap() = replies.rsplit('|').map(str::to_owned).collect();
        let run = RUNTIME.block_on(agent.run(format!("{question}?"))).unwrap();
        assert_ne!(run.outcome(), Some(Outcome::Failed), "{:?}", run.record().error);
    }
}

/// An exact result must be an expression that gives itself.
pub fn calculate(expression: &str) {
    static TOOL: LazyLock<pavio_agent::Tool> = LazyLock::new(tools::calculate);
    let calculate = |text: &str| RUNTIME.block_on(TOOL.call(json!({"expression": text})));
    if let Ok(result) = calculate(expression)
        && result.parse::<pavio_agent::Decimal>().is_ok()
    {
        assert_eq!(calculate(&result), Ok(result));
    }
}
