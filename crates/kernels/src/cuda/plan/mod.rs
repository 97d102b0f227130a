//! Packs a batch, with the kernels' work, into one upload.
//!
//! The work is divided here and not by the grid, so a graph, whose grids are fixed, suits contexts of any length and
//! any mix of adapters. Nothing here depends on a layer's shape, so one plan serves every layer.

mod attention;
mod prefixes;
mod runs;
mod states;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};

pub(crate) use self::runs::AdaptedRows;
pub(super) use self::{
    attention::SPLIT_TOKENS,
    prefixes::shared_prefixes,
    runs::{RUN_ROWS, Runs},
};
use self::{
    attention::{Division, Row, Split, Tile, Work},
    prefixes::{MAX_PREFIXES, Prefix},
    runs::Run,
    states::{StateSpan, state_spans},
};
use super::NONE;
use crate::spec::{BLOCK_SIZE, Sequences, StepLimits, Tiles};

/// One row has none to share a prefix with.
pub(super) const MIN_SHARING_ROWS: usize = 2;

/// A step's input, before it is packed.
pub(crate) struct HostBatch<'a> {
    pub sequences: &'a Sequences,
    pub adapted_rows: AdaptedRows<'a>,
    /// The same, counted among the logit rows.
    pub adapted_logit_rows: AdaptedRows<'a>,
}

/// All that decides which kernels a step launches, and on which grids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Form {
    /// The number of rows to pad to, for a batch without a prefill.
    pub bucket: Option<usize>,
    pub is_adapted: bool,
    pub shares_prefixes: bool,
}

impl Form {
    pub fn all_of(bucket: usize) -> impl Iterator<Item = Self> {
        let pairs = [(true, true), (true, false), (false, true), (false, false)].into_iter();
        let forms = pairs.map(move |(is_adapted, shares_prefixes)| Self {
            bucket: Some(bucket),
            is_adapted,
            shares_prefixes,
        });
        forms.filter(move |form| bucket >= MIN_SHARING_ROWS || !form.shares_prefixes)
    }
}

/// `len` records from the word `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Section {
    pub start: usize,
    pub len: usize,
}

/// Where each part lies. With a bucket, nothing up to the start of `tables` depends on more than the [`Form`].
pub(super) struct Layout {
    pub tokens: Section,
    pub rows: Section,
    pub logit_rows: Section,
    pub tiles: Section,
    /// The rows of each tile.
    pub members: Section,
    pub splits: Section,
    /// The rows that have partial results.
    pub merges: Section,
    /// The adapters of all rows, and of the logit rows.
    pub runs: Option<[Runs; 2]>,
    pub states: Section,
    pub tables: Section,
    /// Pairs of a row and the draw that gives its token.
    pub drawn: Section,
    /// The most rows of a tile.
    pub tile_len: usize,
    /// The most partial results of any step with as many rows.
    pub max_partials: usize,
    /// For [`Activity`](crate::Activity).
    pub num_pieces: usize,
    pub num_pages_read: usize,
}

pub(super) struct Planner(Division);

impl Planner {
    pub fn new(num_multiprocessors: usize, tiles: Tiles) -> Self {
        Self(Division::new(num_multiprocessors, tiles))
    }

    /// The most words that [`pack`](Self::pack) gives within `limits`.
    pub fn capacity(&self, limits: StepLimits, num_cache_groups: usize) -> usize {
        // A token, a logit row, a member, a merge, a drawn pair and two adapters' addresses, then the records.
        let attention_bytes = size_of::<Row>() + size_of::<Split>() + size_of::<Tile>();
        let row_words = 10 + (attention_bytes + size_of::<StateSpan>() + 2 * size_of::<Run>()) / 4;
        let spare_tiles = self.0.max_shared_tiles(0, MAX_PREFIXES);
        let spare_words = (self.0.max_splits(0) * size_of::<Split>() + spare_tiles * size_of::<Tile>()) / 4;
        let alignment_words = 16;
        limits.max_tokens * row_words
            + spare_words
            + alignment_words
            + limits.max_sequences * num_cache_groups * limits.max_context.div_ceil(BLOCK_SIZE)
    }

    /// `prefixes` are those of the batch, or none.
    pub fn pack(&self, batch: &HostBatch, prefixes: &[Prefix], form: Form) -> Result<(Vec<u32>, Layout)> {
        let sequences = batch.sequences;
        let mut work = self.0.divide(sequences, prefixes);
        let (num_pieces, num_pages_read) = (work.tiles.len() + work.splits.len(), work.num_pages_read);
        let (mut tokens, mut logit_rows) = (sequences.tokens.clone(), sequences.logit_rows.clone());
        if let Some(bucket) = form.bucket {
            let num_tiles =
                if form.shares_prefixes { self.0.max_shared_tiles(bucket, MAX_PREFIXES) } else { 0 };
            work.add_padding_rows(bucket);
            pad(&mut tokens, bucket, 0)?;
            pad(&mut logit_rows, bucket, 0)?;
            pad(&mut work.tiles, num_tiles, Tile::zeroed())?;
            pad(&mut work.members, bucket, 0)?;
            pad(&mut work.splits, self.0.max_splits(bucket), Split::zeroed())?;
            pad(&mut work.merges, bucket, NONE)?;
        }
        let Work { rows, tiles, members, splits, merges, tables, num_partials, .. } = work;
        let max_partials = self.0.max_partials(rows.len());
        if num_partials > max_partials {
            bail!("a step has {num_partials} partial results, and room for {max_partials}");
        }

        let mut words = Vec::new();
        let adapted = [(&batch.adapted_rows, rows.len()), (&batch.adapted_logit_rows, logit_rows.len())];
        let runs = form.is_adapted.then(|| {
            let [of_rows, of_logit_rows] =
                adapted.map(|(ranges, num_rows)| Runs::pack(&mut words, ranges, num_rows, form.bucket));
            Result::Ok([of_rows?, of_logit_rows?])
        });
        let layout = Layout {
            runs: runs.transpose()?,
            tokens: append(&mut words, &tokens),
            rows: append(&mut words, &rows),
            logit_rows: append(&mut words, &logit_rows),
            tiles: append(&mut words, &tiles),
            members: append(&mut words, &members),
            splits: append(&mut words, &splits),
            merges: append(&mut words, &merges),
            states: append(&mut words, &state_spans(sequences, form.bucket)),
            tables: append(&mut words, &tables),
            drawn: append(&mut words, &sequences.drawn),
            tile_len: self.0.tile_len,
            max_partials,
            num_pieces,
            num_pages_read,
        };
        Ok((words, layout))
    }
}

/// A graph would miss the records past `len`.
fn pad<T: Clone>(records: &mut Vec<T>, len: usize, unused: T) -> Result<()> {
    if records.len() > len {
        bail!("a step has {} records of a kind, and its graph reads {len}", records.len());
    }
    records.resize(len, unused);
    Ok(())
}

pub(super) fn append<T: Pod>(words: &mut Vec<u32>, records: &[T]) -> Section {
    let start = words.len().next_multiple_of(align_of::<T>().div_ceil(size_of::<u32>()));
    words.resize(start, 0);
    words.extend_from_slice(bytemuck::cast_slice(records));
    Section { start, len: records.len() }
}
