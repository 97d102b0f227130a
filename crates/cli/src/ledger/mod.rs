//! `pavio keys`, `audit`, `usage`, `routes`, `adapters` and `dataset`. They work on the database itself, whether a server runs or not.

pub mod adapters;
pub mod audit;
pub mod dataset;
pub mod days;
pub mod keys;
pub mod place;
mod replay;
pub mod routes;
pub mod servers;
pub mod usage;
mod versions;

use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use jiff::SignedDuration;
use pavio_agent::Store;
use pavio_ledger::{AgentFiles, AgentFilesErased, Erasure, Ledger, json_line};
use serde::Serialize;

use crate::output::print;

/// Runs `work` on the ledger that `open` gives, and closes it.
fn with_ledger<T>(
    open: impl Future<Output = Result<Ledger, pavio_ledger::Error>>,
    work: impl AsyncFnOnce(&Ledger) -> Result<T>,
) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let ledger = open.await?;
        let result = work(&ledger).await;
        ledger.close().await;
        result
    })
}

fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(print(&json_line(value))?)
}

/// Joins the ledger's erasures to the agent's files, as neither crate knows the other.
pub fn agent_files(data_dir: &Path) -> AgentFiles {
    let store = Store::new(data_dir);
    Arc::new(move |erasure| {
        let erased = match erasure {
            Erasure::Subject(subject) => store.erase_subject(subject),
            Erasure::Before(time) => {
                store.erase_before(UNIX_EPOCH + time.as_duration().max(SignedDuration::ZERO).unsigned_abs())
            }
        };
        let erased = erased.map_err(|error| error.to_string())?;
        Ok(AgentFilesErased { agent_runs: erased.runs, agent_sessions: erased.sessions })
    })
}
