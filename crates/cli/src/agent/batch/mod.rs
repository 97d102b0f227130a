//! `batch`. An item's run id is a hash of the batch and the item, so the journals are the only state: the same
//! command again finds what is done, and goes on with the rest.

mod items;
mod prompt;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use pavio_agent::{Agent, Budget, Decimal, Event, Outcome, Record};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use self::items::{Item, Question};
use self::prompt::Prompt;
use super::setup::{Flags, Setup, amount};
use super::terminal;
use crate::config::Config;

/// Results keep the input's order. This many per running item may wait for a slow one before them.
const WAITING_PER_SLOT: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines or CSV with a `question` field (`id` and `subject` are optional), or a folder of text documents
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
    /// The person whom items without a `subject` are about
    #[arg(long)]
    subject: Option<String>,
    /// Accepted as for `run`: results are always JSON Lines
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub async fn run(args: Args, config: &Config) -> Result<ExitCode> {
    let setup = args.flags.setup(config)?;
    let (total, spent) = survey(&args, &setup)?;
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {msg}, {eta} left")?;
    let bar = ProgressBar::new(total).with_style(style);
    let budget = Budget::new(args.max_total_cost - spent);
    let notices = bar.clone();
    let builder = setup.builder(&args.flags.access, false).await?.on_event(move |event| {
        if let Event::Notice { text, .. } = event {
            notices.suspend(|| terminal::note(text));
        }
    });
    let agent = builder.journal(!args.flags.no_journal).budget(budget.clone()).build()?;

    let concurrency = usize::from(args.concurrency);
    let slots = Semaphore::new(concurrency);
    let work = args.items(&setup)?.map(|Item { id, question }| async {
        let _slot = slots.acquire().await;
        let record = answer(&agent, &setup, question).await;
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
            if outcome == Outcome::Failed {
                terminal::note(&format!(
                    "item {id} failed: {}",
                    fields["error"].as_str().unwrap_or_default()
                ));
            }
            terminal::print(&format!("{}\n", json!(line)))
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
    if exit_code != 0 && !args.flags.no_journal {
        terminal::note("the same command again goes on with the items that have no answer");
    }
    Ok(exit_code.into())
}

async fn answer(agent: &Agent, setup: &Setup, question: Result<(String, Question)>) -> Result<Record> {
    let (run_id, Question { text, subject }) = question?;
    Ok(agent.run(setup.task(text, subject, None)?.id(run_id)).await?.record())
}

/// Counts the items, and what earlier attempts spent on them.
fn survey(args: &Args, setup: &Setup) -> Result<(u64, Decimal)> {
    let store = args.flags.access.store()?;
    let (mut total, mut answered, mut spent) = (0, 0, Decimal::ZERO);
    for item in args.items(setup)? {
        total += 1;
        let earlier =
            item.question.ok().filter(|_| !args.flags.no_journal).and_then(|(id, _)| store.run(&id).ok());
        if let Some(run) = earlier {
            answered += u64::from(run.outcome() == Some(Outcome::Answered));
            spent = spent.saturating_add(run.record().cost);
        }
    }
    ensure!(total > 0, "{} holds no items", args.file.display());
    if answered > 0 {
        terminal::note(&format!(
            "{answered} of {total} items have their answer already; a new --name asks them again"
        ));
    }
    Ok((total, spent))
}

impl Args {
    /// Each item with its run id, which does not depend on its position: rows may be added or fixed between attempts.
    fn items(&self, setup: &Setup) -> Result<impl Iterator<Item = Item<(String, Question)>>> {
        let items = items::read(&self.file, Prompt::new(self.prompt.as_deref()))?;
        let (path, options) = (self.file.canonicalize()?, &setup.options);
        let settings = json!([options.model, options.system, setup.answer_schema, options.dry_run]);
        let batch = json!([path.to_string_lossy(), self.name, settings]).to_string();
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
