//! Matrices and norms that give each row the result of its own adapter, so that the layers need not know of any.
//!
//! Low-rank changes are part of each product, as data in the batch. An adapter that also has weights of its own is
//! served by running the base model's step on all rows, and then mending its rows.

use std::ops::Range;

use candle_core::Result;
use pavio_kernels::{Activation, Array, Attention, DType, Matrix, QkNorm, RmsNorm, Updates, gated};

use super::pass::Pass;
use crate::config::{Role, Slot};

pub struct Linear {
    pub slot: Slot,
    pub matrix: Matrix,
}

impl Linear {
    pub fn forward(&self, pass: &Pass, x: &Array) -> Result<Array> {
        self.forward_as(pass, x, x.dtype())
    }

    /// With a result of `dtype`, which is that of `x` or `f32`.
    pub fn forward_as(&self, pass: &Pass, x: &Array, dtype: DType) -> Result<Array> {
        let y = self.matrix.project_as(x, pass.updates(self.slot), dtype)?;
        for (rows, own) in pass.having(|adapter| adapter.linears.get(&self.slot)) {
            let (x, y) = (x.rows(rows.clone())?, y.rows(rows)?);
            for (first_output, replacement) in &own.replacements {
                replacement.project_into(&x, Updates::None, &y, *first_output)?;
            }
            own.shifts.iter().try_for_each(|(first_output, shift)| y.shift(*first_output, shift))?;
        }
        Ok(y)
    }

    /// `activation(gate) * up`, for a matrix whose outputs are `gate | up`.
    pub fn forward_gated(&self, pass: &Pass, x: &Array, activation: Activation) -> Result<Array> {
        match pass.having(|adapter| adapter.linears.get(&self.slot)).next() {
            None => self.matrix.project_gated(pass.backend, activation, x, pass.updates(self.slot)),
            Some(_) => gated(pass.backend, activation, &self.forward(pass, x)?),
        }
    }
}

pub struct Norm {
    pub slot: Slot,
    pub norm: RmsNorm,
}

impl Norm {
    pub fn forward(&self, pass: &Pass, x: &Array) -> Result<Array> {
        let normed = self.norm.apply(x)?;
        self.mend(pass, x, &normed)?;
        Ok(normed)
    }

    /// As [`RmsNorm::add_and_apply`].
    pub fn add_and_forward(&self, pass: &Pass, sum: &mut Array, delta: Option<&Array>) -> Result<Array> {
        let normed = self.norm.add_and_apply(sum, delta)?;
        self.mend(pass, sum, &normed)?;
        Ok(normed)
    }

    /// The norm for a kernel that treats all rows alike, unless an adapter has its own.
    pub fn of_all_rows(&self, pass: &Pass) -> Option<&RmsNorm> {
        pass.having(|adapter| adapter.norms.get(&self.slot)).next().is_none().then_some(&self.norm)
    }

    pub fn apply_in_place(&self, pass: &Pass, x: &Array, columns: Range<usize>) -> Result<()> {
        normalise_in_place(pass, self.slot, &self.norm, x, columns)
    }

    fn mend(&self, pass: &Pass, x: &Array, normed: &Array) -> Result<()> {
        pass.having(|adapter| adapter.norms.get(&self.slot)).try_for_each(|(rows, own)| {
            own.apply_into(&x.rows(rows.clone())?, 0..x.dims().1, &normed.rows(rows)?)
        })
    }
}

/// Normalises each head in some columns of `x`: with `base`, or with what a row's adapter has in its place.
fn normalise_in_place(
    pass: &Pass,
    slot: Slot,
    base: &RmsNorm,
    x: &Array,
    columns: Range<usize>,
) -> Result<()> {
    let apply = |norm: &RmsNorm, rows: Range<usize>| match rows.is_empty() {
        true => Ok(()),
        false => x.rows(rows).and_then(|own| norm.apply_into(&own, columns.clone(), &own)),
    };
    let mut next_row = 0;
    for (rows, own) in pass.having(|adapter| adapter.norms.get(&slot)) {
        apply(base, next_row..rows.start)?;
        next_row = rows.end;
        apply(own, rows)?;
    }
    apply(base, next_row..x.dims().0)
}

/// The norms of each query head and each key head.
pub struct HeadNorms {
    pub layer: usize,
    pub norms: QkNorm,
}

impl HeadNorms {
    /// The attention kernel normalises all rows alike, so this usually gives the norms for it to apply. Where an adapter
    /// has its own, this normalises `qkv` in place instead.
    pub fn apply_or_defer(&self, pass: &Pass, qkv: &Array, attention: Attention) -> Result<Option<&QkNorm>> {
        let (query, key) = ((self.layer, Role::QueryNorm), (self.layer, Role::KeyNorm));
        if pass.having(|adapter| adapter.norms.get(&query).or(adapter.norms.get(&key))).next().is_none() {
            return Ok(Some(&self.norms));
        }
        let heads = pass.config.heads;
        let columns = |first: usize, count: usize| {
            let start = attention.first_column(heads, first);
            start..start + count * heads.dim
        };
        // Gates lie between the queries.
        let neighbours = if attention.has_gates { 1 } else { heads.num_query };
        for first in (0..heads.num_query).step_by(neighbours) {
            normalise_in_place(pass, query, &self.norms.query, qkv, columns(first, neighbours))?;
        }
        normalise_in_place(pass, key, &self.norms.key, qkv, columns(heads.num_query, heads.num_kv))?;
        Ok(None)
    }
}

/// The batch's tokens, as `f32` `[rows, hidden size]`.
pub fn embed(pass: &Pass, embedding: &Matrix) -> Result<Array> {
    let hidden = embedding.embed(pass.batch, pass.vocab_size())?;
    for (rows, own) in pass.having(|adapter| adapter.embedding.as_ref()) {
        own.mend(&pass.batch.tokens()[rows.clone()], &hidden.rows(rows)?)?;
    }
    Ok(hidden)
}

pub fn logits(pass: &Pass, head: &Matrix, x: &Array) -> Result<Array> {
    let logits = head.project_to_logits(x, pass.updates((0, Role::Head)), pass.vocab_size())?;
    for (rows, own) in pass.having(|adapter| adapter.head.as_ref()) {
        own.mend(&x.rows(rows.clone())?, &logits.rows(rows)?)?;
    }
    Ok(logits)
}
