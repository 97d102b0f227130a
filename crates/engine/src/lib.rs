//! Internal to Pavio: turns requests of token ids into streams of tokens, many at once.
//!
//! | module | job |
//! |---|---|
//! | `request` | what goes in and what comes out |
//! | `options`, `stats` | how it is started, and what it counts |
//! | `handle` | [`Engine`]: checks a request and queues it for the engine thread |
//! | `queue` | who may still wait |
//! | `worker` | that thread's loop: schedule, execute, update |
//! | `model` | what it executes |
//! | `scheduler` | which tokens each step computes; no tensors, I/O or clock |
//! | `block_pool`, `block_hash` | who holds which KV block, and the prefix cache |
//! | `state_pool` | the same for recurrent states and their snapshots |
//! | `generation` | one choice's sampling state, and when it ends |
//! | `speculation` | guesses at the next tokens, from text that came before |

mod block_hash;
mod block_pool;
mod generation;
mod handle;
mod host_pool;
mod image;
mod model;
mod options;
mod queue;
mod request;
mod scheduler;
mod speculation;
mod state_pool;
mod stats;
mod worker;

pub use handle::Engine;
pub use image::ImageRun;
pub use model::{DraftHead, Member, Model};
pub use options::{EngineOptions, Pace};
pub use pavio_kernels::BLOCK_SIZE;
pub use pavio_model::Adapter;
pub use request::*;
pub use stats::Stats;
