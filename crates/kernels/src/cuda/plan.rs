//! Packs a batch, with the attention kernels' work, into one upload.
//!
//! The work is divided here and not by the grid, so a graph, whose grids are fixed, suits contexts of any length and
//! any mix. Nothing here depends on a layer's shape, so one plan serves every layer.

use bytemuck::{Pod, Zeroable};

use super::NONE;
use crate::{BLOCK_SIZE, Batch, StepLimits};

/// The tokens of a [`Tile`]: the rows of a prefill block.
const TILE_LEN: usize = 64;
/// A split with fewer pages would spend longer on merging than on reading.
const MIN_SPLIT_PAGES: usize = 8;

/// A token. `table` is where its sequence's block table starts in [`Layout::tables`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    position: u32,
    /// [`NONE`] for padding, which writes no KV and attends to nothing.
    slot: u32,
    table: u32,
}

/// Consecutive rows of a sequence that has several in this step.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    row: u32,
    num_rows: u32,
    position: u32,
    table: u32,
}

/// Share `index` of `count` in the context of a sequence that has one row. With a count of 0 it is unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Split {
    row: u32,
    context_len: u32,
    table: u32,
    index: u32,
    count: u32,
}

/// `len` records from the word `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Section {
    pub start: usize,
    pub len: usize,
}

/// Where each part lies. With a bucket, only the length of `tables` depends on the batch.
pub(super) struct Layout {
    pub tokens: Section,
    pub rows: Section,
    /// Empty if every row's logits are wanted.
    pub logit_rows: Section,
    pub tiles: Section,
    pub splits: Section,
    /// The first split of each sequence that has several, or [`NONE`].
    pub merges: Section,
    pub tables: Section,
}

pub(super) struct Planner {
    /// How many splits the contexts of a step are cut into together, before each rounds its own number up.
    num_splits: usize,
}

impl Planner {
    pub fn new(num_multiprocessors: usize) -> Self {
        // A split is a block for each KV head. With the usual 8 heads, a multiprocessor gets 4 blocks.
        Self { num_splits: num_multiprocessors.div_ceil(2) }
    }

    /// The most words that [`pack`](Self::pack) gives within `limits`, with buckets of up to `max_bucket` rows.
    pub fn capacity(&self, limits: StepLimits, max_bucket: usize) -> usize {
        // A token, a row and a logit row, then at most one split or tile.
        let row_words = 2 + (size_of::<Row>() + size_of::<Split>()) / 4;
        let split_words = 1 + size_of::<Split>() / 4;
        limits.max_tokens.max(max_bucket) * row_words
            + self.num_splits * split_words
            + limits.max_sequences * limits.max_context.div_ceil(BLOCK_SIZE)
    }

    /// A `bucket` is a number of rows to pad to. It needs one row in each sequence, and the logits of all.
    pub fn pack(&self, batch: &Batch, bucket: Option<usize>) -> (Vec<u32>, Layout) {
        let decoding = batch.spans.iter().filter(|span| span.rows.len() == 1);
        let num_pages: usize = decoding.map(|span| span.blocks.len()).sum();
        let split_pages = num_pages.div_ceil(self.num_splits).max(MIN_SPLIT_PAGES);

        let (mut tokens, mut rows, mut tables) = (batch.tokens.clone(), Vec::new(), Vec::<u32>::new());
        let (mut tiles, mut splits, mut merges) = (Vec::new(), Vec::new(), Vec::new());
        for span in &batch.spans {
            let table = tables.len() as u32;
            tables.extend(&span.blocks);
            let own = span.rows.clone();
            rows.extend(own.clone().map(|row| Row {
                position: batch.positions[row],
                slot: batch.slots[row],
                table,
            }));
            if own.len() == 1 {
                let (row, context_len) = (own.start as u32, span.context_len as u32);
                let count = span.blocks.len().div_ceil(split_pages) as u32;
                merges.extend((count > 1).then_some(splits.len() as u32));
                splits.extend((0..count).map(|index| Split { row, context_len, table, index, count }));
            } else {
                tiles.extend(own.step_by(TILE_LEN).map(|row| {
                    let num_rows = TILE_LEN.min(span.rows.end - row) as u32;
                    Tile { row: row as u32, num_rows, position: batch.positions[row], table }
                }));
            }
        }
        // Blocks start in order. With the longest first, the short ones fill the gaps at the end.
        tiles.sort_by_key(|tile| std::cmp::Reverse(tile.position + tile.num_rows));

        if let Some(bucket) = bucket {
            let padding = rows.len() as u32..bucket as u32;
            splits.extend(padding.map(|row| Split { row, count: 1, ..Split::zeroed() }));
            tokens.resize(bucket, 0);
            rows.resize(bucket, Row { slot: NONE, ..Row::zeroed() });
            // Each sequence rounds up by less than one split, and one that has several holds more than a share.
            splits.resize(bucket + self.num_splits, Split::zeroed());
            merges.resize(bucket.min(self.num_splits), NONE);
        }

        let keeps_all = batch.logit_rows.len() == batch.tokens.len();
        let mut words = Vec::new();
        let layout = Layout {
            tokens: append(&mut words, &tokens),
            rows: append(&mut words, &rows),
            logit_rows: append(&mut words, if keeps_all { &[] } else { &batch.logit_rows[..] }),
            tiles: append(&mut words, &tiles),
            splits: append(&mut words, &splits),
            merges: append(&mut words, &merges),
            tables: append(&mut words, &tables),
        };
        (words, layout)
    }
}

pub(super) fn append<T: Pod>(words: &mut Vec<u32>, records: &[T]) -> Section {
    let start = words.len();
    words.extend_from_slice(bytemuck::cast_slice(records));
    Section { start, len: records.len() }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn records<T: Pod>(words: &[u32], section: Section) -> &[T] {
        bytemuck::cast_slice(&words[section.start..][..section.len * size_of::<T>() / 4])
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_bucket_has_room_for_every_split_and_one_layout(
            contexts in prop::collection::vec(prop_oneof![1..300_usize, 1..40_000_usize], 1..=48),
            num_multiprocessors in 1..150_usize,
        ) {
            let planner = Planner::new(num_multiprocessors);
            let pack = |contexts: &[usize]| {
                let mut batch = Batch::default();
                contexts.iter().for_each(|len| batch.push(&[7], len - 1, &[0; 2500], 1));
                planner.pack(&batch, Some(48))
            };
            let ((words, layout), (_, least)) = (pack(&contexts), pack(&[1]));
            let fixed = |at: &Layout| ([at.tokens, at.rows, at.tiles, at.splits, at.merges], at.tables.start);
            prop_assert_eq!(fixed(&layout), fixed(&least));
            let limits = StepLimits { max_tokens: 1, max_sequences: contexts.len(), max_context: 40_000 };
            prop_assert!(words.len() <= planner.capacity(limits, 48));

            let (splits, merges) = (records::<Split>(&words, layout.splits), records::<u32>(&words, layout.merges));
            for row in 0..48 {
                let first = splits.iter().position(|split| split.row == row).unwrap();
                let own = &splits[first..][..splits[first].count as usize];
                prop_assert!(own.iter().zip(0..).all(|(split, index)| split.row == row && split.index == index));
                prop_assert_eq!(merges.contains(&(first as u32)), own.len() > 1);
                // The kernel deals out four pages at a time, and a split that got none would merge as NaN.
                let context_len = contexts.get(row as usize).copied().unwrap_or(0);
                prop_assert!(own.len() == 1 || (own.len() - 1) * 4 * BLOCK_SIZE < context_len);
            }
        }
    }
}
