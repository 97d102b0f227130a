//! From flags and declared tools to an agent.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pavio_agent::tools::{self, CommandTool, HttpTool, McpServer, Root};
use pavio_agent::{Agent, Builder, Decimal, Limits, Price, Protocol, Run, Store, Task, Tool};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{terminal, way_back};
use crate::config::{Config, DataDir, variable};
use crate::output;
use crate::values::{duration, model_price};

const DEFAULT_BASE_URL: &str = "http://127.0.0.1:8000/v1";
/// Where a run's metadata keeps its [`Setup`].
const METADATA_KEY: &str = "pavio_setup";

/// The flags of every command that starts runs.
#[derive(clap::Args)]
pub struct Flags {
    /// Keep no journal: the run cannot be listed, resumed or approved later
    #[arg(long)]
    pub no_journal: bool,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    options: Options,
}

/// What is never stored with a run.
#[derive(clap::Args)]
pub struct Access {
    /// The server's key [default: OPENAI_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    #[command(flatten)]
    data_dir: DataDir,
}

/// Journals store these, so every later release must read them: add only fields whose default keeps the old behaviour.
#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// The server [default: OPENAI_BASE_URL, or http://127.0.0.1:8000/v1]
    #[arg(long, value_name = "URL", help_heading = "Model")]
    pub base_url: Option<String>,
    /// [default: the server's only model]
    #[arg(long, help_heading = "Model")]
    pub model: Option<String>,
    /// Your instructions to the model
    #[arg(long, value_name = "TEXT", help_heading = "Model")]
    pub system: Option<String>,
    /// 0 picks the likeliest token, and more spreads the choice [default: the model's own]
    #[arg(long, value_name = "T", help_heading = "Model")]
    temperature: Option<f64>,
    /// How tools are offered: the API's own tool calls, or one JSON object a turn
    #[arg(long, value_enum, default_value_t, help_heading = "Model")]
    protocol: ProtocolName,
    /// A JSON Schema that the answer must fit
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    answer_schema: Option<PathBuf>,

    /// The folder that the file tools cannot leave [default: the current one]
    #[arg(long, value_name = "DIR", help_heading = "Tools")]
    pub root: Option<PathBuf>,
    /// Offer only these tools
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = tool_name, help_heading = "Tools")]
    tools: Option<Vec<String>>,
    /// Offer no tools: the run is a single call
    #[arg(long, help_heading = "Tools")]
    no_tools: bool,
    /// Offer write_file too
    #[arg(long, help_heading = "Tools")]
    allow_write: bool,
    /// Let the file tools reach hidden files and folders, such as .env and .git
    #[arg(long, help_heading = "Tools")]
    allow_hidden: bool,
    /// An MCP server: a command to start, or a URL. May be repeated
    #[arg(long, value_name = "COMMAND", help_heading = "Tools")]
    mcp: Vec<String>,
    /// Approve these tools' calls without asking
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = tool_name, help_heading = "Tools")]
    allow: Vec<String>,
    /// Show calls with side effects, and make none
    #[arg(long, help_heading = "Tools")]
    pub dry_run: bool,

    /// [default: 8]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub max_turns: Option<u32>,
    /// Input and output tokens of the whole run [default: 250000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub max_tokens: Option<u64>,
    /// Output tokens of one request [default: 4096]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub max_reply_tokens: Option<u64>,
    /// Money for the whole run [default: 0.50]
    #[arg(long, value_name = "AMOUNT", value_parser = amount, help_heading = "Limits")]
    pub max_cost: Option<Decimal>,
    /// Seconds, or a duration such as 90s or 5m [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Limits")]
    pub max_time: Option<Duration>,

    /// Per million tokens. Without MODEL= it holds for every model. May be repeated [default: the server's]
    #[arg(long, value_name = "MODEL=INPUT,OUTPUT", value_parser = model_price, help_heading = "Cost")]
    pub price: Vec<(Option<String>, Price)>,
    /// The currency of prices and caps, such as BRL [default: the server's]
    #[arg(long, value_name = "CODE", help_heading = "Cost")]
    currency: Option<String>,
    /// Send only the system prompt, the question and the last N exchanges
    #[arg(long, value_name = "N", help_heading = "Cost")]
    keep_last: Option<usize>,
    /// Summarise results of more than this many characters
    #[arg(long, value_name = "CHARS", alias = "summarize-over", help_heading = "Cost")]
    summarise_over: Option<usize>,
    /// Summarises big results and old messages [default: --model]
    #[arg(long, value_name = "MODEL", help_heading = "Cost")]
    summary_model: Option<String>,
    /// Writes the answer, while --model only picks the tools
    #[arg(long, value_name = "MODEL", help_heading = "Cost")]
    pub writer_model: Option<String>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ProtocolName {
    #[default]
    Auto,
    Native,
    Json,
}

/// All that it takes to build the same agent again, from another folder and with no file. A run's journal keeps it
/// for `resume` and `approve`. Secrets stay `${VARIABLE}` in it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub options: Options,
    pub answer_schema: Option<Value>,
    declared: Declared,
    /// Where declared programs start.
    config_folder: PathBuf,
    /// Where those of `--mcp` start.
    current_folder: PathBuf,
    /// The input of the batch that the run is an item of. Only that batch continues it, under its total cap.
    #[serde(default)]
    pub batch: Option<PathBuf>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Declared {
    http_tools: BTreeMap<String, HttpTool>,
    command_tools: BTreeMap<String, CommandTool>,
    mcp_servers: BTreeMap<String, McpServer>,
}

impl Access {
    pub fn store(&self) -> Result<Store> {
        Ok(Store::new(self.data_dir.path()?))
    }

    pub fn flags(&self, config: &Config) -> Result<String> {
        Ok(self.data_dir.flags(config)? + way_back::key_flag())
    }
}

impl Flags {
    pub fn setup(&self, config: &Config) -> Result<Setup> {
        let mut options = self.options.clone();
        let from_openai = || variable("OPENAI_BASE_URL").map(|url| url.to_string_lossy().into_owned());
        options.base_url = options.base_url.or_else(from_openai);
        options.root = Some(std::path::absolute(options.root.as_deref().unwrap_or(Path::new(".")))?);
        let read = |path: &PathBuf| -> Result<Value> {
            let text =
                std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            let schema = serde_json::from_str(text.trim_start_matches('\u{feff}'));
            schema.with_context(|| format!("{} is not JSON", path.display()))
        };
        Ok(Setup {
            answer_schema: options.answer_schema.as_ref().map(read).transpose()?,
            declared: if options.no_tools { Declared::default() } else { config.tools()? },
            config_folder: config.folder()?,
            current_folder: std::env::current_dir()?,
            batch: None,
            options,
        })
    }
}

impl Setup {
    pub fn of(run: &Run) -> Result<Self> {
        let setup = run.metadata().get(METADATA_KEY);
        let setup = setup
            .context("another program started this run with its own tools, so only it can continue it")?;
        Self::deserialize(setup).context("the run's settings cannot be read")
    }

    pub fn task(&self, question: String, subject: Option<String>, session: Option<String>) -> Result<Task> {
        let task = Task::new(question).metadata(json!({METADATA_KEY: serde_json::to_value(self)?}));
        Ok(set(set(task, subject, Task::subject), session, Task::session))
    }

    /// The server, and the other settings that can change an answer and that the built agent does not show. Limits can
    /// only cut an answer, so they may be raised between a batch's attempts.
    pub fn shaping(&self) -> Value {
        let options = &self.options;
        let server = options.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL).trim().trim_end_matches('/');
        let declared = json!(self.declared);
        let has_programs = !self.declared.command_tools.is_empty() || !self.declared.mcp_servers.is_empty();
        let mcp = Some(&options.mcp).filter(|servers| !servers.is_empty() && !options.no_tools);
        json!({
            "server": server,
            "temperature": options.temperature,
            "protocol": options.protocol,
            "allow_hidden": options.allow_hidden,
            "keep_last": options.keep_last,
            "summaries": options.summarise_over.map(|chars| (chars, &options.summary_model)),
            "declared": [&declared, &json!(has_programs.then_some(&self.config_folder))],
            "mcp": mcp.map(|servers| (servers, &self.current_folder)),
            "variables": variables_in_addresses(&declared, mcp),
        })
    }

    pub fn is_built_in(tool: &str) -> bool {
        tool == "calculate" || Root::TOOL_NAMES.contains(&tool)
    }

    /// With `may_prompt`, a terminal's user is asked about the side effects that `--allow` does not cover.
    pub async fn builder(&self, access: &Access, may_prompt: bool) -> Result<Builder> {
        let options = self.options.clone();
        let mut limits = Limits::default();
        limits.max_turns = options.max_turns.unwrap_or(limits.max_turns);
        limits.max_tokens = options.max_tokens.unwrap_or(limits.max_tokens);
        limits.max_reply_tokens = options.max_reply_tokens.unwrap_or(limits.max_reply_tokens);
        limits.max_cost = options.max_cost.unwrap_or(limits.max_cost);
        limits.max_time = options.max_time.unwrap_or(limits.max_time);
        let protocol = match options.protocol {
            ProtocolName::Auto => Protocol::Auto,
            ProtocolName::Native => Protocol::Native,
            ProtocolName::Json => Protocol::Json,
        };
        let from_openai = || variable("OPENAI_API_KEY").map(|key| key.to_string_lossy().into_owned());

        let mut builder = Agent::builder(options.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL))
            .protocol(protocol)
            .limits(limits)
            .require_prices(options.max_cost.is_some())
            .tools(self.tools().await?)
            .dry_run(options.dry_run)
            .store(access.store()?)
            .on_approval(move |call| terminal::decide(options.allow.contains(&call.tool), may_prompt, call));
        builder = set(builder, access.api_key.clone().or_else(from_openai), Builder::api_key);
        builder = set(builder, options.model, Builder::model);
        builder = set(builder, options.writer_model, Builder::writer_model);
        builder = set(builder, options.summary_model, Builder::summary_model);
        builder = set(builder, options.temperature, Builder::temperature);
        builder = set(builder, options.system, Builder::system);
        builder = set(builder, self.answer_schema.clone(), Builder::answer_schema);
        builder = set(builder, options.currency, Builder::currency);
        builder = set(builder, options.keep_last, Builder::keep_last);
        builder = set(builder, options.summarise_over, Builder::summarise_over);
        Ok(options.price.into_iter().fold(builder, |builder, (model, price)| match model {
            Some(model) => builder.price(model, price),
            None => builder.default_price(price),
        }))
    }

    async fn tools(&self) -> Result<Vec<Tool>> {
        let options = &self.options;
        if options.no_tools {
            return Ok(Vec::new());
        }
        let is_wanted =
            |name: &str| options.tools.as_ref().is_none_or(|wanted| wanted.iter().any(|w| w == name));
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
        for server in &options.mcp {
            declared.extend(mcp_server(server)?.connect(&self.current_folder).await?);
        }

        let root = Root::new(options.root.as_ref().unwrap_or(&self.current_folder))?
            .allow_hidden(options.allow_hidden);
        // A small model leans to the tools that come first, and those that get facts are the better first step.
        // Offered before the calculator, the search is given sums.
        let mut all = vec![root.list_files(), root.read_file(), tools::calculate(), root.search_files()];
        if options.allow_write || (options.tools.is_some() && is_wanted("write_file")) {
            all.push(root.write_file());
        }
        all.retain(|built_in| {
            let is_replaced = declared.iter().any(|tool| tool.name() == built_in.name());
            if is_replaced {
                output::note(&format!("a declared tool replaces the built-in {}", built_in.name()));
            }
            !is_replaced
        });
        all.extend(declared);

        let is_known = |name: &&String| {
            let Declared { http_tools, command_tools, .. } = &self.declared;
            let is_declared = http_tools.contains_key(*name) || command_tools.contains_key(*name);
            is_declared || *name == "write_file" || all.iter().any(|tool| tool.name() == *name)
        };
        if let Some(name) = options.tools.iter().flatten().chain(&options.allow).find(|name| !is_known(name))
        {
            let names: Vec<_> = all.iter().map(Tool::name).collect();
            bail!("there is no tool {name:?}; the tools are {}", names.join(", "));
        }
        all.retain(|tool| is_wanted(tool.name()) || (options.allow_write && tool.name() == "write_file"));
        Ok(all)
    }
}

/// The values of the variables in tools' URLs and command lines, which say what is asked: staging or production. Those
/// in `headers` and `env` are credentials, which a half-done batch may need renewed.
fn variables_in_addresses(declared: &Value, mcp: Option<&Vec<String>>) -> BTreeMap<String, String> {
    fn values(table: &Value) -> impl Iterator<Item = &Value> {
        table.as_object().into_iter().flat_map(|table| table.values())
    }
    let tools = values(declared).flat_map(values);
    let addresses: Vec<_> = tools.flat_map(|tool| [&tool["url"], &tool["command"]]).collect();
    let text = json!([addresses, mcp]).to_string();
    let names = text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    names.filter_map(|name| Some((name.into(), std::env::var(name).ok()?))).collect()
}

fn set<B, T>(builder: B, value: Option<T>, setter: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => setter(builder, value),
        None => builder,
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

pub fn amount(text: &str) -> Result<Decimal, String> {
    let amount = Decimal::from_str_exact(text.trim()).ok().filter(|amount| *amount >= Decimal::ZERO);
    amount.ok_or_else(|| "write an amount of 0 or more with a decimal point, such as 0.50".into())
}

fn tool_name(text: &str) -> Result<String, Infallible> {
    Ok(text.trim().into())
}
