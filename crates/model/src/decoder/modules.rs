//! Matrices and norms that give each row the result of its own adapter, so that the layers need not know of any.
//!
//! Low-rank changes are part of each product, as data in the batch. An adapter that also has weights of its own is
//! served by running the base model's step on all rows, and then mending its rows.

use std::ops::Range;

use candle_core::Result;
use pavio_kernels::{
    Activation, Array, Attention, DType, Heads, Matrix, Projections, QkNorm, RmsNorm, Updates, gated,
};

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

    /// As [`RmsNorm::add_scale_and_apply`].
    pub fn add_and_forward(
        &self,
        pass: &Pass,
        sum: &mut Array,
        delta: Option<&Array>,
        factor: f32,
    ) -> Result<Array> {
        let normed = self.norm.add_scale_and_apply(sum, delta, factor)?;
        self.mend(pass, sum, &normed)?;
        Ok(normed)
    }

    /// The norm for a kernel that treats all rows alike, unless an adapter has its own.
    pub fn of_all_rows(&self, pass: &Pass) -> Option<&RmsNorm> {
        pass.having(|adapter| adapter.norms.get(&self.slot)).next().is_none().then_some(&self.norm)
    }

    /// Normalises each head in some columns of `x`.
    pub fn apply_in_place(&self, pass: &Pass, x: &Array, columns: Range<usize>) -> Result<()> {
        let apply = |norm: &RmsNorm, rows: Range<usize>| match rows.is_empty() {
            true => Ok(()),
            false => x.rows(rows).and_then(|own| norm.apply_into(&own, columns.clone(), &own)),
        };
        let mut next_row = 0;
        for (rows, own) in pass.having(|adapter| adapter.norms.get(&self.slot)) {
            apply(&self.norm, next_row..rows.start)?;
            next_row = rows.end;
            apply(own, rows)?;
        }
        apply(&self.norm, next_row..x.dims().0)
    }

    fn mend(&self, pass: &Pass, x: &Array, normed: &Array) -> Result<()> {
        pass.having(|adapter| adapter.norms.get(&self.slot)).try_for_each(|(rows, own)| {
            own.apply_into(&x.rows(rows.clone())?, 0..x.dims().1, &normed.rows(rows)?)
        })
    }
}

/// The norms of each query head and each key head.
#[derive(Default)]
pub struct HeadNorms {
    pub query: Option<Norm>,
    pub key: Option<Norm>,
}

impl HeadNorms {
    /// The attention kernel normalises all rows alike, so this usually gives the norms for it to apply. Where an adapter
    /// has its own, this normalises `qkv` in place instead.
    pub fn apply_or_defer(&self, pass: &Pass, qkv: &Array, attention: Attention) -> Result<QkNorm<'_>> {
        let Heads { num_query, num_kv, dim } = attention.heads;
        let mut deferred = [None, None];
        let norms = [(&self.query, 0..num_query), (&self.key, num_query..num_query + num_kv)];
        for ((norm, heads), deferred) in norms.into_iter().zip(&mut deferred) {
            let Some(norm) = norm else { continue };
            *deferred = norm.of_all_rows(pass);
            if deferred.is_none() {
                // Gates may lie between the heads.
                let neighbours = if attention.projections == Projections::GatedQkv { 1 } else { heads.len() };
                for start in heads.step_by(neighbours).map(|head| attention.first_column(head)) {
                    norm.apply_in_place(pass, qkv, start..start + neighbours * dim)?;
                }
            }
        }
        Ok(QkNorm { query: deferred[0], key: deferred[1] })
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
