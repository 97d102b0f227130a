//! What the modules know of one forward pass: its batch, and which rows have which adapter.

use std::ops::Range;

use pavio_kernels::{Backend, StagedBatch, Updates};

use crate::{Adapter, ModelConfig, config::Slot};

/// The part of a batch that one sequence with an adapter takes.
pub struct AdapterRows<'a> {
    pub adapter: &'a Adapter,
    pub rows: Range<usize>,
    /// Its part of the rows that give logits. It may be empty.
    pub logit_rows: Range<usize>,
}

pub struct Pass<'a> {
    pub backend: &'a Backend,
    pub config: &'a ModelConfig,
    pub batch: &'a StagedBatch<'a>,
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
    pub fn of_all_rows(
        backend: &'a Backend,
        config: &'a ModelConfig,
        batch: &'a StagedBatch<'a>,
        adapters: &[AdapterRows<'a>],
    ) -> Self {
        let runs = merged(adapters.iter().map(|it| (it.rows.clone(), it.adapter)));
        Self { backend, config, batch, runs, has_only_logit_rows: false }
    }

    pub fn of_logit_rows(self, adapters: &[AdapterRows<'a>]) -> Self {
        let runs = merged(adapters.iter().map(|it| (it.logit_rows.clone(), it.adapter)));
        Self { runs, has_only_logit_rows: true, ..self }
    }

    /// The runs whose adapter has a certain part, with that part.
    pub fn having<T: 'a>(
        &self,
        part: impl Fn(&'a Adapter) -> Option<&'a T>,
    ) -> impl Iterator<Item = (Range<usize>, &'a T)> {
        self.runs.iter().filter_map(move |(rows, adapter)| Some((rows.clone(), part(adapter)?)))
    }

    /// The largest among the base's and the adapters'.
    pub fn vocab_size(&self) -> usize {
        let sizes = self.runs.iter().map(|(_, adapter)| adapter.vocab_size());
        sizes.fold(self.config.vocab_size, usize::max)
    }

    /// The low-rank changes to a matrix.
    pub fn updates(&self, slot: Slot) -> Updates<'a> {
        let matrix = self.config.matrix_number(slot);
        match self.has_only_logit_rows {
            true => Updates::OfLogitRows(self.batch, matrix),
            false => Updates::OfRows(self.batch, matrix),
        }
    }
}
