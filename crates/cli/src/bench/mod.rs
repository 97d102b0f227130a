//! `pavio bench`: the speed of any OpenAI-compatible server, as a client sees it.

mod client;
mod summary;

use anyhow::Result;
use clap::{ValueEnum, builder::RangedU64ValueParser};

use client::Client;
use summary::{Summary, decode_rate, prefill_rate};

#[derive(clap::Args)]
pub struct Args {
    /// The server to measure
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8000/v1")]
    base_url: String,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// The server's key [default: OPENAI_API_KEY]
    #[arg(long, value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// What to measure; repeat it for more [default: all]
    #[arg(long, value_enum, ignore_case = true)]
    workload: Vec<Workload>,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = within(1, 1 << 20))]
    input_tokens: usize,
    /// The length of each reply in the decode workloads
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = within(2, 1 << 20))]
    output_tokens: usize,
    /// Requests at once in the concurrent workload
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = within(1, 4096))]
    streams: usize,
    /// How often each workload is measured
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = within(1, 10_000))]
    runs: usize,
    /// Use /chat/completions, for a server without /completions
    #[arg(long)]
    chat: bool,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// One prompt and one token of reply
    Prefill,
    /// One stream
    Decode,
    /// Several streams at once
    Concurrent,
}

fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

pub fn run(args: Args) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure(&args))
}

async fn measure(args: &Args) -> Result<()> {
    let client = Client::connect(args).await?;
    if !client.ignores_eos {
        eprintln!("The server refuses ignore_eos, so replies may be shorter than --output-tokens.");
    }
    let mut summaries = Vec::new();
    for workload in if args.workload.is_empty() { Workload::value_variants() } else { &args.workload } {
        let (name, streams, output_tokens, rate): (_, _, _, fn(&_) -> _) = match workload {
            Workload::Prefill => ("prefill", 1, 1, prefill_rate),
            Workload::Decode => ("decode", 1, args.output_tokens, decode_rate),
            Workload::Concurrent => ("concurrent", args.streams, args.output_tokens, decode_rate),
        };
        let mut runs = Vec::new();
        for run in 1..=args.runs {
            eprintln!("{name}, run {run} of {}", args.runs);
            let requests = (0..streams).map(|_| client.time(args.input_tokens, output_tokens));
            runs.push(futures::future::try_join_all(requests).await?);
        }
        summaries.push(Summary::new(name, &runs, rate));
    }
    match args.json {
        true => println!("{}", serde_json::json!({"model": client.model, "results": summaries})),
        false => summary::print_table(&summaries),
    }
    Ok(())
}
