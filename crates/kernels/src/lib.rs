//! Internal to Pavio: the numerical kernels behind the decoder, for the CPU and for CUDA.
//!
//! Each public operation picks a kernel by device and shape, and otherwise runs its plain candle twin from
//! [`reference`], which the kernels are also tested against.
//!
//! | module | job |
//! |---|---|
//! | `backend` | opening a device, and what is known about it |
//! | `batch`, `runner` | one step's input, and running a forward pass on it |
//! | `matrix` | weight matrices: projection and embedding lookup |
//! | `pointwise` | RMSNorm, with or without the residual add, and SwiGLU |
//! | `attention` | the paged KV cache: RoPE with the KV write, and attention |
//! | `sampling` | drawing tokens from logits |
//! | `cpu`, `cuda` | the kernels |
//!
//! The residual stream and the logits are `f32` everywhere. Other activations have
//! [`Backend::activation_dtype`].
#![allow(unsafe_code)]

mod attention;
mod backend;
mod batch;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod matrix;
mod pointwise;
pub mod reference;
mod runner;
mod sampling;

pub use attention::{Heads, KvLayer, QkNorm, Rope};
pub use backend::{Backend, BackendError, DeviceChoice, Precision, Quantization};
pub use candle_core::DType;
pub use batch::{BLOCK_SIZE, Batch, Span, StagedBatch};
pub use matrix::Matrix;
pub use pointwise::{RmsNorm, swiglu};
pub use runner::{Runner, StepLimits};
pub use sampling::{Adjustment, Draw, sample};
