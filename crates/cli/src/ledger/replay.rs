//! `pavio audit replay`: asks a running server, which has the model loaded.

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use pavio_ledger::{Ledger, without_secrets};
use reqwest::{StatusCode, Url};
use serde_json::Value;

use super::print_json;
use crate::output::print;

const EXIT_DIFFERS: u8 = 3;

pub async fn run(ledger: &Ledger, id: &str, as_json: bool) -> Result<ExitCode> {
    let report = ask(ledger, &without_secrets(id)).await?;
    if as_json {
        print_json(&report)?
    } else {
        print(&describe(&report))?
    }
    Ok(if report["output_matches"] == true { ExitCode::SUCCESS } else { EXIT_DIFFERS.into() })
}

/// Several servers may share the ledger, each with other models, and one may just have died.
async fn ask(ledger: &Ledger, id: &str) -> Result<Value> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let mut failure = anyhow!(
        "no server is running on this machine with this ledger; start `pavio serve` with the request's model"
    );
    for server in ledger.running_servers().await? {
        let mut url = Url::parse(&server.url)?;
        let path = ["admin", "audit", "records", id, "replay"];
        url.path_segments_mut().ok().context("the ledger holds a bad address")?.extend(path);
        let Ok(response) = client.post(url).bearer_auth(server.token).send().await else { continue };
        let (status, reply) = (response.status(), response.json::<Value>().await);
        let reply = reply.with_context(|| format!("{} answered {status}, and not in JSON", server.url))?;
        let Some(message) = reply["error"]["message"].as_str() else { return Ok(reply) };
        // Replicas on other machines have the same loopback address, and each takes only its own token.
        if status == StatusCode::UNAUTHORIZED {
            continue;
        }
        if reply["error"]["code"] != "model_not_found" {
            bail!("{message}");
        }
        failure = anyhow!("{message}");
    }
    Err(failure)
}

fn describe(report: &Value) -> String {
    let (logged, replayed) = (&report["fingerprints"]["logged"], &report["fingerprints"]["replayed"]);
    let verdict = if report["fingerprints_match"] == true { "match" } else { "differ" };
    let mut text = format!("fingerprints: {verdict}\n");
    for (name, old) in logged.as_object().into_iter().flatten().filter(|(name, old)| replayed[name] != **old)
    {
        text += &format!("  {name}: logged {old}, now {}\n", replayed[name]);
    }
    let difference = &report["first_difference"];
    text + &match difference["field"].as_str() {
        None => "output: identical\n".to_owned(),
        Some(field) => format!(
            "output: differs in choice {}, in {field}, after {} characters\n  logged:   {}\n  replayed: {}\n",
            difference["choice"], difference["offset"], difference["logged"], difference["replayed"]
        ),
    }
}
