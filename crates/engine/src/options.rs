//! How an engine is started.

use pavio_kernels::{Backend, StepLimits};

#[derive(Clone, Copy, Debug)]
pub struct EngineOptions {
    /// The KV pool, which holds at least one context.
    pub num_blocks: usize,
    /// Those in the host's memory, to which a GPU evicts its cached blocks.
    pub num_host_blocks: usize,
    /// The recurrent states that the prefix cache holds, if the model has any.
    pub num_snapshots: usize,
    pub limits: StepLimits,
    /// The tokenizer's size. Ids past it only pad the model's vocabulary, and are never drawn.
    pub num_tokens: usize,
    /// The most requests that may wait to be scheduled. One with many choices counts as several.
    pub max_queue: usize,
}

/// What suits a kind of device. It changes speed, never an output.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The rows at which a step's arithmetic takes as long as reading the weights. Well below it, a row is nearly free.
    pub cheap_rows: usize,
    /// Whether a step is launched before the tokens of the last one are read, so that the device never waits.
    pub overlaps: bool,
}

impl Pace {
    pub fn of(backend: &Backend) -> Self {
        match backend.is_gpu() {
            true => Self { cheap_rows: 96, overlaps: true },
            false => Self { cheap_rows: 12, overlaps: false },
        }
    }
}
