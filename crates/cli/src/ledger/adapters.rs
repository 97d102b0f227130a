//! `pavio adapters …`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pavio_ledger::{
    Adapter, AdapterChange, COMMAND_LINE, Dataset, DatasetId, Ledger, Route, check_adapter_name,
};
use serde::Deserialize;
use serde_json::json;

use super::place::PlaceArgs;
use super::versions::{self, Columns, Listing};
use super::{servers, with_ledger};
use crate::output::{note, or_dash};

/// What scripts/train_lora.py leaves in an adapter's folder.
const PROVENANCE_FILE: &str = "pavio.json";
/// Of a digest in a table.
const NUM_DIGITS: usize = 12;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a PEFT adapter into the ledger, from which every server loads it. Adding under a name again replaces it
    Add {
        #[command(flatten)]
        target: Target,
        /// The folder with adapter_config.json
        #[arg(hide_env = true)]
        path: PathBuf,
        /// The export that it was trained on, as NAME or NAME@VERSION [default: the one that its pavio.json names]
        #[arg(long, hide_env = true, value_name = "NAME")]
        dataset: Option<String>,
    },
    /// Show the adapters in the ledger
    List(Listing),
    /// Show every version of an adapter
    History {
        #[arg(hide_env = true)]
        name: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Restore an adapter as it was before its last change
    Undo(Target),
    /// Stop serving an adapter
    Remove {
        #[command(flatten)]
        target: Target,
        /// Also delete the files of all its versions, so that no undo brings it back
        #[arg(long, hide_env = true)]
        purge: bool,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The name that requests and routes give
    #[arg(hide_env = true)]
    name: String,
    #[command(flatten)]
    place: PlaceArgs,
}

impl Columns for Adapter {
    const HEADINGS: &[&str] = &["files", "dataset"];

    fn cells(&self) -> Vec<String> {
        let files =
            self.files.as_ref().map_or("(removed)".to_owned(), |digest| format!("{digest:.NUM_DIGITS$}"));
        vec![files, or_dash(self.dataset.as_ref())]
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Add { target: Target { name, place }, path, dataset } => {
            check_adapter_name(&name)?;
            with_ledger(Ledger::open(&place.place()?), async |ledger| {
                add(ledger, &name, &path, dataset).await
            })
        }
        Command::List(Listing { json, place }) => {
            with_ledger(Ledger::open_existing(&place.place()?), async |ledger| {
                let histories = ledger.histories::<Adapter>().await?;
                let is_served = |adapter: &Adapter| adapter.files.is_some();
                versions::show(
                    versions::current(&histories)
                        .into_iter()
                        .filter(|it| it.definition.iter().all(is_served)),
                    json,
                )
            })
        }
        Command::History { name, listing: Listing { json, place } } => {
            with_ledger(Ledger::open_existing(&place.place()?), async |ledger| {
                versions::show(&ledger.history::<Adapter>(&name).await?.0, json)
            })
        }
        Command::Undo(Target { name, place }) => {
            with_ledger(Ledger::open_existing(&place.place()?), async |ledger| {
                versions::show(
                    [&ledger.change_adapter(&name, AdapterChange::Undo, COMMAND_LINE).await?],
                    false,
                )
            })
        }
        Command::Remove { target: Target { name, place }, purge } => {
            with_ledger(Ledger::open_existing(&place.place()?), async |ledger| {
                remove(ledger, &name, purge).await
            })
        }
    }
}

/// Through a running server if there is one, which loads it before it replaces any version.
async fn add(ledger: &Ledger, name: &str, folder: &Path, dataset: Option<String>) -> Result<()> {
    let dataset = match dataset {
        Some(text) => Some(ledger.find_dataset(&text).await?),
        None => trained_on(ledger, folder).await?,
    };
    let files = ledger.store_adapter_files(folder).await?;
    let body = json!({"name": name, "files": files, "dataset": dataset.as_ref().map(DatasetId::to_string)});
    match servers::ask(ledger, &["admin", "adapters"], |client, url| client.post(url).json(&body)).await {
        Ok(Some(_)) => {}
        Ok(None) => {
            let adapter = Adapter { files: Some(files), replaces: None, dataset: dataset.clone() };
            ledger.change_adapter(name, AdapterChange::Set(adapter), COMMAND_LINE).await?;
            note(
                "no server runs on this machine with this ledger, so nothing checked that the adapter fits its base",
            );
        }
        Err(refusal) => {
            ledger.discard_adapter_files(&files).await?;
            bail!("{}", format!("{refusal:#}").replace("ADAPTER", &folder.to_string_lossy()));
        }
    }
    let touched = ledger.derived_from_erased().await?.adapters;
    if dataset.as_ref().is_some_and(|own| touched.iter().any(|it| it.dataset == *own)) {
        note("records of its dataset have been erased since the export; export again, and train again");
    } else if dataset.is_none() && !ledger.histories::<Dataset>().await?.is_empty() {
        note(
            "no erasure's receipt will name this adapter; if it was trained on an export, add it with --dataset",
        );
    }
    versions::show([ledger.history::<Adapter>(name).await?.latest()], false)
}

async fn trained_on(ledger: &Ledger, folder: &Path) -> Result<Option<DatasetId>> {
    #[derive(Deserialize)]
    struct Provenance {
        dataset_sha256: String,
    }

    let path = folder.join(PROVENANCE_FILE);
    if !path.exists() {
        return Ok(None);
    }
    let read = || anyhow::Ok(serde_json::from_slice::<Provenance>(&std::fs::read(&path)?)?);
    let Provenance { dataset_sha256 } = read().with_context(|| format!("cannot read {}", path.display()))?;
    let exports = ledger.histories::<Dataset>().await?.into_values().flat_map(|history| history.0);
    let same = exports.filter(|it| it.definition.as_ref().is_some_and(|it| it.sha256 == dataset_sha256));
    Ok(same.max_by_key(|it| it.seq).map(|it| it.id()))
}

async fn remove(ledger: &Ledger, name: &str, purges: bool) -> Result<()> {
    for version in versions::current(&ledger.histories::<Route>().await?) {
        let is_used = version.definition.iter().flat_map(Route::models).any(|model| model == name);
        ensure!(!is_used, "the route `{}` leads to it; change that first", version.name);
    }
    let replaces =
        ledger.history::<Adapter>(name).await?.latest().definition.clone().and_then(|it| it.replaces);
    let change = if purges {
        AdapterChange::Purge
    } else {
        AdapterChange::Set(Adapter { replaces, ..Adapter::default() })
    };
    versions::show([&ledger.change_adapter(name, change, COMMAND_LINE).await?], false)
}
