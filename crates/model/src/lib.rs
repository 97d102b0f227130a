//! Internal to Pavio: finding a model, deciding whether it fits, and running it.
//!
//! In the order of use:
//!
//! | module | job |
//! |---|---|
//! | `catalog` | short names and defaults |
//! | `source`, `hub` | from a name to a folder, downloading if need be |
//! | `config` | `config.json` as the decoder's parameters |
//! | `plan` | dividing memory between weights and the KV cache |
//! | `checkpoint` | reading safetensors files |
//! | `fingerprint` | naming a model by its bytes |
//! | `decoder` | the forward pass of every supported family |
//! | `embedding` | the BERT encoder behind /v1/embeddings |

mod catalog;
mod checkpoint;
mod config;
mod decoder;
pub mod embedding;
mod error;
mod fingerprint;
mod hub;
mod plan;
mod source;

pub use catalog::{Catalog, CatalogEntry};
pub use checkpoint::Checkpoint;
pub use config::ModelConfig;
pub use decoder::{Decoder, KvCache};
pub use error::ModelError;
pub use plan::{MemoryPlan, MemoryRequest, PlanError};
pub use source::Source;
