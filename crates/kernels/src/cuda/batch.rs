//! A batch as the kernels see it.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use candle_core::{DType, Result, Tensor, bail};

use super::{
    CardArray,
    factors::Adaptable,
    gpu::{Address, Gpu, Grid, WARP},
    memory::Workspace,
    plan::{HostBatch, Layout, Section},
    pointwise::gather,
    transfer::Transfer,
};
use crate::spec::{Attention, Sequences};

/// The sizes of what a batch indexes. A replay runs none of the operations' checks, so they leave these behind.
pub(super) struct Bounds {
    pub num_tokens: usize,
    num_slots: Option<usize>,
    caches: Vec<CacheBounds>,
    matrices: Vec<Adaptable>,
}

/// What some layers need of a batch's positions and blocks.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CacheBounds {
    pub attention: Attention,
    pub num_positions: usize,
    pub num_blocks: usize,
}

impl CacheBounds {
    fn check(self, sequences: &Sequences) -> Result<()> {
        sequences.check_cache(self.attention, self.num_positions, self.num_blocks)
    }
}

impl Default for Bounds {
    fn default() -> Self {
        Self { num_tokens: usize::MAX, num_slots: None, caches: Vec::new(), matrices: Vec::new() }
    }
}

impl Bounds {
    pub fn check_cache(&self, sequences: &Sequences) -> Result<()> {
        self.num_slots.map(|num_slots| sequences.states(num_slots)).transpose()?;
        self.caches.iter().try_for_each(|cache| cache.check(sequences))
    }

    /// Whether a graph that was captured within these may run the batch.
    pub fn check(&self, batch: &HostBatch) -> Result<()> {
        batch.sequences.check_tokens(self.num_tokens)?;
        self.check_cache(batch.sequences)?;
        let mut tables = batch.adapted_rows.iter().map(|(_, table)| table);
        tables.try_for_each(|table| self.matrices.iter().try_for_each(|matrix| matrix.check(table)))
    }
}

pub(crate) struct DeviceBatch<'a> {
    pub(super) gpu: &'a Arc<Gpu>,
    pub(super) workspace: &'a Arc<Workspace>,
    pub(super) host: &'a HostBatch<'a>,
    pub(super) num_cache_groups: usize,
    pub(super) words: &'a Transfer,
    pub(super) layout: Layout,
    pub(super) bounds: &'a RefCell<Bounds>,
    /// The keys and values of one page, summed over the layers that the pass has come to.
    pub(super) page_bytes: Cell<usize>,
    /// The same for one sequence's recurrent states.
    pub(super) state_bytes: Cell<usize>,
}

impl DeviceBatch<'_> {
    pub(super) fn address(&self, section: Section) -> Address {
        self.words.address(section.start)
    }

    /// Activations with a row for each of the batch's.
    pub(super) fn new_rows(&self, width: usize, dtype: DType) -> Result<CardArray> {
        CardArray::new(self.gpu, Some(self.workspace), (self.layout.rows.len, width), dtype)
    }

    pub fn upload(&self, tensor: &Tensor) -> Result<CardArray> {
        let array = CardArray::new(self.gpu, Some(self.workspace), tensor.dims2()?, tensor.dtype())?;
        array.write(tensor).map(|()| array)
    }

    /// The rows' tokens, once they are known to be below `num_tokens`.
    pub(super) fn tokens_below(&self, num_tokens: usize) -> Result<Address> {
        // A pass that is no graph may have a larger vocabulary.
        if !self.host.sequences.forbids_graph {
            let mut bounds = self.bounds.borrow_mut();
            bounds.num_tokens = bounds.num_tokens.min(num_tokens);
        }
        self.host.sequences.check_tokens(num_tokens)?;
        Ok(self.address(self.layout.tokens))
    }

    /// The runner has checked the batch against the bounds so far, so only new ones need another look.
    pub(super) fn check_cache(&self, cache: CacheBounds) -> Result<()> {
        let mut bounds = self.bounds.borrow_mut();
        if !bounds.caches.contains(&cache) {
            bounds.caches.push(cache);
            cache.check(self.host.sequences)?;
        }
        Ok(())
    }

    /// The sequences' states, once their slots are known to be below `num_slots`. A rehearsal reaches no slot.
    pub(super) fn states_below(&self, num_slots: usize) -> Result<Address> {
        let known = self.bounds.borrow().num_slots;
        if known.is_none_or(|known| num_slots < known) && !self.gpu.is_rehearsing() {
            self.host.sequences.states(num_slots)?;
            self.bounds.borrow_mut().num_slots = Some(num_slots);
        }
        Ok(self.address(self.layout.states))
    }

    pub(super) fn check_adapters(&self, matrix: Adaptable) -> Result<()> {
        let mut bounds = self.bounds.borrow_mut();
        if !bounds.matrices.contains(&matrix) {
            bounds.matrices.push(matrix);
        }
        self.host.adapted_rows.iter().try_for_each(|(_, table)| matrix.check(table))
    }

    pub fn keep_logit_rows(&self, x: &CardArray) -> Result<CardArray> {
        let Layout { rows, logit_rows, .. } = self.layout;
        if x.num_rows != rows.len {
            bail!("a batch of {} rows cannot select from {}", rows.len, x.num_rows);
        }
        let kept = x.sibling(logit_rows.len, x.width, x.dtype)?;
        // SAFETY: that is the number of indices.
        unsafe { gather(x, self.address(logit_rows), &kept) }?;
        Ok(kept)
    }

    /// Fills in the tokens that the host did not know.
    ///
    /// # Safety
    /// `drawn` holds a token for each draw that the batch names.
    pub(super) unsafe fn feed(&self, drawn: Address) -> Result<()> {
        let Layout { drawn: pairs, tokens, .. } = self.layout;
        let grid = Grid { blocks: (pairs.len.min(1), 1), num_threads: 4 * WARP, shared_bytes: 0 };
        let (num_pairs, pairs, tokens) = (pairs.len as u32, self.address(pairs), self.address(tokens));
        // SAFETY: as the caller promises, and the pairs' rows are rows of the batch.
        unsafe { self.gpu.launch("feed_drawn", DType::U32, grid, &[&pairs, &num_pairs, &drawn, &tokens]) }
    }
}
