//! `pavio audit …`

use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use pavio_ledger::{AgentFiles, COMMAND_LINE, Checkpoint, Day, Erasure, Filter, Format, Ledger, Record};
use serde_json::{Value, json};

use super::days::Days;
use super::place::{PlaceArgs, move_to_postgres};
use super::{agent_files, print_json, replay, with_ledger};
use crate::output::{note, print, table};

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
    /// Print records with their content, oldest first. The export goes on record
    Export {
        #[command(flatten)]
        selection: Selection,
        /// jsonl or csv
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
        /// A file of one or more checkpoints or erasure receipts that the trail must still agree with
        #[arg(long, value_name = "FILE")]
        checkpoint: Option<PathBuf>,
        /// The key that must have signed them, as a checkpoint's `public_key` gives it [default: the ledger's]
        #[arg(long, value_name = "HEX", value_parser = public_key)]
        public_key: Option<String>,
        /// Print the verdict as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        place: PlaceArgs,
    },
    /// Remove a person's identifier and content from disk and from running servers, and print a receipt
    Erase {
        #[command(flatten)]
        whose: Whose,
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
    /// Move the data folder's whole SQLite ledger, with its chain intact, to the empty database that --ledger names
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
    #[command(flatten)]
    days: Days,
}

impl From<Selection> for Filter {
    fn from(Selection { subject, key, run, days: Days { since, until } }: Selection) -> Self {
        Self { id: None, subject, key, run, since, until }
    }
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Whose {
    /// The person, exactly as requests gave `user` or `safety_identifier`
    #[arg(long, hide_env = true)]
    subject: Option<String>,
    /// Everyone's, from before this day in UTC; at the latest, tomorrow
    #[arg(long, hide_env = true, value_name = "YYYY-MM-DD")]
    before: Option<Day>,
}

pub fn run(command: Command) -> Result<ExitCode> {
    let (Command::List { place, .. }
    | Command::Show { place, .. }
    | Command::Export { place, .. }
    | Command::Checkpoint { place }
    | Command::Move { place }
    | Command::Verify { place, .. }
    | Command::Erase { place, .. }
    | Command::Replay { place, .. }) = &command;
    let place = place.place()?;
    if matches!(command, Command::Move { .. }) {
        return move_to_postgres(&place).map(|()| ExitCode::SUCCESS);
    }
    // Agents may have written here although no server has, and their erasure needs a trail to go in.
    let may_create = matches!(command, Command::Erase { .. })
        && place.postgres.is_none()
        && place.data_dir.join("agent").is_dir();
    let open =
        async { if may_create { Ledger::open(&place).await } else { Ledger::open_existing(&place).await } };

    with_ledger(open, async |ledger| {
        match command {
            Command::List { selection, last, json, .. } => {
                let mut records = ledger.list(&selection.into(), None, last).await?;
                records.reverse();
                if json { records.iter().try_for_each(print_json)? } else { show_table(&records)? }
            }
            Command::Show { id, .. } => print_json(&ledger.read(&id, "content_read", COMMAND_LINE).await?)?,
            Command::Export { selection, format, .. } => {
                let mut pages = pin!(ledger.export(selection.into(), format, COMMAND_LINE).await?);
                while let Some(page) = pages.try_next().await? {
                    print(str::from_utf8(&page)?)?;
                }
            }
            Command::Checkpoint { .. } => print_json(&ledger.checkpoint().await?)?,
            Command::Verify { checkpoint, public_key, json, .. } => {
                return verify(ledger, checkpoint, public_key, json).await;
            }
            Command::Erase { whose, .. } => return erase(ledger, whose, &agent_files(&place.data_dir)).await,
            Command::Move { .. } => unreachable!("it opens two ledgers of its own"),
            Command::Replay { id, json, .. } => return replay::run(ledger, &id, json).await,
        }
        Ok(ExitCode::SUCCESS)
    })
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
            cell(&["/cost"]),
        ]
    };
    let header =
        ["seq", "time (UTC)", "id", "key", "subject", "what", "on", "outcome", "input", "output", "cost"];
    let rows = std::iter::once(header.map(String::from).into()).chain(records.iter().map(row));
    Ok(print(&table(rows.collect(), 8..usize::MAX))?)
}

fn public_key(text: &str) -> Result<String> {
    ensure!(text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()), "it takes 64 hex digits");
    Ok(text.to_owned())
}

async fn verify(
    ledger: &Ledger,
    file: Option<PathBuf>,
    public_key: Option<String>,
    as_json: bool,
) -> Result<ExitCode> {
    ensure!(file.is_some() || public_key.is_none(), "--public-key needs a --checkpoint to check");
    let read = |file: PathBuf| {
        let text =
            std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        Checkpoint::parse_all(&text).with_context(|| file.display().to_string())
    };
    let checkpoints = file.map(read).transpose()?.unwrap_or_default();
    if let (None, None, Some(first)) = (&public_key, ledger.public_key(), checkpoints.first()) {
        note(&format!(
            "this ledger's signing.key is missing, so the checkpoints are checked by their own key, {}; \
             --public-key demands one that you know",
            first.public_key
        ));
    }
    let verdict = match public_key {
        Some(key) => ledger.verify_signed_by(&checkpoints, &key).await?,
        None => ledger.verify(&checkpoints).await?,
    };
    let line = match &verdict.fault {
        _ if as_json => serde_json::to_string(&verdict)?,
        Some(fault) => format!("FAILED: {}", fault.message),
        None => format!("ok: {} records are intact, {} of them erased", verdict.records, verdict.erased),
    };
    // A reader that has left must not turn a failure into a success.
    let printed = print(&(line + "\n"));
    if !verdict.ok {
        return Ok(ExitCode::FAILURE);
    }
    printed?;
    if checkpoints.is_empty() {
        note("without --checkpoint, a trail that was rewritten or rolled back as a whole would pass too");
    }
    Ok(ExitCode::SUCCESS)
}

async fn erase(ledger: &Ledger, whose: Whose, files: &AgentFiles) -> Result<ExitCode> {
    let erasure = match whose.before {
        Some(day) => Erasure::before_day(day)?,
        None => Erasure::Subject(whose.subject.unwrap_or_default()),
    };
    let receipt = ledger.erase(&erasure, COMMAND_LINE, files).await?;
    if receipt.records + receipt.stored_responses + receipt.files.agent_runs + receipt.files.agent_sessions
        == 0
    {
        note("nothing on disk matched. A subject must match exactly, letter case included");
    }
    if !receipt.derived.datasets.is_empty() {
        note(
            "the receipt names exports that hold erased records, and adapters that learnt from them. Export and train again, then delete those files and `pavio adapters remove --purge`",
        );
    }
    let printed = print(&(serde_json::to_string_pretty(&receipt)? + "\n"));
    ensure!(receipt.complete, "not all was erased: {}. Run this again", receipt.problems.join("; "));
    Ok(printed.map(|()| ExitCode::SUCCESS)?)
}
