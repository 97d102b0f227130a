//! One attempt at a request to an OpenAI-compatible server. Retrying is the driver's job, as each attempt must
//! pass the limits and be journalled.

mod dialect;
mod reply;

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use pavio_api::{ChatRequest, ErrorDetail, ErrorResponse};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

pub(crate) use self::dialect::Dialect;
pub(crate) use self::reply::Reply;
use crate::error::with_causes;
use crate::text::excerpt;
use crate::{Error, Price};

pub(crate) const USER_AGENT: &str = concat!("pavio-agent/", env!("CARGO_PKG_VERSION"));
pub(crate) const NO_QUOTA: &str = "insufficient_quota";
const MAX_REPLY_BYTES: usize = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(crate) struct Client {
    http: reqwest::Client,
    base_url: Url,
}

/// An entry of `/models`.
pub(crate) struct Listed {
    pub id: String,
    pub price: Option<Price>,
    pub currency: Option<String>,
}

#[derive(Debug)]
pub(crate) enum Failure {
    /// Nothing was sent.
    Unreachable(String),
    /// The server answered with an error, and so did no work.
    Refused { status: StatusCode, detail: ErrorDetail, retry_after: Option<Duration> },
    /// The server may have done the work, but no usable reply came.
    Lost(String),
    /// `/models` answered in full, with something else than a list.
    NotAList,
}

impl Client {
    pub fn new(base_url: &str, api_key: Option<&str>) -> Result<Self, Error> {
        let url = Url::parse(base_url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base_url = url.ok_or_else(|| {
            Error::Invalid(format!("the base URL {base_url:?} should look like http://127.0.0.1:8000/v1"))
        })?;
        if base_url.password().is_some() {
            return Err(Error::Invalid(
                "the base URL holds a password, which would be stored; give an API key".into(),
            ));
        }
        let mut headers = HeaderMap::new();
        if let Some(key) = api_key.map(str::trim).filter(|key| !key.is_empty()) {
            let mut value = HeaderValue::try_from(format!("Bearer {key}"))
                .map_err(|_| Error::Invalid("the API key holds a control character".into()))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut http = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .default_headers(headers)
            .connect_timeout(CONNECT_TIMEOUT);
        // A proxy is another machine: it cannot reach this one's loopback, and should not see the prompts.
        if matches!(base_url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            http = http.no_proxy();
        }
        Ok(Self { http: http.build().map_err(|error| Error::Invalid(with_causes(&error)))?, base_url })
    }

    /// The models that can chat, as far as the server says.
    pub async fn models(&self) -> Result<Vec<Listed>, Failure> {
        let response = self.send(self.http.get(self.url("models")).timeout(LIST_TIMEOUT)).await?;
        let body = read_body(response, MAX_REPLY_BYTES).await.map_err(Failure::Lost)?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let entries = body["data"].as_array().or(body.as_array()).ok_or(Failure::NotAList)?;
        let embeds = |entry: &Value| entry["type"].as_str().is_some_and(|kind| kind.starts_with("embedding"));
        let listed = entries.iter().filter(|entry| !embeds(entry)).filter_map(|entry| {
            let pricing = &entry["pricing"];
            // Other servers use `pricing` for other units, so only this exact shape is read.
            let amount = |side: &str| pricing[side].as_str()?.parse().ok();
            let price = amount("input").zip(amount("output")).and_then(|(i, o)| Price::new(i, o).ok());
            let currency = pricing["currency"].as_str().map(Into::into);
            Some(Listed { id: entry["id"].as_str()?.into(), price, currency })
        });
        Ok(listed.collect())
    }

    /// `on_text` sees the reply's text each time that a stream adds to it.
    pub async fn chat(
        &self,
        request: &ChatRequest,
        run_id: &str,
        trace_headers: HashMap<String, String>,
        mut on_text: impl FnMut(&str),
    ) -> Result<Reply, Failure> {
        let request =
            self.http.post(self.url("chat/completions")).header("x-pavio-run", run_id).json(request);
        let request =
            trace_headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let response = self.send(request).await?;
        let kind = response.headers().get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        if !kind.starts_with(b"text/event-stream") {
            return Reply::whole(read_json(response).await?).map_err(Failure::Lost);
        }

        let mut received = 0;
        let bytes = response.bytes_stream().map(move |bytes| {
            let bytes = bytes.map_err(std::io::Error::other)?;
            received += bytes.len();
            if received > MAX_REPLY_BYTES {
                Err(std::io::Error::other("the reply is too long"))
            } else {
                Ok(bytes)
            }
        });
        let mut events = std::pin::pin!(sse_stream::SseStream::from_bytes_stream(bytes));
        let mut reply = Reply::default();
        while let Some(event) = events.next().await {
            let data = event.map_err(|error| Failure::Lost(with_causes(&error)))?.data.unwrap_or_default();
            match data.trim() {
                "" => {}
                "[DONE]" => return Ok(reply),
                chunk => reply.extend(chunk).map_err(Failure::Lost)?,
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
        let retry_after = retry_after(response.headers());
        let body = read_body(response, MAX_REPLY_BYTES).await.unwrap_or_default();
        let detail =
            serde_json::from_slice::<ErrorResponse>(&body).map(|body| body.error).unwrap_or_else(|_| {
                let mut detail = ErrorDetail::default();
                detail.message = String::from_utf8_lossy(&body).into_owned();
                detail
            });
        Err(Failure::Refused { status, detail, retry_after })
    }
}

impl Failure {
    /// Not every server lists its models, or lets every key do so.
    pub fn means_no_list(&self) -> bool {
        match self {
            Self::Refused { status, .. } => matches!(status.as_u16(), 401 | 403 | 404 | 405 | 501),
            Self::NotAList => true,
            Self::Unreachable(_) | Self::Lost(_) => false,
        }
    }

    /// Whether a lower `max_tokens` might be accepted: vLLM and OpenAI refuse one that Pavio would clamp.
    pub fn blames_reply_length(&self) -> bool {
        let phrases =
            ["in the completion", "output tokens", "max_tokens is too large", "tokens' is too large"];
        matches!(self, Self::Refused { status: StatusCode::BAD_REQUEST, detail, .. }
            if phrases.iter().any(|phrase| detail.message.contains(phrase)))
    }

    /// How long to wait after `failures` failed attempts in a row, or `None` if another is pointless.
    pub fn retry_delay(&self, failures: u32) -> Option<Duration> {
        let backoff = Duration::from_millis(250 << failures.min(6));
        match self {
            Self::Unreachable(_) | Self::Lost(_) => (failures <= 2).then_some(backoff),
            Self::NotAList => None,
            Self::Refused { status, detail, retry_after } => {
                let is_passing = matches!(status.as_u16(), 408 | 409 | 429 | 500 | 502..);
                (is_passing && !is_quota(detail) && failures <= 4).then(|| retry_after.unwrap_or(backoff))
            }
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable(cause) => f.write_str(cause),
            Self::Lost(cause) => write!(f, "the server gave no usable reply: {cause}"),
            Self::NotAList => f.write_str("the reply is not a list of models"),
            Self::Refused { status, detail, .. } => {
                write!(f, "the server answered {status}: {}", excerpt(&detail.message, 500))?;
                match (&detail.code, *status) {
                    _ if is_quota(detail) => write!(f, " ({NO_QUOTA})"),
                    (Some(code), _) => write!(f, " ({code})"),
                    (None, StatusCode::NOT_FOUND) => {
                        f.write_str(" (check the model, and that the base URL ends in /v1)")
                    }
                    (None, _) => Ok(()),
                }
            }
        }
    }
}

fn is_quota(detail: &ErrorDetail) -> bool {
    detail.code.as_deref() == Some(NO_QUOTA) || detail.kind == NO_QUOTA
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => {
            Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default())
        }
    }
}

pub(crate) async fn read_body(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.map_err(|error| with_causes(&error.without_url()))? {
        body.extend_from_slice(&bytes);
        if body.len() > max_bytes {
            return Err(format!("the reply is longer than {max_bytes} bytes"));
        }
    }
    Ok(body)
}

async fn read_json(response: Response) -> Result<Value, Failure> {
    let body = read_body(response, MAX_REPLY_BYTES).await.map_err(Failure::Lost)?;
    serde_json::from_slice(&body).map_err(|_| {
        Failure::Lost(format!("it is not JSON: {}", excerpt(&String::from_utf8_lossy(&body), 100)))
    })
}
