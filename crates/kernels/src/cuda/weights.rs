//! Loads the parts of a matrix onto the card, a piece at a time.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    thread,
};

use candle_core::{DType, Result};

use super::{CardArray, Gpu, blocks::BlockMatrix, gpu::lock};
use crate::spec::Segment;

/// The elements read at a time.
const PIECE_LEN: usize = 1 << 20;

pub(super) enum Weight {
    Floats(CardArray),
    Blocks(BlockMatrix),
}

impl Weight {
    /// The segments are alike, and go one below the other.
    pub fn load(gpu: &Arc<Gpu>, dtype: DType, segments: &[Segment]) -> Result<Self> {
        let shape = (segments.len() * segments[0].num_rows(), segments[0].num_columns);
        let Some(format) = segments[0].format() else {
            let weight = CardArray::uninitialised(gpu, shape, dtype)?;
            for_each_piece(segments, |Piece { segment, rows, first_row }| {
                weight.rows(first_row..first_row + rows.len())?.write(&segment.floats(rows, dtype)?)
            })?;
            return Ok(Self::Floats(weight));
        };
        let weight = BlockMatrix::uninitialised(gpu, format, shape)?;
        for_each_piece(segments, |piece| weight.write(piece.first_row, &piece.segment.blocks(piece.rows)?))?;
        Ok(Self::Blocks(weight))
    }

    pub fn num_bytes(&self) -> usize {
        match self {
            Self::Floats(floats) => floats.num_bytes(),
            Self::Blocks(blocks) => blocks.num_bytes(),
        }
    }
}

/// Some rows of a segment.
struct Piece<'a> {
    segment: Segment<'a>,
    rows: Range<usize>,
    /// Where they go in the weight.
    first_row: usize,
}

/// Runs `load` on every processor, since reading may convert or quantize.
fn for_each_piece(segments: &[Segment], load: impl Fn(Piece) -> Result<()> + Sync) -> Result<()> {
    let (num_rows, piece_rows) = (segments[0].num_rows(), PIECE_LEN.div_ceil(segments[0].num_columns));
    let mut pieces = Vec::new();
    for (index, &segment) in segments.iter().enumerate() {
        for start in (0..num_rows).step_by(piece_rows) {
            let rows = start..num_rows.min(start + piece_rows);
            pieces.push(Piece { segment, rows, first_row: index * num_rows + start });
        }
    }
    let num_threads = thread::available_parallelism().map_or(1, usize::from).min(pieces.len());
    let pieces = Mutex::new(pieces.into_iter());
    let work = || std::iter::from_fn(|| lock(&pieces).next()).try_for_each(&load);
    thread::scope(|scope| {
        let threads: Vec<_> = (0..num_threads).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
