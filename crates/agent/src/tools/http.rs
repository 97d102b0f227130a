use std::collections::BTreeMap;
use std::sync::Arc;

use pavio_client::read_body;
use pavio_client::text::{excerpt, with_causes};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Url, redirect};
use serde::{Deserialize, Serialize};

use super::parameters::Parameters;
use super::secrets::Secrets;
use super::template::Template;
use super::{MAX_OUTPUT_BYTES, configure};
use crate::arguments::Arguments;
use crate::{Error, Tool, ToolError, json, schema};

/// All but the unreserved characters of RFC 3986.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A tool that makes one request to a fixed host.
///
/// ```toml
/// description = "Get an order's status. Call it before you say anything about an order."
/// url = "https://shop.example/orders/{number}"
/// method = "GET"                                        # the default
/// headers = { Authorization = "Bearer ${SHOP_TOKEN}" }
/// parameters = { number = { type = "integer" }, language = { enum = ["en", "pt"], optional = true } }
/// read_only = true                                      # the default for GET and HEAD
/// timeout = 60                                          # seconds
/// ```
///
/// Parameters that the URL does not name go in a JSON body for POST, PUT and PATCH, else in the query.
/// Redirects are followed only within the same scheme, host and port.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HttpTool {
    description: String,
    url: String,
    method: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    parameters: Parameters,
    read_only: Option<bool>,
    timeout: Option<f64>,
}

impl HttpTool {
    /// # Errors
    /// If the definition is unsound, or a variable that it names is not set.
    pub fn build(&self, name: &str) -> Result<Tool, Error> {
        self.try_build(name).map_err(|fault| Error::Invalid(format!("tool {name:?}: {fault}")))
    }

    fn try_build(&self, name: &str) -> Result<Tool, String> {
        let method = self.method.as_deref().unwrap_or("GET").to_ascii_uppercase();
        let method = [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE]
            .into_iter()
            .find(|known| known.as_str() == method)
            .ok_or_else(|| format!("method {method} is not GET, HEAD, POST, PUT, PATCH or DELETE"))?;
        let parameters = self.parameters.schema()?;
        let url = Template::parse(&self.url, &self.parameters)?;
        if let Some(name) = url.parameters().find(|name| !schema::is_required(&parameters, name)) {
            return Err(format!("the url names {{{name}}}, so it cannot be optional"));
        }
        let prefix = url.prefix();
        let rest = ["http://", "https://"].iter().find_map(|scheme| prefix.strip_prefix(scheme));
        let rest = rest.ok_or("the url must start with http:// or https://")?;
        let host_is_closed = rest.find(['/', '?']).is_some_and(|end| end > 0);
        if url.parameters().next().is_some() && !host_is_closed {
            return Err("the host must be fixed: parameters may stand only in the path and the query".into());
        }
        Url::parse(&prefix).map_err(|error| format!("the url is not valid: {error}"))?;

        let (headers, mut secrets) = headers(&self.headers)?;
        secrets.add(url.secrets());
        let http = same_origin_client()?;
        let read_only = self.read_only.unwrap_or(method.is_safe());
        let endpoint = Arc::new(Endpoint { http, method, url, headers, secrets });
        let tool = Tool::with_arguments(name, &self.description, parameters, move |arguments| {
            let endpoint = Arc::clone(&endpoint);
            async move {
                let result = endpoint.call(arguments).await;
                result.map_err(|error| endpoint.secrets.redact(&with_causes(error.as_ref())).into())
            }
        });
        configure(tool, read_only, self.timeout)
    }
}

/// The headers with their variables filled in, and those variables' values.
pub(super) fn headers(declared: &BTreeMap<String, String>) -> Result<(HeaderMap, Secrets), String> {
    let (mut headers, mut secrets) = (HeaderMap::new(), Secrets::default());
    for (name, value) in declared {
        let value = Template::fixed(value, &mut secrets)
            .map_err(|fault| format!("header {name}, which takes variables but no parameters: {fault}"))?;
        let key = HeaderName::try_from(name).map_err(|_| format!("{name:?} is not a header name"))?;
        let mut value = HeaderValue::try_from(value)
            .map_err(|_| format!("header {name} holds a line break or another control character"))?;
        value.set_sensitive(true);
        headers.insert(key, value);
    }
    Ok((headers, secrets))
}

/// A client that carries a request's headers and body to no host but the one that it was made for.
pub(super) fn same_origin_client() -> Result<reqwest::Client, String> {
    let policy = redirect::Policy::custom(|attempt| {
        let stays = attempt.previous().first().is_some_and(|first| first.origin() == attempt.url().origin());
        match (stays, attempt.previous().len()) {
            (false, _) => attempt.error("refused a redirect to another host"),
            (true, ..=5) => attempt.follow(),
            (true, _) => attempt.error("too many redirects"),
        }
    });
    let client = reqwest::Client::builder().user_agent(crate::USER_AGENT).redirect(policy).build();
    client.map_err(|error| with_causes(&error))
}

struct Endpoint {
    http: reqwest::Client,
    method: Method,
    url: Template,
    headers: HeaderMap,
    secrets: Secrets,
}

impl Endpoint {
    async fn call(&self, arguments: Arguments) -> Result<String, ToolError> {
        let spelled = arguments.spelled();
        let escape = |value: String| utf8_percent_encode(&value, ESCAPED).to_string();
        let url = self.url.fill(&spelled, escape).ok_or("A parameter is missing.")?;
        // Escaping cannot protect these: URL parsers resolve dot segments, even written as %2E, and an empty
        // segment turns the address of one item into that of the whole collection.
        let shape = self.url.fill(&spelled, |_| "x".into()).unwrap_or_default();
        if path_segments(&url)
            .zip(path_segments(&shape))
            .any(|(got, own)| got != own && matches!(got, "" | "." | ".."))
        {
            return Err("A parameter in the path cannot be empty, \".\" or \"..\".".into());
        }

        let names = arguments.value.as_object().into_iter().flat_map(|fields| fields.keys());
        let others = names.filter(|name| self.url.parameters().all(|used| used != *name));
        let request = self.http.request(self.method.clone(), url).headers(self.headers.clone());
        let request = if [Method::POST, Method::PUT, Method::PATCH].contains(&self.method) {
            let text = arguments.to_string();
            let written = json::fields(&text);
            request.json(&others.map(|name| (name, written.get(name))).collect::<BTreeMap<_, _>>())
        } else {
            request.query(&others.map(|name| (name, spelled.get(name))).collect::<Vec<_>>())
        };
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        let body = read_body(response, MAX_OUTPUT_BYTES).await?;
        let body = self.secrets.redact(&String::from_utf8_lossy(&body));
        match (status.is_success(), body.trim().is_empty()) {
            (true, false) => Ok(body),
            (true, true) => Ok(format!("HTTP {status}")),
            (false, _) => Err(format!("HTTP {status} {}", excerpt(&body, 1000)).into()),
        }
    }
}

fn path_segments(url: &str) -> impl Iterator<Item = &str> {
    url.split_once('?').map_or(url, |(path, _)| path).split('/')
}
