//! The state that all requests share.

pub mod deployment;
mod memory;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod trim;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use pavio_api::Price;
use pavio_runtime::Runtime;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use self::deployment::LastRead;
use self::memory::Memory;
use self::workers::Workers;
use crate::adapters::Followed;
use crate::governance::Governance;
use crate::images::Fetcher;
use crate::limits::MAX_SHADOWS;
use crate::metrics::Metrics;
use crate::upstream::{Hosted, Upstreams};

pub struct App {
    pub runtime: Runtime,
    pub upstreams: Upstreams,
    pub deployment: LastRead,
    pub shadows: Arc<Semaphore>,
    /// It quotes requests, so it is never stored, and any erasure drops it.
    pub last_comparison: watch::Sender<Option<Value>>,
    /// The only place that the admin routes load adapters from.
    pub adapter_folder: Option<PathBuf>,
    pub adapters: Followed,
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
        upstreams: Upstreams,
        adapter_folder: Option<PathBuf>,
        governance: Governance,
        image_fetcher: Fetcher,
    ) -> Self {
        let num_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            runtime,
            adapter_folder,
            upstreams,
            deployment: LastRead::default(),
            shadows: Arc::new(Semaphore::new(MAX_SHADOWS)),
            last_comparison: watch::Sender::new(None),
            adapters: Followed::default(),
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
        let names = match self.upstreams.find(name) {
            Some(hosted) => vec![name.to_owned(), format!("{}/*", hosted.upstream.name)],
            None => self.runtime.models.aliases(name),
        };
        names.iter().find_map(|name| prices.by_name.get(name).copied()).or(prices.default)
    }

    /// Ends once the server begins to stop.
    pub fn stopping(&self) -> impl Future<Output = ()> + use<> {
        let mut is_stopping = self.is_stopping.subscribe();
        async move { drop(is_stopping.wait_for(|&it| it).await) }
    }

    /// Whether a route may lead to it.
    pub fn has_model(&self, name: &str) -> bool {
        self.upstreams.find(name).is_some() || self.runtime.models.has(name)
    }

    /// Refuses flags that can only be mistakes.
    pub fn check_names(&self) -> Result<(), pavio_ledger::Error> {
        let local = self.runtime.models.names();
        if let Some(Hosted { name, upstream }) = local.iter().find_map(|name| self.upstreams.find(name)) {
            return Err(pavio_ledger::Error::Invalid(format!(
                "the local model `{name}` would pass for one of the upstream `{}`; give it another --name, or rename \
                 the upstream",
                upstream.name
            )));
        }
        match self.governance.policy.prices.by_name.keys().find(|name| !self.has_model(name)) {
            Some(name) if self.adapter_folder.is_some() || !self.upstreams.is_empty() => {
                tracing::info!(
                    "--price names `{name}`, which is not served until an adapter is loaded under it"
                );
                Ok(())
            }
            Some(name) if self.deployment.last().adapters.contains_key(name) => Ok(()),
            Some(name) => Err(pavio_ledger::Error::Invalid(format!(
                "--price names `{name}`, but the models here are: {}",
                local.join(", ")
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
