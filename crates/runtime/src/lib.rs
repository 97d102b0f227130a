//! Internal to Pavio: turns a model's name into a running model, and a job into a stream of events. It knows neither
//! HTTP nor the ledger.
//!
//! [`Runtime::load`] starts a model. [`Runtime::tokenize`] makes a [`Job`] tokens, which is enough to price it, and
//! [`Runtime::generate`] gives its [`Event`]s.
//!
//! | module | job |
//! |---|---|
//! | `load` | from a name and settings to a running engine, with its adapters |
//! | `script` | a model that says what a file tells it to, in place of weights |
//! | `models` | the names that requests give |
//! | `job`, `sampling` | what is asked, in any dialect |
//! | `images` | a conversation's images, as runs of tokens and then as embeddings |
//! | `generation` | a job in the engine, and its tokens as text, reasoning and calls |
//! | `shares` | threads and memory, shared fairly between keys |
//! | `check` | whether a model would be served as it was trained |
//! | `steps` | what single steps ask of a GPU |

pub mod check;
mod error;
mod generation;
mod images;
mod job;
mod load;
mod models;
mod sampling;
mod script;
mod shares;
pub mod steps;

use std::path::Path;

pub use error::{JobError, LoadError};
pub use generation::{Answer, Answers, EchoedPrompt, Event, Generation, Piece, ScoredToken, Token};
pub use images::{ChatPrompt, Vision};
pub use job::{Input, Job, MAX_LOGPROBS, Prompt, TokenizedJob};
pub use load::{DEFAULT_MAX_QUEUE, Lineup, Quantize, Report, Settings};
pub use models::{MAX_MATCHED_NAME_BYTES, Models, ServedEncoder, ServedModel};
use pavio_engine::Engine;
pub use pavio_engine::{BLOCK_SIZE, SamplingParams, Stats, SubmitError, TokenId};
pub use pavio_model::encoder::{Batch, Embedder, Encoded, EncoderError, Reranker};
pub use sampling::{Sampling, Tuning};
pub use shares::{Pool, Portion, Workers};

/// Jobs at once, when they all go to upstreams.
const BACKGROUND_WITHOUT_ENGINE: usize = 8;

/// A running model, with its adapters and the encoders beside it.
pub struct Runtime {
    pub models: Models,
    /// `None` if there is no model that generates text.
    engine: Option<Engine>,
    pacing: generation::Pacing,
    /// `None` for a script.
    base: Option<load::AdapterBase>,
}

impl Runtime {
    /// Loads the adapter in a folder. It is unloaded when the last request for it ends. Blocking.
    pub fn load_adapter(&self, folder: &Path) -> Result<ServedModel, LoadError> {
        let Some((engine, model)) = self.engine.as_ref().zip(self.models.base()) else {
            return Err(LoadError::Invalid(
                "this server has no local model; restart it with the adapter's base".into(),
            ));
        };
        let base = self.base.as_ref().ok_or_else(|| LoadError::Invalid(script::NO_ADAPTERS.into()))?;
        base.read(folder, model)?.attach(engine, model)
    }

    /// The most tokens in a prompt and its reply together.
    pub fn max_context(&self) -> usize {
        self.engine.as_ref().map_or(0, Engine::max_context)
    }

    /// How many background jobs keep the engine busy.
    pub fn background_capacity(&self) -> usize {
        self.engine.as_ref().map_or(BACKGROUND_WITHOUT_ENGINE, Engine::background_capacity)
    }

    pub fn stats(&self) -> Stats {
        self.engine.as_ref().map(Engine::stats).unwrap_or_default()
    }

    /// False once the device has failed.
    pub fn is_alive(&self) -> bool {
        self.engine.as_ref().is_none_or(Engine::is_alive)
    }

    /// Waits until the device fails, and gives the cause.
    pub async fn failure(&self) -> String {
        match &self.engine {
            Some(engine) => engine.failure().await,
            None => std::future::pending().await,
        }
    }

    /// Forgets all that requests have left: keys and values, tokenized turns, images and compiled schemas.
    pub fn clear_caches(&self) {
        self.engine.iter().for_each(Engine::clear_cache);
        self.models.clear_caches();
    }
}
