//! Cuts a step's attention into pieces, enough of them to fill the card.
//!
//! A [`Tile`] is many rows against one range of keys: part of a prefill, or streams against the prefix that they share.
//! A [`Split`] is the few rows of one stream against a share of its own keys. A row that is in several pieces gets a
//! partial result from each, and a last kernel merges them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Prefix;
use crate::{
    cuda::NONE,
    spec::{BLOCK_SIZE, Coordinates, Sequences, Span, Tiles},
};

/// A sequence with more rows in a step is a prefill. One with fewer is a stream: it decodes, or checks a draft.
pub(in crate::cuda) const MAX_DECODE_ROWS: usize = 16;
/// The most rows of a [`Split`]. With the usual 4 query heads to a KV head they fill a warp.
pub(in crate::cuda) const SPLIT_TOKENS: usize = 4;
/// A piece with fewer pages would spend longer on merging than on reading.
const MIN_SPLIT_PAGES: usize = 8;
const MIN_TILE_PAGES: usize = 32;
/// The pages that a block takes at a time.
const PAGE_STEP: usize = 4;
/// A plan serves every layer, so it counts blocks as if the heads were these.
const USUAL_KV_HEADS: usize = 8;
const USUAL_GROUP: usize = 4;

impl Span {
    /// Only a tile's rows can see ahead.
    pub(in crate::cuda) fn is_stream(&self) -> bool {
        self.rows.len() <= MAX_DECODE_ROWS && !self.sees_ahead
    }
}

/// A token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Row {
    pub position: u32,
    /// Where its sequence's blocks start in [`Work::tables`]. [`NONE`] for padding, which writes no KV and attends to
    /// nothing.
    pub table: u32,
    /// [`NONE`] if the row is in one piece, which then writes the output.
    pub first_partial: u32,
    pub num_partials: u32,
    /// These two are as in [`Sequences`].
    pub reach: u32,
    pub coordinates: Coordinates,
}

/// Without rows it is unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tile {
    /// Where its rows start in [`Work::members`]. Their positions ascend.
    pub members: u32,
    pub num_rows: u32,
    pub table: u32,
    /// The keys. `start` is the first of a page.
    pub start: u32,
    pub end: u32,
    /// Which of each row's partial results it gives.
    pub partial: u32,
}

/// Share `index` of `count` in the pages from `first_page`, for consecutive rows. Without rows it is unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Split {
    pub row: u32,
    pub num_rows: u32,
    /// That of the last row.
    pub context_len: u32,
    pub table: u32,
    pub first_page: u32,
    pub index: u32,
    pub count: u32,
    pub partial: u32,
}

#[derive(Default)]
pub(super) struct Work {
    pub rows: Vec<Row>,
    /// By sequence, then by page, then by cache group.
    pub tables: Vec<u32>,
    pub tiles: Vec<Tile>,
    pub members: Vec<u32>,
    pub splits: Vec<Split>,
    pub merges: Vec<u32>,
    pub num_partials: usize,
    pub num_pages_read: usize,
}

impl Work {
    /// Their outputs are zeros.
    pub fn add_padding_rows(&mut self, num_rows: usize) {
        for row in self.rows.len() as u32..num_rows as u32 {
            self.splits.push(Split { row, num_rows: 1, count: 1, ..Split::zeroed() });
            self.rows.push(Row { table: NONE, first_partial: NONE, ..Row::zeroed() });
        }
    }

    /// Gives where they start.
    fn add_tables(&mut self, span: &Span) -> u32 {
        let start = self.tables.len();
        match &span.tables[..] {
            [only] => self.tables.extend(only),
            tables => {
                (0..span.num_blocks()).for_each(|page| self.tables.extend(tables.iter().map(|it| it[page])))
            }
        }
        start as u32
    }

    /// Adds a tile of these rows against all keys up to `end`. The first row's window starts first, so its tables serve.
    fn add_tile(&mut self, rows: &[u32], end: usize) {
        let (members, table) = (self.members.len() as u32, self.rows[rows[0] as usize].table);
        self.members.extend(rows);
        self.tiles.push(Tile {
            members,
            num_rows: rows.len() as u32,
            table,
            start: 0,
            end: end as u32,
            partial: 0,
        });
    }

    fn place_partials(&mut self) {
        for (index, row) in self.rows.iter_mut().enumerate().filter(|(_, row)| row.num_partials > 1) {
            row.first_partial = self.num_partials as u32;
            self.num_partials += row.num_partials as usize;
            self.merges.push(index as u32);
        }
    }
}

/// How finely work is cut on a card. A unit is a block for each KV head.
pub(super) struct Division {
    pub tile_len: usize,
    /// The units that a step's tiles are cut into together, and those that its streams are.
    num_tile_units: usize,
    num_splits: usize,
}

impl Division {
    pub fn new(num_multiprocessors: usize, tiles: Tiles) -> Self {
        let units = |blocks: usize| (num_multiprocessors * blocks).div_ceil(USUAL_KV_HEADS);
        Self {
            tile_len: tiles.prefill_rows,
            num_tile_units: units(tiles.prefill_blocks),
            num_splits: units(tiles.decode_blocks),
        }
    }

    fn unit_rows(&self) -> usize {
        self.tile_len / USUAL_GROUP
    }

    /// Each stream rounds its number of splits up by less than one.
    pub fn max_splits(&self, num_rows: usize) -> usize {
        num_rows + self.num_splits
    }

    /// For a step without a prefill. Cutting a tile rounds down, and a prefix has two rows or more.
    pub fn max_shared_tiles(&self, num_rows: usize, max_prefixes: usize) -> usize {
        max_prefixes.min(num_rows / 2) + num_rows / self.tile_len + self.num_tile_units
    }

    pub fn max_partials(&self, num_rows: usize) -> usize {
        2 * num_rows + self.num_splits * SPLIT_TOKENS + self.num_tile_units * self.unit_rows()
    }

    pub fn divide(&self, batch: &Sequences, prefixes: &[Prefix]) -> Work {
        let mut work = Work::default();
        for span in &batch.spans {
            let table = work.add_tables(span);
            work.rows.extend(span.rows.clone().map(|row| Row {
                position: batch.positions[row],
                table,
                first_partial: NONE,
                num_partials: 0,
                reach: batch.reaches[row],
                coordinates: batch.coordinates[row],
            }));
        }
        let indices = |rows: &Range<usize>| rows.start as u32..rows.end as u32;
        for prefill in batch.spans.iter().filter(|span| !span.is_stream()) {
            for rows in Vec::from_iter(indices(&prefill.rows)).chunks(self.tile_len) {
                work.add_tile(rows, batch.reaches[rows[rows.len() - 1] as usize] as usize);
            }
        }
        let mut first_own_pages = vec![0; batch.spans.len()];
        for Prefix { spans, num_pages } in prefixes {
            let mut rows: Vec<_> = spans.iter().flat_map(|&span| indices(&batch.spans[span].rows)).collect();
            rows.sort_by_key(|&row| batch.positions[row as usize]);
            rows.chunks(self.tile_len).for_each(|rows| work.add_tile(rows, num_pages * BLOCK_SIZE));
            spans.iter().for_each(|&span| first_own_pages[span] = *num_pages);
        }
        self.cut_tiles(&mut work);
        self.split_streams(&mut work, batch, &first_own_pages);
        work.place_partials();
        work
    }

    /// Cuts the keys of long tiles, where there are too few tiles to fill the card.
    fn cut_tiles(&self, work: &mut Work) {
        let pages_of = |tile: &Tile| (tile.end as usize).div_ceil(BLOCK_SIZE);
        let effort = |tile: &Tile| (tile.num_rows as usize).div_ceil(self.unit_rows()) * pages_of(tile);
        let least_pages =
            work.tiles.iter().map(effort).sum::<usize>().div_ceil(self.num_tile_units).max(MIN_TILE_PAGES);
        for whole in std::mem::take(&mut work.tiles) {
            let num_pieces = (pages_of(&whole) / least_pages).max(1);
            let piece_len =
                (pages_of(&whole).div_ceil(num_pieces).next_multiple_of(PAGE_STEP) * BLOCK_SIZE) as u32;
            let starts = (0..whole.end).step_by(piece_len as usize);
            for &row in &work.members[whole.members as usize..][..whole.num_rows as usize] {
                work.rows[row as usize].num_partials = starts.len() as u32;
            }
            let piece = |(start, partial): (u32, u32)| Tile {
                start,
                end: whole.end.min(start + piece_len),
                partial,
                ..whole
            };
            work.tiles.extend(starts.zip(0..).map(piece));
            work.num_pages_read += pages_of(&whole);
        }
        // Blocks start in order. With the longest first, the short ones fill the gaps at the end.
        work.tiles.sort_by_key(|tile| std::cmp::Reverse(tile.end - tile.start));
    }

    fn split_streams(&self, work: &mut Work, batch: &Sequences, first_own_pages: &[usize]) {
        let streams = batch.spans.iter().zip(first_own_pages).filter(|(span, _)| span.is_stream());
        let groups = streams.flat_map(|(span, &first_page)| {
            let rows =
                span.rows.clone().step_by(SPLIT_TOKENS).map(|row| row..span.rows.end.min(row + SPLIT_TOKENS));
            rows.map(move |rows| (rows, first_page..span.num_blocks()))
        });
        let groups: Vec<_> = groups.collect();
        let num_pages: usize = groups.iter().map(|(_, pages)| pages.len()).sum();
        let split_pages = num_pages.div_ceil(self.num_splits).max(MIN_SPLIT_PAGES);
        for (rows, pages) in groups {
            let (last, count) = (work.rows[rows.end - 1], pages.len().div_ceil(split_pages) as u32);
            work.splits.extend((0..count).map(|index| Split {
                row: rows.start as u32,
                num_rows: rows.len() as u32,
                context_len: last.position + 1,
                table: last.table,
                first_page: pages.start as u32,
                index,
                count,
                // A prefix's tiles are all cut alike, so these rows have had as many.
                partial: last.num_partials + index,
            }));
            work.rows[rows].iter_mut().for_each(|row| row.num_partials += count);
        }
        work.num_pages_read += num_pages;
    }
}
