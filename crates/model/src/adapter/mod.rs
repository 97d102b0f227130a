//! PEFT adapters. They are never merged into the base, so that one batch can serve many.

mod config;
mod experts;
mod tables;
mod tiling;
mod weights;

use std::{collections::HashMap, sync::Arc};

use candle_core::DType;
use pavio_kernels::{
    Array, Backend, Batch, LowRankPart, LowRankSet, Matrix, Precision, RmsNorm, with_room_for_added_tokens,
};

use crate::{
    ModelConfig, ModelError,
    checkpoint::stack,
    config::{Module, Role, Slot},
    plan::GPU_LIMITS,
};
pub use config::AdapterConfig;
use tables::{Embedding, Head};
pub use weights::AdapterWeights;
use weights::Update;

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const PICKLED_WEIGHTS: &str = "adapter_model.bin";

/// An adapter on its decoder's device.
pub struct Adapter {
    hash: [u8; 32],
    vocab_size: usize,
    low_rank: Arc<LowRankSet>,
    // Its own weights, in place of the base's.
    pub(crate) embedding: Option<Embedding>,
    pub(crate) linears: HashMap<Slot, Linear>,
    pub(crate) norms: HashMap<Slot, RmsNorm>,
    pub(crate) head: Option<Head>,
}

impl Adapter {
    /// Of its settings and its weights.
    pub fn hash(&self) -> [u8; 32] {
        self.hash
    }

    /// The tokens that it has rows for, which may be more or fewer than the base's.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// Whether it does more than add low-rank changes, so that a pass with it is not the usual one.
    pub fn has_own_weights(&self) -> bool {
        self.embedding.is_some() || self.head.is_some() || !self.linears.is_empty() || !self.norms.is_empty()
    }

    /// Applies to the sequence that was added to the batch last.
    pub fn join(&self, batch: &mut Batch) {
        batch.adapt(&self.low_rank);
        if self.has_own_weights() {
            batch.forbid_graph();
        }
    }
}

/// An adapter's own weights in one stacked matrix. Each number is the first output that a change applies to.
#[derive(Default)]
pub(crate) struct Linear {
    pub replacements: Vec<(usize, Matrix)>,
    pub shifts: Vec<(usize, Array)>,
}

impl Update {
    fn at(self, first_output: usize) -> LowRankPart {
        LowRankPart { first_output, a: self.a, b: self.b, scale: self.scale }
    }
}

impl AdapterWeights {
    /// A bound on the memory that it takes on the device.
    pub fn device_bytes(&self, precision: Precision) -> u64 {
        // A matrix's parts are padded to its largest rank, and its outputs up to the last part's.
        let mut updated = HashMap::<Slot, (usize, usize, usize)>::new();
        let (mut num_floats, mut num_bytes) = (0, 0);
        for (module, change) in self.changes.iter().filter(|(module, _)| module.slot.1 != Role::Embedding) {
            if let Some(Update { a, b, .. }) = &change.update {
                let (rank, num_inputs, num_outputs) = updated.entry(module.slot).or_default();
                (*rank, *num_inputs) = (a.dims()[0].max(*rank), *num_inputs + a.dims()[1]);
                *num_outputs = module.first_output + b.dims()[0];
            }
            if let Some(weight) = change.weight.as_ref().filter(|_| module.is_matrix()) {
                let format = module.block_format(precision);
                let row_bytes = format.map(|it| weight.shape[1] / it.block_size() * it.type_size());
                // The card's layout of blocks is a little larger than GGML's.
                num_bytes += weight.shape[0]
                    * row_bytes.map_or(weight.shape[1] * precision.dtype.size_in_bytes(), |it| it + it / 16);
            }
            num_floats += module.shape[0] + change.tokens.as_ref().map_or(0, |(_, rows)| rows.elem_count());
            if module.slot.1 == Role::Head && self.vocab_size > with_room_for_added_tokens(module.shape[0]) {
                // Larger buffers for a step's logits, and for the copies that sampling edits.
                let num_rows = GPU_LIMITS.max_logit_rows() + GPU_LIMITS.max_sequences;
                num_floats += with_room_for_added_tokens(num_rows * self.vocab_size);
            }
        }
        let factors =
            updated.values().map(|(rank, inputs, outputs)| rank.next_multiple_of(8) * (inputs + outputs));
        (num_bytes + factors.sum::<usize>() * precision.dtype.size_in_bytes() + num_floats * size_of::<f32>())
            as u64
    }
}

impl Adapter {
    pub(crate) fn load(
        backend: &Backend,
        precision: Precision,
        config: &ModelConfig,
        weights: AdapterWeights,
    ) -> Result<Self, ModelError> {
        let AdapterWeights { hash, vocab_size, changes, .. } = weights;
        let (mut embedding, mut head, mut norms) = (None, None, HashMap::new());
        let mut linears = HashMap::<_, Linear>::new();
        let mut updates = vec![Vec::new(); config.matrix_number((0, Role::Head)) + 1];
        for (module, change) in changes {
            let Module { slot, first_output, .. } = module;
            match (slot.1, &change.weight) {
                (Role::Embedding, _) => embedding = Some(Embedding::new(change)?),
                (Role::Head, _) => {
                    (head, updates[config.matrix_number(slot)]) =
                        Head::new(backend, precision, &module, change)?
                }
                (_, Some(weight)) if !module.is_matrix() => {
                    let weight = (weight.read_all()? + config.norm_offset(slot.1))?;
                    norms.insert(slot, RmsNorm::new(backend, precision, &weight, config.norm_eps)?);
                }
                (_, weight) => {
                    if let Some(weight) = weight {
                        let matrix = stack(backend, precision, &[(&module, weight)])?;
                        linears.entry(slot).or_default().replacements.push((first_output, matrix));
                    }
                    if let Some(shift) = change.shift {
                        let shift = Array::upload(backend, &shift, DType::F32)?;
                        linears.entry(slot).or_default().shifts.push((first_output, shift));
                    }
                    updates[config.matrix_number(slot)]
                        .extend(change.update.map(|update| update.at(first_output)));
                }
            }
        }
        let low_rank = Arc::new(LowRankSet::new(backend, precision.dtype, updates)?);
        Ok(Self { hash, vocab_size, low_rank, embedding, linears, norms, head })
    }
}
