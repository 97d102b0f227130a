//! Adapters' low-rank factors on the card, and the kernels of `kernels/low_rank.cu`.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Device, Result, Tensor, bail};
use cudarc::driver::DeviceRepr;

use super::{
    CardArray, Gpu,
    array::View,
    gpu::{Address, Grid, WARP},
    memory::{Buffer, Purpose},
    plan::RUN_ROWS,
    product::Outputs,
};
use crate::{LowRankPart, LowRankSet, Updates};

/// The stacked parts of a matrix: query, key and value.
const MAX_PARTS: usize = 3;
const MAX_RANK: usize = 1024;
/// As in the kernels.
const MAX_RANKS: usize = MAX_PARTS * MAX_RANK;
/// A block of `low_rank_reduce` takes this many ranks, and ranks are padded to it.
const RANK_STEP: usize = 8;
/// A graph's grid cannot follow the rank. This covers three parts of rank 16 at once, and more in turns.
const REDUCE_BLOCKS: usize = 6;
const REDUCE_THREADS: usize = 16 * WARP;
const FINISH_THREADS: usize = 8 * WARP;

/// `Factors` in the kernels: an adapter's change to one matrix, or all zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Factors {
    /// `[parts, rank, inputs]`
    a: Address,
    /// `[outputs, rank]`, with zeros for the outputs between parts.
    b: Address,
    /// `f32` `[outputs]`, or 0.
    scale: Address,
    rank: u32,
    num_ranks: u32,
    /// The outputs at which they start. Past every output if there is none.
    later_parts: [u32; MAX_PARTS - 1],
    num_outputs: u32,
    unused: u32,
}

/// One allocation: the [`Factors`] for each matrix by its number, and then the numbers that they point to.
pub(crate) struct FactorTable {
    buffer: Buffer,
    dtype: DType,
}

/// A matrix's parts as [`Factors`] lays them out: `a`, `b`, and the scale if there is one.
fn dense_factors(parts: &[LowRankPart], rank: usize, dtype: DType) -> Result<Vec<Tensor>> {
    let (mut a, mut b, mut scales, mut num_outputs) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let ones = |len: usize| Tensor::ones(len, DType::F32, &Device::Cpu);
    for part in parts {
        let ((width, own_rank), gap) = (part.b.dims2()?, part.first_output - num_outputs);
        a.push(part.a.to_dtype(dtype)?.pad_with_zeros(0, 0, rank - own_rank)?);
        b.push(part.b.to_dtype(dtype)?.pad_with_zeros(1, 0, rank - own_rank)?.pad_with_zeros(0, gap, 0)?);
        scales.push(ones(gap)?);
        scales.push(part.scale.as_ref().map_or_else(|| ones(width), |scale| scale.to_dtype(DType::F32))?);
        num_outputs += gap + width;
    }
    let mut tensors = vec![Tensor::cat(&a, 0)?, Tensor::cat(&b, 0)?];
    if parts.iter().any(|part| part.scale.is_some()) {
        tensors.push(Tensor::cat(&scales, 0)?);
    }
    Ok(tensors)
}

impl FactorTable {
    /// Each matrix's parts ascend, and their shapes agree.
    pub fn new(gpu: &Arc<Gpu>, dtype: DType, matrices: &[Vec<LowRankPart>]) -> Result<Self> {
        let mut table = vec![Factors::zeroed(); matrices.len()];
        let (mut placed, mut len) = (Vec::new(), size_of_val(&table[..]));
        for (parts, factors) in matrices.iter().zip(&mut table).filter(|(parts, _)| !parts.is_empty()) {
            let rank = parts.iter().fold(0, |most, part| part.a.dims()[0].max(most));
            if rank > MAX_RANK || parts.len() > MAX_PARTS {
                bail!(
                    "a GPU takes adapters of rank {MAX_RANK} at most, in {MAX_PARTS} parts of a matrix, and this has \
                     rank {rank} in {}; merge it into its base with merge_and_unload",
                    parts.len()
                );
            }
            let rank = rank.next_multiple_of(RANK_STEP);
            let tensors = dense_factors(parts, rank, dtype)?;
            (factors.rank, factors.num_ranks) = (rank as u32, (parts.len() * rank) as u32);
            factors.num_outputs = tensors[1].dim(0)? as u32;
            factors.later_parts =
                [1, 2].map(|at| parts.get(at).map_or(u32::MAX, |it| it.first_output as u32));
            for (tensor, place) in
                tensors.into_iter().zip([&mut factors.a, &mut factors.b, &mut factors.scale])
            {
                let offset = len.next_multiple_of(256);
                (*place, len) =
                    (offset as Address, offset + tensor.elem_count() * tensor.dtype().size_in_bytes());
                placed.push((offset, tensor));
            }
        }

        let buffer = Buffer::new(gpu, len)?;
        placed.iter().try_for_each(|(offset, tensor)| buffer.write_tensor(*offset, tensor))?;
        let offsets = table.iter_mut().flat_map(|it| [&mut it.a, &mut it.b, &mut it.scale]);
        offsets.filter(|offset| **offset != 0).for_each(|offset| *offset += buffer.address);
        buffer.write(0, bytemuck::cast_slice(&table))?;
        Ok(Self { buffer, dtype })
    }

    pub(super) fn of(set: &LowRankSet) -> Result<&Self> {
        match &set.on_card {
            Some(table) => Ok(table),
            None => bail!("a matrix on a GPU needs its adapter there too"),
        }
    }

    pub(super) fn address(&self) -> Address {
        self.buffer.address
    }

    pub(super) fn num_bytes(&self) -> usize {
        self.buffer.len
    }
}

/// A matrix that adapters may change, as its products found it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Adaptable {
    pub number: usize,
    pub shape: (usize, usize),
    pub dtype: DType,
}

impl Adaptable {
    /// Whether the kernels may read this set's factors for it.
    pub fn check(self, set: &LowRankSet) -> Result<()> {
        set.change(self.number, self.shape)?;
        match FactorTable::of(set)?.dtype {
            dtype if dtype == self.dtype => Ok(()),
            dtype => bail!("an adapter in {dtype:?} does not fit a matrix in {:?}", self.dtype),
        }
    }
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

/// Queues `A x` for the rows that have an adapter. Gives `None` if the step is one in which none can.
pub(super) fn reduce(updates: Updates, shape: (usize, usize), x: &CardArray) -> Result<Option<Reduced>> {
    let adaptable = |number| Adaptable { number, shape, dtype: x.dtype };
    let (number, runs, tables, only, num_runs) = match updates {
        Updates::None => return Ok(None),
        Updates::Everywhere(set, number) => {
            adaptable(number).check(set)?;
            (number, 0, 0, FactorTable::of(set)?.address(), x.num_rows.div_ceil(RUN_ROWS))
        }
        Updates::OfRows(batch, number) | Updates::OfLogitRows(batch, number) => {
            let batch = batch.on_gpu()?;
            let Some([of_rows, of_logit_rows]) = batch.layout.runs else { return Ok(None) };
            let own = if matches!(updates, Updates::OfRows(..)) { of_rows } else { of_logit_rows };
            if own.tables.len != x.num_rows {
                bail!("the adapters of {} rows do not fit {}", own.tables.len, x.num_rows);
            }
            batch.check_adapters(adaptable(number))?;
            (number, batch.address(own.runs), batch.address(own.tables), 0, own.runs.len)
        }
    };
    let sums = x.temporary(Purpose::Reduced, (x.num_rows, MAX_RANKS), DType::F32)?;
    let (matrix, num_rows) = (number as u32, x.num_rows as u32);
    let updates = RowUpdates { runs, tables, only, reduced: sums.address(), matrix, num_rows };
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
