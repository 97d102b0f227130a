//! `batch`. An item's run id is a hash of the batch and the item, so the journals are the only state: the same
//! command again finds what is done, and goes on with the rest.

mod items;
mod prompt;
mod table;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use pavio_agent::tools::Root;
use pavio_agent::{Agent, Budget, Decimal, Event, Outcome, Record, Store, Tool};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use self::items::{Item, Question};
use self::prompt::Prompt;
use super::setup::{Flags, Setup, amount};
use super::terminal;
use crate::config::Config;
use crate::output;

/// Results keep the input's order. This many per running item may wait for a slow one before them.
const WAITING_PER_SLOT: usize = 8;
const NOT_TRIED: &str = "it was not tried, as the account's quota ran out";

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines or CSV with a `question` field (`id` is optional), or a folder of text documents
    #[arg(hide_env = true)]
    file: PathBuf,
    /// What to ask of each item. {NAME} stands for one of its fields; with none, the item follows the prompt
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Items at a time
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=512))]
    concurrency: u16,
    /// Money for the whole batch, counting its earlier attempts
    #[arg(long, value_name = "AMOUNT", default_value = "10.00", value_parser = amount)]
    max_total_cost: Decimal,
    /// Tells batches of one file apart: under a new name, every item runs again
    #[arg(long, hide_env = true, default_value = "", hide_default_value = true)]
    name: String,
    /// The field that names the person whom an item is about, so that their records can be erased
    #[arg(long, value_name = "NAME")]
    subject_field: Option<String>,
    /// The person whom items are about, unless --subject-field says
    #[arg(long)]
    subject: Option<String>,
    /// Accepted as for `run`: results are always JSON Lines
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub async fn run(args: Args, config: &Config) -> Result<ExitCode> {
    let mut setup = args.flags.setup(config)?;
    if let Some(layout) = items::layout(&args.file, &args.prompt())? {
        output::note(&layout);
    }
    setup.batch = Some(args.file.canonicalize()?);
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {msg}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let budget = Budget::new(args.max_total_cost);
    let notices = bar.clone();
    let builder = setup.builder(&args.flags.access, false).await?.on_event(move |event| {
        if let Event::Notice { text, .. } = event {
            notices.suspend(|| output::note(text));
        }
    });
    let agent = builder.journal(!args.flags.no_journal).budget(budget.clone()).build()?;
    let batch = identity(&args, &setup, &agent).await?;
    let store = args.flags.access.store()?;
    let store = Some(&store).filter(|_| !args.flags.no_journal);
    let Survey { total, answered, spent } = survey(&args, &batch, store)?;
    if answered < total {
        // Otherwise each item would wait out the same failure to get the prices.
        agent.model().await?;
    }
    budget.charge(spent);
    bar.set_length(total);

    let runner = Runner { agent: &agent, setup: &setup, store, is_out_of_quota: Cell::new(false) };
    let concurrency = usize::from(args.concurrency);
    let slots = Semaphore::new(concurrency);
    let work = args.items(&batch)?.map(|Item { id, question }| async {
        let _slot = slots.acquire().await;
        let record = runner.answer(question).await;
        bar.set_message(format!("spent {}", (args.max_total_cost - budget.left()).normalize()));
        bar.inc(1);
        (id, record)
    });
    let mut results = futures::stream::iter(work).buffered(concurrency * WAITING_PER_SLOT);
    let (mut counts, mut exit_code) = (BTreeMap::<String, u64>::new(), 0);
    while let Some((id, record)) = results.next().await {
        let outcome = record.as_ref().ok().and_then(|record| record.outcome).unwrap_or(Outcome::Failed);
        let fields = match record {
            Ok(record) => json!(record),
            Err(error) => json!({"outcome": outcome, "answer": null, "error": format!("{error:#}")}),
        };
        let mut line = serde_json::Map::from_iter([("id".into(), json!(id))]);
        line.extend(fields.as_object().cloned().unwrap_or_default());
        bar.suspend(|| {
            if outcome == Outcome::Failed && fields["error"] != NOT_TRIED {
                output::note(&format!("item {id} failed: {}", fields["error"].as_str().unwrap_or_default()));
            }
            output::print(&format!("{}\n", json!(line)))
        })?;
        *counts.entry(outcome.to_string()).or_default() += 1;
        // The gravest outcome has the lowest code that is not zero.
        exit_code =
            [exit_code, terminal::exit_code(Some(outcome))].into_iter().filter(|&c| c > 0).min().unwrap_or(0);
    }
    bar.finish_and_clear();

    let counts: Vec<_> = counts.iter().map(|(outcome, count)| format!("{count} {outcome}")).collect();
    let spent = (args.max_total_cost - budget.left()).normalize();
    eprintln!("{}; spent {spent} of {} (--max-total-cost)", counts.join(", "), args.max_total_cost);
    if runner.is_out_of_quota.get() {
        output::note("the account's quota ran out, so no further item was started");
    }
    if exit_code != 0 && !args.flags.no_journal {
        output::note("the same command again goes on with the items that have no answer");
    }
    Ok(exit_code.into())
}

struct Runner<'a> {
    agent: &'a Agent,
    setup: &'a Setup,
    /// `None` with no journal.
    store: Option<&'a Store>,
    is_out_of_quota: Cell<bool>,
}

impl Runner<'_> {
    async fn answer(&self, question: Result<(String, Question)>) -> Result<Record> {
        let (run_id, Question { text, subject }) = question?;
        if self.is_out_of_quota.get() {
            let earlier = self.store.and_then(|store| store.run(&run_id).ok());
            return earlier.filter(|run| run.outcome().is_some()).map(|run| run.record()).context(NOT_TRIED);
        }
        let record = self.agent.run(self.setup.task(text, subject, None)?.id(run_id)).await?.record();
        if record.is_out_of_quota() {
            self.is_out_of_quota.set(true);
        }
        Ok(record)
    }
}

/// All that tells this batch's answers from another's.
async fn identity(args: &Args, setup: &Setup, agent: &Agent) -> Result<String> {
    let options = &setup.options;
    let model = match &options.model {
        Some(model) => model.as_str(),
        None => agent.model().await?,
    };
    let tools: BTreeSet<_> = agent.tools().iter().map(Tool::name).collect();
    let root = options.root.as_ref().filter(|_| Root::TOOL_NAMES.iter().any(|name| tools.contains(name)));
    let places = [setup.batch.clone(), root.map(|root| root.canonicalize()).transpose()?];
    let places = places.map(|path| path.map(|path| path.to_string_lossy().into_owned()));
    let settings =
        json!([model, options.writer_model, options.system, setup.answer_schema, options.dry_run, tools]);
    Ok(json!([places, args.name, settings]).to_string())
}

struct Survey {
    total: u64,
    answered: u64,
    spent: Decimal,
}

/// Counts the items, and what earlier attempts spent on them.
fn survey(args: &Args, batch: &str, store: Option<&Store>) -> Result<Survey> {
    let (mut total, mut answered, mut spent) = (0, 0, Decimal::ZERO);
    for item in args.items(batch)? {
        total += 1;
        let earlier = item.question.ok().and_then(|(id, _)| store?.run(&id).ok());
        if let Some(run) = earlier {
            answered += u64::from(run.outcome() == Some(Outcome::Answered));
            spent = spent.saturating_add(run.committed_cost());
        }
    }
    ensure!(total > 0, "{} holds no items", args.file.display());
    if answered > 0 {
        output::note(&format!(
            "{answered} of {total} items have their answer already; a new --name asks them again"
        ));
    }
    Ok(Survey { total, answered, spent })
}

impl Args {
    fn prompt(&self) -> Prompt {
        Prompt { text: self.prompt.clone(), subject_field: self.subject_field.clone() }
    }

    /// Each item with its run id, which does not depend on its position: rows may be added or fixed between attempts.
    fn items(&self, batch: &str) -> Result<impl Iterator<Item = Item<(String, Question)>>> {
        let items = items::read(&self.file, self.prompt())?;
        let mut occurrences = HashMap::<u128, u32>::new();
        Ok(items.map(move |Item { id, question }| {
            let question = question.map(|(own_id, mut question)| {
                question.subject = question.subject.or_else(|| self.subject.clone());
                let digest =
                    Sha256::digest(json!([batch, own_id, question.text, question.subject]).to_string());
                let hash = digest[..16].iter().fold(0, |hash, &byte| hash << 8 | u128::from(byte));
                let occurrence = occurrences.entry(hash).and_modify(|count| *count += 1).or_insert(0);
                (format!("run_{:032x}", hash.wrapping_add((*occurrence).into())), question)
            });
            Item { id, question }
        }))
    }
}
