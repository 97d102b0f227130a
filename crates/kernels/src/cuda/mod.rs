//! The CUDA side: cuBLAS for large products, and the kernels in `kernels/` for the rest.
//!
//! All work goes to one stream, so it runs in order and needs no events. A forward pass copies nothing to or from
//! the host, which lets `runner` capture it as a graph. While it does, no other thread may use the device.
//!
//! | module | job |
//! |---|---|
//! | `card` | choosing a card, and refusing one that this build cannot use |
//! | `gpu` | an open card, and launching kernels on it |
//! | `memory`, `array` | its memory, the buffers that steps reuse, and the arrays in them |
//! | `plan`, `transfer` | packing a batch, with the attention kernels' work and the adapters' rows, into one upload |
//! | `runner`, `batch` | running a step, eagerly or as a graph, and what a pass sees of it |
//! | `weights`, `blocks`, `factors` | loading matrices of floats and of quantized blocks, and adapters |
//! | `matrix`, `product`, `blas`, `low_rank`, `experts` | products |
//! | `pointwise`, `encoding`, `attention`, `delta`, `sampling` | the other operations |

mod array;
mod attention;
mod batch;
mod blas;
mod blocks;
mod card;
mod delta;
mod encoding;
mod experts;
mod factors;
mod gpu;
mod low_rank;
mod matrix;
mod memory;
mod offload;
mod plan;
mod pointwise;
mod product;
mod runner;
mod sampling;
mod transfer;
mod weights;

pub(crate) use array::CardArray;
pub(crate) use attention::KvPages;
pub(crate) use batch::DeviceBatch;
pub(crate) use card::open;
pub(crate) use delta::CardStates;
pub(crate) use encoding::{layer_norm, map};
pub(crate) use experts::DeviceExperts;
pub(crate) use factors::FactorTable;
pub(crate) use gpu::Gpu;
pub(crate) use low_rank::Updates;
pub(crate) use matrix::DeviceMatrix;
pub(crate) use plan::{AdaptedRows, HostBatch};
pub(crate) use pointwise::{
    add_rms_norm, add_to_columns, apply_gates, convert, forbid_from, gate_into, multiply_add, scale,
    set_columns, side_by_side, soft_cap,
};
pub(crate) use runner::Runner;

/// No table, no token, no index. The kernels know it by the same name.
const NONE: u32 = u32::MAX;
