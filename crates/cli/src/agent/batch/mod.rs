//! `batch`. Each item is a run whose id follows from the item and the settings, so the same command again finds what is
//! done, and goes on with the rest.

mod identity;
mod items;
mod prompt;
mod results;
mod table;
mod title;

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use pavio_agent::{Agent, Budget, Decimal, Event, Outcome, Record};
use serde_json::json;

use self::identity::{Identity, Placed};
use self::items::{Input, Item, LongNumbers, Question};
use self::prompt::Prompt;
use self::results::{Format, InOrder};
use super::setup::{Flags, Setup, amount};
use super::terminal;
use super::way_back::WayBack;
use crate::config::Config;
use crate::output;

pub const DEFAULT_CONCURRENCY: u16 = 8;
pub const DEFAULT_MAX_TOTAL_COST: Decimal = Decimal::from_parts(1000, 0, 0, false, 2);
/// As many as Excel opens, less the batch's own.
const MAX_CSV_COLUMNS: usize = 16_000;
const NOT_TRIED: &str = "it was not tried, as the account's quota ran out";

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines or CSV with a `question` field (`id` is optional), or a folder of text documents
    #[arg(hide_env = true)]
    file: PathBuf,
    /// What to ask of each item. {NAME} stands for one of its fields; with none, the item follows the prompt
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// The input's encoding, such as windows-1252 for Excel's plain CSV
    #[arg(long, value_name = "NAME", default_value = "utf-8", value_parser = items::encoding)]
    encoding: &'static Encoding,
    /// The field that identifies an item [default: id, if there is one]
    #[arg(long, value_name = "NAME")]
    id_field: Option<String>,
    /// Print CSV for a spreadsheet, in place of JSON Lines
    #[arg(long)]
    csv: bool,
    /// Items at a time
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CONCURRENCY, value_parser = clap::value_parser!(u16).range(1..=512))]
    concurrency: u16,
    /// Money for the whole batch, counting its earlier attempts [default: 10.00]
    #[arg(long, value_name = "AMOUNT", value_parser = amount)]
    max_total_cost: Option<Decimal>,
    /// Tells batches of one file apart: under a new name, every item runs again
    #[arg(long, hide_env = true, default_value = "", hide_default_value = true)]
    name: String,
    /// The field that names the person whom an item is about, so that their records can be erased
    #[arg(long, value_name = "NAME")]
    subject_field: Option<String>,
    /// The person whom items are about, unless --subject-field says
    #[arg(long)]
    subject: Option<String>,
    /// Accepted as for `run`: results are JSON Lines by default
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub async fn run(args: Args, config: &Config, way_back: WayBack) -> Result<ExitCode> {
    let mut setup = args.flags.setup(config)?;
    let layout = args.input().layout(&args.prompt())?;
    layout.note.iter().for_each(|note| output::note(note));
    setup.batch = Some(args.file.canonicalize()?);
    let is_journalled = !args.flags.no_journal;
    if is_journalled {
        way_back.set_same_command(config);
    }
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {msg}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let max_total_cost = args.max_total_cost.unwrap_or(DEFAULT_MAX_TOTAL_COST);
    let budget = Budget::new(max_total_cost);
    let spent = || (max_total_cost - budget.left()).normalize();
    let notices = bar.clone();
    let builder = setup.builder(&args.flags.access, false).await?.on_event(move |event| {
        if let Event::Notice { text, .. } = event {
            notices.suspend(|| output::note(text));
        }
    });
    let has_own_cap = args.max_total_cost.is_some() || setup.options.max_cost.is_some();
    let agent = builder.journal(is_journalled).budget(budget.clone()).require_prices(has_own_cap).build()?;
    let store = is_journalled.then(|| args.flags.access.store()).transpose()?;
    let identity = Identity::of(&args.name, &setup, &agent, store).await?;
    let survey = survey(&args, &identity)?;
    if survey.answered < survey.total {
        agent.check().await?;
    }
    budget.charge(survey.spent);
    bar.set_length(survey.total);

    let delimiter = layout.delimiter.filter(|delimiter| b";\t".contains(delimiter)).unwrap_or(b',');
    let format =
        if args.csv { Format::Csv { delimiter, columns: survey.columns } } else { Format::JsonLines };
    let print = |text: &str| bar.suspend(|| output::print(text));
    print(&format.header()?)?;

    let runner =
        Runner { agent: &agent, setup: &setup, identity: &identity, is_out_of_quota: Cell::new(false) };
    let work = args.items(&identity)?.enumerate().map(|(position, Item { id, carried, question })| {
        let record = runner.answer(question);
        async move { (position, id, carried, record.await) }
    });
    let mut results = futures::stream::iter(work).buffer_unordered(args.concurrency.into());
    let (mut in_order, mut counts, mut exit_code) = (InOrder::new(), BTreeMap::<String, u64>::new(), 0);
    while let Some((position, id, carried, record)) = results.next().await {
        let outcome = record.as_ref().ok().and_then(|record| record.outcome).unwrap_or(Outcome::Failed);
        let record = match record {
            Ok(record) => json!(record),
            Err(error) => json!({"outcome": outcome, "answer": null, "error": format!("{error:#}")}),
        };
        if outcome == Outcome::Failed && record["error"] != NOT_TRIED {
            let cause = record["error"].as_str().unwrap_or_default();
            bar.suspend(|| output::note(&format!("item {id} failed: {cause}")));
        }
        in_order.push(position, &format.line(&id, &carried, &record)?, print)?;
        bar.set_message(format!("spent {}", spent()));
        bar.inc(1);
        *counts.entry(outcome.to_string()).or_default() += 1;
        // The gravest outcome has the lowest code that is not zero.
        exit_code =
            [exit_code, terminal::exit_code(Some(outcome))].into_iter().filter(|&c| c > 0).min().unwrap_or(0);
    }
    bar.finish_and_clear();

    let counts: Vec<_> = counts.iter().map(|(outcome, count)| format!("{count} {outcome}")).collect();
    eprintln!("{}; spent {} of {max_total_cost} (--max-total-cost)", counts.join(", "), spent());
    if runner.is_out_of_quota.get() {
        output::note("the account's quota ran out, so no further item was started");
    }
    if exit_code != 0 && is_journalled {
        output::note("the same command again goes on with the items that have no answer");
    }
    Ok(exit_code.into())
}

struct Runner<'a> {
    agent: &'a Agent,
    setup: &'a Setup,
    identity: &'a Identity,
    is_out_of_quota: Cell<bool>,
}

impl Runner<'_> {
    async fn answer(&self, question: Result<(Placed, Question)>) -> Result<Record> {
        let (Placed { run_id, .. }, Question { text, subject, .. }) = question?;
        if self.is_out_of_quota.get() {
            let earlier = self.identity.stored(&run_id)?;
            return earlier.filter(|run| run.outcome().is_some()).map(|run| run.record()).context(NOT_TRIED);
        }
        let record = self.agent.run(self.setup.task(text, subject, None)?.id(run_id)).await?.record();
        if record.is_out_of_quota() {
            self.is_out_of_quota.set(true);
        }
        Ok(record)
    }
}

#[derive(Default)]
struct Survey {
    total: u64,
    answered: u64,
    spent: Decimal,
    /// For CSV, the names of the fields that any item carries.
    columns: Vec<String>,
}

/// Counts the items, and what earlier attempts spent on them. Refuses a batch that could repeat a side effect.
fn survey(args: &Args, identity: &Identity) -> Result<Survey> {
    let (mut survey, mut names) = (Survey::default(), HashSet::new());
    for item in args.items(identity)? {
        survey.total += 1;
        let carried = item.carried.0.into_iter().map(|(name, _)| name);
        survey.columns.extend(carried.filter(|name| args.csv && names.insert(name.clone())));
        ensure!(
            names.len() <= MAX_CSV_COLUMNS,
            "the items have more than {MAX_CSV_COLUMNS} fields; leave out --csv"
        );
        let Ok((placed, _)) = item.question else { continue };
        identity.refuse_repeat(&item.id, &placed)?;
        // A journal that cannot be read fails its own item.
        if let Ok(Some(run)) = identity.stored(&placed.run_id) {
            survey.answered += u64::from(run.outcome() == Some(Outcome::Answered));
            survey.spent = survey.spent.saturating_add(run.committed_cost());
        }
    }
    let Survey { total, answered, .. } = survey;
    if answered > 0 {
        output::note(&format!(
            "{answered} of {total} items have their answer already; a new --name asks them again"
        ));
    }
    Ok(survey)
}

impl Args {
    fn input(&self) -> Input {
        Input { path: self.file.clone(), encoding: self.encoding }
    }

    fn prompt(&self) -> Prompt {
        Prompt {
            text: self.prompt.clone(),
            id_field: self.id_field.clone(),
            subject_field: self.subject_field.clone(),
            subject: self.subject.clone(),
        }
    }

    /// Each item with its run.
    fn items(&self, identity: &Identity) -> Result<impl Iterator<Item = Item<(Placed, Question)>>> {
        let items = self.input().items(self.prompt(), LongNumbers::Kept)?;
        // It may take the id's name to tell the header from a title.
        let rounded = |prompt| self.input().items(prompt, LongNumbers::Rounded);
        let as_released =
            rounded(Prompt { id_field: None, ..self.prompt() }).or_else(|_| rounded(self.prompt()))?;
        let mut place = identity.placer();
        Ok(items.zip(as_released).map(move |(Item { id, carried, question }, as_released)| {
            let question = question.and_then(|question| {
                let placed = place(&question, as_released.question.as_ref().unwrap_or(&question))?;
                Ok((placed, question))
            });
            Item { id, carried, question }
        }))
    }
}
