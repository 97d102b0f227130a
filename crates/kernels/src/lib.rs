//! Internal to Pavio: the numerical kernels behind the decoder and the encoders, for the CPU and for CUDA.
//!
//! Each public operation picks a kernel by device and shape, and otherwise runs its plain candle twin from
//! [`reference`], which the kernels are also tested against.
//!
//! A module uses only those below it.
//!
//! | module | job |
//! |---|---|
//! | `check` | checking a GPU's results, and timing its tile sizes |
//! | `runner` | running a forward pass on a batch, and drawing tokens from its logits |
//! | `attention` | the paged KV cache: RoPE with the KV write, and attention |
//! | `delta` | recurrent states and their snapshots, and the gated delta rule |
//! | `experts` | a mixture of experts: choosing them for each row, and their products |
//! | `matrix` | weight matrices: projection and embedding lookup |
//! | `pointwise` | norms, with or without the residual add, activations and gates |
//! | `updates`, `batch` | one step's input, and the adapters of its rows |
//! | `low_rank` | an adapter's changes to the matrices |
//! | `array` | activations and logits on a device |
//! | `backend` | opening that device, and what is known about it |
//! | `cpu`, `cuda`, `reference` | the kernels |
//! | `spec` | what they are asked to do, as plain data: shapes, number formats, sequences and draws |
//!
//! The residual stream and the logits are `f32` everywhere. Other activations have
//! [`Backend::activation_dtype`].
#![allow(unsafe_code)]

mod array;
mod attention;
mod backend;
mod batch;
pub mod check;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod delta;
mod experts;
mod low_rank;
mod matrix;
mod pointwise;
pub mod reference;
mod runner;
mod spec;
mod updates;

pub use array::{Array, Columns};
pub use attention::{BlockMove, KvStore, QkNorm, Rope};
pub use backend::Backend;
pub use batch::{Batch, StagedBatch};
pub use candle_core::DType;
pub use delta::{DeltaRule, StateStore};
pub use experts::{ExpertParts, Experts};
pub use low_rank::LowRankSet;
pub use matrix::Matrix;
pub use pointwise::{LayerNorm, RmsNorm, apply_gates, gated, map, soft_cap};
pub use runner::{Forward, Runner, sample};
pub use spec::*;
pub use updates::Updates;
