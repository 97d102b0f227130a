//! The CUDA side: cuBLAS and candle's quantized matmul for large products, and the kernels in `kernels/` for the rest.
//!
//! All work goes to one stream, so it runs in order and needs no events. A forward pass copies nothing to or from
//! the host, which lets `runner` capture it as a graph. While it does, no other thread may use the device.
//!
//! | module | job |
//! |---|---|
//! | `card` | choosing a card, and refusing one that this build cannot use |
//! | `gpu`, `view` | an open card: its memory, and launching kernels on parts of it |
//! | `plan`, `transfer` | packing a batch, with the attention kernels' work, into one upload |
//! | `runner` | running a step, eagerly or as a graph |
//! | `weights` | loading matrices |
//! | `matrix`, `blas`, `gemv`, `low_rank` | products |
//! | `pointwise`, `attention`, `sampling` | the other operations |

mod attention;
mod blas;
mod card;
mod gemv;
mod gpu;
mod low_rank;
mod matrix;
mod plan;
mod pointwise;
mod runner;
mod sampling;
mod transfer;
mod view;
mod weights;

pub(crate) use attention::KvPages;
pub(crate) use card::open;
pub(crate) use gpu::Gpu;
pub(crate) use low_rank::DeviceLowRank;
pub(crate) use matrix::DeviceMatrix;
pub(crate) use pointwise::{add_rms_norm, gated};
pub(crate) use runner::{DeviceBatch, Runner};

/// No slot, no token, no index. The kernels know it by the same name.
const NONE: u32 = u32::MAX;
