//! Weight matrices.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::{
    Array, Backend, StagedBatch, Updates, cpu, gated,
    low_rank::LowRank,
    reference,
    spec::{Activation, Part, Precision, Rows, Segment, quantize},
};

/// An immutable `[outputs, inputs]` matrix.
pub struct Matrix {
    shape: (usize, usize),
    form: Form,
    /// `f32` `[outputs]`.
    bias: Option<Array>,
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
            Form::Packed(cpu::PackedMatrix::load(&backend.cpu, dtype, &[segments])?)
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
        let bias = Array::upload(backend, &bias.reshape(self.shape.0)?, DType::F32)?;
        Ok(Self { bias: Some(bias), ..self })
    }

    pub fn num_outputs(&self) -> usize {
        self.shape.0
    }

    /// `[rows, inputs]` → `[rows, outputs]`, both activations.
    pub fn project(&self, x: &Array, updates: Updates) -> Result<Array> {
        self.project_as(x, updates, x.dtype())
    }

    /// [`project`](Self::project) with a result of `dtype`, which is that of `x` or `f32`.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn project_as(&self, x: &Array, updates: Updates, dtype: DType) -> Result<Array> {
        #[cfg(feature = "cuda")]
        if let Form::Cuda(_) = &self.form {
            let output = x.on_card()?.sibling(x.dims().0, self.shape.0, dtype)?.into();
            self.project_into(x, updates, &output, 0)?;
            return Ok(output);
        }
        self.project_on_host(x.on_host()?, updates).map(Array::from)
    }

    /// [`project`](Self::project) into the columns of `output` from `first_column`.
    pub fn project_into(
        &self,
        x: &Array,
        updates: Updates,
        output: &Array,
        first_column: usize,
    ) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Form::Cuda(matrix) = &self.form {
            let output = output.on_card()?.view().columns(first_column..first_column + self.shape.0)?;
            return matrix.project(x.on_card()?, self.bias_on_card()?, updates.on_card()?, None, output);
        }
        output.on_host()?.slice_set(&self.project_on_host(x.on_host()?, updates)?, 1, first_column)
    }

    /// [`project`](Self::project) to `f32` `[rows, width]`, since 16 bits are too coarse for logits. Tokens past the
    /// matrix's get -inf. A pass may call this once: on a GPU all its results are in one place.
    pub fn project_to_logits(&self, x: &Array, updates: Updates, width: usize) -> Result<Array> {
        let logits: Array = match &self.form {
            #[cfg(feature = "cuda")]
            Form::Cuda(_) => x.on_card()?.logits(width)?.into(),
            _ if width == self.shape.0 => return self.project(x, updates),
            _ => Tensor::zeros((x.dims().0, width), DType::F32, &Device::Cpu)?.into(),
        };
        self.project_into(x, updates, &logits, 0)?;
        logits.forbid_from(self.shape.0)?;
        Ok(logits)
    }

    /// [`gated`] of [`project`](Self::project), which a GPU may do in one kernel.
    pub fn project_gated(
        &self,
        backend: &Backend,
        activation: Activation,
        x: &Array,
        updates: Updates,
    ) -> Result<Array> {
        #[cfg(feature = "cuda")]
        if let Form::Cuda(matrix) = &self.form {
            let x = x.on_card()?;
            let output = x.sibling(x.num_rows, self.shape.0 / 2, x.dtype)?;
            matrix.project(x, self.bias_on_card()?, updates.on_card()?, Some(activation), output.view())?;
            return Ok(output.into());
        }
        gated(backend, activation, &self.project(x, updates)?)
    }

    #[cfg(feature = "cuda")]
    fn bias_on_card(&self) -> Result<Option<&crate::cuda::CardArray>> {
        self.bias.as_ref().map(Array::on_card).transpose()
    }

    fn project_on_host(&self, x: &Tensor, updates: Updates) -> Result<Tensor> {
        let (mut packed, mut plain) = (Vec::new(), Vec::new());
        for (rows, change) in updates.ranges(x.dim(0)?, self.shape)? {
            match change {
                LowRank::Packed(change) => packed.push((rows, change)),
                LowRank::Plain(parts) => plain.push((rows, parts)),
            }
        }
        let y = match &self.form {
            Form::Packed(matrix) => matrix.project(x, &packed)?,
            Form::Plain(weight) => reference::project(x, weight)?,
            #[cfg(feature = "cuda")]
            Form::Cuda(_) => bail!("a matrix on a GPU needs its input there too"),
        };
        for (rows, parts) in plain {
            let own = |all: &Tensor| all.narrow(0, rows.start, rows.len());
            y.slice_set(&reference::adapt(&own(x)?, &own(&y)?, parts)?.contiguous()?, 0, rows.start)?;
        }
        self.bias.iter().try_fold(y, |y, bias| y.broadcast_add(bias.on_host()?))
    }

    /// The rows that the batch's tokens name, as `f32` `[rows, inputs]`. Tokens are below `num_tokens`. Those that the
    /// matrix lacks, which an adapter has added, get its last row.
    pub fn embed(&self, batch: &StagedBatch, num_tokens: usize) -> Result<Array> {
        let known = || {
            batch.host.sequences.check_tokens(num_tokens)?;
            Result::Ok(Vec::from_iter(batch.tokens().iter().map(|&id| id.min(self.shape.0 as u32 - 1))))
        };
        match &self.form {
            Form::Packed(matrix) => matrix.rows(&known()?).map(Array::from),
            Form::Plain(weight) => reference::embed(weight, &known()?).map(Array::from),
            #[cfg(feature = "cuda")]
            Form::Cuda(matrix) => matrix.embed(batch.on_gpu()?, num_tokens).map(Array::from),
        }
    }
}
