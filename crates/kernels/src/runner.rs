//! Runs forward passes: stages each batch on the device and, on CUDA, replays decode steps as graphs.

use std::borrow::Cow;

use candle_core::{Result, Tensor, bail};

use crate::{Backend, Batch, Draw, StagedBatch, cpu};

/// The most that one step may hold.
#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub max_tokens: usize,
    pub max_sequences: usize,
    pub max_context: usize,
}

/// Serves one model with one KV cache, since a captured graph holds their addresses.
pub struct Runner {
    cpu: cpu::Cpu,
    /// What the last draws gave. On a GPU only their number is known here.
    drawn: Vec<Option<u32>>,
    #[cfg(feature = "cuda")]
    cuda: Option<crate::cuda::Runner>,
}

impl Runner {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(backend: &Backend, limits: StepLimits) -> Result<Self> {
        Ok(Self {
            cpu: backend.cpu.clone(),
            drawn: Vec::new(),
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
        if let Some([_, index]) = batch.drawn.iter().find(|[_, index]| *index as usize >= self.drawn.len()) {
            bail!("a batch takes a token from draw {index}, of {} draws", self.drawn.len());
        }
        let mut batch = Cow::Borrowed(batch);
        // Only a pass that may be a graph is known not to read its tokens on the host.
        if !batch.drawn.is_empty() && (batch.forbids_graph || !self.can_feed_draws()) {
            let (drawn, batch) = (self.drawn()?, batch.to_mut());
            for [row, index] in batch.drawn.drain(..) {
                batch.tokens[row as usize] = drawn[index as usize].unwrap_or(0);
            }
        }
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            // SAFETY: the draws that the batch names were checked.
            return unsafe { runner.run(&batch, forward) };
        }
        forward(&StagedBatch {
            host: &batch,
            #[cfg(feature = "cuda")]
            device: None,
        })
    }

    /// Makes each draw from the first `num_tokens` columns of the `f32` `[rows, vocabulary]` logits, and leaves the
    /// logits as they were. On a GPU it does not wait for them.
    pub fn draw(&mut self, logits: &Tensor, num_tokens: usize, draws: &[Draw]) -> Result<()> {
        self.drawn.clear();
        let (num_rows, width) = logits.dims2()?;
        if num_tokens > width || draws.iter().any(|draw| draw.row >= num_rows) {
            bail!("a draw lies outside the {num_rows} x {width} logits");
        }
        if draws.is_empty() {
            return Ok(());
        }
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut self.cuda {
            // SAFETY: the rows and the width were checked.
            unsafe { runner.draw(logits, num_tokens, draws) }?;
            self.drawn.resize(draws.len(), None);
            return Ok(());
        }
        self.drawn = cpu::sample(&self.cpu, logits, num_tokens, draws)?;
        Ok(())
    }

    /// Waits for the last [`draw`](Self::draw), and not for a step that was queued after it. A NaN logit is never
    /// drawn, and a draw gives `None` if nothing can be.
    pub fn drawn(&self) -> Result<Vec<Option<u32>>> {
        #[cfg(feature = "cuda")]
        if let Some(runner) = self.cuda.as_ref().filter(|_| !self.drawn.is_empty()) {
            return runner.drawn(self.drawn.len());
        }
        Ok(self.drawn.clone())
    }

    fn can_feed_draws(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(runner) = &self.cuda {
            return runner.can_feed_draws();
        }
        false
    }
}
