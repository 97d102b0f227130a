//! Hosted APIs that requests are passed to, under this server's keys, budgets and trail.
//!
//! | module | job |
//! |---|---|
//! | `wire` | the routes of a hosted API |
//! | `size`, `tools` | the most that a request can cost |
//! | `read`, `failure` | what an upstream sends, as a job's events or as an error |
//! | `request`, `exchange` | one request, from its reservation to its count of tokens |
//! | `relay` | for an upstream that speaks the client's dialect: both ways pass as they are |
//! | `write`, `convert` | for one that does not: the job in its dialect, and its reply as the job's events |

mod convert;
mod exchange;
mod failure;
mod read;
mod relay;
mod request;
mod size;
mod tools;
mod wire;
pub mod write;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::response::Response;
use pavio_client::{Gateway, Provider};
use pavio_ledger::RequestRecord;
use reqwest::Url;

pub use self::convert::generate;
pub use self::size::{Size, estimate_tokens};
pub use self::wire::Wire;
use crate::app::App;
use crate::body::Body;
use crate::dialects::{self, Read, Sender};
use crate::error::ApiError;
use crate::governance::{Call, files_named_in};

const MAX_NAME_BYTES: usize = 32;
const USER_AGENT: &str = concat!("pavio/", env!("CARGO_PKG_VERSION"));

pub struct Upstream {
    pub name: String,
    /// Without a path or a query, which may hold a secret.
    pub origin: String,
    pub provider: Provider,
    gateway: Gateway,
    /// How long it may say nothing.
    timeout: Duration,
    /// Whether it is OpenAI itself, whose newer models refuse `max_tokens`. Most others know only that.
    is_openai: bool,
    /// Many servers that are compatible with OpenAI have only Chat Completions, which its first answer shows.
    lacks_responses: AtomicBool,
}

impl Upstream {
    /// Without a `provider`, it is Anthropic's if its name or its URL says so.
    pub fn new(
        name: &str,
        base_url: &str,
        provider: Option<Provider>,
        api_key: Option<&str>,
        timeout: Duration,
    ) -> Result<Self, String> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) || name == RequestRecord::LOCAL {
            return Err(format!(
                "a name has up to {MAX_NAME_BYTES} letters, digits, - and _, and is not `local`"
            ));
        }
        let url = Url::parse(base_url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("its URL should look like https://api.openai.com/v1")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("its URL holds a user or a password; put the key in its variable".into());
        }
        let path = url.path().trim_end_matches('/').to_owned();
        let is_anthropic = name.eq_ignore_ascii_case("anthropic")
            || url.host_str() == Some("api.anthropic.com")
            || path.trim_end_matches("/v1").ends_with("/anthropic");
        let provider = provider.unwrap_or(if is_anthropic { Provider::Anthropic } else { Provider::OpenAi });
        // Anthropic's clients add it themselves, so its base URLs come without.
        if provider == Provider::Anthropic && !path.ends_with("/v1") {
            url.set_path(&format!("{path}/v1"));
        }
        Ok(Self {
            name: name.to_owned(),
            origin: url.origin().ascii_serialization(),
            provider,
            gateway: Gateway::new(url.as_str(), provider, api_key, USER_AGENT)?,
            timeout,
            is_openai: url.host_str() == Some("api.openai.com"),
            lacks_responses: AtomicBool::new(false),
        })
    }

    fn speaks(&self, wire: Wire) -> bool {
        match wire {
            Wire::Messages => self.provider == Provider::Anthropic,
            Wire::Responses if self.lacks_responses.load(Ordering::Relaxed) => false,
            _ => self.provider == Provider::OpenAi,
        }
    }
}

#[derive(Default)]
pub struct Upstreams(Vec<Arc<Upstream>>);

impl FromIterator<Upstream> for Upstreams {
    fn from_iter<T: IntoIterator<Item = Upstream>>(upstreams: T) -> Self {
        Self(upstreams.into_iter().map(Arc::new).collect())
    }
}

impl Upstreams {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|upstream| upstream.name.as_str())
    }

    /// The model that `UPSTREAM/MODEL` names.
    pub(crate) fn find(&self, name: &str) -> Option<Hosted> {
        let (prefix, _) = name.split_once('/').filter(|(_, model)| !model.is_empty())?;
        let upstream = self.0.iter().find(|upstream| upstream.name == prefix)?;
        Some(Hosted { name: name.to_owned(), upstream: upstream.clone() })
    }
}

/// An upstream's model.
#[derive(Clone)]
pub struct Hosted {
    /// As `UPSTREAM/MODEL`.
    pub name: String,
    pub upstream: Arc<Upstream>,
}

impl Hosted {
    /// As the upstream calls it.
    fn model(&self) -> &str {
        &self.name[self.upstream.name.len() + 1..]
    }
}

/// Returns once the upstream has begun to answer, so that a failure before the first byte is the request's.
pub async fn answer(
    app: &Arc<App>,
    call: &Call,
    body: Body,
    wire: Wire,
    hosted: &Hosted,
) -> Result<Response, ApiError> {
    // This server's files mean nothing there, and the upstream's own are not for every key to read.
    if !hosted.upstream.speaks(wire) || !files_named_in(body.fields()).is_empty() {
        return answer_converted(app, call, body, wire, hosted).await;
    }
    let retained = (wire == Wire::Responses).then(|| body.retain(app, call)).transpose()?;
    match (relay::answer(app, call, body, wire, hosted).await, retained) {
        (Err(error), Some(retained)) if error.code == failure::NO_SUCH_ROUTE => {
            let response =
                answer_converted(app, call, retained.revive(app, call).await?, wire, hosted).await?;
            hosted.upstream.lacks_responses.store(true, Ordering::Relaxed);
            Ok(response)
        }
        (outcome, _) => outcome,
    }
}

async fn answer_converted(
    app: &Arc<App>,
    call: &Call,
    body: Body,
    wire: Wire,
    hosted: &Hosted,
) -> Result<Response, ApiError> {
    let dialect = dialects::at(wire.route()).ok_or_else(|| write::unsupported("model", hosted))?;
    let is_streamed = body.is_streamed();
    let Read { order, responder } = (dialect.read)(app, call, Sender::Client, body).await?;
    responder.respond(app, generate(app, call, order, hosted, is_streamed).await).await
}
