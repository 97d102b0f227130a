//! Internal to Pavio: the HTTP server that speaks the OpenAI API.
//!
//! Each file in `routes` converts its dialect to one [`generation::Job`], and writes its reply from the one stream of
//! [`generation::Event`]s that `generation::start` returns. `body` reads requests, `sampling` reads the fields that all
//! dialects share, `sse` writes streams, and `limits` bounds all that a request controls.

mod app;
mod body;
mod error;
mod generation;
mod limits;
mod routes;
mod sampling;
mod sse;

use std::sync::Arc;

use pavio_chat::Chat;
use pavio_engine::Engine;
use pavio_model::embedding::Embedder;

/// What a server serves.
pub struct Config {
    /// The names that it answers to.
    pub names: Vec<String>,
    pub chat: Chat,
    pub engine: Engine,
    pub embedding: Option<Embedding>,
}

/// The model behind `/v1/embeddings`.
pub struct Embedding {
    /// A repository id or a folder. The server also answers to its last component.
    pub name: String,
    pub embedder: Embedder,
}

/// All routes of the server.
pub fn router(config: Config) -> axum::Router {
    routes::all().with_state(Arc::new(app::App::new(config)))
}
