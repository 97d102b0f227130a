//! Launches `kernels/gemv.cu`: a few rows times a matrix of 16-bit floats, with its bias and its gate.

use candle_core::{DType, Result, bail, cuda::cudarc::driver::DeviceRepr};

use super::{
    gpu::{Address, Gpu, Grid, WARP},
    pointwise::gate_code,
    view::{View, per_column},
};
use crate::Activation;

/// `Product` in the kernel.
#[repr(C)]
struct Product {
    weight: Address,
    x: Address,
    bias: Address,
    output: Address,
    num_rows: u32,
    num_inputs: u32,
    num_outputs: u32,
    stride: u32,
    is_f32: u32,
    gate: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Product {}

/// Whether the kernel takes these operands, and the tile sizes prefer it to cuBLAS.
pub(super) fn suits(gpu: &Gpu, x: View, weight: View) -> bool {
    x.num_rows <= gpu.tiles().gemv_rows && can_read(x) && can_read(weight)
}

fn can_read(view: View) -> bool {
    view.dtype != DType::F32 && view.stride == view.width && view.alignment().is_multiple_of(8)
}

/// `output = x * weightᵀ + bias`. With a `gate`, that product is `gate | up`, and `output` is half as wide.
pub(super) fn multiply(
    gpu: &Gpu,
    x: View,
    weight: View,
    bias: Option<View>,
    gate: Option<Activation>,
    output: View,
) -> Result<()> {
    let (tiles, num_halves) = (gpu.tiles(), if gate.is_some() { 2 } else { 1 });
    output.check_product(x, weight.rows(0..weight.num_rows / num_halves)?)?;
    if !can_read(x) || !can_read(weight) || !weight.num_rows.is_multiple_of(num_halves) {
        bail!("the small product cannot read {x:?} and {weight:?}");
    }
    let product = Product {
        weight: weight.address,
        x: x.address,
        bias: per_column(bias, weight.num_rows)?,
        output: output.address,
        num_rows: x.num_rows as u32,
        num_inputs: x.width as u32,
        num_outputs: output.width as u32,
        stride: output.stride as u32,
        is_f32: u32::from(output.dtype == DType::F32),
        gate: gate_code(gate),
    };
    let padded_rows = x.num_rows.next_multiple_of(8);
    let grid = Grid {
        blocks: (weight.num_rows.div_ceil(tiles.gemv_outputs), 1),
        num_threads: tiles.gemv_warps * WARP,
        shared_bytes: tiles.gemv_warps * tiles.gemv_outputs * padded_rows * size_of::<f32>(),
    };
    // SAFETY: the shapes were checked, and there is no kernel for more rows than it can hold.
    unsafe { gpu.launch(&format!("gemv_{}x{padded_rows}", tiles.gemv_outputs), x.dtype, grid, &[&product]) }
}
