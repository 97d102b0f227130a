//! Weight matrices.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use crate::{Backend, Precision, StagedBatch, cpu, reference};

/// Gives rows of a matrix as a CPU tensor of any float type. It may be called from several threads.
pub(crate) type ReadRows<'a> = &'a (dyn Fn(Range<usize>) -> Result<Tensor> + Sync);

/// An immutable `[outputs, inputs]` matrix.
pub struct Matrix(Form);

enum Form {
    Packed(cpu::PackedMatrix),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::DeviceMatrix),
    Plain(Tensor),
}

impl Matrix {
    /// Loads a matrix piece by piece, so that no second copy of it is ever held.
    pub fn load(
        backend: &Backend,
        precision: Precision,
        (num_rows, num_columns): (usize, usize),
        read_rows: ReadRows,
    ) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            let matrix = crate::cuda::DeviceMatrix::load(gpu, precision, (num_rows, num_columns), read_rows)?;
            return Ok(Self(Form::Cuda(matrix)));
        }
        if num_columns.is_multiple_of(2) {
            let packed = cpu::PackedMatrix::load(&backend.cpu, precision, num_rows, num_columns, read_rows)?;
            return Ok(Self(Form::Packed(packed)));
        }
        Ok(Self(Form::Plain(read_rows(0..num_rows)?.to_dtype(DType::F32)?)))
    }

    /// `[rows, inputs]` → `[rows, outputs]`, both activations.
    pub fn project(&self, x: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Form::Packed(matrix) => matrix.project(x),
            #[cfg(feature = "cuda")]
            Form::Cuda(matrix) => matrix.project(x, x.dtype()),
            Form::Plain(weight) => reference::project(x, weight),
        }
    }

    /// [`project`](Self::project) with an `f32` result: 16 bits are too coarse for logits.
    pub fn project_to_f32(&self, x: &Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Form::Cuda(matrix) = &self.0 {
            return matrix.project(x, DType::F32);
        }
        self.project(x)
    }

    /// The rows that the batch's tokens name, as `f32` `[rows, inputs]`.
    pub fn embed(&self, batch: &StagedBatch) -> Result<Tensor> {
        match &self.0 {
            Form::Packed(matrix) => matrix.rows(&batch.host.tokens),
            #[cfg(feature = "cuda")]
            Form::Cuda(matrix) => matrix.embed(batch.on_gpu()?),
            Form::Plain(weight) => reference::embed(weight, &batch.host.tokens),
        }
    }
}
