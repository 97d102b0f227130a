//! Packs a batch, with the attention kernels' work, into one upload.
//!
//! The work is divided here and not by the grid, so a graph, whose grids are fixed, suits contexts of any length and
//! any mix. Nothing here depends on a layer's shape, so one plan serves every layer.

use bytemuck::{Pod, Zeroable};

use super::NONE;
use crate::{BLOCK_SIZE, Batch, StepLimits, Tiles};

/// A sequence with more rows in a step is a prefill. One with fewer decodes, or checks a draft.
pub(super) const MAX_DECODE_ROWS: usize = 16;
/// The most rows of a [`Split`], as in the kernels. With the usual 4 query heads to a KV head they fill a warp.
pub(super) const SPLIT_TOKENS: usize = 4;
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

/// Consecutive rows of a prefill.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    row: u32,
    num_rows: u32,
    position: u32,
    table: u32,
}

/// Share `index` of `count` in the context of consecutive rows that decode. Without rows it is unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Split {
    row: u32,
    num_rows: u32,
    /// That of the last row.
    context_len: u32,
    table: u32,
    index: u32,
    count: u32,
}

/// A row whose context has several splits: the first of them, or [`NONE`], and which of their rows it is.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Merge {
    split: u32,
    token: u32,
}

/// `len` records from the word `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Section {
    pub start: usize,
    pub len: usize,
}

/// Where each part lies. With a bucket, nothing up to the start of `tables` depends on the batch.
pub(super) struct Layout {
    pub tokens: Section,
    pub rows: Section,
    pub tiles: Section,
    pub splits: Section,
    pub merges: Section,
    pub tables: Section,
    pub logit_rows: Section,
    /// Pairs of a row and the draw that gives its token.
    pub drawn: Section,
    /// The most rows of a tile.
    pub tile_len: usize,
}

pub(super) struct Planner {
    /// How many splits the contexts of a step are cut into together, before each rounds its own number up.
    num_splits: usize,
    tile_len: usize,
}

impl Planner {
    pub fn new(num_multiprocessors: usize, tiles: Tiles) -> Self {
        // A split is a block for each KV head.
        Self {
            num_splits: (num_multiprocessors * tiles.decode_blocks).div_ceil(8),
            tile_len: tiles.prefill_rows,
        }
    }

    /// The most words that [`pack`](Self::pack) gives within `limits`, with buckets of up to `max_bucket` rows.
    pub fn capacity(&self, limits: StepLimits, max_bucket: usize) -> usize {
        // A token, a logit row and a drawn pair, then at most one split or tile.
        let row_words = 4 + (size_of::<Row>() + size_of::<Merge>() + size_of::<Split>()) / 4;
        limits.max_tokens.max(max_bucket) * row_words
            + self.num_splits * size_of::<Split>() / 4
            + limits.max_sequences * limits.max_context.div_ceil(BLOCK_SIZE)
    }

    /// A `bucket` is a number of rows to pad to, for a batch without a prefill.
    pub fn pack(&self, batch: &Batch, bucket: Option<usize>) -> (Vec<u32>, Layout) {
        let decoding = batch.spans.iter().filter(|span| span.rows.len() <= MAX_DECODE_ROWS);
        let num_pages: usize =
            decoding.map(|span| span.rows.len().div_ceil(SPLIT_TOKENS) * span.blocks.len()).sum();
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
            let runs = |len: usize| {
                let run = move |row: usize| (row as u32, len.min(own.end - row) as u32, batch.positions[row]);
                span.rows.clone().step_by(len).map(run)
            };
            if span.rows.len() > MAX_DECODE_ROWS {
                tiles.extend(runs(self.tile_len).map(|(row, num_rows, position)| Tile {
                    row,
                    num_rows,
                    position,
                    table,
                }));
                continue;
            }
            let count = span.blocks.len().div_ceil(split_pages) as u32;
            for (row, num_rows, position) in runs(SPLIT_TOKENS) {
                if count > 1 {
                    merges.extend((0..num_rows).map(|token| Merge { split: splits.len() as u32, token }));
                }
                let context_len = position + num_rows;
                splits.extend((0..count).map(|index| Split {
                    row,
                    num_rows,
                    context_len,
                    table,
                    index,
                    count,
                }));
            }
        }
        // Blocks start in order. With the longest first, the short ones fill the gaps at the end.
        tiles.sort_by_key(|tile| std::cmp::Reverse(tile.position + tile.num_rows));

        if let Some(bucket) = bucket {
            let padding = rows.len() as u32..bucket as u32;
            splits.extend(padding.map(|row| Split { row, num_rows: 1, count: 1, ..Split::zeroed() }));
            tokens.resize(bucket, 0);
            rows.resize(bucket, Row { slot: NONE, ..Row::zeroed() });
            // Each context rounds up by less than one split.
            splits.resize(bucket + self.num_splits, Split::zeroed());
            merges.resize(bucket, Merge { split: NONE, token: 0 });
        }

        let mut words = Vec::new();
        let layout = Layout {
            tokens: append(&mut words, &tokens),
            rows: append(&mut words, &rows),
            tiles: append(&mut words, &tiles),
            splits: append(&mut words, &splits),
            merges: append(&mut words, &merges),
            tables: append(&mut words, &tables),
            logit_rows: append(&mut words, &batch.logit_rows),
            drawn: append(&mut words, &batch.drawn),
            tile_len: self.tile_len,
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
            sequences in prop::collection::vec(
                (prop_oneof![0..300_usize, 0..39_000_usize], prop_oneof![Just(1), 1..=MAX_DECODE_ROWS]),
                1..=48,
            ),
            num_multiprocessors in 1..150_usize,
        ) {
            let (planner, bucket) = (Planner::new(num_multiprocessors, Tiles::default()), 48);
            let (mut batch, mut least) = (Batch::default(), Batch::default());
            for (position, len) in sequences {
                if batch.tokens.len() + len <= bucket {
                    batch.push(&vec![7; len], position, &[0; 2500], 1);
                }
            }
            least.push(&[7], 0, &[0], 1);
            let (words, layout) = planner.pack(&batch, Some(bucket));
            let fixed = |at: &Layout| ([at.tokens, at.rows, at.tiles, at.splits, at.merges], at.tables.start);
            prop_assert_eq!(fixed(&layout), fixed(&planner.pack(&least, Some(bucket)).1));
            let limits = StepLimits { max_tokens: 1, max_sequences: batch.spans.len(), max_context: 40_000 };
            prop_assert!(words.len() <= planner.capacity(limits, bucket));

            let (splits, merges) = (records::<Split>(&words, layout.splits), records::<Merge>(&words, layout.merges));
            for row in 0..bucket as u32 {
                let holds = |split: &Split| (split.row..split.row + split.num_rows).contains(&row);
                let first = splits.iter().position(holds).unwrap();
                let (split, token) = (splits[first], row - splits[first].row);
                let own = &splits[first..][..split.count as usize];
                prop_assert!(own.iter().zip(0..).all(|(split, index)| holds(split) && split.index == index));
                prop_assert_eq!(merges.contains(&Merge { split: first as u32, token }), own.len() > 1);
                let context_len = batch.positions.get(row as usize).map_or(0, |position| position + 1);
                prop_assert_eq!(split.context_len + token + 1 - split.num_rows, context_len);
            }
        }
    }
}
