//! From flags and declared tools to an agent.

mod options;
mod tools;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pavio_agent::{Agent, Builder, Run, Store, Task};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::options::DialectName;
pub use self::options::{Options, amount};
pub use self::tools::CHANGING_TOOLS;
use self::tools::Declared;
use super::{terminal, way_back};
use crate::config::{Config, DataDir};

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
    /// The server's key [default: OPENAI_API_KEY or ANTHROPIC_API_KEY, by the dialect]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    #[command(flatten)]
    pub data_dir: DataDir,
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
    #[serde(default)]
    config_file: Option<PathBuf>,
    /// Where those of `--mcp` start.
    current_folder: PathBuf,
    /// The input of the batch that the run is an item of. Only that batch continues it, under its total cap.
    #[serde(default)]
    pub batch: Option<PathBuf>,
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
        options.base_url = options.base_url.take().or_else(|| options.variable("BASE_URL"));
        options.shell_read = options.shell_read.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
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
            config_file: config.file(),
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
        let mut shaping = json!({
            "server": server,
            "temperature": options.temperature,
            "protocol": options.protocol,
            "allow_hidden": options.allow_hidden,
            "keep_last": options.keep_last,
            "summaries": options.summarise_over.map(|chars| (chars, &options.summary_model)),
            "declared": [&declared, &json!(has_programs.then_some(&self.config_folder))],
            "mcp": mcp.map(|servers| (servers, &self.current_folder)),
            "variables": variables_in_addresses(&declared, mcp),
        });
        // Only if they are set, so that a batch from before they existed is the same batch.
        let access = json!([options.allow_network, options.allow_git, options.shell_read]);
        let later = [
            ("dialect", (options.dialect != DialectName::default()).then(|| json!(options.dialect))),
            ("context", options.context.map(Value::from)),
            ("shell", options.allow_shell.then_some(access)),
        ];
        for (name, value) in later.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            shaping[name] = value;
        }
        shaping
    }

    /// With `may_prompt`, a terminal's user is asked about the side effects that `--allow` does not cover.
    pub async fn builder(&self, access: &Access, may_prompt: bool) -> Result<Builder> {
        let options = self.options.clone();
        let mut builder = (self.connection(access).limits(options.limits()))
            .require_prices(options.max_cost.is_some())
            .tools(self.tools(access).await?)
            .dry_run(options.dry_run)
            .store(access.store()?)
            .on_approval(move |call| terminal::decide(options.allow.contains(&call.tool), may_prompt, call));
        builder = set(builder, options.writer_model, Builder::writer_model);
        builder = set(builder, options.system, Builder::system);
        builder = set(builder, self.answer_schema.clone(), Builder::answer_schema);
        builder = set(builder, options.keep_last, Builder::keep_last);
        Ok(set(builder, options.summarise_over, Builder::summarise_over))
    }

    /// What an agent shares with its sub-agents: the server, the models and their prices.
    fn connection(&self, access: &Access) -> Builder {
        let options = self.options.clone();
        let mut builder = Agent::builder(options.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL))
            .dialect(options.dialect.into())
            .protocol(options.protocol.into());
        builder =
            set(builder, access.api_key.clone().or_else(|| options.variable("API_KEY")), Builder::api_key);
        builder = set(builder, options.model, Builder::model);
        builder = set(builder, options.summary_model, Builder::summary_model);
        builder = set(builder, options.temperature, Builder::temperature);
        builder = set(builder, options.context, Builder::context);
        builder = set(builder, options.currency, Builder::currency);
        options.price.into_iter().fold(builder, |builder, (model, price)| match model {
            Some(model) => builder.price(model, price),
            None => builder.default_price(price),
        })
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
