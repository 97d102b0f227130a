//! An adapter's low-rank changes to a model's matrices, and which rows of a product they apply to.

use std::{fmt, ops::Range};

use candle_core::{DType, Result, Tensor, bail};

use crate::{Backend, StagedBatch, cpu};

/// The change to a run of outputs, which become `(W x + B A x) * scale`.
#[derive(Clone)]
pub struct LowRankPart {
    pub first_output: usize,
    /// `[rank, inputs]`.
    pub a: Tensor,
    /// `[outputs, rank]`.
    pub b: Tensor,
    /// `[outputs]`.
    pub scale: Option<Tensor>,
}

/// The changes of one adapter. The model gives each of its matrices a number, the same for every adapter.
pub struct LowRankSet {
    changes: Vec<Option<LowRank>>,
    #[cfg(feature = "cuda")]
    pub(crate) on_card: Option<crate::cuda::FactorTable>,
}

/// The change to one matrix.
pub(crate) struct LowRank {
    num_inputs: usize,
    /// The end of the last part's outputs.
    num_outputs: usize,
    pub form: Form,
}

pub(crate) enum Form {
    Packed(cpu::PackedLowRank),
    Plain(Vec<LowRankPart>),
    /// In the set's table.
    #[cfg(feature = "cuda")]
    Cuda,
}

impl LowRankSet {
    /// Takes the parts for every matrix by its number, as CPU tensors of any float type, and holds them as `dtype`.
    pub fn new(backend: &Backend, dtype: DType, mut matrices: Vec<Vec<LowRankPart>>) -> Result<Self> {
        matrices.iter_mut().for_each(|parts| parts.sort_by_key(|part| part.first_output));
        let changes = matrices
            .iter()
            .map(|parts| (!parts.is_empty()).then(|| LowRank::new(backend, dtype, parts)).transpose());
        Ok(Self {
            changes: changes.collect::<Result<_>>()?,
            #[cfg(feature = "cuda")]
            on_card: (backend.gpu.as_ref())
                .map(|gpu| crate::cuda::FactorTable::new(gpu, dtype, &matrices))
                .transpose()?,
        })
    }

    /// The change to the matrix of that number and shape, if there is one.
    pub(crate) fn change(&self, matrix: usize, shape: (usize, usize)) -> Result<Option<&LowRank>> {
        let fits = |change: &LowRank| change.num_outputs <= shape.0 && change.num_inputs == shape.1;
        match self.changes.get(matrix) {
            Some(change) if change.as_ref().is_none_or(fits) => Ok(change.as_ref()),
            _ => bail!("an adapter does not fit matrix {matrix}, of shape {shape:?}"),
        }
    }
}

impl fmt::Debug for LowRankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "changes to {} matrices", self.changes.iter().flatten().count())
    }
}

impl LowRank {
    /// There are parts, and they ascend.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn new(backend: &Backend, dtype: DType, parts: &[LowRankPart]) -> Result<Self> {
        let (num_inputs, mut num_outputs) = (parts[0].a.dim(1)?, 0);
        for part in parts {
            let (width, rank) = part.b.dims2()?;
            let scale_fits = part.scale.as_ref().is_none_or(|scale| scale.dims() == [width]);
            if part.a.dims() != [rank, num_inputs] || part.first_output < num_outputs || !scale_fits {
                bail!("factors of shapes {:?} and {:?} do not fit together", part.a.dims(), part.b.dims());
            }
            num_outputs = part.first_output + width;
        }
        #[cfg(feature = "cuda")]
        if backend.is_gpu() {
            return Ok(Self { num_inputs, num_outputs, form: Form::Cuda });
        }
        let form = if num_inputs.is_multiple_of(2) {
            Form::Packed(cpu::PackedLowRank::new(dtype, parts)?)
        } else {
            let exact = |tensor: &Tensor| tensor.to_dtype(DType::F32);
            let parts = parts.iter().map(|part| {
                let (a, b, scale) = (exact(&part.a)?, exact(&part.b)?, part.scale.as_ref().map(exact));
                Ok(LowRankPart { first_output: part.first_output, a, b, scale: scale.transpose()? })
            });
            Form::Plain(parts.collect::<Result<_>>()?)
        };
        Ok(Self { num_inputs, num_outputs, form })
    }
}

/// Which adapters change which rows of a product.
#[derive(Clone, Copy)]
pub enum Updates<'a> {
    None,
    /// One set's change to the matrix of this number, on every row.
    Everywhere(&'a LowRankSet, usize),
    /// Those of the batch's sequences, for the matrix of this number.
    OfRows(&'a StagedBatch<'a>, usize),
    /// The same, for a product of only the batch's logit rows.
    OfLogitRows(&'a StagedBatch<'a>, usize),
}

impl<'a> Updates<'a> {
    /// The ranges of the `num_rows` rows that are changed, ascending, for a matrix of that shape.
    pub(crate) fn ranges(
        self,
        num_rows: usize,
        shape: (usize, usize),
    ) -> Result<Vec<(Range<usize>, &'a LowRank)>> {
        let (runs, matrix) = match self {
            Self::None => return Ok(Vec::new()),
            Self::Everywhere(set, matrix) => {
                return Ok(Vec::from_iter(set.change(matrix, shape)?.map(|change| (0..num_rows, change))));
            }
            Self::OfRows(batch, matrix) => (&batch.host.adapted_rows, matrix),
            Self::OfLogitRows(batch, matrix) => (&batch.host.adapted_logit_rows, matrix),
        };
        let mut ranges = Vec::new();
        for (rows, set) in runs {
            if rows.end > num_rows {
                bail!("an adapter's rows {rows:?} lie outside the {num_rows} there are");
            }
            ranges.extend(set.change(matrix, shape)?.map(|change| (rows.clone(), change)));
        }
        Ok(ranges)
    }
}
