//! Applies adapters' low-rank factors, with the kernels of `kernels/low_rank.cu`.

use candle_core::{DType, Result, bail};
use cudarc::driver::DeviceRepr;

use super::{
    CardArray, DeviceBatch,
    array::View,
    factors::{Adaptable, FactorTable, MAX_PARTS, MAX_RANK},
    gpu::{Address, Grid, WARP},
    memory::Purpose,
    plan::RUN_ROWS,
    product::Outputs,
};

/// As in the kernels.
const MAX_RANKS: usize = MAX_PARTS * MAX_RANK;
/// A graph's grid cannot follow the rank. This covers three parts of rank 16 at once, and more in turns.
const REDUCE_BLOCKS: usize = 6;
const REDUCE_THREADS: usize = 16 * WARP;
const FINISH_THREADS: usize = 8 * WARP;

/// Which adapters change which rows of a product. Each has the number of the matrix.
#[derive(Clone, Copy)]
pub(crate) enum Updates<'a> {
    None,
    Everywhere(&'a FactorTable, usize),
    OfRows(&'a DeviceBatch<'a>, usize),
    OfLogitRows(&'a DeviceBatch<'a>, usize),
}

/// `Updates` in the kernels. With all zeros no row is changed.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct RowUpdates {
    /// These two are from the step's upload. Without them every row has the table `only`.
    runs: Address,
    tables: Address,
    only: Address,
    /// `f32` `[rows, MAX_RANKS]`
    reduced: Address,
    matrix: u32,
    num_rows: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for RowUpdates {}

/// `A x`, on its way into a product.
pub(super) struct Reduced {
    pub updates: RowUpdates,
    num_runs: usize,
    _sums: CardArray,
}

/// Where a product finds the adapters of its rows.
pub(super) struct Located {
    /// Without `reduced`.
    pub updates: RowUpdates,
    num_runs: usize,
}

/// Checks the adapters against the matrix of their number. Gives `None` if the step is one in which no row can have one.
pub(super) fn locate(
    updates: Updates,
    num_rows: usize,
    adaptable: impl Fn(usize) -> Adaptable,
) -> Result<Option<Located>> {
    let (number, runs, tables, only, num_runs) = match updates {
        Updates::None => return Ok(None),
        Updates::Everywhere(table, number) => {
            adaptable(number).check(table)?;
            (number, 0, 0, table.address(), num_rows.div_ceil(RUN_ROWS))
        }
        Updates::OfRows(batch, number) | Updates::OfLogitRows(batch, number) => {
            let Some([of_rows, of_logit_rows]) = batch.layout.runs else { return Ok(None) };
            let own = if matches!(updates, Updates::OfRows(..)) { of_rows } else { of_logit_rows };
            if own.tables.len != num_rows {
                bail!("the adapters of {} rows do not fit {num_rows}", own.tables.len);
            }
            batch.check_adapters(adaptable(number))?;
            (number, batch.address(own.runs), batch.address(own.tables), 0, own.runs.len)
        }
    };
    let (matrix, num_rows) = (number as u32, num_rows as u32);
    Ok(Some(Located { updates: RowUpdates { runs, tables, only, reduced: 0, matrix, num_rows }, num_runs }))
}

/// Queues `A x` for the rows that have an adapter. Gives `None` where [`locate`] does.
pub(super) fn reduce(updates: Updates, shape: (usize, usize), x: &CardArray) -> Result<Option<Reduced>> {
    let adaptable = |number| Adaptable { number, num_matrices: 1, shape, dtype: x.dtype };
    let Some(Located { updates, num_runs }) = locate(updates, x.num_rows, adaptable)? else {
        return Ok(None);
    };
    let sums = x.temporary(Purpose::Reduced, (x.num_rows, MAX_RANKS), DType::F32)?;
    let updates = RowUpdates { reduced: sums.address(), ..updates };
    let grid = Grid { blocks: (REDUCE_BLOCKS, num_runs), num_threads: REDUCE_THREADS, shared_bytes: 0 };
    // SAFETY: the runs cover these rows, and every table fits the matrix, whose inputs they have.
    unsafe {
        x.gpu().launch("low_rank_reduce", x.dtype, grid, &[&updates, &x.address(), &(x.width as u32)])
    }?;
    Ok(Some(Reduced { updates, num_runs, _sums: sums }))
}

impl Reduced {
    /// Applies the epilogue of `outputs` to `products`, which hold `W x`.
    ///
    /// # Safety
    /// `outputs` holds these updates, and is for products of that shape and format.
    pub unsafe fn finish(&self, x: &CardArray, products: View, outputs: &Outputs) -> Result<()> {
        let blocks = (outputs.width().div_ceil(FINISH_THREADS), self.num_runs);
        let grid = Grid { blocks, num_threads: FINISH_THREADS, shared_bytes: 0 };
        // SAFETY: as the caller promises.
        unsafe {
            x.gpu().launch(
                "low_rank_finish",
                x.dtype,
                grid,
                &[&products.address, &(products.stride as u32), outputs],
            )
        }
    }
}
