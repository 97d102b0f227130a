//! The state that all requests share.

mod memory;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod trim;
mod workers;

use std::path::PathBuf;
use std::time::SystemTime;

use pavio_api::Price;
use pavio_runtime::Runtime;
use tokio::sync::{Mutex, watch};

use self::memory::Memory;
use self::workers::Workers;
use crate::governance::Governance;
use crate::images::Fetcher;
use crate::metrics::Metrics;

pub struct App {
    pub runtime: Runtime,
    /// The only place that the admin routes load adapters from.
    pub adapter_folder: Option<PathBuf>,
    /// Held through a change of adapters, so that the ledger has the changes in the order in which they were made.
    pub changing_adapters: Mutex<()>,
    pub governance: Governance,
    pub metrics: Metrics,
    pub started_at: u64,
    pub is_stopping: watch::Sender<bool>,
    pub memory: Memory,
    /// For parsing, templating, tokenizing and compiling grammars.
    pub text_workers: Workers,
    /// Apart from the others, so that a bulk job of embeddings does not hold up chats.
    pub encoder_workers: Workers,
    pub image_workers: Workers,
    pub image_fetcher: Fetcher,
    /// One, so that adapters are loaded and unloaded in turn, and memory holds one file at a time.
    pub adapter_workers: Workers,
}

impl App {
    pub fn new(
        runtime: Runtime,
        adapter_folder: Option<PathBuf>,
        governance: Governance,
        image_fetcher: Fetcher,
    ) -> Self {
        let num_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            runtime,
            adapter_folder,
            changing_adapters: Mutex::default(),
            governance,
            metrics: Metrics::default(),
            started_at: unix_time(),
            is_stopping: watch::Sender::new(false),
            memory: Memory::default(),
            text_workers: Workers(pavio_runtime::Workers::for_each_key((num_cores / 2).clamp(2, 8))),
            // One batch already runs on every core.
            encoder_workers: Workers(pavio_runtime::Workers::single()),
            image_workers: Workers(pavio_runtime::Workers::single()),
            image_fetcher,
            adapter_workers: Workers(pavio_runtime::Workers::single()),
        }
    }

    /// A name without a price takes that of its aliases, or a second name would be a way around a budget.
    pub fn price(&self, name: &str) -> Option<Price> {
        let prices = &self.governance.policy.prices;
        self.runtime
            .models
            .aliases(name)
            .iter()
            .find_map(|name| prices.by_name.get(name).copied())
            .or(prices.default)
    }

    pub fn check_prices(&self) -> Result<(), pavio_ledger::Error> {
        match self.governance.policy.prices.by_name.keys().find(|name| !self.runtime.models.has(name)) {
            Some(name) if self.adapter_folder.is_some() => {
                tracing::info!(
                    "--price names `{name}`, which is not served until an adapter is loaded under it"
                );
                Ok(())
            }
            Some(name) => Err(pavio_ledger::Error::Invalid(format!(
                "--price names `{name}`, but the models here are: {}",
                self.runtime.models.names().join(", ")
            ))),
            None => Ok(()),
        }
    }
}

/// It ends in 32 hex digits, so a secret can follow it.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", uuid::Uuid::new_v4().simple())
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
