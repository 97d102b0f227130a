//! An adapter's own embedding and head: saved whole, updated, or with some tokens trained.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor};
use pavio_kernels::{Array, Backend, Columns, LowRankPart, LowRankSet, Matrix, Precision, Updates};

use super::weights::{Change, Update};
use crate::{checkpoint::stack, config::Module};

/// It stays on the host, which knows a batch's tokens: a step needs few of its rows.
pub(crate) struct Embedding {
    table: Option<Tensor>,
    update: Option<Update>,
    trained: HashMap<u32, Tensor>,
}

/// A token past the table's end is a trained one, whose row is set last.
fn look_up(table: &Tensor, tokens: &[u32]) -> Result<Tensor> {
    let last = table.dim(0)? as u32 - 1;
    let ids = Tensor::from_iter(tokens.iter().map(|&id| id.min(last)), &Device::Cpu)?;
    table.index_select(&ids, 0)?.to_dtype(DType::F32)
}

impl Embedding {
    pub(super) fn new(change: Change) -> Result<Self> {
        let mut trained = HashMap::new();
        if let Some((ids, rows)) = change.tokens {
            for (index, id) in ids.into_iter().enumerate() {
                trained.insert(id, rows.narrow(0, index, 1)?);
            }
        }
        let table = change.weight.map(|table| table.read(0..table.shape[0])).transpose()?;
        Ok(Self { table, update: change.update, trained })
    }

    /// Changes the base's `f32` rows for `tokens` to its own. They are on the device, so each becomes
    /// `base * gain + offset`.
    pub fn mend(&self, tokens: &[u32], rows: &Array) -> Result<()> {
        let zeros = || Tensor::zeros(rows.dims(), DType::F32, &Device::Cpu);
        let (mut gains, mut offsets) = match &self.table {
            Some(table) => (zeros()?, look_up(table, tokens)?),
            None => (zeros()?.ones_like()?, zeros()?),
        };
        if let Some(Update { a, b, scale }) = &self.update {
            offsets = (offsets + look_up(b, tokens)?.matmul(a)?)?;
            if let Some(scale) = scale {
                (gains, offsets) = (gains.broadcast_mul(scale)?, offsets.broadcast_mul(scale)?);
            }
        }
        for (index, row) in tokens.iter().enumerate().filter_map(|(at, id)| Some((at, self.trained.get(id)?)))
        {
            gains.slice_set(&row.zeros_like()?, 0, index)?;
            offsets.slice_set(row, 0, index)?;
        }
        rows.multiply_add(&gains, &offsets)
    }
}

pub(crate) struct Head {
    /// With its own update, as matrix 0 of a set.
    matrix: Option<(Matrix, LowRankSet)>,
    /// Tokens and their rows.
    trained: Option<(Columns, Matrix)>,
}

impl Head {
    /// Gives the head, unless the base's serves, and the update if that applies to the base's.
    pub(super) fn new(
        backend: &Backend,
        precision: Precision,
        module: &Module,
        change: Change,
    ) -> Result<(Option<Self>, Vec<LowRankPart>)> {
        let trained = change.tokens.map(|(ids, rows)| {
            // Their logits are set last, so the rows take the update in.
            let rows = match &change.update {
                Some(Update { a, b, .. }) => (rows + look_up(b, &ids)?.matmul(a)?)?,
                None => rows,
            };
            let exact =
                Precision { dtype: backend.activation_dtype(precision), quantization: None, ..precision };
            let matrix =
                Matrix::load(backend, exact, rows.dims2()?, &|some| rows.narrow(0, some.start, some.len()))?;
            Result::Ok((Columns::new(backend, &ids)?, matrix))
        });
        let trained = trained.transpose()?;
        let mut update = Vec::from_iter(change.update.map(|update| update.at(0)));
        let matrix = change.weight.map(|weight| {
            let own_update = LowRankSet::new(backend, precision.dtype, vec![std::mem::take(&mut update)])?;
            Result::Ok((stack(backend, precision, &[(module, &weight)])?, own_update))
        });
        let matrix = matrix.transpose()?;
        Ok(((matrix.is_some() || trained.is_some()).then_some(Self { matrix, trained }), update))
    }

    /// Changes the base's logits for the activations `x` to its own.
    pub fn mend(&self, x: &Array, logits: &Array) -> Result<()> {
        if let Some((matrix, update)) = &self.matrix {
            matrix.project_into(x, Updates::Everywhere(update, 0), logits, 0)?;
            logits.forbid_from(matrix.num_outputs())?;
        }
        match &self.trained {
            Some((tokens, rows)) => {
                logits.set_columns(tokens, &rows.project_as(x, Updates::None, DType::F32)?)
            }
            None => Ok(()),
        }
    }
}
