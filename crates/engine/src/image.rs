//! The runs of a prompt's tokens that stand for images.

use std::ops::Range;

use candle_core::{Result, Tensor};
use pavio_kernels::{Batch, Coordinates};

/// An image, or one view of an image that has several.
#[derive(Clone, Debug)]
pub struct ImageRun {
    pub positions: Range<usize>,
    /// Of all that its embeddings depend on. Its tokens are the same for any image.
    pub hash: [u8; 32],
    /// `f32` `[tokens, hidden size]`.
    pub embeddings: Tensor,
    /// The tokens in each of its rows, if RoPE turns them by row and column.
    pub width: Option<usize>,
    /// Whether its tokens see each other, so that no step may end among them.
    pub is_indivisible: bool,
}

/// Those that have any of `positions`. `runs` ascend.
pub fn within(runs: &[ImageRun], positions: Range<usize>) -> &[ImageRun] {
    let runs = &runs[runs.partition_point(|run| run.positions.end <= positions.start)..];
    &runs[..runs.partition_point(|run| run.positions.start < positions.end)]
}

/// Tells a batch of the images in its last sequence, whose rows have these positions.
pub fn join(runs: &[ImageRun], positions: Range<usize>, batch: &mut Batch) -> Result<()> {
    for run in within(runs, positions.clone()) {
        let own = run.positions.start.max(positions.start)..run.positions.end.min(positions.end);
        batch.give_embeddings(
            own.clone(),
            run.embeddings.narrow(0, own.start - run.positions.start, own.len())?,
        );
        if run.is_indivisible {
            batch.see_together(own);
        }
    }
    if runs.iter().any(|run| run.width.is_some()) {
        batch.place(|position| coordinates(runs, position));
    }
    Ok(())
}

/// M-RoPE: an image's tokens share one time, and the text goes on from past its longer side.
fn coordinates(runs: &[ImageRun], position: usize) -> Coordinates {
    let mut num_skipped = 0;
    for run in within(runs, 0..position + 1) {
        let (Range { start, end }, width) = (run.positions.clone(), run.width.unwrap_or(1));
        if position < end {
            let (time, offset) = (start - num_skipped, position - start);
            return [time, time + offset / width, time + offset % width].map(|along| along as u32);
        }
        num_skipped += (end - start) - width.max((end - start) / width);
    }
    [(position - num_skipped) as u32; 3]
}
