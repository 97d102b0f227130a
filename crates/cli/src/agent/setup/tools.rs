//! The tools that the flags and the settings file ask for.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use pavio_agent::tools::{self, CommandTool, HttpTool, McpServer, Root, Shell};
use pavio_agent::{Builder, Decimal, Tool};
use serde::{Deserialize, Serialize};

use super::{Access, Setup, set};
use crate::output;

const WRITING_TOOLS: [&str; 2] = ["write_file", "edit_file"];
const SHELL: &str = "shell";
/// The built-in tools that can change files.
pub const CHANGING_TOOLS: [&str; 3] = [WRITING_TOOLS[0], WRITING_TOOLS[1], SHELL];

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Declared {
    pub http_tools: BTreeMap<String, HttpTool>,
    pub command_tools: BTreeMap<String, CommandTool>,
    pub mcp_servers: BTreeMap<String, McpServer>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sub_agents: BTreeMap<String, SubAgent>,
}

/// What it does not set, it has from the agent that uses it. That one's instructions are the exception.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SubAgent {
    description: String,
    system: Option<String>,
    model: Option<String>,
    tools: Option<Vec<String>>,
    max_turns: Option<u32>,
    max_tokens: Option<u64>,
    max_cost: Option<Decimal>,
}

impl Setup {
    pub fn is_built_in(tool: &str) -> bool {
        tool == "calculate" || Root::TOOL_NAMES.contains(&tool)
    }

    /// No tool reaches the journals and settings, in which the model could read others' runs, approve its own calls or
    /// widen its sandbox.
    pub fn root(&self, access: &Access) -> Result<Root> {
        let root = Root::new(self.options.root.as_ref().unwrap_or(&self.current_folder))?;
        let data_dir = access.data_dir.path()?;
        let own_files =
            ["agent", "ledger"].map(|name| data_dir.join(name)).into_iter().chain(self.config_file.clone());
        let found_settings = Some(self.current_folder.join("pavio.toml")).filter(|file| file.exists());
        Ok(own_files.chain(found_settings).fold(root.allow_hidden(self.options.allow_hidden), Root::conceal))
    }

    pub async fn shell(&self, access: &Access) -> Result<Tool> {
        let options = &self.options;
        let shell =
            Shell::new(&self.root(access)?).allow_network(options.allow_network).allow_git(options.allow_git);
        let shell = options.shell_read.iter().fold(shell, Shell::readable);
        Ok(set(shell, options.shell_timeout, Shell::timeout).build().await?)
    }

    pub(super) async fn tools(&self, access: &Access) -> Result<Vec<Tool>> {
        let options = &self.options;
        if options.no_tools {
            return Ok(Vec::new());
        }
        let mut all = self.built_in_tools(access).await?;
        let declared = self.declared_tools().await?;
        all.retain(|built_in| {
            let is_replaced = declared.iter().any(|tool| tool.name() == built_in.name());
            if is_replaced {
                output::note(&format!("a declared tool replaces the built-in {}", built_in.name()));
            }
            !is_replaced
        });
        all.extend(declared);
        self.check_names(&all)?;

        let mut offered = Vec::from_iter(all.iter().filter(|tool| self.is_offered(tool.name())).cloned());
        let inherited = offered.clone();
        for (name, declared) in self.declared.sub_agents.iter().filter(|(name, _)| self.is_offered(name)) {
            let tools = match &declared.tools {
                Some(names) => {
                    all.iter().filter(|tool| names.iter().any(|name| name == tool.name())).cloned().collect()
                }
                None => inherited.clone(),
            };
            offered.push(
                self.sub_agent(declared, access).tools(tools).build()?.as_tool(name, &declared.description),
            );
        }
        Ok(offered)
    }

    fn is_named(&self, tool: &str) -> bool {
        self.options.tools.iter().flatten().any(|name| name == tool)
    }

    fn is_offered(&self, tool: &str) -> bool {
        let options = &self.options;
        options.tools.is_none()
            || self.is_named(tool)
            || options.allow_write && WRITING_TOOLS.contains(&tool)
            || options.allow_shell && tool == SHELL
    }

    fn named_by_sub_agents(&self) -> impl Iterator<Item = &String> {
        self.declared.sub_agents.values().flat_map(|agent| agent.tools.iter().flatten())
    }

    async fn built_in_tools(&self, access: &Access) -> Result<Vec<Tool>> {
        let root = self.root(access)?;
        // A small model leans to the tools that come first, and those that get facts are the better first step.
        // Offered before the calculator, the search is given sums.
        let mut tools = vec![root.list_files(), root.read_file(), tools::calculate(), root.search_files()];
        let writing = [root.write_file(), root.edit_file()].into_iter();
        tools.extend(writing.filter(|tool| self.options.allow_write || self.is_named(tool.name())));
        if self.options.allow_shell {
            tools.push(self.shell(access).await?);
        }
        Ok(tools)
    }

    async fn declared_tools(&self) -> Result<Vec<Tool>> {
        let is_wanted =
            |name: &String| self.is_offered(name) || self.named_by_sub_agents().any(|own| own == name);
        let mut declared = Vec::new();
        for (name, tool) in self.declared.http_tools.iter().filter(|(name, _)| is_wanted(name)) {
            declared.push(tool.build(name)?);
        }
        for (name, tool) in self.declared.command_tools.iter().filter(|(name, _)| is_wanted(name)) {
            declared.push(tool.build(name, &self.config_folder)?);
        }
        for server in self.declared.mcp_servers.values() {
            declared.extend(server.connect(&self.config_folder).await?);
        }
        for server in &self.options.mcp {
            declared.extend(mcp_server(server)?.connect(&self.current_folder).await?);
        }
        Ok(declared)
    }

    /// A standing approval may name a tool that this run does not have.
    fn check_names(&self, all: &[Tool]) -> Result<()> {
        let Declared { http_tools, command_tools, sub_agents, .. } = &self.declared;
        let is_built = |name: &String| all.iter().any(|tool| tool.name() == name);
        let exists = |name: &String| {
            is_built(name)
                || http_tools.contains_key(name)
                || command_tools.contains_key(name)
                || sub_agents.contains_key(name)
        };
        let unknown = (self.options.tools.iter().flatten().filter(|name| !exists(name)))
            .chain(
                self.options
                    .allow
                    .iter()
                    .filter(|name| !exists(name) && !WRITING_TOOLS.contains(&name.as_str())),
            )
            .chain(self.named_by_sub_agents().filter(|name| !is_built(name)));
        match unknown.map(String::as_str).next() {
            None => Ok(()),
            Some(SHELL) => bail!("the tool shell needs --allow-shell"),
            Some(name) if WRITING_TOOLS.contains(&name) => bail!("the tool {name} needs --allow-write"),
            Some(name) => {
                bail!(
                    "there is no tool {name:?}; the tools are {}",
                    Vec::from_iter(all.iter().map(Tool::name)).join(", ")
                )
            }
        }
    }

    fn sub_agent(&self, declared: &SubAgent, access: &Access) -> Builder {
        let mut limits = self.options.limits();
        limits.max_turns = declared.max_turns.unwrap_or(limits.max_turns);
        limits.max_tokens = declared.max_tokens.unwrap_or(limits.max_tokens);
        limits.max_cost = declared.max_cost.unwrap_or(limits.max_cost);
        let builder = self.connection(access).limits(limits).require_prices(declared.max_cost.is_some());
        set(set(builder, declared.model.clone(), Builder::model), declared.system.clone(), Builder::system)
    }
}

fn mcp_server(text: &str) -> Result<McpServer> {
    if text.starts_with("http://") || text.starts_with("https://") {
        return Ok(McpServer::url(text));
    }
    Ok(McpServer::command(
        shlex::split(text).with_context(|| format!("--mcp {text:?} has an unclosed quote"))?,
    ))
}
