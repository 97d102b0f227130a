//! The state that all requests share.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use pavio_chat::Chat;
use pavio_engine::Engine;
use pavio_model::embedding::Embedder;
use tokio::sync::Semaphore;

use crate::Config;
use crate::error::ApiError;
use crate::limits::MAX_STORED_BYTES;
use crate::routes::ResponseStore;

pub struct App {
    pub names: Vec<String>,
    pub chat: Chat,
    pub engine: Engine,
    pub embedder: Option<Arc<Embedder>>,
    pub embedding_name: Option<String>,
    pub responses: ResponseStore,
    pub started_at: u64,
    /// For parsing, templating, tokenizing and compiling grammars.
    pub text_workers: Workers,
    /// Apart from the others, so that a bulk job of embeddings does not hold up chats.
    pub embedding_workers: Workers,
}

impl App {
    pub fn new(config: Config) -> Self {
        let (embedding_name, embedder) = config.embedding.map(|e| (e.name, Arc::new(e.embedder))).unzip();
        let num_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            names: config.names,
            chat: config.chat,
            engine: config.engine,
            embedder,
            embedding_name,
            responses: ResponseStore::new(MAX_STORED_BYTES),
            started_at: unix_time(),
            text_workers: Workers::new(num_cores.clamp(4, 16)),
            // One batch already runs on every core.
            embedding_workers: Workers::new(1),
        }
    }

    /// Checks that `model` names the model that generates text.
    pub fn check_model(&self, model: &str) -> Result<(), ApiError> {
        if self.names.iter().any(|name| name == model) {
            Ok(())
        } else if self.is_embedding_model(model) {
            let remedy = format!("it only makes embeddings; for text use {}", self.names.join(", "));
            Err(ApiError::unsupported("model", remedy))
        } else {
            Err(self.unknown_model(model))
        }
    }

    pub fn is_embedding_model(&self, model: &str) -> bool {
        self.embedding_name.as_ref().is_some_and(|name| {
            name == model || Path::new(name).file_name().is_some_and(|last| last == model)
        })
    }

    pub fn unknown_model(&self, model: &str) -> ApiError {
        let served: Vec<_> = self.names.iter().chain(&self.embedding_name).map(String::as_str).collect();
        let message = format!(
            "the model `{model:.200}` is not served here; use one of: {}, or restart the server with --name",
            served.join(", ")
        );
        ApiError::not_found("model_not_found", message).with_param("model")
    }
}

/// Runs slow work off the async threads, a few jobs at a time. A job whose client leaves while it waits never runs.
pub struct Workers(Arc<Semaphore>);

impl Workers {
    fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = self.0.clone().acquire_owned().await.expect("the semaphore is never closed");
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|_| ApiError::internal("the server failed while it worked on this request"))?
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
