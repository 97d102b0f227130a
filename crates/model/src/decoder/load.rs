//! From a checkpoint to a decoder, a few rows at a time.

use std::{collections::HashMap, ops::Range};

use candle_core::{DType, Device, Tensor};
use indicatif::ProgressBar;
use pavio_kernels::{Backend, Matrix, Part, Precision, QkNorm, RmsNorm, Rope, Rows, quantize};

use super::{Decoder, Layer};
use crate::{
    Checkpoint, MemoryPlan, ModelConfig, ModelError,
    checkpoint::{Encoding, Stored},
    config::{Module, Role, Slot},
    hub::progress_bar,
};

impl Decoder {
    /// Matrices that the checkpoint holds as blocks stay so. The others take `precision`.
    pub fn load(
        backend: &Backend,
        precision: Precision,
        config: &ModelConfig,
        checkpoint: &Checkpoint,
        plan: &MemoryPlan,
    ) -> Result<Self, ModelError> {
        let config = config.clone().fitted_to(checkpoint)?;
        checkpoint.verify(&config)?;
        let mut slots = HashMap::<_, Vec<_>>::new();
        config.modules().into_iter().for_each(|module| slots.entry(module.slot).or_default().push(module));
        let bar = progress_bar("Loading the weights".to_owned(), config.weight_bytes(precision));
        let loader = Loader { backend, precision, config: &config, checkpoint, slots, bar };

        let max_context = plan.widest_limits.max_context;
        let ropes = config.ropes.iter();
        let ropes = ropes
            .map(|rope| Rope::scaled(backend, rope.frequencies(max_context), rope.magnitude, max_context));
        // transformers rounds the scale to the model's type, and the weights were trained with it so.
        let scale =
            Tensor::new((config.hidden_size as f32).sqrt(), &Device::Cpu)?.to_dtype(precision.dtype)?;
        Ok(Self {
            backend: backend.clone(),
            precision,
            ropes: ropes.collect::<Result<_, _>>()?,
            embedding: loader.matrix((0, Role::Embedding))?,
            embedding_scale: config.kind.is_gemma.then_some(scale.to_dtype(DType::F32)?.to_scalar()?),
            layers: (0..config.num_layers).map(|index| loader.layer(index)).collect::<Result<_, _>>()?,
            final_norm: loader.norm((0, Role::FinalNorm))?,
            head: (!config.has_tied_embeddings).then(|| loader.matrix((0, Role::Head))).transpose()?,
            step_bytes: crate::plan::step_bytes(&config, plan.limits),
            config: config.clone(),
        })
    }
}

struct Loader<'a> {
    backend: &'a Backend,
    precision: Precision,
    config: &'a ModelConfig,
    checkpoint: &'a Checkpoint,
    slots: HashMap<Slot, Vec<Module>>,
    bar: ProgressBar,
}

impl Loader<'_> {
    fn layer(&self, index: usize) -> Result<Layer, ModelError> {
        let optional =
            |role| self.slots.contains_key(&(index, role)).then(|| self.norm((index, role))).transpose();
        let qk_norm = optional(Role::QueryNorm)?.zip(optional(Role::KeyNorm)?);
        Ok(Layer {
            attention_norm: self.norm((index, Role::AttentionNorm))?,
            qkv: self.matrix((index, Role::Qkv))?,
            qk_norm: qk_norm.map(|(query, key)| QkNorm { query, key }),
            attention_output: self.matrix((index, Role::AttentionOutput))?,
            post_attention_norm: optional(Role::PostAttentionNorm)?,
            mlp_norm: self.norm((index, Role::MlpNorm))?,
            gate_up: self.matrix((index, Role::GateUp))?,
            down: self.matrix((index, Role::Down))?,
            post_mlp_norm: optional(Role::PostMlpNorm)?,
        })
    }

    fn norm(&self, slot: Slot) -> Result<RmsNorm, ModelError> {
        let weight = self.checkpoint.weight(&self.slots[&slot][0])?.read_all()?;
        let needs_offset = self.config.kind.is_gemma && !self.checkpoint.has_offset_norms;
        let weight = if needs_offset { (weight + 1.0)? } else { weight };
        Ok(RmsNorm::new(self.backend, self.precision, &weight, self.config.norm_eps)?)
    }

    fn matrix(&self, slot: Slot) -> Result<Matrix, ModelError> {
        let modules = &self.slots[&slot];
        let parts = modules.iter().map(|module| Ok((module, self.checkpoint.weight(module)?)));
        let matrix = stack(self.backend, self.precision, &parts.collect::<Result<Vec<_>, ModelError>>()?)?;
        self.bar.inc(modules.iter().map(|module| self.config.matrix_bytes(module, self.precision)).sum());
        let biases =
            modules.iter().filter_map(Module::bias).map(|name| Ok(self.checkpoint.get(&name)?.read_all()?));
        match &biases.collect::<Result<Vec<_>, ModelError>>()?[..] {
            [] => Ok(matrix),
            biases => Ok(matrix.with_bias(self.backend, &Tensor::cat(biases, 0)?)?),
        }
    }
}

/// One matrix of the modules' weights, one under the other.
pub fn stack(
    backend: &Backend,
    precision: Precision,
    weights: &[(&Module, &Stored)],
) -> candle_core::Result<Matrix> {
    let readers = weights.iter().map(|&(module, stored)| {
        let (format, is_stored_so) = match stored.encoding {
            Encoding::Blocks(format) => (Some(format), true),
            _ => (module.block_format(precision), false),
        };
        let floats = move |rows: Range<usize>| stored.read(rows);
        let blocks = move |rows: Range<usize>| match format {
            Some(format) if !is_stored_so => quantize(format, &stored.read(rows)?),
            _ => stored.read_bytes(rows),
        };
        (stored.shape[0], format, floats, blocks)
    });
    let readers: Vec<_> = readers.collect();
    let parts = readers.iter().map(|(num_rows, format, floats, blocks)| Part {
        num_rows: *num_rows,
        rows: format.map_or(Rows::Floats(floats), |format| Rows::Blocks(format, blocks)),
    });
    Matrix::stack(backend, precision.dtype, weights[0].1.shape[1], &parts.collect::<Vec<_>>())
}
