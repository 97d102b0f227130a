//! `pavio bench`: the speed of any OpenAI-compatible server, as a client sees it.

mod agents;
mod client;
mod summary;

use anyhow::Result;
use clap::{ValueEnum, builder::RangedU64ValueParser};
use futures::future::try_join_all;

use client::{Client, Timing, random_prompt};
use summary::{Summary, decode_rate, output_rate, prefill_rate};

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
    /// What to measure; repeat it for more
    #[arg(long, value_enum, ignore_case = true, default_values = ["prefill", "decode", "concurrent"])]
    workload: Vec<Workload>,
    /// The length of each prompt, but for the agents'
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = within(1, 1 << 20))]
    input_tokens: usize,
    /// The length of each reply in the decode workloads
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = within(2, 1 << 20))]
    output_tokens: usize,
    /// Requests at once in the concurrent workload, and the number of agents
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = within(1, 4096))]
    streams: usize,
    /// The turns that each agent takes
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = within(1, 1000))]
    turns: usize,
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
    /// Agents that share a system prompt, new to the server, and reply in a JSON schema
    Agents,
    /// The same, once the server has seen the system prompt
    AgentsWarm,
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
    for &workload in &args.workload {
        let (name, streams, rate): (_, _, fn(&_) -> _) = match workload {
            Workload::Prefill => ("prefill", 1, prefill_rate),
            Workload::Decode => ("decode", 1, decode_rate),
            Workload::Concurrent => ("concurrent", args.streams, decode_rate),
            Workload::Agents => ("agents", args.streams, output_rate),
            Workload::AgentsWarm => ("agents-warm", args.streams, output_rate),
        };
        let mut runs = Vec::new();
        for run in 1..=args.runs {
            eprintln!("{name}, run {run} of {}", args.runs);
            runs.push(run_once(&client, workload, args).await?);
        }
        let mut summary = Summary::new(name, streams, &runs, rate);
        if matches!(workload, Workload::Agents | Workload::AgentsWarm) {
            summary.turns_per_second = summary::median(&runs, summary::request_rate);
            let replies = || runs.iter().flatten();
            let num_wrong = replies().filter(|turn| !agents::follows_schema(&turn.text)).count();
            summary.wrong_replies = Some(num_wrong);
            if num_wrong > 0 {
                eprintln!(
                    "{num_wrong} of {} replies were cut short or ignored the schema.",
                    replies().count()
                );
            }
        }
        summaries.push(summary);
    }
    match args.json {
        true => println!("{}", serde_json::json!({"model": client.model, "results": summaries})),
        false => summary::print_table(&summaries),
    }
    Ok(())
}

async fn run_once(client: &Client, workload: Workload, args: &Args) -> Result<Vec<Timing>> {
    let prompt = || random_prompt(args.input_tokens);
    match workload {
        Workload::Prefill => Ok(vec![client.time_completion(&prompt(), 1).await?]),
        Workload::Decode => Ok(vec![client.time_completion(&prompt(), args.output_tokens).await?]),
        Workload::Concurrent => {
            // On a server that reads prompts beside its streams, the first stream could end before the last begins.
            // So the prompts are read first, and the streams then start together from the server's cache.
            let prompts: Vec<_> = (0..args.streams).map(|_| prompt()).collect();
            let all = |length| try_join_all(prompts.iter().map(move |it| client.time_completion(it, length)));
            let (readings, streams) = (all(1).await?, all(args.output_tokens).await?);
            let join = |(reading, Timing { arrivals, output_tokens, .. })| Timing {
                arrivals,
                output_tokens,
                ..reading
            };
            Ok(readings.into_iter().zip(streams).map(join).collect())
        }
        Workload::Agents | Workload::AgentsWarm => {
            let system_prompt = agents::new_system_prompt();
            if matches!(workload, Workload::AgentsWarm) {
                // One for each agent, since some servers keep a cache for each seat.
                try_join_all((0..args.streams).map(|_| agents::warm_up(client, &system_prompt))).await?;
            }
            let agents = (0..args.streams).map(|_| agents::converse(client, &system_prompt, args.turns));
            Ok(try_join_all(agents).await?.into_iter().flatten().collect())
        }
    }
}
