//! `pavio compare`: has a server run a comparison, and shows its report.

mod view;

use std::io::Write;
use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use pavio_client::is_loopback;
use pavio_ledger::{Decimal, Ledger, amount, json_line};
use reqwest::{Client, RequestBuilder, Response, Url};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::view::View;
use crate::ledger::days::Days;
use crate::ledger::place::PlaceArgs;
use crate::ledger::servers;
use crate::output::{print, private_file_beside};
use crate::values::percent;

const DEFAULT_URL: &str = "http://127.0.0.1:8000/v1";

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines of conversations, in place of the trail's requests
    #[arg(hide_env = true, conflicts_with_all = ["key", "since", "until"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    query: Query,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with plots and the worst disagreements, which quotes requests
    #[arg(long, hide_env = true, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The server [default: the one that runs on this machine with the ledger]
    // Neither comes from the environment, where it is an agent's, and may be a hosted API's.
    #[arg(long, hide_env = true, value_name = "URL")]
    base_url: Option<String>,
    /// Its key, which must be an admin's to read the trail [default: none with the ledger, else OPENAI_API_KEY]
    #[arg(long, hide_env = true, value_name = "KEY")]
    api_key: Option<String>,
    #[command(flatten)]
    place: PlaceArgs,
}

#[derive(clap::Args, Serialize)]
struct Query {
    /// The model that answered, such as openai/gpt-4o-mini; not a route's alias. It is asked only for lines of FILE
    /// that have no answer
    #[arg(long, hide_env = true, value_name = "MODEL", required_unless_present = "file")]
    from: Option<String>,
    /// The local model or adapter to measure
    #[arg(long, hide_env = true, value_name = "MODEL")]
    to: String,
    /// A model that scores free text, in both orders
    #[arg(long, hide_env = true, value_name = "MODEL")]
    judge: Option<String>,
    /// Only requests of the key with this name
    #[arg(long, hide_env = true, value_name = "NAME")]
    key: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    days: Days,
    /// The most requests: the newest of the trail, or the first of FILE [default: 1000]
    #[arg(long, hide_env = true, value_name = "N")]
    limit: Option<usize>,
    /// The agreement that makes a model ready [default: 90%]
    #[arg(long, hide_env = true, value_name = "SHARE", value_parser = percent)]
    goal: Option<Decimal>,
    /// What the GPU costs an hour, as the local side's cost [default: the model's --price]
    #[arg(long, value_name = "AMOUNT", value_parser = amount)]
    gpu_price: Option<Decimal>,
}

pub fn run(args: Args) -> Result<()> {
    let page = args.html.as_ref().map(|path| anyhow::Ok((private_file_beside(path)?, path))).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = runtime.block_on(async { read_report(start(&args).await?).await })?;
    let view = View::deserialize(&report).context("the server's report is of another version of Pavio")?;
    if let Some((mut file, path)) = page {
        file.write_all(view.html()?.as_bytes())?;
        file.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(print(&if args.json { json_line(&report) } else { view.text() })?)
}

async fn start(args: &Args) -> Result<Response> {
    let read =
        |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let file = args.file.as_ref().map(read).transpose()?;
    let path = [if file.is_some() { "v1" } else { "admin" }, "comparisons"];
    let post = |client: &Client, url: Url| -> RequestBuilder {
        client.post(url).query(&args.query).body(file.clone().unwrap_or_default())
    };
    let base_url = args.base_url.as_deref().unwrap_or(DEFAULT_URL);
    let url = servers::with_path(base_url.trim_end_matches('/').trim_end_matches("/v1"), &path)?;

    // Whoever can read the ledger needs no key.
    if args.api_key.is_none()
        && let Some(ledger) = open_if_any(args).await?
    {
        let is_named = |own: &Url| args.base_url.is_none() || is_same_server(own, &url);
        let answer = servers::ask_among(&ledger, &path, is_named, post).await;
        ledger.close().await;
        if let Some(response) = answer? {
            return Ok(response);
        }
    }
    let key = args.api_key.clone().or_else(|| std::env::var("OPENAI_API_KEY").ok()).unwrap_or_default();
    let client = if is_loopback(&url) { Client::builder().no_proxy() } else { Client::builder() };
    let sent = post(&client.build()?, url).bearer_auth(key.trim()).send().await;
    let response = sent.map_err(|_| {
        anyhow!("no server answers at {base_url}; start `pavio serve` with the model, and give --data-dir or --base-url as it has them")
    })?;
    ensure!(response.status().is_success(), "{}", servers::refusal(response).await.1);
    Ok(response)
}

async fn open_if_any(args: &Args) -> Result<Option<Ledger>> {
    match Ledger::open_existing(&args.place.place()?).await {
        Err(pavio_ledger::Error::NoLedger(_)) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

fn is_same_server(one: &Url, other: &Url) -> bool {
    one.port() == other.port()
        && (one.host_str() == other.host_str() || is_loopback(one) && is_loopback(other))
}

async fn read_report(response: Response) -> Result<Value> {
    let progress =
        ProgressBar::new_spinner().with_style(ProgressStyle::with_template("{pos} requests compared")?);
    let mut frames = pin!(pavio_client::frames(response));
    while let Some(Ok(frame)) = frames.next().await {
        let mut event: Value = serde_json::from_str(&frame.data).unwrap_or_default();
        match (event["done"].as_u64(), event["error"]["message"].as_str()) {
            (Some(count), _) => progress.set_position(count),
            (_, Some(message)) => bail!("{message}"),
            _ if event["report"].is_object() => return Ok(event["report"].take()),
            _ => {}
        }
    }
    bail!("the server stopped before the comparison ended")
}
