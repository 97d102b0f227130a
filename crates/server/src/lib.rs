//! Internal to Pavio: the HTTP server that speaks the OpenAI API.
//!
//! `governance` stands before every route: it admits a request and gives it a `Call`, which becomes its audit record.
//! Each file in `routes` converts its dialect to one `generation::Job`, and writes its reply from the one stream of
//! `generation::Event`s that `generation::start` returns. `served` maps names to models, `adapters` changes them while
//! serving, `body` reads requests, `sampling` reads the fields that all dialects share, `sse` writes streams, and
//! `limits` bounds all that a request controls. `metrics` is fed from each `Call` as it ends. The console's page is in
//! `../console`.

mod adapters;
mod app;
mod body;
mod error;
mod generation;
mod governance;
mod limits;
mod metrics;
mod routes;
mod sampling;
mod served;
mod sse;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pavio_chat::Chat;
use pavio_engine::Engine;
use pavio_ledger::Ledger;
use pavio_model::embedding::Embedder;

pub use crate::governance::{Policy, Prices};

/// What a server serves.
pub struct Config {
    /// The base model's names.
    pub names: Vec<String>,
    pub chat: Arc<Chat>,
    pub engine: Engine,
    /// Of the weights. It and the precision go in each audit record.
    pub fingerprint: String,
    pub precision: String,
    pub embedding: Option<Embedding>,
    /// Each with its names, of which it has at least one.
    pub adapters: Vec<(Vec<String>, Adapter)>,
    /// Without one, the admin routes load no adapter.
    pub adapter_folder: Option<AdapterFolder>,
}

/// A fine-tune that the engine runs on top of the base model. It is unloaded when the last request for it ends.
pub struct Adapter {
    pub weights: Arc<pavio_engine::Adapter>,
    /// `None` if the base's tokenizer and template serve.
    pub chat: Option<Arc<Chat>>,
}

/// Loads the adapter in a folder, or says why not. It blocks.
pub type LoadAdapter = Box<dyn Fn(&Path) -> Result<Adapter, String> + Send + Sync>;

/// The only place that the admin routes load adapters from.
pub struct AdapterFolder {
    pub path: PathBuf,
    pub load: LoadAdapter,
}

/// The model behind `/v1/embeddings`.
pub struct Embedding {
    /// A repository id or a folder. The server also answers to its last component.
    pub name: String,
    pub embedder: Embedder,
    pub fingerprint: String,
}

/// A server that has joined the ledger. The ledger's writer runs on the runtime that started it.
pub struct Server(Arc<app::App>);

impl Server {
    /// Commands on this machine reach it at `url`.
    pub async fn start(
        config: Config,
        policy: Policy,
        ledger: Ledger,
        url: &str,
    ) -> Result<Self, pavio_ledger::Error> {
        let governance = governance::Governance::start(policy, ledger, url).await?;
        let app = Arc::new(app::App::new(config, governance));
        app.check_prices()?;
        adapters::restore(&app).await?;
        governance::keep_up(&app);
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        tokio::spawn(app::trim::trim_after_large_requests(app.clone()));
        Ok(Self(app))
    }

    /// The keys share the listener's `num_connections`.
    pub fn routes(&self, num_connections: usize) -> axum::Router {
        routes::all(self.0.clone(), num_connections)
    }

    /// Waits until the device fails, and gives the cause.
    pub async fn failure(&self) -> String {
        self.0.engine.failure().await
    }

    /// Ends the streams that would not end by themselves.
    pub fn begin_stopping(&self) {
        self.0.is_stopping.send_replace(true);
    }

    /// Returns once the records of all requests that have ended, or were dropped, are on disk.
    pub async fn stop(self) -> Result<(), pavio_ledger::Error> {
        self.0.governance.stop().await
    }
}

/// A Chat Completions request as the server reads it.
pub fn read_conversation(request: pavio_api::ChatRequest) -> Result<pavio_chat::Conversation, String> {
    routes::conversation::convert(request).map_err(|error| error.message)
}
