//! Weight matrices.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

use crate::{
    Activation, Backend, LowRank, Part, Precision, Rows, StagedBatch, cpu, gated, low_rank, quantize,
    reference, source::Segment,
};

/// Ranges of rows, ascending, each with the adapter that changes it.
type Updates<'a> = &'a [(Range<usize>, &'a LowRank)];

/// An immutable `[outputs, inputs]` matrix.
pub struct Matrix {
    shape: (usize, usize),
    form: Form,
    /// `f32` `[outputs]`.
    bias: Option<Tensor>,
}

enum Form {
    Packed(cpu::PackedMatrix),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::DeviceMatrix),
    Plain(Tensor),
}

impl Matrix {
    /// Loads parts, one below the other, piece by piece, so that no second copy is ever held. Floats are held as
    /// `dtype`.
    pub fn stack(backend: &Backend, dtype: DType, num_columns: usize, parts: &[Part]) -> Result<Self> {
        let segments = Segment::split(parts, num_columns)?;
        let shape = (parts.iter().map(|part| part.num_rows).sum(), num_columns);
        if shape.0 == 0 || shape.1 == 0 {
            bail!("a matrix of shape {shape:?} is empty");
        }
        let matrix = |form| Self { shape, form, bias: None };
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            return Ok(matrix(Form::Cuda(crate::cuda::DeviceMatrix::load(gpu, dtype, &segments)?)));
        }
        Ok(matrix(if num_columns.is_multiple_of(2) {
            Form::Packed(cpu::PackedMatrix::load(&backend.cpu, dtype, &segments)?)
        } else {
            Form::Plain(segments[0].floats(0..shape.0, DType::F32)?)
        }))
    }

    /// [`stack`](Self::stack) of one part of floats, which are quantized if `precision` says so.
    pub fn load(
        backend: &Backend,
        precision: Precision,
        (num_rows, num_columns): (usize, usize),
        read_rows: &(dyn Fn(Range<usize>) -> Result<Tensor> + Sync),
    ) -> Result<Self> {
        let stack =
            |rows: Rows| Self::stack(backend, precision.dtype, num_columns, &[Part { num_rows, rows }]);
        match precision.block_format(num_columns) {
            Some(format) => stack(Rows::Blocks(format, &|rows| quantize(format, &read_rows(rows)?))),
            None => stack(Rows::Floats(read_rows)),
        }
    }

    /// Adds `bias`, `[outputs]`, to every product.
    pub fn with_bias(self, backend: &Backend, bias: &Tensor) -> Result<Self> {
        let bias = bias
            .reshape(self.shape.0)?
            .to_dtype(DType::F32)?
            .force_contiguous()?
            .to_device(&backend.device)?;
        Ok(Self { bias: Some(bias), ..self })
    }

    /// `[rows, inputs]` → `[rows, outputs]`, both activations.
    pub fn project(&self, x: &Tensor) -> Result<Tensor> {
        self.project_adapted(x, &[])
    }

    /// [`project`](Self::project), with ranges of rows changed by adapters. The ranges ascend.
    pub fn project_adapted(&self, x: &Tensor, updates: Updates) -> Result<Tensor> {
        self.project_as(x, updates, x.dtype())
    }

    /// [`project`](Self::project) with an `f32` result: 16 bits are too coarse for logits.
    pub fn project_to_f32(&self, x: &Tensor) -> Result<Tensor> {
        self.project_adapted_to_f32(x, &[])
    }

    /// [`project_adapted`](Self::project_adapted) with an `f32` result.
    pub fn project_adapted_to_f32(&self, x: &Tensor, updates: Updates) -> Result<Tensor> {
        self.project_as(x, updates, DType::F32)
    }

    /// [`gated`] of [`project_adapted`](Self::project_adapted), which a GPU may do in one kernel.
    pub fn project_gated(
        &self,
        backend: &Backend,
        activation: Activation,
        x: &Tensor,
        updates: Updates,
    ) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let (Form::Cuda(matrix), []) = (&self.form, updates)
            && let Some(output) = matrix.try_project_gated(activation, x, self.bias.as_ref())?
        {
            return Ok(output);
        }
        gated(backend, activation, &self.project_adapted(x, updates)?)
    }

    /// On the CPU, `dtype` is always `f32`.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn project_as(&self, x: &Tensor, updates: Updates, dtype: DType) -> Result<Tensor> {
        let mut next_row = 0;
        for (rows, update) in updates {
            let fits = update.num_inputs == self.shape.1 && update.num_outputs <= self.shape.0;
            if !fits || rows.start < next_row || rows.end > x.dim(0)? {
                bail!("an adapter does not fit rows {rows:?} of a matrix of shape {:?}", self.shape);
            }
            next_row = rows.end;
        }
        let packed = updates.iter().filter_map(|(rows, update)| match &update.form {
            low_rank::Form::Packed(update) => Some((rows.clone(), update)),
            _ => None,
        });
        let y = match &self.form {
            Form::Packed(matrix) => matrix.project(x, &packed.collect::<Vec<_>>())?,
            #[cfg(feature = "cuda")]
            Form::Cuda(matrix) => {
                let updates = updates.iter().map(|(rows, update)| match &update.form {
                    low_rank::Form::Cuda(update) => Ok((rows.clone(), update)),
                    _ => bail!("a matrix on a GPU needs its adapter there too"),
                });
                return matrix.project(x, self.bias.as_ref(), &updates.collect::<Result<Vec<_>>>()?, dtype);
            }
            Form::Plain(weight) => reference::project(x, weight)?,
        };
        for (rows, update) in updates.iter().filter(|update| !update.0.is_empty()) {
            if let low_rank::Form::Plain(parts) = &update.form {
                let own = |all: &Tensor| all.narrow(0, rows.start, rows.len());
                y.slice_set(&reference::adapt(&own(x)?, &own(&y)?, parts)?.contiguous()?, 0, rows.start)?;
            }
        }
        self.bias.iter().try_fold(y, |y, bias| y.broadcast_add(bias))
    }

    /// The rows that the batch's tokens name, as `f32` `[rows, inputs]`.
    pub fn embed(&self, batch: &StagedBatch) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Form::Cuda(matrix) = &self.form {
            return matrix.embed(batch.on_gpu()?);
        }
        self.embed_tokens(batch.tokens())
    }

    /// [`embed`](Self::embed) of any tokens, which a CUDA graph cannot hold.
    pub fn embed_tokens(&self, tokens: &[u32]) -> Result<Tensor> {
        match &self.form {
            Form::Packed(matrix) => matrix.rows(tokens),
            #[cfg(feature = "cuda")]
            Form::Cuda(matrix) => matrix.embed_tokens(tokens),
            Form::Plain(weight) => reference::embed(weight, tokens),
        }
    }
}
