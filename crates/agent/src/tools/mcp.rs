use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pavio_client::text::with_causes;
use rmcp::model::{CallToolRequestParams, CallToolResult, ContentBlock, ProtocolVersion, ResourceContents};
use rmcp::service::{ClientInitializeError, RunningService};
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use rmcp::{ClientLifecycleMode, ClientServiceExt, RoleClient, ServiceError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::command::Program;
use super::secrets::Secrets;
use super::template::Template;
use super::{configure, http};
use crate::tool::is_name_char;
use crate::{Error, Tool, ToolError, schema};

/// Long enough for a launcher such as `npx` to install its server.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const TOO_LONG: &str = "longer than 16 MiB";

/// A Model Context Protocol server, over standard input and output or over streamable HTTP.
///
/// ```toml
/// command = ["mcp-server-time", "--local-timezone", "America/Sao_Paulo"]
/// env = { TOKEN = "${MY_TOKEN}" }
/// # or: url = "https://tools.example/mcp", with headers = { Authorization = "Bearer ${MY_TOKEN}" }
/// tools = ["convert_time"]        # all of them by default
/// read_only = ["convert_time"]    # beside those that the server marks so
/// prefix = "clock_"               # keeps two servers' names apart
/// timeout = 60                    # seconds, for each call
/// ```
///
/// A tool that is not marked read-only needs approval. A program gets `env`, and of your environment only
/// the likes of `PATH`, `HOME` and the locale.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpServer {
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    url: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    tools: Option<Vec<String>>,
    #[serde(default)]
    read_only: Vec<String>,
    #[serde(default)]
    prefix: String,
    timeout: Option<f64>,
}

struct Connection {
    service: RunningService<RoleClient, ()>,
    secrets: Secrets,
}

impl McpServer {
    /// A server to start: the program, then its arguments.
    pub fn command(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: command.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// A server that is already running.
    pub fn url(url: impl Into<String>) -> Self {
        Self { url: Some(url.into()), ..Self::default() }
    }

    /// Connects and returns the server's tools. A program runs in `folder` until the last of them is dropped.
    ///
    /// The list is read once: tools that the server adds later are not offered.
    ///
    /// # Errors
    /// If the server cannot be started or reached, or lacks a tool that `tools` or `read_only` names.
    pub async fn connect(&self, folder: impl AsRef<Path>) -> Result<Vec<Tool>, Error> {
        let tools = tokio::time::timeout(START_TIMEOUT, self.list(folder.as_ref())).await;
        let tools = tools.unwrap_or_else(|_| Err(format!("it did not answer within {START_TIMEOUT:?}")));
        let name = self.command.first().or(self.url.as_ref()).map_or("", String::as_str);
        tools.map_err(|fault| Error::Server(format!("MCP server {name:?}: {fault}")))
    }

    async fn list(&self, folder: &Path) -> Result<Vec<Tool>, String> {
        // Protocol 2026-07-28 has no handshake. It is tried second, on a new connection, since an older server may
        // exit or hang on a first message that it does not know.
        let connection = match self.open(folder, ClientLifecycleMode::Initialize).await {
            Ok(connection) => connection,
            Err(fault) => {
                let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
                self.open(folder, ClientLifecycleMode::Discover { preferred_versions })
                    .await
                    .map_err(|_| fault)?
            }
        };
        let connection = Arc::new(connection);
        let listed = connection.service.list_all_tools().await;
        let mut offered = listed.map_err(|error| match explain(&error) {
            None => format!("its list of tools is {TOO_LONG}"),
            Some(fault) => connection.secrets.redact(&fault),
        })?;
        let mut named = self.tools.iter().flatten().chain(&self.read_only);
        if let Some(missing) = named.find(|name| offered.iter().all(|tool| tool.name != **name)) {
            let names: Vec<_> = offered.iter().map(|tool| &*tool.name).collect();
            return Err(format!("it has no tool {missing:?}, only {}", names.join(", ")));
        }
        if let Some(wanted) = &self.tools {
            offered.retain(|tool| wanted.iter().any(|name| tool.name == *name));
        }
        offered.into_iter().map(|tool| self.adopt(tool, Arc::clone(&connection))).collect()
    }

    async fn open(&self, folder: &Path, lifecycle: ClientLifecycleMode) -> Result<Connection, String> {
        let (service, secrets) = match (self.command.split_first(), &self.url) {
            (Some((program, arguments)), None) => {
                let mut program = Program::new(program, &self.env, folder)?;
                let arguments =
                    arguments.iter().map(|argument| Template::fixed(argument, &mut program.secrets));
                let arguments = arguments.collect::<Result<_, _>>()?;
                let child = TokioChildProcess::new(program.command(arguments));
                let child = child.map_err(|error| program.cannot_start(&error))?;
                (().serve_with_lifecycle(child, lifecycle).await, program.secrets)
            }
            (None, Some(url)) => {
                let (headers, mut secrets) = http::headers(&self.headers)?;
                let headers = headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect();
                let url = Template::fixed(url, &mut secrets)?;
                let config = StreamableHttpClientTransportConfig::with_uri(url).custom_headers(headers);
                let transport =
                    StreamableHttpClientTransport::with_client(http::same_origin_client()?, config);
                (().serve_with_lifecycle(transport, lifecycle).await, secrets)
            }
            _ => return Err("give either command or url".into()),
        };
        let service = service.map_err(|error| match error {
            ClientInitializeError::ResponseTooLarge { .. } => format!("its first message is {TOO_LONG}"),
            ClientInitializeError::TransportError { error, .. } => {
                secrets.redact(&with_causes(&*error.error))
            }
            error => secrets.redact(&error.to_string()),
        })?;
        Ok(Connection { service, secrets })
    }

    fn adopt(&self, remote: rmcp::model::Tool, connection: Arc<Connection>) -> Result<Tool, String> {
        // MCP allows longer names than OpenAI, and dots in them.
        let name = self.prefix.chars().chain(remote.name.chars());
        let name: String = name.map(|c| if is_name_char(c) { c } else { '_' }).take(64).collect();
        let description = remote.description.as_deref().filter(|text| !text.trim().is_empty());
        let mut description = description.unwrap_or(&remote.name).to_owned();
        let is_marked = remote.annotations.and_then(|hints| hints.read_only_hint).unwrap_or(false);
        let read_only = is_marked || self.read_only.iter().any(|name| remote.name == *name);
        let mut parameters = Value::Object(remote.input_schema.as_ref().clone());
        mend_empty_properties(&mut parameters);
        parameters["type"] = "object".into();
        let shown = connection.secrets.redact(&parameters.to_string());
        let parameters = serde_json::from_str(&shown).ok().filter(|it| schema::check_definition(it).is_ok());
        let parameters = parameters.unwrap_or_else(|| {
            // One odd tool must not stop the run. The model can still read its schema, and the server checks the call.
            description += &format!(" Its parameters: {shown}");
            json!({"type": "object", "additionalProperties": true})
        });
        let (remote_name, description) = (remote.name, connection.secrets.redact(&description));
        let tool = Tool::with_schema(name, description, parameters, move |arguments| {
            let (connection, request) =
                (Arc::clone(&connection), CallToolRequestParams::new(remote_name.clone()));
            async move { connection.call(request.with_arguments(serde_json::from_value(arguments)?)).await }
        });
        configure(tool, read_only, self.timeout)
    }
}

impl Connection {
    async fn call(&self, request: CallToolRequestParams) -> Result<String, ToolError> {
        let (text, is_error) = match self.service.call_tool(request).await {
            Ok(result) => (text_of(&result), result.is_error == Some(true)),
            Err(error) => {
                let too_long = || format!("The tool ran, but its result is {TOO_LONG}. Ask for less.");
                (explain(&error).unwrap_or_else(too_long), true)
            }
        };
        let text = self.secrets.redact(&text);
        if is_error { Err(text.into()) } else { Ok(text) }
    }
}

/// The fault without the names of rmcp's types and functions, or `None` if the reply passed its limit on size.
fn explain(error: &ServiceError) -> Option<String> {
    match error {
        ServiceError::ResponseTooLarge { .. } => None,
        // rmcp drops a stream whose event is too long, and does not pass the cause on.
        ServiceError::TransportClosed => {
            Some(format!("The reply broke off. The server stopped, or its result is {TOO_LONG}."))
        }
        ServiceError::TransportSend(error) => {
            Some(with_causes(&*error.error)).filter(|fault| !fault.contains("exceeded the maximum size"))
        }
        error => Some(error.to_string()),
    }
}

fn text_of(result: &CallToolResult) -> String {
    const NOT_TEXT: &str = "[Content that is not text was left out.]";
    let parts = result.content.iter().map(|block| match block {
        ContentBlock::Text(block) => block.text.as_str(),
        ContentBlock::ResourceLink(link) => link.uri.as_str(),
        ContentBlock::Resource(embedded) => match &embedded.resource {
            ResourceContents::TextResourceContents { text, .. } => text.as_str(),
            _ => NOT_TEXT,
        },
        _ => NOT_TEXT,
    });
    let parts: Vec<_> = parts.collect();
    let structured = result.structured_content.as_ref().filter(|structured| !is_copy(structured, &parts));
    let structured = structured.map(|structured| mark_rounded(structured).to_string());
    parts.into_iter().chain(structured.as_deref()).collect::<Vec<_>>().join("\n")
}

/// rmcp reads an integer past 64 bits as a float, whose digits the model must not take for the real ones.
fn mark_rounded(value: &Value) -> Value {
    match value {
        Value::Number(number)
            if number.is_f64() && number.as_f64().is_some_and(|it| it.abs() >= i64::MAX as f64) =>
        {
            format!("about {number}; its last digits are lost").into()
        }
        Value::Array(items) => items.iter().map(mark_rounded).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| (name.clone(), mark_rounded(field))).collect()
        }
        other => other.clone(),
    }
}

/// Whether the text already says all that `structured` does, as the specification recommends. Python's SDK puts a
/// result that is no object under `result`, and gives each item of a list a text of its own.
fn is_copy(structured: &Value, parts: &[&str]) -> bool {
    let says = |part: &&str, value: &Value| {
        value == part || serde_json::from_str(part).is_ok_and(|it: Value| it == *value)
    };
    let is_wrapper = structured.as_object().is_some_and(|fields| fields.len() == 1);
    let inner = structured.get("result").filter(|_| is_wrapper).unwrap_or(structured);
    let lists_items = inner.as_array().is_some_and(|items| {
        !items.is_empty()
            && items.len() == parts.len()
            && parts.iter().zip(items).all(|(part, item)| says(part, item))
    });
    lists_items || parts.iter().any(|part| says(part, structured) || says(part, inner))
}

/// PHP writes an empty object as `[]`, and Go as `null`.
fn mend_empty_properties(schema: &mut Value) {
    if let Some(properties) = schema.get_mut("properties").filter(|it| it.is_null() || **it == json!([])) {
        *properties = json!({});
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(mend_empty_properties),
        Value::Object(fields) => fields.values_mut().for_each(mend_empty_properties),
        _ => {}
    }
}
