//! Internal to Pavio: finding a model, deciding whether it fits, and running it.
//!
//! In the order of use:
//!
//! | module | job |
//! |---|---|
//! | `catalog` | short names and defaults |
//! | `source`, `hub` | from a name to a folder or a GGUF file, downloading if need be |
//! | `config` | `config.json` or GGUF metadata as the decoder's parameters; each family's description |
//! | `packing` | the settings of AWQ, GPTQ, compressed-tensors, FP8 and MXFP4 |
//! | `cache` | what each layer keeps of a sequence, and how the layers share blocks |
//! | `plan` | dividing memory between weights, the KV cache and recurrent states |
//! | `checkpoint` | reading safetensors and GGUF files; the cache of quantized weights |
//! | `fingerprint` | naming a model by its bytes |
//! | `decoder` | the list of layers, and the forward pass of every family |
//! | `adapter` | PEFT adapters: reading them, and what they change in a pass |
//! | `stack` | the layers of an encoder, in which every token sees every other |
//! | `encoder` | BERT and RoBERTa, for embeddings and for reranking |
//! | `vision` | from an image's bytes to the embeddings that stand for it in a prompt |

mod adapter;
mod cache;
mod catalog;
mod checkpoint;
mod config;
mod decoder;
pub mod encoder;
mod error;
mod fingerprint;
mod hub;
mod packing;
mod plan;
mod progress;
mod source;
mod stack;
pub mod vision;

pub use adapter::{Adapter, AdapterConfig, AdapterWeights};
pub use cache::{CacheKind, CacheLayout, KvCache, MAX_CACHE_GROUPS};
pub use catalog::{Catalog, CatalogEntry};
pub use checkpoint::Checkpoint;
pub use config::ModelConfig;
pub use decoder::{AdapterRows, DRAFT_LIMITS, Decoder, Hidden};
pub use error::ModelError;
pub use hub::Freshness;
pub use plan::{MemoryPlan, MemoryRequest, PlanError};
pub use source::Source;
