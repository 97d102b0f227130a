//! The state that all requests share.

mod shares;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod trim;

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::StatusCode;
use pavio_api::Price;
use pavio_engine::Engine;
use pavio_ledger::Fingerprints;
use tokio::sync::watch;

pub use self::shares::{Memory, Pool, Portion, Workers};
use crate::error::ApiError;
use crate::generation::Pacing;
use crate::governance::{Call, Governance};
use crate::metrics::Metrics;
use crate::served::{Models, ServedModel};
use crate::{AdapterFolder, Config};

pub struct App {
    pub models: Models,
    pub adapter_folder: Option<AdapterFolder>,
    pub engine: Engine,
    pub governance: Governance,
    pub metrics: Metrics,
    pub started_at: u64,
    pub is_stopping: watch::Sender<bool>,
    pub memory: Memory,
    pub pacing: Pacing,
    /// For parsing, templating, tokenizing and compiling grammars.
    pub text_workers: Workers,
    /// Apart from the others, so that a bulk job of embeddings does not hold up chats.
    pub embedding_workers: Workers,
    /// One, so that adapters are loaded and unloaded in turn, and memory holds one file at a time.
    pub adapter_workers: Workers,
}

impl App {
    pub fn new(config: Config, governance: Governance) -> Self {
        let Config { names, chat, engine, fingerprint, precision, embedding, adapters, adapter_folder } =
            config;
        let models = Models::new(names, chat, fingerprint, precision, embedding);
        for (name, adapter) in adapters {
            models.insert_adapter(name, models.on_base(adapter));
        }
        let num_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            models,
            adapter_folder,
            engine,
            governance,
            metrics: Metrics::default(),
            started_at: unix_time(),
            is_stopping: watch::Sender::new(false),
            memory: Memory::default(),
            pacing: Pacing::new(Workers::for_each_key((num_cores / 4).clamp(1, 8))),
            text_workers: Workers::for_each_key((num_cores / 2).clamp(2, 8)),
            // One batch already runs on every core.
            embedding_workers: Workers::single(),
            adapter_workers: Workers::single(),
        }
    }

    /// The model that generates text under `name`, if the caller may use it.
    pub fn resolve(&self, call: &Call, name: &str) -> Result<Arc<ServedModel>, ApiError> {
        match self.models.text(name) {
            Some(model) => self.allow(call, name, model.fingerprints.clone()).map(|()| model),
            None if self.models.is_embedding(name) => {
                let others = self.names_for(call).into_iter().filter(|name| !self.models.is_embedding(name));
                let remedy =
                    format!("it only makes embeddings; for text use {}", Vec::from_iter(others).join(", "));
                Err(ApiError::unsupported("model", remedy))
            }
            None => Err(self.unknown_model(call, name)),
        }
    }

    /// Puts a model that is served here on record, and refuses it if the key may not use it.
    pub fn allow(&self, call: &Call, name: &str, fingerprints: Fingerprints) -> Result<(), ApiError> {
        call.note(|record| (record.model, record.fingerprints) = (Some(name.to_owned()), Some(fingerprints)));
        if self.may_use(call, name) {
            return Ok(());
        }
        let message = format!("this key may not use `{name}`; it may use: {}", call.key().models.join(", "));
        Err(ApiError::new(StatusCode::FORBIDDEN, "model_not_allowed", message).with_param("model"))
    }

    pub fn may_use(&self, call: &Call, name: &str) -> bool {
        let is_same =
            |own: &String| own == name || self.models.is_embedding(own) && self.models.is_embedding(name);
        call.key().models.is_empty() || call.key().models.iter().any(is_same)
    }

    /// An adapter's name may be a customer's, so a key learns only of those that it may use.
    pub fn names_for(&self, call: &Call) -> Vec<String> {
        self.models.names().into_iter().filter(|name| self.may_use(call, name)).collect()
    }

    pub fn unknown_model(&self, call: &Call, name: &str) -> ApiError {
        let message = format!(
            "the model `{name:.200}` is not served here; use one of: {}, or restart the server with --name",
            self.names_for(call).join(", ")
        );
        ApiError::not_found("model_not_found", message).with_param("model")
    }

    /// A name without a price takes that of its kin, or a second name would be a way around a budget.
    pub fn price(&self, name: &str) -> Option<Price> {
        let prices = &self.governance.policy.prices;
        self.models.kin(name).iter().find_map(|name| prices.by_name.get(name).copied()).or(prices.default)
    }

    pub fn check_prices(&self) -> Result<(), pavio_ledger::Error> {
        match self.governance.policy.prices.by_name.keys().find(|name| !self.models.has(name)) {
            Some(name) if self.adapter_folder.is_some() => {
                tracing::info!(
                    "--price names `{name}`, which is not served until an adapter is loaded under it"
                );
                Ok(())
            }
            Some(name) => Err(pavio_ledger::Error::Invalid(format!(
                "--price names `{name}`, but the models here are: {}",
                self.models.names().join(", ")
            ))),
            None => Ok(()),
        }
    }

    /// These cannot tell one person's text from another's, so an erasure empties them.
    pub fn clear_caches(&self) {
        self.engine.clear_cache();
        self.models.clear_caches();
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
