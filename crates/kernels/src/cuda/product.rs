//! What our own products share, as `kernels/product.cuh` does: where sums go, and what happens to them first.

use candle_core::{DType, Result, bail};
use cudarc::driver::DeviceRepr;

use super::{
    array::View,
    gpu::{Address, Grid, WARP},
    low_rank::RowUpdates,
    pointwise::gate_code,
};
use crate::spec::Activation;

/// What turns `W x` into a layer's result: `(W x + B A x) * scale + bias`, and then the gate.
#[derive(Clone, Copy, Default)]
pub(super) struct Epilogue {
    pub updates: Option<RowUpdates>,
    /// `f32`, for every output of the whole matrix, or 0.
    pub bias: Address,
    /// With one, the product is `gate | up`, and the result is half as wide.
    pub gate: Option<Activation>,
}

/// `Outputs` in the kernels.
#[repr(C)]
pub(super) struct Outputs {
    to: Address,
    bias: Address,
    updates: RowUpdates,
    num_rows: u32,
    num_outputs: u32,
    stride: u32,
    first_output: u32,
    is_f32: u32,
    gate: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Outputs {}

impl Outputs {
    /// For the product of `x` with weights of this shape, which start at `first_output` of their matrix.
    pub fn new(
        x: View,
        shape: (usize, usize),
        first_output: usize,
        epilogue: Epilogue,
        to: View,
    ) -> Result<Self> {
        let num_products = to.width * if epilogue.gate.is_some() { 2 } else { 1 };
        let fits = shape == (num_products, x.width) && x.num_rows == to.num_rows && x.stride == x.width;
        if !fits || ![x.dtype, DType::F32].contains(&to.dtype) {
            bail!("{x:?} times the transpose of a matrix of shape {shape:?} does not give {to:?}");
        }
        Ok(Self::at(to, first_output, epilogue))
    }

    /// For a product whose shape the caller checks.
    pub fn at(to: View, first_output: usize, epilogue: Epilogue) -> Self {
        Self {
            to: to.address,
            bias: epilogue.bias,
            updates: epilogue.updates.unwrap_or_default(),
            num_rows: to.num_rows as u32,
            num_outputs: to.width as u32,
            stride: to.stride as u32,
            first_output: first_output as u32,
            is_f32: u32::from(to.dtype == DType::F32),
            gate: gate_code(epilogue.gate),
        }
    }

    pub fn width(&self) -> usize {
        self.num_outputs as usize
    }
}

/// What one block of a product takes, which is also in its kernel's name.
#[derive(Clone, Copy)]
pub(super) struct BlockShape {
    pub matrix_rows: usize,
    pub input_rows: usize,
}

impl BlockShape {
    pub fn name(self) -> String {
        format!("{}x{}", self.matrix_rows, self.input_rows)
    }

    pub fn grid(self, num_input_rows: usize, num_matrix_rows: usize, num_warps: usize) -> Grid {
        Grid {
            blocks: (num_input_rows.div_ceil(self.input_rows), num_matrix_rows.div_ceil(self.matrix_rows)),
            num_threads: num_warps * WARP,
            shared_bytes: num_warps * self.matrix_rows * self.input_rows * size_of::<f32>(),
        }
    }
}
