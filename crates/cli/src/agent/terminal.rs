//! What a person sees of a run, and is asked.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use pavio_agent::{Decision, Event, Outcome, Record, ToolCall};

/// Text from a model or a tool must not move the cursor, or reorder what the user is about to approve.
pub fn printable(text: &str) -> String {
    let is_unsafe = |c: char| {
        (c.is_control() && !matches!(c, '\n' | '\t'))
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let mut shown = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if is_unsafe(c) { shown.extend(c.escape_unicode()) } else { shown.push(c) }
    }
    shown
}

/// Writes to standard output, unchanged if that is a pipe or a file.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let shown = stdout.is_terminal().then(|| printable(text));
    stdout.write_all(shown.as_deref().unwrap_or(text).as_bytes())?;
    stdout.flush()
}

pub fn note(text: &str) {
    eprintln!("note: {}", printable(text));
}

/// One line a turn.
pub fn show_progress(event: Event<'_>) {
    match event {
        Event::Turn { number, summary, .. } => eprintln!("turn {number}: {}", printable(summary)),
        Event::Notice { text, .. } => note(text),
        _ => {}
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
pub fn report(record: &Record, as_json: bool, access: Option<&str>) -> Result<ExitCode> {
    match &record.answer {
        _ if as_json => print(&format!("{}\n", serde_json::to_string(record)?))?,
        Some(answer) => {
            print(&format!("{}\n", answer.as_str().map_or_else(|| answer.to_string(), Into::into)))?
        }
        None => {}
    }
    explain(record, access);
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

/// Aligns columns: those in `numeric` to the right.
pub fn table(rows: Vec<Vec<String>>, numeric: std::ops::Range<usize>) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if numeric.contains(&column) { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
