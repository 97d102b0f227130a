//! An adapter's change to one matrix.

use candle_core::{DType, Result, Tensor, bail};

use crate::{Backend, cpu};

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

pub struct LowRank {
    pub(crate) num_inputs: usize,
    /// The end of the last part's outputs.
    pub(crate) num_outputs: usize,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    Packed(cpu::PackedLowRank),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::DeviceLowRank),
    Plain(Vec<LowRankPart>),
}

impl LowRank {
    /// Takes CPU tensors of any float type, and holds them as `dtype`.
    pub fn new(backend: &Backend, dtype: DType, parts: &[LowRankPart]) -> Result<Self> {
        let mut parts = parts.to_vec();
        parts.sort_by_key(|part| part.first_output);
        let Some(first) = parts.first() else { bail!("a low-rank change needs a part") };
        let (num_inputs, mut num_outputs) = (first.a.dim(1)?, 0);
        for part in &parts {
            let (width, rank) = part.b.dims2()?;
            let scale_fits = part.scale.as_ref().is_none_or(|scale| scale.dims() == [width]);
            if part.a.dims() != [rank, num_inputs] || part.first_output < num_outputs || !scale_fits {
                bail!("factors of shapes {:?} and {:?} do not fit together", part.a.dims(), part.b.dims());
            }
            num_outputs = part.first_output + width;
        }
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &backend.gpu {
            let form = Form::Cuda(crate::cuda::DeviceLowRank::new(gpu, dtype, &parts)?);
            return Ok(Self { num_inputs, num_outputs, form });
        }
        let form = if num_inputs.is_multiple_of(2) {
            Form::Packed(cpu::PackedLowRank::new(dtype, &parts)?)
        } else {
            let place = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.to_device(&backend.device);
            let parts = parts.iter().map(|part| {
                let (a, b, scale) = (place(&part.a)?, place(&part.b)?, part.scale.as_ref().map(place));
                Ok(LowRankPart { first_output: part.first_output, a, b, scale: scale.transpose()? })
            });
            Form::Plain(parts.collect::<Result<_>>()?)
        };
        Ok(Self { num_inputs, num_outputs, form })
    }
}
