//! Launches the kernels of `kernels/pointwise.cu`.

use candle_core::{DType, Result, Tensor, bail};

use super::gpu::{Address, Gpu, Grid, address, operand};
use crate::RmsNorm;

const WARP: usize = 32;
/// The elements that a thread moves at a time.
const VECTOR: usize = 8;

/// Several blocks a row, so that even one row keeps many multiprocessors busy.
fn spread(num_rows: usize, width: usize) -> Grid {
    let num_threads = 4 * WARP;
    Grid { blocks: (num_rows, width.div_ceil(num_threads * VECTOR)), num_threads, shared_bytes: 0 }
}

pub(crate) fn add_rms_norm(
    gpu: &Gpu,
    hidden: &mut Tensor,
    delta: Option<&Tensor>,
    norm: &RmsNorm,
    dtype: DType,
) -> Result<Tensor> {
    let (num_rows, width) = hidden.dims2()?;
    let hidden = operand(hidden, &[num_rows, width], DType::F32)?;
    let delta = delta.map_or(Ok(0), |delta| operand(delta, &[num_rows, width], dtype))?;
    let weight = operand(&norm.weight, &[width], DType::F32)?;
    let output = gpu.uninitialised((num_rows, width), dtype)?;
    let num_threads = width.div_ceil(VECTOR).next_multiple_of(WARP).min(512);
    let grid = Grid { blocks: (num_rows, 1), num_threads, shared_bytes: 0 };
    let kernel = gpu.kernel("add_rms_norm", dtype)?;
    // SAFETY: the operands' shapes were checked.
    unsafe {
        kernel.launch(grid, &[&hidden, &delta, &weight, &address(&output)?, &(width as u32), &norm.eps])
    }?;
    Ok(output)
}

pub(crate) fn swiglu(gpu: &Gpu, gate_up: &Tensor) -> Result<Tensor> {
    let (num_rows, width, dtype) = (gate_up.dim(0)?, gate_up.dim(1)? / 2, gate_up.dtype());
    let gate_up = operand(gate_up, &[num_rows, 2 * width], dtype)?;
    let output = gpu.uninitialised((num_rows, width), dtype)?;
    let kernel = gpu.kernel("swiglu", dtype)?;
    // SAFETY: the operand's shape was checked.
    unsafe { kernel.launch(spread(num_rows, width), &[&gate_up, &address(&output)?, &(width as u32)]) }?;
    Ok(output)
}

/// Copies rows of `source` to a `[num_rows, width]` tensor, which is `f32` or of the source's format. Unlike
/// candle's indexing, this uploads nothing.
///
/// # Safety
/// `indices` holds `num_rows` indices of the source's rows, or is 0 to take its first rows.
pub(super) unsafe fn gather(
    gpu: &Gpu,
    source: &Tensor,
    indices: Address,
    (num_rows, width): (usize, usize),
    dtype: DType,
) -> Result<Tensor> {
    let stride = source.dim(1)?;
    let name = match dtype {
        _ if width > stride => bail!("cannot take {width} columns of {stride}"),
        _ if dtype == source.dtype() => "gather",
        DType::F32 => "gather_to_f32",
        _ => bail!("cannot gather {:?} into {dtype:?}", source.dtype()),
    };
    let kernel = gpu.kernel(name, source.dtype())?;
    let source = operand(source, &[source.dim(0)?, stride], source.dtype())?;
    let output = gpu.uninitialised((num_rows, width), dtype)?;
    let grid = spread(num_rows, width);
    // SAFETY: the widths were checked, and the caller vouches for the rows.
    unsafe {
        kernel.launch(grid, &[&source, &(stride as u32), &indices, &address(&output)?, &(width as u32)])
    }?;
    Ok(output)
}
