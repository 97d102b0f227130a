//! Internal to Pavio: the numerical kernels behind the decoder, for the CPU and for CUDA.
//!
//! Each public operation picks a kernel by device and shape, and otherwise runs its plain candle twin from
//! [`reference`], which the kernels are also tested against.
//!
//! | module | job |
//! |---|---|
//! | `backend` | opening a device, and what is known about it |
//! | `array` | activations and logits on that device |
//! | `batch`, `runner` | one step's input, and running a forward pass on it |
//! | `matrix` | weight matrices: projection and embedding lookup |
//! | `source`, `ggml` | what a matrix is loaded from: floats or GGML blocks |
//! | `low_rank` | an adapter's changes to the matrices |
//! | `pointwise` | RMSNorm, with or without the residual add, and the gated activation |
//! | `attention` | the paged KV cache: RoPE with the KV write, and attention |
//! | `sampling`, `logprobs` | drawing tokens from logits, and scoring them |
//! | `cpu`, `cuda` | the kernels |
//! | `tiles`, `activity` | how the CUDA kernels divide their work, and counts of what a GPU was asked to do |
//! | `check` | checking a GPU's results, and timing its tile sizes |
//!
//! The residual stream and the logits are `f32` everywhere. Other activations have
//! [`Backend::activation_dtype`].
#![allow(unsafe_code)]

mod activity;
mod array;
mod attention;
mod backend;
mod batch;
pub mod check;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod ggml;
mod logprobs;
mod low_rank;
mod matrix;
mod pointwise;
pub mod reference;
mod runner;
mod sampling;
mod source;
mod tiles;

pub use activity::Activity;
pub use array::{Array, Columns};
pub use attention::{Heads, KvLayer, QkNorm, Rope};
pub use backend::{Backend, BackendError, DeviceChoice, Precision, Quantization};
pub use batch::{BLOCK_SIZE, Batch, Span, StagedBatch};
pub use candle_core::{DType, quantized::GgmlDType};
pub use logprobs::{Logprobs, MAX_TOP_LOGPROBS, Query, Scored};
pub use low_rank::{LowRankPart, LowRankSet, Updates};
pub use matrix::Matrix;
pub use pointwise::{Activation, RmsNorm, gated};
pub use runner::{Forward, Runner, Sampled, StepLimits, with_room_for_added_tokens};
pub use sampling::{Adjustment, Draw, sample};
pub use source::{BLOCK_FORMATS, Part, Rows, dequantize, quantize};
pub use tiles::Tiles;
