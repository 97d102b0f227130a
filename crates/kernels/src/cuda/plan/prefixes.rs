//! Finds the streams of a step that start with the same blocks, as agents with one system prompt do.

use std::ops::Range;

use crate::spec::{BLOCK_SIZE, NO_BLOCK, Sequences};

/// A graph has room for the tiles of this many.
pub(super) const MAX_PREFIXES: usize = 8;
/// Reading a prefix once takes a launch and a merge. For an 8B model that costs about as much as reading these pages.
const MIN_SAVED_PAGES: usize = 192;

/// The first pages of several streams. None of their rows lies in them.
#[derive(Debug, PartialEq)]
pub(in crate::cuda) struct Prefix {
    /// Indices of the batch's spans.
    pub spans: Vec<usize>,
    pub num_pages: usize,
}

impl Prefix {
    fn saved_pages(&self) -> usize {
        (self.spans.len() - 1) * self.num_pages
    }
}

/// The prefixes that save the most reading. A stream is in one at most.
pub(in crate::cuda) fn shared_prefixes(batch: &Sequences) -> Vec<Prefix> {
    let streams = batch.spans.iter().enumerate().filter(|(_, span)| span.is_stream());
    let past = streams.map(|(index, span)| (&span.tables[0][..span.positions().start / BLOCK_SIZE], index));
    // Sorted, the streams that share a prefix are neighbours, and share the least of what neighbours do.
    let mut past: Vec<_> = past.collect();
    // The blocks that a window has freed would part those that belong together.
    let most_freed = past.iter().map(|(table, _)| table.partition_point(|&block| block == NO_BLOCK)).max();
    past.sort_unstable_by_key(|&(table, index)| (table.get(most_freed.unwrap_or(0)..), table, index));
    let common: Vec<_> = past.windows(2).map(|pair| common_len(pair[0].0, pair[1].0)).collect();

    let (mut prefixes, mut unsearched) = (Vec::new(), Vec::from_iter(std::iter::once(0..past.len())));
    while let Some(within) = unsearched.pop() {
        let Some((streams, num_pages)) = best_group(&common, within.clone()) else { continue };
        unsearched.extend([within.start..streams.start, streams.end..within.end]);
        prefixes.push(Prefix { spans: past[streams].iter().map(|stream| stream.1).collect(), num_pages });
    }
    prefixes.sort_by_key(|prefix| std::cmp::Reverse(prefix.saved_pages()));
    prefixes.truncate(MAX_PREFIXES);
    prefixes
}

/// The pages up to the last block that both hold. They have the same tokens that far, also where a window has moved on.
fn common_len(table: &[u32], other: &[u32]) -> usize {
    let may_agree = |(a, b): &(&u32, &u32)| a == b || **a == NO_BLOCK || **b == NO_BLOCK;
    let num_agreeing = table.iter().zip(other).take_while(may_agree).count();
    let is_shared = |&page: &usize| table[page] == other[page] && table[page] != NO_BLOCK;
    (0..num_agreeing).rfind(is_shared).map_or(0, |last| last + 1)
}

/// The neighbours that save the most, with the pages that they share, if it is enough. `common[i]` is what streams `i`
/// and `i + 1` share.
fn best_group(common: &[usize], within: Range<usize>) -> Option<(Range<usize>, usize)> {
    let (mut best, mut most_saved) = (None, MIN_SAVED_PAGES - 1);
    for first in within.clone() {
        let mut num_pages = usize::MAX;
        for last in first + 1..within.end {
            num_pages = num_pages.min(common[last - 1]);
            if num_pages == 0 {
                break;
            }
            if (last - first) * num_pages > most_saved {
                (best, most_saved) = (Some((first..last + 1, num_pages)), (last - first) * num_pages);
            }
        }
    }
    best
}
