//! Launches the kernels of `kernels/encoding.cu`.

use candle_core::{DType, Result};

use super::{
    CardArray,
    gpu::{Grid, WARP},
    pointwise::spread,
};
use crate::spec::{Norm, Unary};

pub(crate) fn layer_norm(
    norm: Norm<CardArray>,
    bias: &CardArray,
    x: &CardArray,
    dtype: DType,
) -> Result<CardArray> {
    let CardArray { num_rows, width, .. } = *x;
    let [weight, bias] = [norm.weight, bias].map(|vector| vector.operand((1, width), DType::F32));
    let (from, output) = (x.operand((num_rows, width), DType::F32)?, x.sibling(num_rows, width, dtype)?);
    let grid = Grid { blocks: (num_rows, 1), num_threads: 4 * WARP, shared_bytes: 0 };
    let (weight, bias, to, width) = (weight?, bias?, output.address(), width as u32);
    // SAFETY: the shapes were checked.
    unsafe { x.gpu().launch("layer_norm", dtype, grid, &[&from, &weight, &bias, &to, &width, &norm.eps]) }?;
    Ok(output)
}

pub(crate) fn map(function: Unary, x: &CardArray) -> Result<CardArray> {
    let CardArray { num_rows, width, dtype, .. } = *x;
    // `Unary` in the kernel.
    let (kind, least, most) = match function {
        Unary::Gelu => (0_u32, 0.0, 0.0),
        Unary::GeluTanh => (1, 0.0, 0.0),
        Unary::Clamp(least, most) => (2, least, most),
    };
    let (output, grid) = (x.sibling(num_rows, width, dtype)?, spread(num_rows, width));
    let (from, to, width) = (x.address(), output.address(), width as u32);
    // SAFETY: both have that shape.
    unsafe { x.gpu().launch("map", dtype, grid, &[&from, &to, &width, &kind, &least, &most]) }?;
    Ok(output)
}
