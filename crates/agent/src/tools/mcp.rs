use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{CallToolRequestParams, CallToolResult, ContentBlock, ResourceContents};
use rmcp::service::RunningService;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use rmcp::{RoleClient, ServiceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::command::Program;
use super::template::{Template, redact};
use super::{configure, http};
use crate::tool::is_name_char;
use crate::{Error, Tool, ToolError};

/// Long enough for a launcher such as `npx` to install its server.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// A Model Context Protocol server, over standard input and output or over streamable HTTP.
///
/// ```toml
/// command = ["mcp-server-time", "--local-timezone", "America/Sao_Paulo"]
/// env = { TOKEN = "${MY_TOKEN}" }
/// # or: url = "https://tools.example/mcp", with headers = { Authorization = "Bearer ${MY_TOKEN}" }
/// tools = ["convert_time"]    # all of them by default
/// prefix = "clock_"           # keeps two servers' names apart
/// timeout = 60                # seconds, for each call
/// ```
///
/// A tool that the server does not mark read-only needs approval.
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
    prefix: String,
    timeout: Option<f64>,
}

struct Connection {
    service: RunningService<RoleClient, ()>,
    secrets: Vec<String>,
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
    /// If the server cannot be started or reached, or lacks a tool that `tools` names.
    pub async fn connect(&self, folder: impl AsRef<Path>) -> Result<Vec<Tool>, Error> {
        let tools = tokio::time::timeout(START_TIMEOUT, self.list(folder.as_ref())).await;
        let tools = tools.unwrap_or_else(|_| Err(format!("it did not answer within {START_TIMEOUT:?}")));
        let name = self.command.first().or(self.url.as_ref()).map_or("", String::as_str);
        tools.map_err(|fault| Error::Server(format!("MCP server {name:?}: {fault}")))
    }

    async fn list(&self, folder: &Path) -> Result<Vec<Tool>, String> {
        let connection = Arc::new(self.open(folder).await?);
        let listed = connection.service.list_all_tools().await;
        let mut offered = listed.map_err(|error| redact(error.to_string(), &connection.secrets))?;
        if let Some(wanted) = &self.tools {
            if let Some(missing) = wanted.iter().find(|name| offered.iter().all(|tool| tool.name != **name)) {
                let names: Vec<_> = offered.iter().map(|tool| &*tool.name).collect();
                return Err(format!("it has no tool {missing:?}, only {}", names.join(", ")));
            }
            offered.retain(|tool| wanted.iter().any(|name| tool.name == *name));
        }
        offered.into_iter().map(|tool| self.adopt(tool, Arc::clone(&connection))).collect()
    }

    async fn open(&self, folder: &Path) -> Result<Connection, String> {
        let (service, secrets) = match (self.command.split_first(), &self.url) {
            (Some((program, arguments)), None) => {
                let program = Program::new(program, &self.env, folder)?;
                let arguments = arguments.iter().map(|argument| Template::fixed(argument));
                let child = TokioChildProcess::new(program.command(arguments.collect::<Result<_, _>>()?));
                (().serve(child.map_err(|error| program.cannot_start(&error))?).await, program.secrets)
            }
            (None, Some(url)) => {
                let (headers, mut secrets) = http::headers(&self.headers)?;
                let headers = headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect();
                let url = Template::parse(url, &Default::default())?;
                secrets.extend(url.secrets());
                let config =
                    StreamableHttpClientTransportConfig::with_uri(url.prefix()).custom_headers(headers);
                let transport =
                    StreamableHttpClientTransport::with_client(http::same_origin_client()?, config);
                (().serve(transport).await, secrets)
            }
            _ => return Err("give either command or url".into()),
        };
        let service = service.map_err(|error| redact(error.to_string(), &secrets))?;
        Ok(Connection { service, secrets })
    }

    fn adopt(&self, remote: rmcp::model::Tool, connection: Arc<Connection>) -> Result<Tool, String> {
        // MCP allows longer names than OpenAI, and dots in them.
        let name = self.prefix.chars().chain(remote.name.chars());
        let name: String = name.map(|c| if is_name_char(c) { c } else { '_' }).take(64).collect();
        let description = remote.description.as_deref().filter(|text| !text.trim().is_empty());
        let description = description.unwrap_or(&remote.name).to_owned();
        let read_only = remote.annotations.and_then(|hints| hints.read_only_hint).unwrap_or(false);
        let parameters = Value::Object(remote.input_schema.as_ref().clone());
        let remote_name = remote.name;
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
            Err(error) => (error.to_string(), true),
        };
        let text = redact(text, &self.secrets);
        if is_error { Err(text.into()) } else { Ok(text) }
    }
}

fn text_of(result: &CallToolResult) -> String {
    const NOT_TEXT: &str = "[Content that is not text was left out.]";
    if let (true, Some(structured)) = (result.content.is_empty(), &result.structured_content) {
        return structured.to_string();
    }
    let parts = result.content.iter().map(|block| match block {
        ContentBlock::Text(block) => block.text.as_str(),
        ContentBlock::ResourceLink(link) => link.uri.as_str(),
        ContentBlock::Resource(embedded) => match &embedded.resource {
            ResourceContents::TextResourceContents { text, .. } => text.as_str(),
            _ => NOT_TEXT,
        },
        _ => NOT_TEXT,
    });
    parts.collect::<Vec<_>>().join("\n")
}
