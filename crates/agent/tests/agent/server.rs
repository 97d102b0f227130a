//! An OpenAI-compatible server that replies as a test tells it to, and keeps the requests.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use pavio_agent::{Agent, Builder, Event, Limits, Tool};
use serde_json::{Value, json};

#[derive(Clone)]
pub enum Reply {
    Body(Value),
    /// For JSON that a `Value` cannot hold.
    Text(String),
    Error(u16, Value, Option<&'static str>),
    Events(Vec<String>),
    Hang,
}

pub fn message(message: Value, finish: &str) -> Reply {
    let choice = json!({"index": 0, "message": message, "finish_reason": finish});
    Reply::Body(
        json!({"model": "m-2026", "choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}),
    )
}

pub fn says(text: &str) -> Reply {
    message(json!({"role": "assistant", "content": text}), "stop")
}

pub fn call(id: &str, name: &str, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// Calls with blank ids.
pub fn calls(calls: &[(&str, Value)]) -> Reply {
    let calls: Vec<_> =
        calls.iter().map(|(name, arguments)| call("", name, arguments.to_string().into())).collect();
    message(json!({"role": "assistant", "content": null, "tool_calls": calls}), "tool_calls")
}

pub fn computes(expression: &str) -> Reply {
    calls(&[("calculate", json!({"expression": expression}))])
}

pub fn stream(deltas: &[Value], finish: &str) -> Reply {
    let mut events: Vec<_> =
        deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]}).to_string()).collect();
    events.push(json!({"choices": [{"delta": {}, "finish_reason": finish}]}).to_string());
    events.push(json!({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}).to_string());
    events.push("[DONE]".into());
    Reply::Events(events)
}

pub fn refuses(status: u16, text: &str) -> Reply {
    Reply::Error(status, json!({"message": text}), Some("0"))
}

pub struct Server {
    pub url: String,
    requests: Log<(HeaderMap, Value)>,
    notices: Log<String>,
}

impl Server {
    pub async fn script(replies: impl IntoIterator<Item = Reply>) -> Self {
        let replies = Mutex::new(Vec::from_iter(replies).into_iter());
        Self::with(move |_| {
            replies.lock().unwrap().next().unwrap_or_else(|| refuses(400, "the script ran out"))
        })
        .await
    }

    pub async fn with(reply: impl Fn(&Value) -> Reply + Send + Sync + 'static) -> Self {
        Self::listing(json!([{"id": "m"}]), reply).await
    }

    pub async fn listing(models: Value, reply: impl Fn(&Value) -> Reply + Send + Sync + 'static) -> Self {
        let (requests, reply) = (Log::default(), Arc::new(reply));
        let log = requests.clone();
        let chat = move |headers: HeaderMap, Json(body): Json<Value>| {
            let reply = reply(&body);
            log.push((headers, body));
            respond(reply)
        };
        let routes = Router::new()
            .route("/v1/models", get(Json(json!({"object": "list", "data": models}))))
            .route("/v1/chat/completions", post(chat));
        Self { url: format!("{}/v1", listen(routes).await), requests, notices: Log::default() }
    }

    /// With no tools.
    pub fn bare(&self) -> Builder {
        let notices = self.notices.clone();
        Agent::builder(&self.url).on_event(move |event| {
            if let Event::Notice { text, .. } = event {
                notices.push(text.into());
            }
        })
    }

    /// With the calculator.
    pub fn agent(&self) -> Builder {
        self.bare().tool(pavio_agent::tools::calculate())
    }

    pub fn requests(&self) -> Vec<Value> {
        self.requests.all().into_iter().map(|(_, body)| body).collect()
    }

    pub fn header(&self, request: usize, name: &str) -> String {
        self.requests.all()[request].0[name].to_str().unwrap().into()
    }

    /// The text of each message of a request.
    pub fn texts(&self, request: usize) -> Vec<String> {
        texts(&self.requests()[request])
    }

    pub fn last_text(&self, request: usize) -> String {
        self.texts(request).pop().unwrap()
    }

    pub fn notices(&self) -> String {
        self.notices.all().join("\n")
    }
}

pub fn texts(request: &Value) -> Vec<String> {
    let messages = request["messages"].as_array().unwrap();
    messages.iter().map(|message| message["content"].as_str().unwrap_or_default().into()).collect()
}

async fn respond(reply: Reply) -> Response {
    match reply {
        Reply::Body(body) => Json(body).into_response(),
        Reply::Text(body) => body.into_response(),
        Reply::Error(status, error, retry_after) => {
            let mut response =
                (StatusCode::from_u16(status).unwrap(), Json(json!({"error": error}))).into_response();
            if let Some(delay) = retry_after {
                response.headers_mut().insert("retry-after", delay.parse().unwrap());
            }
            response
        }
        Reply::Events(events) => {
            let body: String = events.iter().map(|event| format!("data: {event}\r\n\r\n")).collect();
            ([("content-type", "text/event-stream")], format!(": ping\n\n{body}")).into_response()
        }
        Reply::Hang => std::future::pending().await,
    }
}

pub async fn listen(routes: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, routes).await });
    url
}

#[derive(Clone)]
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone> Log<T> {
    pub fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

/// A read-only tool that takes any arguments, and logs them.
pub fn logging_tool(name: &str, log: &Log<Value>) -> Tool {
    let log = log.clone();
    Tool::with_schema(name, "For tests.", json!({"type": "object"}), move |arguments| {
        log.push(arguments);
        async { Ok("done") }
    })
    .read_only()
}

pub fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    limits.max_time = Duration::from_secs(120);
    change(&mut limits);
    limits
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}
