//! The flags that say where the ledger is, and `pavio audit move`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use pavio_ledger::{Ledger, Place};

use crate::config::DataDir;
use crate::output::note;

#[derive(clap::Args)]
pub struct PlaceArgs {
    #[command(flatten)]
    data_dir: DataDir,
    /// A PostgreSQL database that replicas share, as postgres://USER:PASSWORD@HOST/NAME [default: SQLite in the data
    /// folder]
    // Plain text, as the parser's errors would print the password.
    #[arg(long, value_name = "URL")]
    ledger: Option<String>,
    /// The 32 secret bytes that sign checkpoints, the same on every replica [default: ledger/signing.key in the data
    /// folder]
    #[arg(long, value_name = "FILE")]
    signing_key: Option<PathBuf>,
}

impl PlaceArgs {
    pub fn place(&self) -> Result<Place> {
        Ok(Place {
            data_dir: self.data_dir.path()?,
            postgres: self.ledger.as_deref().map(str::parse).transpose().context("--ledger")?,
            signing_key: self.signing_key.clone(),
        })
    }
}

pub fn move_to_postgres(place: &Place) -> Result<()> {
    ensure!(
        place.postgres.is_some(),
        "name the database to move to, as --ledger postgres://USER:PASSWORD@HOST/NAME"
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let num_records = runtime.block_on(Ledger::move_to_postgres(place))?;
    note(&format!(
        "moved {num_records} records to {place}, verified them there and deleted the SQLite file; give --ledger from now on"
    ));
    Ok(())
}
