//! What a person sees of a run, and is asked.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use pavio_agent::{Decision, Event, Outcome, Record, Run, ToolCall};

use super::way_back::WayBack;
use crate::output::{note, print, printable};

/// One line a turn.
pub fn show_progress(event: Event<'_>) {
    match event {
        Event::Turn { number, summary, .. } => eprintln!("turn {number}: {}", printable(summary)),
        Event::Notice { text, .. } => note(text),
        _ => {}
    }
}

/// Shows a run's progress, and keeps the command that resumes it. `access` is as for [`explain`].
pub fn follow(way_back: WayBack, access: Option<String>) -> impl Fn(Event<'_>) + Send + Sync {
    move |event| match (event, &access) {
        (Event::Started { run, .. }, Some(access)) => {
            way_back.set(format!("pavio agent resume {run}{access}"))
        }
        _ => show_progress(event),
    }
}

fn describe(call: &ToolCall) -> String {
    let warning =
        if call.interrupted { " (it was interrupted, and may have taken effect already)" } else { "" };
    printable(&format!("{}({}){warning}", call.tool, call.arguments))
}

/// A standing approval never covers a second try at an interrupted call. With no one to ask, the run parks.
pub async fn decide(is_allowed: bool, may_prompt: bool, call: ToolCall) -> Option<Decision> {
    if is_allowed && !call.interrupted {
        return Some(Decision::Approve);
    }
    if !(may_prompt && io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return None;
    }
    let ask = move || {
        eprint!("Allow {}? [y/N] ", describe(&call));
        let answer = io::stdin().lines().next()?.ok()?.trim().to_lowercase();
        Some(if ["y", "yes", "s", "sim"].contains(&answer.as_str()) {
            Decision::Approve
        } else {
            Decision::Deny
        })
    };
    tokio::task::spawn_blocking(ask).await.ok()?
}

/// Prints the result on standard output, and what the user can do next on standard error.
pub fn report(run: &Run, as_json: bool, access: Option<&str>) -> Result<ExitCode> {
    let record = run.record();
    match run.answer() {
        _ if as_json => print(&format!("{}\n", serde_json::to_string(&record)?))?,
        Some(answer) => {
            let text = record.answer.as_ref().and_then(|answer| answer.as_str());
            print(&format!("{}\n", text.unwrap_or(answer)))?
        }
        None => {}
    }
    explain(&record, access);
    Ok(exit_code(record.outcome).into())
}

/// `access` holds the flags that lead to the run's journal, if it has one.
pub fn explain(record: &Record, access: Option<&str>) {
    for call in &record.dry_run_calls {
        eprintln!("dry run, not made: {}", describe(call));
    }
    let (Some(outcome), Some(error)) = (record.outcome, &record.error) else { return };
    eprintln!("{outcome}: {}", printable(error));
    let run = &record.run_id;
    for call in &record.pending {
        eprintln!("  {}", describe(call));
        if let Some(access) = access {
            eprintln!(
                "    pavio agent approve {run} {0}{access}\n    pavio agent deny {run} {0}{access}",
                call.id
            );
        }
    }
    let flags = match outcome {
        Outcome::AwaitingApproval if access.is_none() => {
            return note("with no journal, approve on a terminal or by --allow");
        }
        _ if record.has_currency_mismatch() => {
            return note("start again with --price, or without --currency");
        }
        _ if record.lacks_price() => " --price INPUT,OUTPUT",
        Outcome::MaxTurns => " --max-turns N",
        Outcome::MaxTokens => " --max-tokens N --max-reply-tokens N",
        Outcome::MaxCost => " --max-cost AMOUNT",
        Outcome::Failed => "",
        _ => return,
    };
    if let Some(access) = access {
        eprintln!("  to go on: pavio agent resume {run}{access}{flags}");
    }
}

pub fn exit_code(outcome: Option<Outcome>) -> u8 {
    match outcome {
        Some(Outcome::Answered) => 0,
        Some(Outcome::AwaitingApproval) => 3,
        Some(Outcome::MaxTurns | Outcome::MaxTokens | Outcome::MaxCost | Outcome::Loop) => 4,
        _ => 1,
    }
}
