//! Internal to Pavio: one attempt at a request to a hosted API.
//!
//! A [`Failure`] says whether and when to try again. Doing so is the caller's job, as each attempt must pass its limits
//! and go on its record.
//!
//! | module | job |
//! |---|---|
//! | `reply` | reads a reply or a stream |
//! | `gateway` | passes on a body and its reply, without reading them |
//! | `failure` | why there was none |
//! | `quirks` | what a provider has refused, and how to ask it instead |
//! | `json`, `text` | reading what others wrote, and quoting it in messages |

mod failure;
mod gateway;
pub mod json;
mod quirks;
mod reply;
pub mod text;

use std::time::Duration;

use futures::{Stream, StreamExt};
use pavio_api::ChatRequest;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{ClientBuilder, RequestBuilder, Response, Url};
use rust_decimal::Decimal;
use serde_json::Value;

pub use self::failure::{Failure, NO_QUOTA, error_detail};
pub use self::gateway::{Gateway, Provider, Received};
pub use self::quirks::Quirks;
pub use self::reply::Reply;
use crate::text::with_causes;

const MAX_REPLY_BYTES: usize = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    base_url: Url,
}

/// An entry of `/models`.
pub struct Listed {
    pub id: String,
    /// Per million tokens of input, and of output.
    pub price: Option<(Decimal, Decimal)>,
    pub currency: Option<String>,
}

/// A server-sent event.
pub struct Frame {
    pub name: Option<String>,
    pub data: String,
}

impl Client {
    pub fn new(base_url: &str, api_key: Option<&str>, user_agent: &str) -> Result<Self, String> {
        Self::build(reqwest::Client::builder().user_agent(user_agent), base_url, Provider::OpenAi, api_key)
    }

    fn build(
        http: ClientBuilder,
        base_url: &str,
        provider: Provider,
        api_key: Option<&str>,
    ) -> Result<Self, String> {
        let url = Url::parse(base_url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base_url = url
            .ok_or_else(|| format!("the base URL {base_url:?} should look like http://127.0.0.1:8000/v1"))?;
        if base_url.password().is_some() {
            return Err("the base URL holds a password, which would be stored; give an API key".into());
        }
        let mut headers = HeaderMap::new();
        if let Some(key) = api_key.map(str::trim).filter(|key| !key.is_empty()) {
            let (name, value) = match provider {
                Provider::OpenAi => (AUTHORIZATION, format!("Bearer {key}")),
                Provider::Anthropic => (HeaderName::from_static("x-api-key"), key.to_owned()),
            };
            let mut value =
                HeaderValue::try_from(value).map_err(|_| "the API key holds a control character")?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let mut http = http.default_headers(headers).connect_timeout(CONNECT_TIMEOUT);
        // A proxy is another machine: it cannot reach this one's loopback, and should not see the prompts.
        if is_loopback(&base_url) {
            http = http.no_proxy();
        }
        Ok(Self { http: http.build().map_err(|error| with_causes(&error))?, base_url })
    }

    /// The models that can chat, as far as the server says.
    pub async fn models(&self) -> Result<Vec<Listed>, Failure> {
        let response = self.send(self.http.get(self.url("models")).timeout(LIST_TIMEOUT)).await?;
        let body: Value =
            serde_json::from_str(&read_json_text(response).await.map_err(Failure::Lost)?).unwrap_or_default();
        let entries = body["data"].as_array().or(body.as_array()).ok_or(Failure::NotAList)?;
        let embeds = |entry: &Value| entry["type"].as_str().is_some_and(|kind| kind.starts_with("embedding"));
        let listed = entries.iter().filter(|entry| !embeds(entry)).filter_map(|entry| {
            let pricing = &entry["pricing"];
            // Other servers use `pricing` for other units, so only this exact shape is read.
            let amount = |side: &str| pricing[side].as_str()?.parse().ok();
            let price = amount("input").zip(amount("output"));
            let currency = pricing["currency"].as_str().map(Into::into);
            Some(Listed { id: entry["id"].as_str()?.into(), price, currency })
        });
        Ok(listed.collect())
    }

    /// `on_text` sees the reply's text each time that a stream adds to it.
    pub async fn chat(
        &self,
        request: &ChatRequest,
        headers: impl IntoIterator<Item = (String, String)>,
        mut on_text: impl FnMut(&str),
    ) -> Result<Reply, Failure> {
        let request = self.http.post(self.url("chat/completions")).json(request);
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let response = self.send(request).await?;
        if !is_stream(&response) {
            let body = read_json_text(response).await.map_err(Failure::Lost)?;
            return Reply::whole(&body).map_err(Failure::Lost);
        }

        let mut frames = std::pin::pin!(frames(response));
        let mut reply = Reply::default();
        while let Some(frame) = frames.next().await {
            match frame?.data.trim() {
                "" => {}
                "[DONE]" => return Ok(reply),
                chunk => reply.extend(&json::mend_surrogates(chunk)).map_err(Failure::Lost)?,
            }
            on_text(&reply.text);
        }
        if reply.finish.is_some() { Ok(reply) } else { Err(Failure::Lost("the stream ended early".into())) }
    }

    fn url(&self, route: &str) -> Url {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}/{route}", self.base_url.path().trim_end_matches('/')));
        url
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let response = request.send().await.map_err(|error| {
            let is_connect = error.is_connect();
            let cause = with_causes(&error.without_url());
            let cause = cause.trim_start_matches("error sending request: ");
            if is_connect {
                let server = self.base_url.origin().ascii_serialization();
                Failure::Unreachable(format!(
                    "cannot reach {server} ({cause}); start the server or fix the base URL"
                ))
            } else {
                Failure::Lost(cause.into())
            }
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let headers = response.headers().clone();
        let body = read_json_text(response).await.unwrap_or_default();
        Err(Failure::refused(status, &headers, &body))
    }
}

pub fn is_loopback(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

fn is_stream(response: &Response) -> bool {
    response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

pub fn frames(response: Response) -> impl Stream<Item = Result<Frame, Failure>> {
    let mut received = 0;
    let bytes = response.bytes_stream().map(move |bytes| {
        let bytes = bytes.map_err(|error| std::io::Error::other(error.without_url()))?;
        received += bytes.len();
        if received > MAX_REPLY_BYTES {
            Err(std::io::Error::other("the reply is too long"))
        } else {
            Ok(bytes)
        }
    });
    sse_stream::SseStream::from_bytes_stream(bytes).map(|event| match event {
        Ok(event) => Ok(Frame { name: event.event, data: event.data.unwrap_or_default() }),
        Err(error) => Err(Failure::Lost(with_causes(&error))),
    })
}

async fn read_json_text(response: Response) -> Result<String, String> {
    let body = read_body(response, MAX_REPLY_BYTES).await?;
    Ok(json::mend_surrogates(&String::from_utf8_lossy(&body)).into_owned())
}

pub async fn read_body(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.map_err(|error| with_causes(&error.without_url()))? {
        body.extend_from_slice(&bytes);
        if body.len() > max_bytes {
            return Err(format!("the reply is longer than {max_bytes} bytes"));
        }
    }
    Ok(body)
}
