//! `pavio usage`

use std::collections::BTreeMap;

use anyhow::Result;
use pavio_api::Price;
use pavio_ledger::{Comparison, Decimal, Ledger, Traffic, UsageFilter, UsageRow, amount};

use super::days::Days;
use super::place::PlaceArgs;
use super::{print_json, with_ledger};
use crate::output::{note, print, table};

#[derive(clap::Args)]
pub struct Args {
    /// Only the key with this name
    #[arg(long, hide_env = true, value_name = "NAME")]
    key: Option<String>,
    /// Only this model
    #[arg(long, hide_env = true)]
    model: Option<String>,
    #[command(flatten)]
    days: Days,
    /// What the GPU costs an hour, to compare with --api-price
    #[arg(long, value_name = "AMOUNT", value_parser = amount)]
    gpu_price: Option<Decimal>,
    /// A hosted API's price per million tokens, in the same currency
    #[arg(long, value_name = "INPUT,OUTPUT")]
    api_price: Option<Price>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    place: PlaceArgs,
}

pub fn run(args: Args) -> Result<()> {
    // Not left to clap, for which a value from pavio.toml does not count as given.
    anyhow::ensure!(
        args.gpu_price.is_some() == args.api_price.is_some(),
        "a comparison takes both --gpu-price and --api-price"
    );
    let filter =
        UsageFilter { key: args.key, model: args.model, since: args.days.since, until: args.days.until };
    let place = args.place.place()?;
    let mut usage =
        with_ledger(Ledger::open_existing(&place), async |ledger| Ok(ledger.usage(&filter).await?))?;
    if let Some((gpu_price, api_price)) = args.gpu_price.zip(args.api_price) {
        usage.compare(gpu_price, api_price);
        if usage.comparison.is_none() {
            note("no traffic matches, so there is nothing to compare");
        }
    }
    if args.json {
        return print_json(&usage);
    }
    let comparison = usage.comparison.as_ref().map(describe).unwrap_or_default();
    Ok(print(&(rows(&usage.rows) + &traffic(&usage.traffic) + &comparison))?)
}

fn traffic(traffic: &Traffic) -> String {
    let Traffic { requests, upstream_requests, upstream_share, upstream_copies, estimated_requests, saved } =
        traffic;
    if upstream_requests + upstream_copies == 0 && saved.is_empty() {
        return String::new();
    }
    let mut text = format!(
        "\n{upstream_requests} of {requests} requests left the machine: {:.1}%.\n",
        100.0 * upstream_share
    );
    if *upstream_copies > 0 {
        text += &format!("Shadows and comparisons sent {upstream_copies} more.\n");
    }
    for (currency, amount) in saved {
        text += &format!("Answering here what went to an upstream before saved {amount} {currency}.\n");
    }
    if *estimated_requests > 0 {
        text +=
            &format!("The tokens of {estimated_requests} are estimates, as their upstream gave no count.\n");
    }
    text
}

fn rows(rows: &[UsageRow]) -> String {
    let counts = |row: &UsageRow| [row.requests, row.input_tokens, row.cached_tokens, row.output_tokens];
    let line = |labels: [&str; 3], counts: [i64; 4], cost: Decimal, currency: &Option<String>| {
        let cost =
            currency.as_ref().map_or("-".to_owned(), |currency| format!("{} {currency}", cost.normalize()));
        labels
            .map(String::from)
            .into_iter()
            .chain(counts.map(|count| count.to_string()))
            .chain([cost])
            .collect()
    };
    let header = ["day (UTC)", "key", "model", "requests", "input", "cached", "output", "cost"];
    let mut lines: Vec<Vec<String>> = vec![header.map(String::from).into()];
    // Amounts in two currencies cannot be added.
    let mut totals = BTreeMap::<_, ([i64; 4], Decimal)>::new();
    for row in rows {
        lines.push(line(
            [&row.day, row.key.as_deref().unwrap_or("-"), &row.model],
            counts(row),
            row.cost,
            &row.currency,
        ));
        let (sums, cost) = totals.entry(&row.currency).or_default();
        sums.iter_mut().zip(counts(row)).for_each(|(sum, count)| *sum += count);
        *cost += row.cost;
    }
    lines.extend(
        totals.into_iter().map(|(currency, (sums, cost))| line(["total", "", ""], sums, cost, currency)),
    );
    table(lines, 3..usize::MAX)
}

fn describe(comparison: &Comparison) -> String {
    let Comparison { hours, output_tokens_per_second, gpu_cost, api_cost, .. } = comparison;
    let cheaper = if comparison.cheaper == "gpu" { "GPU" } else { "hosted API" };
    let mut text = format!(
        "\nOver {hours} h, at {output_tokens_per_second} output tokens/s, the GPU costs {gpu_cost} and the hosted API \
         {api_cost}: the {cheaper} is cheaper.\n"
    );
    if let Some(rate) = comparison.break_even_tokens_per_second {
        text += &format!(
            "With this mix of input and output, they break even at {rate:.0} output tokens/s, round the clock.\n"
        );
    }
    if let Some(rate) = comparison.break_even_output_only {
        text += &format!("Counting output alone, they break even at {rate:.0} tokens/s.\n");
    }
    text
}
