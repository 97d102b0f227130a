//! PEFT adapters. They are never merged into the base, so that one batch can serve many.

mod config;
mod weights;

use std::collections::HashMap;

use bytesize::ByteSize;
use candle_core::{DType, Device, Result, Tensor};
use pavio_kernels::{LowRank, LowRankPart, Matrix, RmsNorm};

use crate::{
    Decoder, ModelError,
    config::{Module, Role, Slot},
    decoder::{stack, widen},
};
pub use config::AdapterConfig;
pub use weights::AdapterWeights;
use weights::{Change, Update};

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const PICKLED_WEIGHTS: &str = "adapter_model.bin";

/// What an adapter must leave free beyond the largest step, since a step that runs out of memory stops the engine.
const SPARE_BYTES: u64 = 128 << 20;

/// An adapter on its decoder's device.
pub struct Adapter {
    hash: [u8; 32],
    vocab_size: usize,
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
}

/// The changes to one stacked matrix. Each number is the first output that a change applies to.
#[derive(Default)]
pub(crate) struct Linear {
    pub low_rank: Option<LowRank>,
    pub replacements: Vec<(usize, Matrix)>,
    pub shifts: Vec<(usize, Tensor)>,
}

/// It stays on the host, which knows a batch's tokens: a step needs few of its rows.
pub(crate) struct Embedding {
    table: Option<Tensor>,
    update: Option<Update>,
    trained: HashMap<u32, Tensor>,
}

impl Embedding {
    /// The `f32` rows of `tokens`, given the base's.
    pub fn embed(&self, tokens: &[u32], base: Tensor) -> Result<Tensor> {
        let device = &base.device().clone();
        // A token past a table's end is a trained one, whose row is set last.
        let look_up = |table: &Tensor| {
            let last = table.dim(0)? as u32 - 1;
            let ids = Tensor::from_iter(tokens.iter().map(|&id| id.min(last)), &Device::Cpu)?;
            table.index_select(&ids, 0)?.to_dtype(DType::F32)
        };
        let mut rows = self.table.as_ref().map_or(Ok(base), |table| look_up(table)?.to_device(device))?;
        if let Some(Update { a, b, scale }) = &self.update {
            rows = (rows + look_up(b)?.matmul(a)?.to_device(device)?)?;
            if let Some(scale) = scale {
                rows = rows.broadcast_mul(&scale.to_device(device)?)?;
            }
        }
        for (index, row) in tokens.iter().enumerate().filter_map(|(at, id)| Some((at, self.trained.get(id)?)))
        {
            rows.slice_set(&row.to_device(device)?, 0, index)?;
        }
        Ok(rows)
    }
}

/// Its tensors are `f32` on the device, like the logits.
pub(crate) struct Head {
    matrix: Option<Matrix>,
    update: Option<Update>,
    /// Tokens and their rows.
    trained: Option<(Tensor, Tensor)>,
    vocab_size: usize,
}

impl Head {
    /// The logits of the activations `x`, given the base's.
    pub fn logits(&self, x: &Tensor, base: Tensor) -> Result<Tensor> {
        let mut logits = self.matrix.as_ref().map_or(Ok(base), |matrix| matrix.project_to_f32(x))?;
        let x = x.to_dtype(DType::F32)?;
        if let Some((ids, rows)) = &self.trained {
            let own = x.matmul(&rows.t()?)?;
            let ids = ids.broadcast_as(own.shape())?.contiguous()?;
            logits = widen(&logits, self.vocab_size)?.scatter(&ids, &own, 1)?;
        }
        if let Some(Update { a, b, scale }) = &self.update {
            logits = (logits + x.matmul(&a.t()?)?.matmul(&b.t()?)?)?;
            if let Some(scale) = scale {
                logits = logits.broadcast_mul(scale)?;
            }
        }
        Ok(logits)
    }
}

impl Decoder {
    /// Moves an adapter to the device. On a GPU, only the thread that runs the decoder may call this or drop the result.
    pub fn load_adapter(&self, weights: AdapterWeights) -> std::result::Result<Adapter, ModelError> {
        let (backend, precision) = (self.backend(), self.precision());
        let (needed, free) = (weights.device_bytes(precision), backend.free_memory().unwrap_or(u64::MAX));
        let spare = free.saturating_sub(self.step_bytes + SPARE_BYTES);
        if needed > spare {
            return Err(ModelError::Unsupported(format!(
                "the adapter needs {}, and the device can spare {}; unload another, or restart with a smaller \
                 --kv-memory",
                ByteSize(needed),
                ByteSize(spare)
            )));
        }
        let AdapterWeights { hash, vocab_size, changes, .. } = weights;
        let (linears, norms) = (HashMap::new(), HashMap::new());
        let mut adapter = Adapter { hash, vocab_size, embedding: None, linears, norms, head: None };
        let mut updates = HashMap::<_, Vec<_>>::new();
        for (module, change) in changes {
            let Module { slot, first_output, .. } = module;
            match (slot.1, &change.weight) {
                (Role::Embedding, _) => adapter.embedding = Some(embedding(change)?),
                (Role::Head, _) => adapter.head = Some(self.adapted_head(&module, change, vocab_size)?),
                (_, Some(weight)) if module.is_norm() => {
                    let weight = (weight.read_all()? + f64::from(u8::from(self.config().kind.is_gemma)))?;
                    adapter
                        .norms
                        .insert(slot, RmsNorm::new(backend, precision, &weight, self.config().norm_eps)?);
                }
                (_, weight) => {
                    let linear = adapter.linears.entry(slot).or_default();
                    if let Some(weight) = weight {
                        linear
                            .replacements
                            .push((first_output, stack(backend, precision, &[(&module, weight)])?));
                    }
                    if let Some(shift) = change.shift {
                        let shift = shift.to_dtype(backend.activation_dtype(precision))?;
                        linear.shifts.push((first_output, shift.to_device(backend.device())?));
                    }
                    if let Some(Update { a, b, scale }) = change.update {
                        updates.entry(slot).or_default().push(LowRankPart { first_output, a, b, scale });
                    }
                }
            }
        }
        for (slot, parts) in updates {
            adapter.linears.entry(slot).or_default().low_rank =
                Some(LowRank::new(backend, precision.dtype, &parts)?);
        }
        Ok(adapter)
    }

    fn adapted_head(&self, module: &Module, change: Change, vocab_size: usize) -> Result<Head> {
        let (backend, device) = (self.backend(), self.backend().device());
        let update = change.update.map(|Update { a, b, scale }| {
            let scale = scale.map(|scale| scale.to_device(device)).transpose()?;
            Result::Ok(Update { a: a.to_device(device)?, b: b.to_device(device)?, scale })
        });
        let trained =
            change.tokens.map(|(ids, rows)| Result::Ok((Tensor::new(ids, device)?, rows.to_device(device)?)));
        Ok(Head {
            matrix: change
                .weight
                .map(|weight| stack(backend, self.precision(), &[(module, &weight)]))
                .transpose()?,
            update: update.transpose()?,
            trained: trained.transpose()?,
            vocab_size,
        })
    }
}

fn embedding(change: Change) -> Result<Embedding> {
    let mut trained = HashMap::new();
    if let Some((ids, rows)) = change.tokens {
        for (index, id) in ids.into_iter().enumerate() {
            trained.insert(id, rows.narrow(0, index, 1)?);
        }
    }
    let table = change.weight.map(|table| table.read(0..table.shape[0])).transpose()?;
    Ok(Embedding { table, update: change.update, trained })
}
