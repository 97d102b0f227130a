//! The one decoder: pre-norm blocks of grouped-query attention and SwiGLU.

use std::{collections::BTreeSet, ops::Range};

use candle_core::{DType, Tensor};
use indicatif::ProgressBar;
use pavio_kernels::{Backend, KvLayer, Matrix, Precision, QkNorm, RmsNorm, Rope, StagedBatch, swiglu};

use crate::{Checkpoint, MemoryPlan, ModelConfig, ModelError, hub::progress_bar};

struct Layer {
    attention_norm: RmsNorm,
    qkv: Matrix,
    qk_norm: Option<QkNorm>,
    attention_output: Matrix,
    mlp_norm: RmsNorm,
    gate_up: Matrix,
    down: Matrix,
}

/// Immutable weights on a device.
pub struct Decoder {
    backend: Backend,
    precision: Precision,
    config: ModelConfig,
    rope: Rope,
    embedding: Matrix,
    layers: Vec<Layer>,
    final_norm: RmsNorm,
    /// `None` if it is the embedding.
    head: Option<Matrix>,
}

/// The blocks of every layer of one [`Decoder`].
pub struct KvCache(Vec<KvLayer>);

impl KvCache {
    /// Overwrites blocks with zeros.
    pub fn wipe(&mut self, blocks: &[u32]) -> candle_core::Result<()> {
        self.0.iter_mut().try_for_each(|layer| layer.wipe(blocks))
    }
}

impl Decoder {
    pub fn load(
        backend: &Backend,
        precision: Precision,
        config: &ModelConfig,
        checkpoint: &Checkpoint,
        plan: &MemoryPlan,
    ) -> Result<Self, ModelError> {
        let bar = progress_bar("Loading the weights".to_owned(), config.weight_bytes(precision));
        let mut loader = Loader { backend, precision, config, checkpoint, unread: checkpoint.names(), bar };
        let ModelConfig { vocab_size, hidden_size, .. } = *config;
        let decoder = Self {
            backend: backend.clone(),
            precision,
            config: config.clone(),
            rope: Rope::new(backend, &config.inverse_frequencies, plan.limits.max_context)?,
            embedding: loader.matrix("model", &[("embed_tokens", vocab_size)], hidden_size)?,
            layers: (0..config.num_layers).map(|index| loader.layer(index)).collect::<Result<_, _>>()?,
            final_norm: loader.norm("model", "norm", hidden_size)?,
            head: match config.has_tied_embeddings {
                true => None,
                false => Some(loader.matrix("", &[("lm_head", vocab_size)], hidden_size)?),
            },
        };
        // A tensor that takes no part would make the model answer differently from how it was trained.
        let is_redundant = |name: &str| name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq");
        match loader.unread.iter().find(|name| !is_redundant(name)) {
            Some(name) => {
                Err(ModelError::Mismatch(format!("{name} has no place in this {} model", config.family)))
            }
            None => Ok(decoder),
        }
    }

    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn new_cache(&self, num_blocks: usize) -> candle_core::Result<KvCache> {
        let layer = |_| KvLayer::new(&self.backend, self.precision, self.config.heads, num_blocks);
        self.layers.iter().map(layer).collect::<candle_core::Result<_>>().map(KvCache)
    }

    /// Writes the batch's keys and values, and gives `f32` `[logit rows, vocabulary]` if it asks for any.
    /// It never reads from the device.
    pub fn forward(&self, batch: &StagedBatch, cache: &mut KvCache) -> candle_core::Result<Option<Tensor>> {
        let mut hidden = self.embedding.embed(batch)?;
        let mut delta = None;
        for (index, (layer, kv)) in self.layers.iter().zip(&mut cache.0).enumerate() {
            let qkv = layer.qkv.project(&layer.attention_norm.add_and_apply(&mut hidden, delta.as_ref())?)?;
            let mut attended = kv.write_and_attend(&qkv, &self.rope, layer.qk_norm.as_ref(), batch)?;
            // Past the last keys and values, only the rows that give logits matter.
            if index + 1 == self.layers.len() {
                if !batch.wants_logits() {
                    return Ok(None);
                }
                (hidden, attended) = (batch.keep_logit_rows(&hidden)?, batch.keep_logit_rows(&attended)?);
            }
            let normed = layer
                .mlp_norm
                .add_and_apply(&mut hidden, Some(&layer.attention_output.project(&attended)?))?;
            delta = Some(layer.down.project(&swiglu(&self.backend, &layer.gate_up.project(&normed)?)?)?);
        }
        let normed = self.final_norm.add_and_apply(&mut hidden, delta.as_ref())?;
        self.head.as_ref().unwrap_or(&self.embedding).project_to_f32(&normed).map(Some)
    }
}

struct Loader<'a> {
    backend: &'a Backend,
    precision: Precision,
    config: &'a ModelConfig,
    checkpoint: &'a Checkpoint,
    unread: BTreeSet<String>,
    bar: ProgressBar,
}

impl<'a> Loader<'a> {
    fn layer(&mut self, index: usize) -> Result<Layer, ModelError> {
        let ModelConfig { hidden_size, intermediate_size, heads, .. } = *self.config;
        let (query_width, kv_width) = (heads.num_query * heads.dim, heads.num_kv * heads.dim);
        let layer = &format!("model.layers.{index}");
        let (attention, mlp) = (&format!("{layer}.self_attn"), &format!("{layer}.mlp"));
        let qkv = [("q_proj", query_width), ("k_proj", kv_width), ("v_proj", kv_width)];
        Ok(Layer {
            attention_norm: self.norm(layer, "input_layernorm", hidden_size)?,
            qkv: self.matrix(attention, &qkv, hidden_size)?,
            qk_norm: match self.config.has_qk_norm {
                true => Some(QkNorm {
                    query: self.norm(attention, "q_norm", heads.dim)?,
                    key: self.norm(attention, "k_norm", heads.dim)?,
                }),
                false => None,
            },
            attention_output: self.matrix(attention, &[("o_proj", hidden_size)], query_width)?,
            mlp_norm: self.norm(layer, "post_attention_layernorm", hidden_size)?,
            gate_up: self.matrix(
                mlp,
                &[("gate_proj", intermediate_size), ("up_proj", intermediate_size)],
                hidden_size,
            )?,
            down: self.matrix(mlp, &[("down_proj", hidden_size)], intermediate_size)?,
        })
    }

    fn take(
        &mut self,
        parent: &str,
        module: &str,
        shape: &[usize],
    ) -> Result<crate::checkpoint::Stored<'a>, ModelError> {
        let name = format!("{parent}.{module}.weight");
        let name = name.trim_start_matches('.');
        self.unread.remove(name);
        self.checkpoint.get(name, shape)
    }

    fn norm(&mut self, parent: &str, module: &str, width: usize) -> Result<RmsNorm, ModelError> {
        let weight = self.take(parent, module, &[width])?.read(0..width)?;
        Ok(RmsNorm::new(self.backend, self.precision, &weight, self.config.norm_eps)?)
    }

    /// Stacks modules that read the same input, each given with its outputs, so that one product serves all.
    fn matrix(
        &mut self,
        parent: &str,
        modules: &[(&str, usize)],
        num_inputs: usize,
    ) -> Result<Matrix, ModelError> {
        let parts = modules
            .iter()
            .map(|&(module, num_outputs)| self.take(parent, module, &[num_outputs, num_inputs]));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let read_rows = |rows: Range<usize>| {
            let (mut pieces, mut first) = (Vec::new(), 0);
            for part in &parts {
                let within = |row: usize| row.saturating_sub(first).min(part.num_rows());
                if within(rows.start) < within(rows.end) {
                    pieces.push(part.read(within(rows.start)..within(rows.end))?);
                }
                first += part.num_rows();
            }
            if pieces.iter().any(|piece| piece.dtype() != pieces[0].dtype()) {
                pieces = pieces.iter().map(|piece| piece.to_dtype(DType::F32)).collect::<Result<_, _>>()?;
            }
            self.bar.inc(self.precision.matrix_bytes(rows.len(), num_inputs));
            Tensor::cat(&pieces, 0)
        };
        let num_outputs = parts.iter().map(|part| part.num_rows()).sum();
        Ok(Matrix::load(self.backend, self.precision, (num_outputs, num_inputs), &read_rows)?)
    }
}
