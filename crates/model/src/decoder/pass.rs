//! The steps of a forward pass, for a batch in which some rows have adapters. Each runs the base model's step on all
//! rows, and then mends the rows whose adapter changes it.

use std::ops::Range;

use candle_core::{Result, Tensor};
use pavio_kernels::{Heads, LowRank, Matrix, QkNorm, RmsNorm, StagedBatch, gated};

use crate::{
    Adapter, Decoder,
    config::{Role, Slot},
};

/// The part of a batch that one sequence with an adapter takes.
pub struct AdapterRows<'a> {
    pub adapter: &'a Adapter,
    pub rows: Range<usize>,
    /// Its part of the rows that give logits. It may be empty.
    pub logit_rows: Range<usize>,
}

/// Ascending runs of rows, none empty, each with its adapter.
pub struct Pass<'a>(Vec<(Range<usize>, &'a Adapter)>);

impl<'a> Pass<'a> {
    pub fn new(adapters: &[AdapterRows<'a>]) -> Self {
        Self::merged(adapters.iter().map(|it| (it.rows.clone(), it.adapter)))
    }

    pub fn of_logit_rows(adapters: &[AdapterRows<'a>]) -> Self {
        Self::merged(adapters.iter().map(|it| (it.logit_rows.clone(), it.adapter)))
    }

    /// Neighbours with the same adapter read its weights once.
    fn merged(all: impl Iterator<Item = (Range<usize>, &'a Adapter)>) -> Self {
        let mut runs = Vec::<(Range<usize>, &Adapter)>::new();
        for (rows, adapter) in all.filter(|(rows, _)| !rows.is_empty()) {
            match runs.last_mut() {
                Some((last, its)) if last.end == rows.start && std::ptr::eq(*its, adapter) => {
                    last.end = rows.end
                }
                _ => runs.push((rows, adapter)),
            }
        }
        Self(runs)
    }

    /// The runs whose adapter has a certain part, with that part.
    fn having<T: 'a>(
        &self,
        part: impl Fn(&'a Adapter) -> Option<&'a T>,
    ) -> impl Iterator<Item = (Range<usize>, &'a T)> {
        self.0.iter().filter_map(move |(rows, adapter)| Some((rows.clone(), part(adapter)?)))
    }

    /// `embedding` has `vocab_size` rows.
    pub fn embed(&self, embedding: &Matrix, vocab_size: usize, batch: &StagedBatch) -> Result<Tensor> {
        let hidden = if self.0.iter().any(|(_, adapter)| adapter.vocab_size() > vocab_size) {
            // Any row will do for an added token, since its adapter replaces it.
            let known: Vec<_> = batch.tokens().iter().map(|&id| id.min(vocab_size as u32 - 1)).collect();
            embedding.embed_tokens(&known)?
        } else {
            embedding.embed(batch)?
        };
        for (rows, table) in self.having(|adapter| adapter.embedding.as_ref()) {
            let own = table.embed(&batch.tokens()[rows.clone()], copy_rows(&hidden, &rows)?)?;
            hidden.slice_set(&own, 0, rows.start)?;
        }
        Ok(hidden)
    }

    fn updates(&self, slot: Slot) -> Vec<(Range<usize>, &'a LowRank)> {
        self.having(|adapter| adapter.linears.get(&slot)?.low_rank.as_ref()).collect()
    }

    /// The MLP's gated product.
    pub fn project_gated(
        &self,
        slot: Slot,
        matrix: &Matrix,
        x: &Tensor,
        decoder: &Decoder,
    ) -> Result<Tensor> {
        let (backend, activation) = (decoder.backend(), decoder.config().activation);
        let mut linears = self.having(|adapter| adapter.linears.get(&slot));
        if linears.all(|(_, linear)| linear.replacements.is_empty() && linear.shifts.is_empty()) {
            return matrix.project_gated(backend, activation, x, &self.updates(slot));
        }
        gated(backend, activation, &self.project(slot, matrix, x)?)
    }

    pub fn project(&self, slot: Slot, matrix: &Matrix, x: &Tensor) -> Result<Tensor> {
        let y = matrix.project_adapted(x, &self.updates(slot))?;
        for (rows, linear) in self.having(|adapter| adapter.linears.get(&slot)) {
            for (first_output, replacement) in &linear.replacements {
                let own = replacement.project(&copy_rows(x, &rows)?)?;
                y.narrow(0, rows.start, rows.len())?.slice_set(&own, 1, *first_output)?;
            }
            for (first_output, shift) in &linear.shifts {
                let part = y.narrow(0, rows.start, rows.len())?;
                let shifted = part.narrow(1, *first_output, shift.elem_count())?.broadcast_add(shift)?;
                part.slice_set(&shifted, 1, *first_output)?;
            }
        }
        Ok(y)
    }

    pub fn add_and_norm(
        &self,
        slot: Slot,
        norm: &RmsNorm,
        hidden: &mut Tensor,
        delta: Option<&Tensor>,
    ) -> Result<Tensor> {
        let normed = norm.add_and_apply(hidden, delta)?;
        for (rows, own) in self.having(|adapter| adapter.norms.get(&slot)) {
            normed.slice_set(&own.add_and_apply(&mut copy_rows(hidden, &rows)?, None)?, 0, rows.start)?;
        }
        Ok(normed)
    }

    /// Applies a norm that not every family has. Each of the batch's rows is `num_parts` rows of `x`.
    pub fn norm(&self, slot: Slot, norm: Option<&RmsNorm>, x: Tensor, num_parts: usize) -> Result<Tensor> {
        let Some(norm) = norm else { return Ok(x) };
        let normed = norm.apply(&x)?;
        for (rows, own) in self.having(|adapter| adapter.norms.get(&slot)) {
            let rows = rows.start * num_parts..rows.end * num_parts;
            normed.slice_set(&own.apply(&copy_rows(&x, &rows)?)?, 0, rows.start)?;
        }
        Ok(normed)
    }

    /// The attention kernel normalises all rows' queries and keys alike. Where an adapter has norms of its own for
    /// them, this does it instead. Gives the norms that are left for the kernel.
    pub fn norm_heads<'n>(
        &self,
        layer: usize,
        norms: Option<&'n QkNorm>,
        heads: Heads,
        qkv: Tensor,
    ) -> Result<(Tensor, Option<&'n QkNorm>)> {
        let (query, key) = ((layer, Role::QueryNorm), (layer, Role::KeyNorm));
        let has_own = || self.having(|it| it.norms.get(&query).or(it.norms.get(&key))).next().is_some();
        let Some(QkNorm { query: query_norm, key: key_norm }) = norms.filter(|_| has_own()) else {
            return Ok((qkv, norms));
        };
        let parts = [(query, query_norm, 0, heads.num_query), (key, key_norm, heads.num_query, heads.num_kv)];
        for (slot, norm, first_head, num_heads) in parts {
            let (first, width) = (first_head * heads.dim, num_heads * heads.dim);
            let by_head = qkv.narrow(1, first, width)?.force_contiguous()?.reshape(((), heads.dim))?;
            qkv.slice_set(&self.norm(slot, Some(norm), by_head, num_heads)?.reshape(((), width))?, 1, first)?;
        }
        Ok((qkv, None))
    }

    pub fn logits(&self, head: &Matrix, x: &Tensor) -> Result<Tensor> {
        let base = head.project_to_f32(x)?;
        let width = self.0.iter().map(|(_, adapter)| adapter.vocab_size()).fold(base.dim(1)?, usize::max);
        let logits = widen(&base, width)?;
        for (rows, head) in self.having(|adapter| adapter.head.as_ref()) {
            let own = head.logits(&copy_rows(x, &rows)?, copy_rows(&base, &rows)?)?;
            logits.slice_set(&widen(&own, width)?, 0, rows.start)?;
        }
        Ok(logits)
    }
}

/// In storage of their own, which the kernels and `slice_set` need.
fn copy_rows(x: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    x.narrow(0, rows.start, rows.len())?.force_contiguous()
}

/// Adds tokens that cannot be drawn, until there are `width`.
pub fn widen(logits: &Tensor, width: usize) -> Result<Tensor> {
    let (num_rows, present) = logits.dims2()?;
    if present >= width {
        return Ok(logits.clone());
    }
    let never = Tensor::full(f32::NEG_INFINITY, (num_rows, width - present), logits.device())?;
    Tensor::cat(&[logits, &never.contiguous()?], 1)
}
