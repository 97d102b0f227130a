//! `runs` and `show`: where the money went. Journals are read one at a time, so memory grows only with what is shown.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use pavio_agent::{Decimal, Record, Store};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::setup::Setup;
use super::terminal;
use crate::config::{Config, DataDir};
use crate::output::{note, print, table};

#[derive(clap::Args)]
pub struct Args {
    /// Print only the totals, by each combination of these
    #[arg(long, hide_env = true, value_enum, value_delimiter = ',')]
    by: Vec<Dimension>,
    /// Only runs from this day on, in local time
    #[arg(long, hide_env = true, value_name = "YYYY-MM-DD")]
    since: Option<Date>,
    /// Only runs up to and including this day
    #[arg(long, hide_env = true, value_name = "YYYY-MM-DD")]
    until: Option<Date>,
    /// Only runs that ended so
    #[arg(long, hide_env = true, value_parser = OUTCOMES)]
    outcome: Option<String>,
    /// Only runs about this person
    #[arg(long, hide_env = true)]
    subject: Option<String>,
    /// How many of the latest runs to list. Totals count them all [default: 20, or all with --json]
    #[arg(long, hide_env = true, value_name = "N")]
    last: Option<usize>,
    /// Print JSON Lines: each run's record, or with --by each total
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    data_dir: DataDir,
}

#[derive(clap::Args)]
pub struct ShowArgs {
    /// The run's id
    #[arg(hide_env = true)]
    run: String,
    /// Print the record, with the journal under "steps"
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    data_dir: DataDir,
}

const UNFINISHED: &str = "unfinished";
const OUTCOMES: [&str; 8] =
    ["answered", "max_turns", "max_tokens", "max_cost", "loop", "awaiting_approval", "failed", UNFINISHED];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Dimension {
    Day,
    Model,
    Tool,
    Outcome,
}

impl Dimension {
    fn name(self) -> &'static str {
        ["day", "model", "tool", "outcome"][self as usize]
    }
}

#[derive(Clone, Copy, Default, Serialize)]
struct Total {
    runs: u64,
    requests: u64,
    tool_calls: u64,
    input_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    cost: Decimal,
}

/// Totals by some dimensions, and by currency, as amounts in two cannot be added.
struct Totals {
    by: Vec<Dimension>,
    rows: BTreeMap<(Vec<String>, Option<String>), Total>,
}

impl Totals {
    /// A model is charged its own share of a run. A tool is charged the whole of each run that called it, since
    /// its result is read again on every later turn.
    fn add(&mut self, record: &Record) {
        let split = |dimension, names: BTreeSet<&str>| -> Vec<Option<String>> {
            let is_split = self.by.contains(&dimension) && !names.is_empty();
            if is_split { names.into_iter().map(|name| Some(name.into())).collect() } else { vec![None] }
        };
        let models = split(Dimension::Model, record.usage.iter().map(|usage| usage.model.as_str()).collect());
        let tools = split(Dimension::Tool, record.tools.iter().map(String::as_str).collect());
        for (model, tool) in models.iter().flat_map(|model| tools.iter().map(move |tool| (model, tool))) {
            let key = self.by.iter().map(|dimension| match dimension {
                Dimension::Day => day_of(record).to_string(),
                Dimension::Model => model.clone().unwrap_or_else(|| record.model.clone()),
                Dimension::Tool => tool.clone().unwrap_or_else(|| "(none)".into()),
                Dimension::Outcome => outcome_of(record),
            });
            let total = self.rows.entry((key.collect(), record.currency.clone())).or_default();
            total.runs += 1;
            total.tool_calls +=
                record.tools.iter().filter(|name| tool.as_ref().is_none_or(|t| t == *name)).count() as u64;
            for usage in record.usage.iter().filter(|usage| model.as_ref().is_none_or(|m| *m == usage.model))
            {
                total.requests += usage.requests;
                total.input_tokens = total.input_tokens.saturating_add(usage.input_tokens);
                total.cached_tokens = total.cached_tokens.saturating_add(usage.cached_tokens);
                total.output_tokens = total.output_tokens.saturating_add(usage.output_tokens);
                total.cost = total.cost.saturating_add(usage.cost.unwrap_or_default()).normalize();
            }
        }
    }

    fn json_lines(&self) -> String {
        let lines = self.rows.iter().map(|((key, currency), total)| {
            let mut row: Map<_, _> =
                self.by.iter().zip(key).map(|(by, name)| (by.name().into(), json!(name))).collect();
            row.extend(json!(total).as_object().cloned().unwrap_or_default());
            row.insert("currency".into(), json!(currency));
            format!("{}\n", Value::Object(row))
        });
        lines.collect()
    }

    fn table(&self) -> String {
        let figures = ["runs", "requests", "tool calls", "input", "cached", "output", "cost", "per run"];
        let header =
            self.by.iter().map(|dimension| dimension.name()).chain(figures).map(String::from).collect();
        let rows = self.rows.iter().map(|((key, currency), total)| {
            let Total { runs, requests, tool_calls, input_tokens, cached_tokens, output_tokens, cost } =
                *total;
            let counts = [runs, requests, tool_calls, input_tokens, cached_tokens, output_tokens]
                .map(|n| n.to_string());
            let amounts =
                [cost, (cost / Decimal::from(runs)).round_dp(6)].map(|cost| money(cost, currency.as_deref()));
            key.iter().cloned().chain(counts).chain(amounts).collect()
        });
        table(std::iter::once(header).chain(rows).collect(), self.by.len()..usize::MAX)
    }
}

pub fn list(args: &Args) -> Result<()> {
    let each = [Dimension::Day, Dimension::Model, Dimension::Tool, Dimension::Outcome].map(|by| vec![by]);
    let groupings = if args.by.is_empty() { each.to_vec() } else { vec![args.by.clone()] };
    let mut totals: Vec<_> = groupings.into_iter().map(|by| Totals { by, rows: BTreeMap::new() }).collect();
    let listed =
        if args.by.is_empty() { args.last.unwrap_or(if args.json { usize::MAX } else { 20 }) } else { 0 };
    let (mut latest, mut estimated, mut unpriced) = (BTreeMap::new(), 0, BTreeSet::new());

    let store = Store::new(args.data_dir.path()?);
    for record in records(&store)?.filter(|record| args.selects(record)) {
        totals.iter_mut().for_each(|totals| totals.add(&record));
        estimated += usize::from(record.usage_estimated);
        unpriced.extend(record.unpriced_models.iter().cloned());
        latest.insert((record.started_at, record.run_id.clone()), record);
        if latest.len() > listed {
            latest.pop_first();
        }
    }

    if args.json {
        latest.values().try_for_each(|record| print(&format!("{}\n", json!(record))))?;
        if !args.by.is_empty() {
            print(&totals[0].json_lines())?;
        }
    } else if totals[0].rows.is_empty() {
        note("there are no such runs");
    } else {
        let listing = (!latest.is_empty()).then(|| listing(latest.values()));
        print(&listing.into_iter().chain(totals.iter().map(Totals::table)).collect::<Vec<_>>().join("\n"))?;
    }
    if estimated > 0 {
        note(&format!("runs whose tokens are partly estimated: {estimated}"));
    }
    if !unpriced.is_empty() {
        let models = Vec::from_iter(unpriced).join(", ");
        note(&format!("the cost leaves out runs that had no price for {models}"));
    }
    Ok(())
}

impl Args {
    fn selects(&self, record: &Record) -> bool {
        (self.since.unwrap_or(Date::MIN)..=self.until.unwrap_or(Date::MAX)).contains(&day_of(record))
            && self.outcome.as_ref().is_none_or(|outcome| *outcome == outcome_of(record))
            && (self.subject.is_none() || self.subject == record.subject)
    }
}

pub fn show(args: &ShowArgs, config: &Config) -> Result<()> {
    let run = Store::new(args.data_dir.path()?).run(&args.run)?;
    let record = run.record();
    if args.json {
        let mut whole = json!(record);
        whole["steps"] = json!(run);
        return Ok(print(&format!("{whole}\n"))?);
    }
    let Record { turns, input_tokens, output_tokens, cost, currency, .. } = &record;
    let (outcome, cost) = (outcome_of(&record), money(*cost, currency.as_deref()));
    print(&format!(
        "{run}\n{outcome}; turns: {turns}, tokens: {input_tokens} in, {output_tokens} out, cost: {cost}\n"
    ))?;
    // An item of a batch can be decided, but only its batch continues it.
    let has_command = !record.pending.is_empty() || !Setup::of(&run).is_ok_and(|setup| setup.batch.is_some());
    terminal::explain(&record, has_command.then_some(&args.data_dir.flags(config)?));
    Ok(())
}

/// One damaged journal is reported, and hides no other.
fn records(store: &Store) -> Result<impl Iterator<Item = Record>> {
    let skip = |error| note(&format!("skipped a run: {:#}", anyhow::Error::new(error)));
    Ok(store.runs()?.filter_map(move |run| run.map_err(skip).ok()).map(|run| run.record()))
}

fn local_time(record: &Record) -> jiff::civil::DateTime {
    TimeZone::system().to_datetime(record.started_at.try_into().unwrap_or_default())
}

fn day_of(record: &Record) -> Date {
    local_time(record).date()
}

fn outcome_of(record: &Record) -> String {
    record.outcome.map_or_else(|| UNFINISHED.into(), |outcome| outcome.to_string())
}

fn money(amount: Decimal, currency: Option<&str>) -> String {
    format!("{} {}", amount.normalize(), currency.unwrap_or_default()).trim_end().into()
}

fn listing<'a>(records: impl Iterator<Item = &'a Record>) -> String {
    let header =
        ["run", "started", "outcome", "turns", "tokens", "cost", "question"].map(String::from).to_vec();
    let rows = records.map(|record| {
        vec![
            record.run_id.clone(),
            local_time(record).strftime("%F %R").to_string(),
            outcome_of(record),
            record.turns.to_string(),
            record.input_tokens.saturating_add(record.output_tokens).to_string(),
            money(record.cost, record.currency.as_deref()),
            record.question.chars().take(48).map(|c| if c.is_whitespace() { ' ' } else { c }).collect(),
        ]
    });
    table(std::iter::once(header).chain(rows).collect(), 3..6)
}
