//! Parts of tensors on the card, as kernels address them.

use std::{marker::PhantomData, ops::Range};

use candle_core::{DType, Result, Tensor, bail};

use super::gpu::{Address, operand};

/// A rectangle of a live tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct View<'a> {
    pub address: Address,
    pub dtype: DType,
    pub num_rows: usize,
    pub width: usize,
    /// The elements from one row to the next.
    pub stride: usize,
    tensor: PhantomData<&'a Tensor>,
}

impl<'a> View<'a> {
    /// All of a contiguous matrix. A vector is one row.
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        let (num_rows, width) = if tensor.rank() == 1 { (1, tensor.dim(0)?) } else { tensor.dims2()? };
        let (dtype, address) = (tensor.dtype(), operand(tensor, tensor.dims(), tensor.dtype())?);
        Ok(Self { address, dtype, num_rows, width, stride: width, tensor: PhantomData })
    }

    pub fn rows(self, rows: Range<usize>) -> Result<Self> {
        if rows.start > rows.end || rows.end > self.num_rows {
            bail!("rows {rows:?} lie outside the {} there are", self.num_rows);
        }
        Ok(Self { address: self.element(rows.start * self.stride), num_rows: rows.len(), ..self })
    }

    pub fn columns(self, columns: Range<usize>) -> Result<Self> {
        if columns.start > columns.end || columns.end > self.width {
            bail!("columns {columns:?} lie outside the {} there are", self.width);
        }
        Ok(Self { address: self.element(columns.start), width: columns.len(), ..self })
    }

    fn element(self, index: usize) -> Address {
        self.address + (index * self.dtype.size_in_bytes()) as u64
    }

    /// Its powers of two are the numbers of elements that a kernel may move at a time.
    pub fn alignment(self) -> usize {
        (self.address as usize / self.dtype.size_in_bytes()) | self.width | self.stride
    }

    /// Whether this can take `x` times the transpose of `weight`, as it is or in `f32`.
    pub fn check_product(self, x: View, weight: View) -> Result<()> {
        let fits = (x.width, self.num_rows, self.width) == (weight.width, x.num_rows, weight.num_rows);
        if !fits || x.dtype != weight.dtype || ![x.dtype, DType::F32].contains(&self.dtype) {
            let [x, weight, output] =
                [x, weight, self].map(|view| format!("{:?} [{}, {}]", view.dtype, view.num_rows, view.width));
            bail!("{x} times the transpose of {weight} does not give {output}");
        }
        Ok(())
    }
}

/// The address of an `f32` row with a number for each of `width` columns, or 0 without one.
pub(super) fn per_column(row: Option<View>, width: usize) -> Result<Address> {
    match row {
        Some(row) if (row.dtype, row.num_rows, row.width) != (DType::F32, 1, width) => {
            bail!("a CUDA kernel needs F32 [{width}], not {:?} [{}]", row.dtype, row.width)
        }
        _ => Ok(row.map_or(0, |row| row.address)),
    }
}
