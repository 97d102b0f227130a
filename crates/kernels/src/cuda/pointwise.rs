//! Launches the kernels of `kernels/pointwise.cu`.

use candle_core::{DType, Result, Tensor, bail, cuda::cudarc::driver::DeviceRepr};

use super::{
    gpu::{Address, Gpu, Grid, WARP, address, operand},
    view::{View, per_column},
};
use crate::{Activation, RmsNorm};

/// The elements that a thread moves at a time.
const VECTOR: usize = 8;

/// Several blocks a row, so that even one row keeps many multiprocessors busy.
fn spread(num_rows: usize, width: usize) -> Grid {
    let num_threads = 4 * WARP;
    Grid { blocks: (num_rows, width.div_ceil(num_threads * VECTOR)), num_threads, shared_bytes: 0 }
}

/// Adds `delta` to `hidden`, and normalises the sum. `hidden` is `f32`, or of the result's `dtype`.
pub(crate) fn add_rms_norm(
    gpu: &Gpu,
    hidden: &Tensor,
    delta: Option<&Tensor>,
    norm: &RmsNorm,
    dtype: DType,
) -> Result<Tensor> {
    let (num_rows, width) = hidden.dims2()?;
    let (name, hidden_dtype) =
        if hidden.dtype() == dtype { ("rms_norm", dtype) } else { ("add_rms_norm", DType::F32) };
    let hidden = operand(hidden, &[num_rows, width], hidden_dtype)?;
    let delta = delta.map_or(Ok(0), |delta| operand(delta, &[num_rows, width], dtype))?;
    let weight = operand(&norm.weight, &[width], DType::F32)?;
    let output = gpu.uninitialised((num_rows, width), dtype)?;
    let num_threads = width.div_ceil(VECTOR).next_multiple_of(WARP).min(512);
    let grid = Grid { blocks: (num_rows, 1), num_threads, shared_bytes: 0 };
    // SAFETY: the operands' shapes were checked.
    unsafe {
        gpu.launch(
            name,
            dtype,
            grid,
            &[&hidden, &delta, &weight, &address(&output)?, &(width as u32), &norm.eps],
        )
    }?;
    Ok(output)
}

/// `Gate` in `kernels/common.cuh`.
pub(super) fn gate_code(gate: Option<Activation>) -> u32 {
    match gate {
        None => 0,
        Some(Activation::Silu) => 1,
        Some(Activation::GeluTanh) => 2,
    }
}

pub(crate) fn gated(gpu: &Gpu, activation: Activation, gate_up: &Tensor) -> Result<Tensor> {
    let (num_rows, width, dtype) = (gate_up.dim(0)?, gate_up.dim(1)? / 2, gate_up.dtype());
    let gate_up = operand(gate_up, &[num_rows, 2 * width], dtype)?;
    let output = gpu.uninitialised((num_rows, width), dtype)?;
    let (grid, gate) = (spread(num_rows, width), gate_code(Some(activation)));
    // SAFETY: the operand's shape was checked.
    unsafe { gpu.launch("gated", dtype, grid, &[&gate_up, &address(&output)?, &(width as u32), &gate]) }?;
    Ok(output)
}

/// `RowCopy` in the kernel.
#[repr(C)]
struct RowCopy {
    source: Address,
    indices: Address,
    output: Address,
    scale: Address,
    bias: Address,
    source_stride: u32,
    output_stride: u32,
    width: u32,
    alignment: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for RowCopy {}

/// `output = source * scale + bias`, column by column. The two may be the same.
pub(super) fn scale_and_shift(
    gpu: &Gpu,
    source: View,
    scale: Option<View>,
    bias: Option<View>,
    output: View,
) -> Result<()> {
    if source.num_rows != output.num_rows {
        bail!("cannot copy {} rows to {}", source.num_rows, output.num_rows);
    }
    // SAFETY: the rows are taken in order, and there are as many.
    unsafe { copy_rows(gpu, source, 0, [scale, bias], output) }
}

/// Copies rows of `source` to a new tensor. Unlike candle's indexing, this uploads nothing.
///
/// # Safety
/// `indices` holds `num_rows` indices of the source's rows.
pub(super) unsafe fn gather(
    gpu: &Gpu,
    source: &Tensor,
    indices: Address,
    num_rows: usize,
    dtype: DType,
) -> Result<Tensor> {
    let output = gpu.uninitialised((num_rows, source.dim(1)?), dtype)?;
    // SAFETY: as the caller promises.
    unsafe { copy_rows(gpu, View::of(source)?, indices, [None; 2], View::of(&output)?) }?;
    Ok(output)
}

/// # Safety
/// `indices` names a row of `source` for each of `output`, or is 0 and `source` has as many.
unsafe fn copy_rows(
    gpu: &Gpu,
    source: View,
    indices: Address,
    [scale, bias]: [Option<View>; 2],
    output: View,
) -> Result<()> {
    let name = match output.dtype {
        _ if source.width != output.width => {
            bail!("cannot copy {} columns to {}", source.width, output.width)
        }
        dtype if dtype == source.dtype => "copy_rows",
        DType::F32 => "copy_rows_to_f32",
        dtype => bail!("cannot copy {:?} to {dtype:?}", source.dtype),
    };
    let views = [Some(source), Some(output), scale, bias].into_iter().flatten();
    let copy = RowCopy {
        source: source.address,
        indices,
        output: output.address,
        scale: per_column(scale, output.width)?,
        bias: per_column(bias, output.width)?,
        source_stride: source.stride as u32,
        output_stride: output.stride as u32,
        width: output.width as u32,
        alignment: views.fold(0, |all, view| all | view.alignment()) as u32,
    };
    // SAFETY: the widths were checked, and the caller vouches for the rows.
    unsafe { gpu.launch(name, source.dtype, spread(output.num_rows, output.width), &[&copy]) }
}
