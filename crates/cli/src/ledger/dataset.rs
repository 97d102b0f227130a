//! `pavio dataset …`

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pavio_ledger::{COMMAND_LINE, Dataset, Decimal, Filter, Ledger, Version, check_dataset_name};
use pavio_server::dataset::{self, Export, Options};
use serde::Serialize;

use super::days::Days;
use super::place::PlaceArgs;
use super::versions::{self, Columns, Listing};
use super::with_ledger;
use crate::output::{note, or_dash, print, private_file_beside};
use crate::values::percent;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write recorded conversations as JSON Lines for TRL's SFT trainer, and remember which records went in
    Export(ExportArgs),
    /// Show the exports, with how many of their records have been erased since
    List(Listing),
}

#[derive(clap::Args)]
pub struct ExportArgs {
    /// The name by which receipts know it. Using one again makes its next version
    #[arg(hide_env = true)]
    name: String,
    /// The file for training
    #[arg(long, hide_env = true, value_name = "FILE")]
    out: PathBuf,
    /// Only what this model answered, such as openai/gpt-4o-mini; not a route's alias
    #[arg(long, hide_env = true)]
    model: Option<String>,
    /// Only requests of the key with this name
    #[arg(long, hide_env = true, value_name = "NAME")]
    key: Option<String>,
    #[command(flatten)]
    days: Days,
    /// Keep this share of the subjects out of training, in FILE.holdout.jsonl for `pavio compare` [default: none]
    #[arg(long, hide_env = true, value_name = "SHARE", value_parser = percent)]
    holdout: Option<Decimal>,
    /// Take redacted records too, with their placeholders, which a model will learn to write
    #[arg(long, hide_env = true)]
    redacted: bool,
    #[command(flatten)]
    place: PlaceArgs,
}

/// An export as it stands now.
#[derive(Serialize)]
struct Standing {
    #[serde(flatten)]
    dataset: Dataset,
    erased_records: i64,
}

impl Columns for Standing {
    const HEADINGS: &[&str] = &["model", "conversations", "held out", "records", "erased since"];

    fn cells(&self) -> Vec<String> {
        let Dataset { model, conversations, held_out_conversations, records, .. } = &self.dataset;
        let counts = [conversations, held_out_conversations, records].map(usize::to_string);
        [&[or_dash(model.as_ref())][..], &counts, &[self.erased_records.to_string()]].concat()
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Export(args) => {
            check_dataset_name(&args.name)?;
            ensure!(
                args.holdout != Some(Decimal::ONE_HUNDRED),
                "--holdout leaves nothing to train on; write 1% with its sign"
            );
            with_ledger(Ledger::open_existing(&args.place.place()?), async |ledger| {
                export(ledger, &args).await
            })
        }
        Command::List(Listing { json, place }) => {
            with_ledger(Ledger::open_existing(&place.place()?), async |ledger| list(ledger, json).await)
        }
    }
}

async fn list(ledger: &Ledger, as_json: bool) -> Result<()> {
    let touched = ledger.derived_from_erased().await?.datasets;
    let exports = ledger.histories::<Dataset>().await?.into_values().flat_map(|history| history.0);
    let standing = |export: Version<Dataset>| {
        let erased_records = touched.iter().find(|it| it.id == export.id()).map_or(0, |it| it.records);
        export.map(|dataset| Standing { dataset, erased_records })
    };
    versions::show(&Vec::from_iter(exports.map(standing)), as_json)
}

/// The files take their names only once the ledger knows what is in them.
async fn export(ledger: &Ledger, args: &ExportArgs) -> Result<()> {
    let held_out_path = args.out.with_extension("holdout.jsonl");
    let (training, held_out) = (private_file_beside(&args.out)?, private_file_beside(&held_out_path)?);
    let options = Options {
        name: &args.name,
        filter: Filter {
            key: args.key.clone(),
            since: args.days.since,
            until: args.days.until,
            ..Filter::default()
        },
        model: args.model.as_deref(),
        holdout_percent: args.holdout.unwrap_or_default(),
        takes_redacted: args.redacted,
        actor: COMMAND_LINE,
    };
    let [mut first, mut second] = [&training, &held_out].map(BufWriter::new);
    let exported =
        dataset::export(ledger, options, &mut first, &mut second).await.map_err(anyhow::Error::msg)?;
    [first, second].iter_mut().try_for_each(Write::flush).with_context(|| cannot_write(&args.out))?;
    let Export { dataset, members, num_repeated, skipped } = exported;
    if let left_out @ [_, ..] = &skipped.describe()[..] {
        note(&format!("left out: {}", left_out.join(", ")));
    }
    ensure!(
        !members.is_empty(),
        "no record has a conversation to export. That takes --log-content full; and --model is the model that \
         answered, as `pavio usage` shows it, not a route's alias"
    );

    let id = ledger.add_dataset(&args.name, dataset.clone(), &members, COMMAND_LINE).await?.id();
    training.persist(&args.out).with_context(|| cannot_write(&args.out))?;
    print(&format!("{id}: {} conversations in {}\n", dataset.conversations, args.out.display()))?;
    if args.holdout.is_some() {
        held_out.persist(&held_out_path).with_context(|| cannot_write(&held_out_path))?;
        print(&format!(
            "{id}: {} held out in {}\n",
            dataset.held_out_conversations,
            held_out_path.display()
        ))?;
    } else if held_out_path.exists() {
        note(&format!("{} is from an earlier export; delete it", held_out_path.display()));
    }
    if num_repeated > 0 {
        note(&format!("{num_repeated} records repeat others, or are earlier turns of them"));
    }
    Ok(())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
