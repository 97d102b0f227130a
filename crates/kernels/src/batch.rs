//! One step's input: tokens of many sequences, laid end to end.

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Result, Tensor};

use crate::{
    Array, LowRankSet,
    spec::{Coordinates, Sequences, StateStep},
};

/// Ascending ranges of rows, none empty, each with the adapter that changes it.
pub(crate) type AdaptedRows = Vec<(Range<usize>, Arc<LowRankSet>)>;

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) sequences: Sequences,
    pub(crate) adapted_rows: AdaptedRows,
    /// The same, counted among the logit rows.
    pub(crate) adapted_logit_rows: AdaptedRows,
    /// Rows, with the embeddings that stand in for their tokens'.
    given_embeddings: Vec<(Range<usize>, Tensor)>,
}

impl Batch {
    /// Adds a sequence's `tokens`, the first at `position`, and asks for the logits of the last `num_logits`. It has a
    /// block table for each cache group, in which [`NO_BLOCK`](crate::NO_BLOCK) may stand for what no row sees.
    ///
    /// A sequence may read blocks that another one writes in the same batch. Two that hold the same block must have the
    /// same tokens up to its end.
    ///
    /// # Panics
    /// If there are no tokens, fewer than `num_logits`, or more than a table covers.
    pub fn push(&mut self, tokens: &[u32], position: usize, tables: &[impl AsRef<[u32]>], num_logits: usize) {
        self.sequences.push(tokens, position, tables, num_logits);
    }

    /// Adds one token and asks for its logits. The token is what draw `index` of the runner's last
    /// [`sample`](crate::Runner::sample) gives, or 0 if it gives none, so the host need not have waited for it.
    pub fn push_drawn(&mut self, index: usize, position: usize, tables: &[impl AsRef<[u32]>]) {
        self.sequences.drawn.push([self.sequences.num_rows() as u32, index as u32]);
        self.push(&[0], position, tables, 1);
    }

    /// Gives a recurrent state to the sequence that was added last.
    ///
    /// # Panics
    /// If there is no sequence, another has the slot, or the step starts or ends outside what a journal holds.
    pub fn give_state(&mut self, state: StateStep) {
        self.sequences.give_state(state);
    }

    /// Gives each position of the sequence that was added last its coordinates.
    ///
    /// # Panics
    /// If there is no sequence, or a coordinate lies past its context.
    pub fn place(&mut self, coordinates: impl Fn(usize) -> Coordinates) {
        self.sequences.place(coordinates);
    }

    /// Lets these positions of the sequence that was added last all see each other, in the layers that
    /// [see ahead](crate::Attention::sees_ahead).
    ///
    /// # Panics
    /// If it lacks any of them.
    pub fn see_together(&mut self, positions: Range<usize>) {
        self.sequences.see_together(positions);
    }

    /// Gives these positions of the sequence that was added last their `f32` embeddings, in place of their tokens'.
    ///
    /// # Panics
    /// If it lacks any of them.
    pub fn give_embeddings(&mut self, positions: Range<usize>, embeddings: Tensor) {
        self.given_embeddings.push((self.sequences.last_rows_at(positions), embeddings));
        self.forbid_graph();
    }

    /// Gives an adapter to the sequence that was added last. Neighbours with the same one read its factors together.
    ///
    /// # Panics
    /// If there is no sequence, or it has an adapter already.
    pub fn adapt(&mut self, set: &Arc<LowRankSet>) {
        let Sequences { spans, logit_rows, .. } = &self.sequences;
        let rows = spans.last().expect("a sequence comes before its adapter").rows.clone();
        let first_logit_row = logit_rows.partition_point(|&row| (row as usize) < rows.start);
        let logit_rows = first_logit_row..logit_rows.len();
        for (adapted, rows) in [(&mut self.adapted_rows, rows), (&mut self.adapted_logit_rows, logit_rows)] {
            assert!(adapted.last().is_none_or(|(last, _)| last.end <= rows.start));
            match adapted.last_mut() {
                _ if rows.is_empty() => {}
                Some((last, its)) if last.end == rows.start && Arc::ptr_eq(its, set) => last.end = rows.end,
                _ => adapted.push((rows, set.clone())),
            }
        }
    }

    /// For a batch whose forward pass differs from the usual one. It runs eagerly, with exactly its own rows.
    pub fn forbid_graph(&mut self) {
        self.sequences.forbids_graph = true;
    }

    pub fn num_rows(&self) -> usize {
        self.sequences.num_rows()
    }

    pub fn num_logit_rows(&self) -> usize {
        self.sequences.logit_rows.len()
    }

    /// As the CUDA kernels read it.
    #[cfg(feature = "cuda")]
    pub(crate) fn for_card(&self) -> Result<crate::cuda::HostBatch<'_>> {
        fn tables(adapted: &AdaptedRows) -> Result<crate::cuda::AdaptedRows<'_>> {
            adapted.iter().map(|(rows, set)| Ok((rows.clone(), set.on_card()?))).collect()
        }
        Ok(crate::cuda::HostBatch {
            sequences: &self.sequences,
            adapted_rows: tables(&self.adapted_rows)?,
            adapted_logit_rows: tables(&self.adapted_logit_rows)?,
        })
    }
}

/// A batch as a forward pass sees it, made by [`Runner`](crate::Runner). On a GPU it may have more rows, and logit
/// rows, than the [`Batch`], so a pass takes its row count from [`Matrix::embed`](crate::Matrix::embed).
pub struct StagedBatch<'a> {
    pub(crate) host: &'a Batch,
    #[cfg(feature = "cuda")]
    pub(crate) device: Option<&'a crate::cuda::DeviceBatch<'a>>,
}

impl StagedBatch<'_> {
    #[cfg(feature = "cuda")]
    pub(crate) fn on_gpu(&self) -> Result<&crate::cuda::DeviceBatch<'_>> {
        self.device.ok_or_else(|| candle_core::Error::msg("a model on a GPU needs a runner on that GPU"))
    }

    pub fn wants_logits(&self) -> bool {
        !self.host.sequences.logit_rows.is_empty()
    }

    /// Only a batch that [forbids graphs](Batch::forbid_graph) may depend on them.
    pub fn tokens(&self) -> &[u32] {
        &self.host.sequences.tokens
    }

    /// Writes the embeddings that the batch was [given](Batch::give_embeddings) over those of their rows.
    pub fn replace_embeddings(&self, embedded: &Array) -> Result<()> {
        self.host
            .given_embeddings
            .iter()
            .try_for_each(|(rows, given)| embedded.rows(rows.clone())?.write(given))
    }

    /// A matrix on the CPU as one of this step's arrays. The batch [forbids graphs](Batch::forbid_graph).
    pub fn upload(&self, tensor: &Tensor, dtype: DType) -> Result<Array> {
        let tensor = tensor.to_dtype(dtype)?;
        #[cfg(feature = "cuda")]
        if let Some(batch) = self.device {
            return batch.upload(&tensor).map(Array::from);
        }
        tensor.force_contiguous().map(Array::from)
    }

    /// `[rows, width]` → `[logit rows, width]`.
    pub fn keep_logit_rows(&self, x: &Array) -> Result<Array> {
        #[cfg(feature = "cuda")]
        if let Some(batch) = self.device {
            return batch.keep_logit_rows(x.on_card()?).map(Array::from);
        }
        if self.host.sequences.logit_rows.len() == self.host.sequences.tokens.len() {
            return Ok(x.clone());
        }
        let x = x.on_host()?;
        x.index_select(&Tensor::new(self.host.sequences.logit_rows.as_slice(), x.device())?, 0)
            .map(Array::from)
    }
}
