//! One step's input: tokens of many sequences, laid end to end.

use std::{ops::Range, sync::Arc};

use candle_core::{Result, Tensor, bail};

use crate::{Array, LowRankSet};

/// Tokens in a KV block.
pub const BLOCK_SIZE: usize = 16;

/// One sequence's part of a [`Batch`].
#[derive(Clone, Debug)]
pub struct Span {
    /// Its rows in the batch. They are the last tokens of its context.
    pub rows: Range<usize>,
    /// Its tokens in the cache once this step has written its own.
    pub context_len: usize,
    /// Its block table, which covers `context_len`.
    pub blocks: Vec<u32>,
}

/// Ascending ranges of rows, none empty, each with the adapter that changes it.
pub(crate) type AdaptedRows = Vec<(Range<usize>, Arc<LowRankSet>)>;

/// The fields agree by construction, which the kernels rely on.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) tokens: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    /// Where each row's key and value go: `block * BLOCK_SIZE + offset`.
    pub(crate) slots: Vec<u32>,
    pub(crate) spans: Vec<Span>,
    /// The rows whose logits are wanted, ascending. There may be none.
    pub(crate) logit_rows: Vec<u32>,
    /// Pairs of a row and the draw that gives its token. Until that is filled in, the token is 0.
    pub(crate) drawn: Vec<[u32; 2]>,
    pub(crate) adapted_rows: AdaptedRows,
    /// The same, counted among the logit rows.
    pub(crate) adapted_logit_rows: AdaptedRows,
    pub(crate) forbids_graph: bool,
}

impl Batch {
    /// Adds a sequence's `tokens`, the first at `position`, and asks for the logits of the last `num_logits`.
    ///
    /// A sequence may read blocks that another one writes in the same batch.
    ///
    /// # Panics
    /// If there are no tokens, fewer than `num_logits`, or more than `blocks` covers.
    pub fn push(&mut self, tokens: &[u32], position: usize, blocks: &[u32], num_logits: usize) {
        assert!(!tokens.is_empty() && num_logits <= tokens.len());
        let context_len = position + tokens.len();
        let blocks = &blocks[..context_len.div_ceil(BLOCK_SIZE)];
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        for at in position..context_len {
            self.positions.push(at as u32);
            self.slots.push(blocks[at / BLOCK_SIZE] * BLOCK_SIZE as u32 + (at % BLOCK_SIZE) as u32);
        }
        self.logit_rows.extend((rows.end - num_logits) as u32..rows.end as u32);
        self.spans.push(Span { rows, context_len, blocks: blocks.to_vec() });
    }

    /// Adds one token and asks for its logits. The token is what draw `index` of the runner's last
    /// [`sample`](crate::Runner::sample) gives, or 0 if it gives none, so the host need not have waited for it.
    pub fn push_drawn(&mut self, index: usize, position: usize, blocks: &[u32]) {
        self.drawn.push([self.tokens.len() as u32, index as u32]);
        self.push(&[0], position, blocks, 1);
    }

    /// Gives an adapter to the sequence that was added last. Neighbours with the same one read its factors together.
    ///
    /// # Panics
    /// If there is no sequence, or it has an adapter already.
    pub fn adapt(&mut self, set: &Arc<LowRankSet>) {
        let rows = self.spans.last().expect("a sequence comes before its adapter").rows.clone();
        let first_logit_row = self.logit_rows.partition_point(|&row| (row as usize) < rows.start);
        let logit_rows = first_logit_row..self.logit_rows.len();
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
        self.forbids_graph = true;
    }

    pub fn num_rows(&self) -> usize {
        self.tokens.len()
    }

    pub fn num_logit_rows(&self) -> usize {
        self.logit_rows.len()
    }

    pub(crate) fn check_tokens(&self, num_tokens: usize) -> Result<()> {
        match self.tokens.iter().find(|&&token| token as usize >= num_tokens) {
            Some(token) => bail!("token {token} lies outside the vocabulary of {num_tokens}"),
            None => Ok(()),
        }
    }

    pub(crate) fn check_cache(&self, num_positions: usize, num_blocks: usize) -> Result<()> {
        for span in &self.spans {
            if span.context_len > num_positions || span.blocks.iter().any(|&id| id as usize >= num_blocks) {
                bail!("a sequence lies outside the {num_positions} positions or the {num_blocks} blocks");
            }
        }
        Ok(())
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
        !self.host.logit_rows.is_empty()
    }

    /// Only a batch that [forbids graphs](Batch::forbid_graph) may depend on them.
    pub fn tokens(&self) -> &[u32] {
        &self.host.tokens
    }

    /// `[rows, width]` → `[logit rows, width]`.
    pub fn keep_logit_rows(&self, x: &Array) -> Result<Array> {
        #[cfg(feature = "cuda")]
        if let Some(batch) = self.device {
            return batch.keep_logit_rows(x.on_card()?).map(Array::from);
        }
        if self.host.logit_rows.len() == self.host.tokens.len() {
            return Ok(x.clone());
        }
        let x = x.on_host()?;
        x.index_select(&Tensor::new(self.host.logit_rows.as_slice(), x.device())?, 0).map(Array::from)
    }
}
