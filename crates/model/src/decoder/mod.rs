//! The one decoder, which is a list of layers.
//!
//! | module | job |
//! |---|---|
//! | `layer` | norms around a mixer and a feed-forward part |
//! | `residual` | the stream that they read and add to |
//! | `attention` | one mixer |
//! | `delta` | the other: the gated delta rule |
//! | `feed_forward` | the gated MLP, a mixture of experts, or both |
//! | `layer_inputs` | Gemma 4's per-layer embeddings |
//! | `draft_head` | the layer that guesses the tokens after the next |
//! | `modules`, `pass` | the matrices and norms that those are made of, which apply each row's adapter themselves |
//! | `load` | from a checkpoint to a decoder |

mod attention;
mod delta;
mod draft_head;
mod feed_forward;
mod layer;
mod layer_inputs;
mod load;
mod modules;
mod pass;
mod residual;

use candle_core::Result;
use pavio_kernels::{
    Array, Backend, KvStore, Matrix, Precision, Runner, StagedBatch, StateCounts, StateStore, StepLimits,
    soft_cap,
};

use crate::{KvCache, ModelConfig};
use draft_head::DraftHead;
pub use draft_head::{DRAFT_LIMITS, Hidden};
use layer::Layer;
use layer_inputs::LayerInputs;
use modules::Norm;
pub use pass::AdapterRows;
use pass::Pass;
use residual::Residual;

/// Immutable weights on a device.
pub struct Decoder {
    backend: Backend,
    precision: Precision,
    config: ModelConfig,
    embedding: Matrix,
    embedding_scale: f32,
    layer_inputs: Option<LayerInputs>,
    /// Not empty.
    layers: Vec<Layer>,
    final_norm: Norm,
    /// `None` if it is the embedding.
    head: Option<Matrix>,
    draft_head: Option<DraftHead>,
    /// The memory that the largest step takes on a CPU, where it is free between steps.
    step_bytes: u64,
}

impl Decoder {
    /// Writes the batch's keys, values and states, and gives `f32` `[logit rows, vocabulary]` if it asks for any. It never
    /// reads from the device.
    ///
    /// `adapters` ascend, and each has [joined](crate::Adapter::join) the batch. The logits are as wide as the largest
    /// vocabulary among the base and them, and are -inf past a row's own.
    pub fn forward(
        &self,
        batch: &StagedBatch,
        adapters: &[AdapterRows],
        cache: &mut KvCache,
    ) -> Result<Option<Array>> {
        let pass = Pass::of_all_rows(&self.backend, &self.config, batch, adapters);
        let embedded = modules::embed(&pass, &self.embedding)?;
        embedded.scale(self.embedding_scale)?;
        batch.replace_embeddings(&embedded)?;
        let inputs = self.layer_inputs.as_ref().map(|inputs| inputs.forward(&pass, &embedded)).transpose()?;
        let mut residual = Residual::new(embedded);
        let (last, layers) = self.layers.split_last().expect("a decoder has a layer");
        for layer in layers {
            let mixed = layer.mix(&pass, &mut residual, cache)?;
            layer.finish(&pass, &mut residual, &mixed, inputs.as_ref())?;
        }
        let mixed = last.mix(&pass, &mut residual, cache)?;

        if self.draft_head.is_some() {
            last.finish(&pass, &mut residual, &mixed, inputs.as_ref())?;
            let normed = residual.normed(&pass, &self.final_norm)?;
            cache.hidden_states()?.of_step.rows(0..normed.dims().0)?.copy_from(&normed)?;
            let logits = || self.logits(&pass.of_logit_rows(adapters), &batch.keep_logit_rows(&normed)?);
            return batch.wants_logits().then(logits).transpose();
        }

        // Past the last keys and values, only the rows that give logits matter.
        if !batch.wants_logits() {
            return Ok(None);
        }
        let (pass, mut residual) = (pass.of_logit_rows(adapters), residual.keep_logit_rows(batch)?);
        let inputs = inputs.map(|inputs| batch.keep_logit_rows(&inputs)).transpose()?;
        last.finish(&pass, &mut residual, &batch.keep_logit_rows(&mixed)?, inputs.as_ref())?;
        self.logits(&pass, &residual.normed(&pass, &self.final_norm)?).map(Some)
    }

    fn logits(&self, pass: &Pass, normed: &Array) -> Result<Array> {
        let logits = modules::logits(pass, self.head.as_ref().unwrap_or(&self.embedding), normed)?;
        logits.scale(self.config.multipliers.of_logits())?;
        match self.config.logit_cap {
            Some(cap) => soft_cap(&self.backend, logits, cap),
            None => Ok(logits),
        }
    }

    /// See [`ModelConfig::draft_cost`].
    pub fn draft_cost(&self) -> Option<f32> {
        self.config.draft_cost(self.precision)
    }

    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// `states` matter only if it has recurrent layers.
    pub fn new_cache(&self, num_blocks: usize, states: StateCounts) -> Result<KvCache> {
        let (Self { backend, precision, config, .. }, layout) = (self, &self.config.cache);
        let stores = (0..layout.num_stores())
            .map(|_| KvStore::shared(backend, *precision, layout.shapes(), num_blocks));
        let states = config
            .delta_heads()
            .map(|heads| StateStore::new(backend, *precision, heads, layout.num_recurrent_layers(), states));
        let hidden_states = self.draft_head.as_ref().map(|head| self.new_hidden_states(head));
        Ok(KvCache::new(stores.collect::<Result<_>>()?, states.transpose()?, hidden_states.transpose()?))
    }

    /// A runner for this decoder and that cache, which on a GPU holds all the memory and graphs that its steps need.
    pub fn warm_up(&self, limits: StepLimits, cache: &mut KvCache) -> Result<Runner> {
        let mut runner = Runner::with_caches(&self.backend, limits, self.config.cache.caches())?;
        runner.warm_up(&mut |batch| self.forward(batch, &[], cache))?;
        Ok(runner)
    }

    /// The memory that is free for a KV cache and adapters once a runner has warmed up.
    pub fn measure_free_memory(&self, limits: StepLimits) -> Result<u64> {
        let mut cache = self.new_cache(1, StateCounts::default())?;
        let _runners =
            (self.warm_up(limits, &mut cache)?, self.warm_up_draft_head(limits.max_context, &mut cache)?);
        self.backend.free_memory().map_err(candle_core::Error::wrap)
    }
}
