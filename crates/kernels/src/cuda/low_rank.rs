//! Adapters' low-rank updates on the card.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor, bail, cuda::cudarc::driver::DeviceRepr};

use super::{
    blas,
    gpu::{Address, Gpu, Grid, address},
    pointwise::scale_and_shift,
    view::{View, per_column},
};
use crate::LowRankPart;

/// `MAX_ROWS` in `kernels/low_rank.cu`: the rows of one launch.
const LAUNCH_ROWS: usize = 64;
/// That kernel reads an adapter again for each row, so a longer range goes to cuBLAS.
const MAX_SINGLE_ROWS: usize = 16;
const THREADS: usize = 128;

/// `Part` in the kernel. Its ranks are rows of the stacked `a`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackedPart {
    b: Address,
    scale: Address,
    first_output: u32,
    num_outputs: u32,
    first_rank: u32,
    rank: u32,
}

/// `Update` in the kernel: a row, and the adapter that changes it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Update {
    a: Address,
    parts: Address,
    num_parts: u32,
    rank: u32,
    row: u32,
}

#[repr(C)]
struct Updates([Update; LAUNCH_ROWS]);

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Updates {}

struct Part {
    outputs: Range<usize>,
    ranks: Range<usize>,
    b: Tensor,
    scale: Option<Tensor>,
}

pub(crate) struct DeviceLowRank {
    /// Every part's `a`, stacked, so that one product serves all.
    a: Tensor,
    parts: Vec<Part>,
    /// A [`PackedPart`] for each.
    packed: Tensor,
}

impl DeviceLowRank {
    /// The parts' shapes agree.
    pub fn new(gpu: &Gpu, dtype: DType, parts: &[LowRankPart]) -> Result<Self> {
        let on_card =
            |tensor: &Tensor, dtype| tensor.to_dtype(dtype)?.force_contiguous()?.to_device(&gpu.device);
        let (mut stacked, mut own, mut packed, mut first_rank) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for LowRankPart { first_output, a, b, scale } in parts {
            let (num_outputs, rank) = b.dims2()?;
            let part = Part {
                outputs: *first_output..first_output + num_outputs,
                ranks: first_rank..first_rank + rank,
                b: on_card(b, dtype)?,
                scale: scale.as_ref().map(|scale| on_card(scale, DType::F32)).transpose()?,
            };
            packed.push(PackedPart {
                b: address(&part.b)?,
                scale: per_column(part.scale.as_ref().map(View::of).transpose()?, num_outputs)?,
                first_output: *first_output as u32,
                num_outputs: num_outputs as u32,
                first_rank: first_rank as u32,
                rank: rank as u32,
            });
            stacked.push(a.to_dtype(dtype)?);
            own.push(part);
            first_rank += rank;
        }
        let packed = Tensor::new(bytemuck::cast_slice::<_, u32>(&packed), &gpu.device)?;
        Ok(Self { a: on_card(&Tensor::cat(&stacked, 0)?, dtype)?, parts: own, packed })
    }

    fn apply_to_many(&self, gpu: &Gpu, x: View, output: View) -> Result<()> {
        let reduced = gpu.uninitialised((x.num_rows, self.a.dim(0)?), x.dtype)?;
        let reduced = View::of(&reduced)?;
        blas::multiply(gpu, x, View::of(&self.a)?, 0.0, reduced)?;
        for Part { outputs, ranks, b, scale } in &self.parts {
            let output = output.columns(outputs.clone())?;
            blas::multiply(gpu, reduced.columns(ranks.clone())?, View::of(b)?, 1.0, output)?;
            if let Some(scale) = scale {
                scale_and_shift(gpu, output, Some(View::of(scale)?), None, output)?;
            }
        }
        Ok(())
    }
}

/// Makes those rows of `output`, which holds `W x`, into `(W x + B A x) * scale`.
pub(super) fn apply(
    gpu: &Gpu,
    updates: &[(Range<usize>, &DeviceLowRank)],
    x: &Tensor,
    output: &Tensor,
) -> Result<()> {
    let (x, output, mut single_rows) = (View::of(x)?, View::of(output)?, Vec::new());
    for (rows, update) in updates {
        let (a, own_x, own_output) =
            (View::of(&update.a)?, x.rows(rows.clone())?, output.rows(rows.clone())?);
        if (a.dtype, a.width) != (x.dtype, x.width)
            || update.parts.iter().any(|part| part.outputs.end > output.width)
        {
            bail!("a low-rank update does not fit a matrix of {:?} [{}, {}]", x.dtype, output.width, x.width);
        }
        if rows.len() > MAX_SINGLE_ROWS {
            update.apply_to_many(gpu, own_x, own_output)?;
            continue;
        }
        let (parts, num_parts, rank) =
            (address(&update.packed)?, update.parts.len() as u32, a.num_rows as u32);
        single_rows.extend(rows.clone().map(|row| Update {
            a: a.address,
            parts,
            num_parts,
            rank,
            row: row as u32,
        }));
    }

    for rows in single_rows.chunks(LAUNCH_ROWS) {
        let updates = Updates(std::array::from_fn(|index| rows.get(index).copied().unwrap_or_default()));
        let max_rank = rows.iter().fold(0, |most, row| row.rank.max(most));
        let sums = gpu.uninitialised((rows.len(), max_rank as usize), DType::F32)?;
        let grid =
            |num_blocks| Grid { blocks: (num_blocks, rows.len()), num_threads: THREADS, shared_bytes: 0 };
        let (reduced, is_f32) = (address(&sums)?, u32::from(output.dtype == DType::F32));
        // SAFETY: the rows, the inputs and the outputs were checked.
        unsafe {
            gpu.launch(
                "low_rank_reduce",
                x.dtype,
                grid(max_rank as usize),
                &[&updates, &x.address, &(x.width as u32), &reduced],
            )?;
            gpu.launch(
                "low_rank_expand",
                x.dtype,
                grid(output.width.div_ceil(THREADS)),
                &[&updates, &reduced, &max_rank, &output.address, &(output.width as u32), &is_f32],
            )?;
        }
    }
    Ok(())
}
