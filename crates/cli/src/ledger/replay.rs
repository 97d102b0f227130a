//! `pavio audit replay`: asks a running server, which has the model loaded.

use std::process::ExitCode;

use anyhow::{Context, Result};
use pavio_ledger::{Ledger, without_secrets};
use serde_json::Value;

use super::{print_json, servers};
use crate::output::print;

const EXIT_DIFFERS: u8 = 3;

pub async fn run(ledger: &Ledger, id: &str, as_json: bool) -> Result<ExitCode> {
    let path = ["admin", "audit", "records", &without_secrets(id), "replay"];
    let answer = servers::ask(ledger, &path, |client, url| client.post(url)).await?.context(
        "no server is running on this machine with this ledger; start `pavio serve` with the request's model",
    )?;
    let report: Value = answer.json().await?;
    if as_json {
        print_json(&report)?
    } else {
        print(&describe(&report))?
    }
    Ok(if report["output_matches"] == true { ExitCode::SUCCESS } else { EXIT_DIFFERS.into() })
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
