//! Runs forward passes: stages each batch on the device and, on CUDA, replays decode steps as graphs.

use candle_core::{Result, Tensor};

use crate::{Backend, Batch, StagedBatch};

/// The most that one step may hold.
#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub max_tokens: usize,
    pub max_sequences: usize,
    pub max_context: usize,
}

/// Serves one model with one KV cache, since a captured graph holds their addresses.
pub struct Runner {
    #[cfg(feature = "cuda")]
    cuda: Option<crate::cuda::Runner>,
}

impl Runner {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(backend: &Backend, limits: StepLimits) -> Result<Self> {
        Ok(Self {
            #[cfg(feature = "cuda")]
            cuda: backend.gpu.as_ref().map(|gpu| crate::cuda::Runner::new(gpu, limits)).transpose()?,
        })
    }

    /// The steps so far that replayed a CUDA graph.
    pub fn num_graph_replays(&self) -> u64 {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &self.cuda {
            return runner.num_replays;
        }
        0
    }

    /// Runs `forward`, which must be the same function on every call, and gives its logits: `f32`
    /// `[logit rows, vocabulary]`, valid until the next call, or `None` if the batch asks for none. On a GPU the
    /// work may still be running, and `forward` may be called twice, to capture it, or not at all.
    pub fn run(
        &mut self,
        batch: &Batch,
        forward: &mut dyn FnMut(&StagedBatch) -> Result<Option<Tensor>>,
    ) -> Result<Option<Tensor>> {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            return runner.run(batch, forward);
        }
        forward(&StagedBatch {
            host: batch,
            #[cfg(feature = "cuda")]
            device: None,
        })
    }
}
