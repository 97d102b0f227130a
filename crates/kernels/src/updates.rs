//! Which rows of a product an adapter's low-rank changes apply to.

use std::ops::Range;

use candle_core::{Result, bail};

use crate::{LowRankSet, StagedBatch, low_rank::LowRank};

/// Which adapters change which rows of a product.
#[derive(Clone, Copy)]
pub enum Updates<'a> {
    None,
    /// One set's change to the matrix of this number, on every row.
    Everywhere(&'a LowRankSet, usize),
    /// Those of the batch's sequences, for the matrix of this number.
    OfRows(&'a StagedBatch<'a>, usize),
    /// The same, for a product of only the batch's logit rows.
    OfLogitRows(&'a StagedBatch<'a>, usize),
}

impl<'a> Updates<'a> {
    /// The same adapters on the same rows, for the matrix whose number is that much higher.
    pub(crate) fn later(self, distance: usize) -> Self {
        match self {
            Self::None => Self::None,
            Self::Everywhere(set, matrix) => Self::Everywhere(set, matrix + distance),
            Self::OfRows(batch, matrix) => Self::OfRows(batch, matrix + distance),
            Self::OfLogitRows(batch, matrix) => Self::OfLogitRows(batch, matrix + distance),
        }
    }

    /// The ranges of the `num_rows` rows that are changed, ascending, for a matrix of that shape.
    pub(crate) fn ranges(
        self,
        num_rows: usize,
        shape: (usize, usize),
    ) -> Result<Vec<(Range<usize>, &'a LowRank)>> {
        let (runs, matrix) = match self {
            Self::None => return Ok(Vec::new()),
            Self::Everywhere(set, matrix) => {
                return Ok(Vec::from_iter(set.on_host(matrix, shape)?.map(|change| (0..num_rows, change))));
            }
            Self::OfRows(batch, matrix) => (&batch.host.adapted_rows, matrix),
            Self::OfLogitRows(batch, matrix) => (&batch.host.adapted_logit_rows, matrix),
        };
        let mut ranges = Vec::new();
        for (rows, set) in runs {
            if rows.end > num_rows {
                bail!("an adapter's rows {rows:?} lie outside the {num_rows} there are");
            }
            ranges.extend(set.on_host(matrix, shape)?.map(|change| (rows.clone(), change)));
        }
        Ok(ranges)
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_card(self) -> Result<crate::cuda::Updates<'a>> {
        use crate::cuda::Updates;
        Ok(match self {
            Self::None => Updates::None,
            Self::Everywhere(set, matrix) => Updates::Everywhere(set.on_card()?, matrix),
            Self::OfRows(batch, matrix) => Updates::OfRows(batch.on_gpu()?, matrix),
            Self::OfLogitRows(batch, matrix) => Updates::OfLogitRows(batch.on_gpu()?, matrix),
        })
    }
}
