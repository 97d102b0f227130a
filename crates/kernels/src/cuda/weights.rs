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
    pub fn load(gpu: &Arc<Gpu>, dtype: DType, segment: Segment) -> Result<Self> {
        let shape = (segment.num_rows(), segment.num_columns);
        let Some(format) = segment.format() else {
            let weight = CardArray::uninitialised(gpu, shape, dtype)?;
            for_each_piece(segment, |rows| weight.rows(rows.clone())?.write(&segment.floats(rows, dtype)?))?;
            return Ok(Self::Floats(weight));
        };
        let weight = BlockMatrix::uninitialised(gpu, format, shape)?;
        for_each_piece(segment, |rows| weight.write(rows.start, &segment.blocks(rows)?))?;
        Ok(Self::Blocks(weight))
    }
}

/// Gives `load` the rows of each piece. It runs on every processor, since reading may convert or quantize.
fn for_each_piece(segment: Segment, load: impl Fn(Range<usize>) -> Result<()> + Sync) -> Result<()> {
    let (num_rows, piece_rows) = (segment.num_rows(), PIECE_LEN.div_ceil(segment.num_columns));
    let pieces = (0..num_rows).step_by(piece_rows).map(|start| start..num_rows.min(start + piece_rows));
    let num_threads = thread::available_parallelism().map_or(1, usize::from).min(pieces.len());
    let pieces = Mutex::new(pieces);
    let work = || std::iter::from_fn(|| lock(&pieces).next()).try_for_each(&load);
    thread::scope(|scope| {
        let threads: Vec<_> = (0..num_threads).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
