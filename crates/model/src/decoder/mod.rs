//! The one decoder: pre-norm blocks of grouped-query attention and a gated MLP.

mod load;
mod pass;

use candle_core::Result;
use pavio_kernels::{
    Array, Backend, KvLayer, Matrix, Precision, QkNorm, RmsNorm, Rope, Runner, StagedBatch, StepLimits,
};

use crate::{
    ModelConfig,
    config::{Role, Slot},
};
pub(crate) use load::stack;
pub use pass::AdapterRows;
use pass::Pass;

struct Layer {
    attention_norm: RmsNorm,
    qkv: Matrix,
    qk_norm: Option<QkNorm>,
    attention_output: Matrix,
    post_attention_norm: Option<RmsNorm>,
    mlp_norm: RmsNorm,
    gate_up: Matrix,
    down: Matrix,
    post_mlp_norm: Option<RmsNorm>,
}

/// Immutable weights on a device.
pub struct Decoder {
    backend: Backend,
    precision: Precision,
    config: ModelConfig,
    /// One for each of the configuration's.
    ropes: Vec<Rope>,
    embedding: Matrix,
    embedding_scale: Option<f32>,
    layers: Vec<Layer>,
    final_norm: RmsNorm,
    /// `None` if it is the embedding.
    head: Option<Matrix>,
    /// The memory that the largest step takes on a CPU, where it is free between steps.
    pub(crate) step_bytes: u64,
}

/// The blocks of every layer of one [`Decoder`].
pub struct KvCache(Vec<KvLayer>);

impl KvCache {
    /// Overwrites blocks with zeros.
    pub fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        self.0.iter_mut().try_for_each(|layer| layer.wipe(blocks))
    }
}

impl Decoder {
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub(crate) fn precision(&self) -> Precision {
        self.precision
    }

    pub fn new_cache(&self, num_blocks: usize) -> Result<KvCache> {
        let layers = self.config.layers.iter().map(|layer| {
            let blocks = KvLayer::new(&self.backend, self.precision, self.config.heads, num_blocks)?;
            Ok(blocks.with_window(layer.window).with_scale(self.config.attention_scale))
        });
        layers.collect::<Result<_>>().map(KvCache)
    }

    /// A runner for this decoder and that cache, which on a GPU holds all the memory and graphs that its steps need.
    pub fn warm_up(&self, limits: StepLimits, cache: &mut KvCache) -> Result<Runner> {
        let mut runner = Runner::new(&self.backend, limits)?;
        runner.warm_up(&mut |batch| self.forward(batch, &[], cache))?;
        Ok(runner)
    }

    /// The memory that is free for a KV cache and adapters once a runner has warmed up.
    pub fn measure_free_memory(&self, limits: StepLimits) -> Result<u64> {
        let mut cache = self.new_cache(1)?;
        let _runner = self.warm_up(limits, &mut cache)?;
        self.backend.free_memory().map_err(candle_core::Error::wrap)
    }

    /// The number that adapters' low-rank changes know a matrix by. The head's is the last.
    pub(crate) fn matrix_number(&self, (layer, role): Slot) -> usize {
        const OF_LAYER: [Role; 4] = [Role::Qkv, Role::AttentionOutput, Role::GateUp, Role::Down];
        match OF_LAYER.iter().position(|&own| own == role) {
            Some(index) => layer * OF_LAYER.len() + index,
            None => self.layers.len() * OF_LAYER.len(),
        }
    }

    /// Writes the batch's keys and values, and gives `f32` `[logit rows, vocabulary]` if it asks for any. It never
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
        let mut pass = Pass::new(self, batch, adapters);
        let mut hidden = pass.embed(&self.embedding)?;
        if let Some(scale) = self.embedding_scale {
            hidden.scale(scale)?;
        }
        let mut delta = None;
        for (index, (layer, kv)) in self.layers.iter().zip(&mut cache.0).enumerate() {
            let at = |role| (index, role);
            let normed = pass.add_and_norm(
                at(Role::AttentionNorm),
                &layer.attention_norm,
                &mut hidden,
                delta.as_ref(),
            )?;
            let qkv = pass.project(at(Role::Qkv), &layer.qkv, &normed)?;
            let qk_norm = pass.norm_heads(index, layer.qk_norm.as_ref(), &qkv)?;
            let rope = &self.ropes[self.config.layers[index].rope];
            let mut attended = kv.write_and_attend(&qkv, rope, qk_norm, batch)?;
            // Past the last keys and values, only the rows that give logits matter.
            if index + 1 == self.layers.len() {
                if !batch.wants_logits() {
                    return Ok(None);
                }
                (hidden, attended) = (batch.keep_logit_rows(&hidden)?, batch.keep_logit_rows(&attended)?);
                pass = pass.of_logit_rows(adapters);
            }
            let output = pass.project(at(Role::AttentionOutput), &layer.attention_output, &attended)?;
            let output =
                pass.norm(at(Role::PostAttentionNorm), layer.post_attention_norm.as_ref(), output)?;
            let normed = pass.add_and_norm(at(Role::MlpNorm), &layer.mlp_norm, &mut hidden, Some(&output))?;
            let inner = pass.project_gated(at(Role::GateUp), &layer.gate_up, &normed)?;
            let output = pass.project(at(Role::Down), &layer.down, &inner)?;
            delta = Some(pass.norm(at(Role::PostMlpNorm), layer.post_mlp_norm.as_ref(), output)?);
        }
        let normed =
            pass.add_and_norm((0, Role::FinalNorm), &self.final_norm, &mut hidden, delta.as_ref())?;
        pass.logits(self.head.as_ref().unwrap_or(&self.embedding), &normed).map(Some)
    }
}
