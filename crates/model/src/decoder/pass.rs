//! The steps of a forward pass, for a batch in which some rows have adapters.
//!
//! Low-rank changes are part of each product, as data in the batch. An adapter that also has weights of its own is
//! served by running the base model's step on all rows, and then mending its rows.

use std::ops::Range;

use candle_core::Result;
use pavio_kernels::{Array, Heads, Matrix, QkNorm, RmsNorm, StagedBatch, Updates, gated};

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

pub struct Pass<'a> {
    decoder: &'a Decoder,
    batch: &'a StagedBatch<'a>,
    /// Ascending runs of rows, none empty, each with its adapter.
    runs: Vec<(Range<usize>, &'a Adapter)>,
    has_only_logit_rows: bool,
}

/// Neighbours with the same adapter read its weights once.
fn merged<'a>(all: impl Iterator<Item = (Range<usize>, &'a Adapter)>) -> Vec<(Range<usize>, &'a Adapter)> {
    let mut runs = Vec::<(Range<usize>, &Adapter)>::new();
    for (rows, adapter) in all.filter(|(rows, _)| !rows.is_empty()) {
        match runs.last_mut() {
            Some((last, its)) if last.end == rows.start && std::ptr::eq(*its, adapter) => last.end = rows.end,
            _ => runs.push((rows, adapter)),
        }
    }
    runs
}

impl<'a> Pass<'a> {
    pub fn new(decoder: &'a Decoder, batch: &'a StagedBatch<'a>, adapters: &[AdapterRows<'a>]) -> Self {
        let runs = merged(adapters.iter().map(|it| (it.rows.clone(), it.adapter)));
        Self { decoder, batch, runs, has_only_logit_rows: false }
    }

    pub fn of_logit_rows(self, adapters: &[AdapterRows<'a>]) -> Self {
        let runs = merged(adapters.iter().map(|it| (it.logit_rows.clone(), it.adapter)));
        Self { runs, has_only_logit_rows: true, ..self }
    }

    /// The runs whose adapter has a certain part, with that part.
    fn having<T: 'a>(
        &self,
        part: impl Fn(&'a Adapter) -> Option<&'a T>,
    ) -> impl Iterator<Item = (Range<usize>, &'a T)> {
        self.runs.iter().filter_map(move |(rows, adapter)| Some((rows.clone(), part(adapter)?)))
    }

    /// The largest among the base's and the adapters'.
    fn vocab_size(&self) -> usize {
        let sizes = self.runs.iter().map(|(_, adapter)| adapter.vocab_size());
        sizes.fold(self.decoder.config().vocab_size, usize::max)
    }

    pub fn embed(&self, embedding: &Matrix) -> Result<Array> {
        let hidden = embedding.embed(self.batch, self.vocab_size())?;
        for (rows, table) in self.having(|adapter| adapter.embedding.as_ref()) {
            table.mend(&self.batch.tokens()[rows.clone()], &hidden.rows(rows)?)?;
        }
        Ok(hidden)
    }

    fn updates(&self, slot: Slot) -> Updates<'a> {
        let matrix = self.decoder.matrix_number(slot);
        match self.has_only_logit_rows {
            true => Updates::OfLogitRows(self.batch, matrix),
            false => Updates::OfRows(self.batch, matrix),
        }
    }

    /// The MLP's gated product.
    pub fn project_gated(&self, slot: Slot, matrix: &Matrix, x: &Array) -> Result<Array> {
        let (backend, activation) = (self.decoder.backend(), self.decoder.config().activation);
        match self.having(|adapter| adapter.linears.get(&slot)).next() {
            None => matrix.project_gated(backend, activation, x, self.updates(slot)),
            Some(_) => gated(backend, activation, &self.project(slot, matrix, x)?),
        }
    }

    pub fn project(&self, slot: Slot, matrix: &Matrix, x: &Array) -> Result<Array> {
        let y = matrix.project(x, self.updates(slot))?;
        for (rows, linear) in self.having(|adapter| adapter.linears.get(&slot)) {
            let (x, y) = (x.rows(rows.clone())?, y.rows(rows)?);
            for (first_output, replacement) in &linear.replacements {
                replacement.project_into(&x, Updates::None, &y, *first_output)?;
            }
            linear.shifts.iter().try_for_each(|(first_output, shift)| y.shift(*first_output, shift))?;
        }
        Ok(y)
    }

    pub fn add_and_norm(
        &self,
        slot: Slot,
        norm: &RmsNorm,
        hidden: &mut Array,
        delta: Option<&Array>,
    ) -> Result<Array> {
        let normed = norm.add_and_apply(hidden, delta)?;
        self.mend_norm(slot, hidden, &normed)?;
        Ok(normed)
    }

    /// Applies a norm that not every family has.
    pub fn norm(&self, slot: Slot, norm: Option<&RmsNorm>, x: Array) -> Result<Array> {
        let Some(norm) = norm else { return Ok(x) };
        let normed = norm.apply(&x)?;
        self.mend_norm(slot, &x, &normed)?;
        Ok(normed)
    }

    fn mend_norm(&self, slot: Slot, x: &Array, normed: &Array) -> Result<()> {
        self.having(|adapter| adapter.norms.get(&slot)).try_for_each(|(rows, own)| {
            own.apply_into(&x.rows(rows.clone())?, 0..x.dims().1, &normed.rows(rows)?)
        })
    }

    /// The attention kernel normalises all rows' queries and keys alike. Where an adapter has norms of its own for
    /// them, this does it instead. Gives the norms that are left for the kernel.
    pub fn norm_heads<'n>(
        &self,
        layer: usize,
        norms: Option<&'n QkNorm>,
        qkv: &Array,
    ) -> Result<Option<&'n QkNorm>> {
        let (query, key) = ((layer, Role::QueryNorm), (layer, Role::KeyNorm));
        let has_own = || self.having(|it| it.norms.get(&query).or(it.norms.get(&key))).next().is_some();
        let Some(QkNorm { query: query_norm, key: key_norm }) = norms.filter(|_| has_own()) else {
            return Ok(norms);
        };
        let Heads { num_query, num_kv, dim } = self.decoder.config().heads;
        let (queries, keys) = (0..num_query * dim, num_query * dim..(num_query + num_kv) * dim);
        for (slot, base, columns) in [(query, query_norm, queries), (key, key_norm, keys)] {
            let apply = |norm: &RmsNorm, rows: Range<usize>| match rows.is_empty() {
                true => Ok(()),
                false => qkv.rows(rows).and_then(|own| norm.apply_into(&own, columns.clone(), &own)),
            };
            let mut next_row = 0;
            for (rows, own) in self.having(|adapter| adapter.norms.get(&slot)) {
                apply(base, next_row..rows.start)?;
                next_row = rows.end;
                apply(own, rows)?;
            }
            apply(base, next_row..qkv.dims().0)?;
        }
        Ok(None)
    }

    pub fn logits(&self, head: &Matrix, x: &Array) -> Result<Array> {
        let logits = head.project_to_logits(x, self.updates((0, Role::Head)), self.vocab_size())?;
        for (rows, head) in self.having(|adapter| adapter.head.as_ref()) {
            head.mend(&x.rows(rows.clone())?, &logits.rows(rows)?)?;
        }
        Ok(logits)
    }
}
