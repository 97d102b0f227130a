//! Which rows of a step have which adapter, as data for the kernels.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use candle_core::Result;

use super::{Section, append, pad};
use crate::cuda::{FactorTable, gpu::Address};

/// Ascending ranges of rows, none empty, each with the adapter that changes it.
pub(crate) type AdaptedRows<'a> = Vec<(Range<usize>, &'a FactorTable)>;

/// The most rows of a [`Run`], as in the kernels. They read its factors together.
pub(in crate::cuda) const RUN_ROWS: usize = 8;

/// Consecutive rows with one adapter's [`FactorTable`], or with 0. Without rows it is unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Run {
    table: Address,
    row: u32,
    num_rows: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::cuda) struct Runs {
    /// They cover every row.
    pub runs: Section,
    /// Each row's table.
    pub tables: Section,
}

impl Runs {
    pub(super) fn pack(
        words: &mut Vec<u32>,
        adapted: &AdaptedRows,
        num_rows: usize,
        bucket: Option<usize>,
    ) -> Result<Self> {
        let mut tables: Vec<Address> = vec![0; num_rows];
        for (rows, table) in adapted {
            tables[rows.clone()].fill(table.address());
        }
        let (mut runs, mut row) = (Vec::new(), 0);
        for run in tables.chunk_by(|a, b| a == b).flat_map(|same| same.chunks(RUN_ROWS)) {
            runs.push(Run { table: run[0], row, num_rows: run.len() as u32 });
            row += run.len() as u32;
        }
        if let Some(bucket) = bucket {
            pad(&mut runs, bucket, Run::zeroed())?;
        }
        Ok(Self { runs: append(words, &runs), tables: append(words, &tables) })
    }
}
