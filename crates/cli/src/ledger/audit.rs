//! `pavio audit …`

use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;

use anyhow::Result;
use futures::TryStreamExt;
use pavio_ledger::{AgentFiles, COMMAND_LINE, Filter, Format, Ledger, Record};
use serde_json::{Value, json};

use super::days::Days;
use super::place::{PlaceArgs, move_to_postgres};
use super::{agent_files, erase, print_json, replay, verify, with_ledger};
use crate::output::{note, or_dash, print, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the latest records, without their content
    List {
        #[command(flatten)]
        selection: Selection,
        /// How many
        #[arg(long, hide_env = true, value_name = "N", default_value_t = 20)]
        last: u32,
        /// Print JSON Lines
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Print one record with its content. The reading goes on record
    Show {
        /// A reply's id, or its x-request-id header
        #[arg(hide_env = true)]
        id: String,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Print records with their content, oldest first, and for a person all else that is held. The export goes on record
    Export {
        #[command(flatten)]
        selection: Selection,
        /// jsonl, csv, or a page for a person to read: html, or html-pt in Portuguese
        #[arg(long, hide_env = true, default_value = "jsonl")]
        format: Format,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Print the trail's signed head, to keep on another machine
    Checkpoint {
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Check that no record was changed or removed. Exits with 1 if one was
    Verify {
        #[command(flatten)]
        args: verify::Args,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Write a zip for an auditor: the whole chain, with no personal data
    Bundle {
        /// Where to write it
        #[arg(long, hide_env = true, value_name = "FILE")]
        out: PathBuf,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Remove personal data from disk and from running servers, and print a signed receipt. Exits with 1 if some may be
    /// left, and with 3 if nothing matched
    Erase {
        #[command(flatten)]
        args: erase::Args,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Erase again what receipts list, after a backup was restored, and print a new receipt
    Reapply {
        #[command(flatten)]
        args: erase::ReapplyArgs,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Run a fully logged request again on the running server. Exits with 3 if the output differs
    Replay {
        /// The reply's id
        #[arg(hide_env = true)]
        id: String,
        /// Print the comparison as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Copy the data folder's SQLite ledger to the empty database that --ledger names, verify it, and delete the file
    Move {
        #[command(flatten)]
        place: PlaceArgs,
    },
}

#[derive(clap::Args)]
pub struct Selection {
    /// Only records about this person
    #[arg(long, hide_env = true)]
    subject: Option<String>,
    /// Only records of the key with this name
    #[arg(long, hide_env = true, value_name = "NAME")]
    key: Option<String>,
    /// Only records of this agent run
    #[arg(long, hide_env = true)]
    run: Option<String>,
    /// Only the record with this id
    #[arg(long, hide_env = true)]
    id: Option<String>,
    /// Only records that hold this text, whatever its case or accents
    #[arg(long, hide_env = true, value_name = "TEXT")]
    containing: Option<String>,
    #[command(flatten)]
    days: Days,
}

impl From<Selection> for Filter {
    fn from(Selection { subject, key, run, id, containing, days: Days { since, until } }: Selection) -> Self {
        Self { id, subject, key, run, containing, since, until, hide_reads: false }
    }
}

pub fn run(command: Command) -> Result<ExitCode> {
    let (Command::List { place, .. }
    | Command::Show { place, .. }
    | Command::Export { place, .. }
    | Command::Checkpoint { place }
    | Command::Move { place }
    | Command::Verify { place, .. }
    | Command::Bundle { place, .. }
    | Command::Erase { place, .. }
    | Command::Reapply { place, .. }
    | Command::Replay { place, .. }) = &command;
    if let Command::Verify { args: args @ verify::Args { bundle: Some(bundle), .. }, .. } = &command {
        return args.check_bundle(bundle);
    }
    let place = place.place()?;
    if matches!(command, Command::Move { .. }) {
        return move_to_postgres(&place).map(|()| ExitCode::SUCCESS);
    }
    // Agents may have written here although no server has, and their erasure or export needs a trail to go in.
    let may_create =
        matches!(command, Command::Erase { .. } | Command::Reapply { .. } | Command::Export { .. })
            && !place.data_dir.join("ledger").read_dir().is_ok_and(|mut files| files.next().is_some())
            && place.postgres.is_none()
            && place.data_dir.join("agent").is_dir();
    let open =
        async { if may_create { Ledger::open(&place).await } else { Ledger::open_existing(&place).await } };

    let files = &agent_files(&place.data_dir);

    with_ledger(open, async |ledger| {
        match command {
            Command::List { selection, last, json, .. } => {
                let filter = selection.into();
                let mut records = ledger.list(&filter, None, last).await?;
                records.reverse();
                note_missed(ledger, &filter, files).await?;
                if json { records.iter().try_for_each(print_json)? } else { show_table(&records)? }
            }
            Command::Show { id, .. } => print_json(&ledger.read(&id, "content_read", COMMAND_LINE).await?)?,
            Command::Export { selection, format, .. } => {
                let filter = selection.into();
                note_missed(ledger, &filter, files).await?;
                let mut pieces = pin!(ledger.export(filter, format, COMMAND_LINE, files).await?);
                while let Some(piece) = pieces.try_next().await? {
                    print(&piece)?;
                }
            }
            Command::Checkpoint { .. } => print_json(&ledger.checkpoint().await?)?,
            Command::Verify { args, .. } => return args.check_ledger(ledger).await,
            Command::Bundle { out, .. } => verify::write_bundle(ledger, &out).await?,
            Command::Erase { args, .. } => return erase::erase(ledger, args, files).await,
            Command::Reapply { args, .. } => erase::reapply(ledger, args, files).await?,
            Command::Move { .. } => unreachable!("it opens two ledgers of its own"),
            Command::Replay { id, json, .. } => return replay::run(ledger, &id, json).await,
        }
        Ok(ExitCode::SUCCESS)
    })
}

async fn note_missed(ledger: &Ledger, filter: &Filter, files: &AgentFiles) -> Result<()> {
    let missed = ledger.missed_by(filter, files).await?;
    erase::note_spellings(&missed.other_spellings);
    missed.unsearched.describe().iter().for_each(|what| note(what));
    Ok(())
}

fn show_table(records: &[Record]) -> Result<()> {
    let row = |record: &Record| {
        let fields = json!(record);
        // A field of a request, or else the one that says most of an event.
        let cell = |places: &[&str]| match places.iter().find_map(|place| fields.pointer(place)) {
            None | Some(Value::Null) => "-".to_owned(),
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        };
        vec![
            record.seq.to_string(),
            record.time.strftime("%F %T").to_string(),
            record.id.clone(),
            cell(&["/key"]),
            if record.erased { "(erased)".into() } else { cell(&["/subject"]) },
            cell(&["/route", "/kind"]),
            cell(&["/model", "/name", "/record", "/count"]),
            cell(&["/error", "/outcome"]),
            cell(&["/tokens/input"]),
            cell(&["/tokens/output"]),
            or_dash(fields["currency"].as_str().map(|currency| format!("{} {currency}", cell(&["/cost"])))),
        ]
    };
    let header =
        ["seq", "time (UTC)", "id", "key", "subject", "what", "on", "outcome", "input", "output", "cost"];
    let rows = std::iter::once(header.map(String::from).into()).chain(records.iter().map(row));
    Ok(print(&table(rows.collect(), 8..usize::MAX))?)
}
