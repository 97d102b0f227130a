//! Operations that treat each row by itself.

use candle_core::{DType, Result, Tensor};

use crate::{Backend, Precision, cpu};

pub struct RmsNorm {
    /// `f32` `[width]`, on the device.
    pub(crate) weight: Tensor,
    pub(crate) eps: f32,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    output_dtype: DType,
    backend: Backend,
}

impl RmsNorm {
    pub fn new(backend: &Backend, precision: Precision, weight: &Tensor, eps: f32) -> Result<Self> {
        Ok(Self {
            weight: weight.to_dtype(DType::F32)?.to_device(&backend.device)?,
            eps,
            output_dtype: backend.activation_dtype(precision),
            backend: backend.clone(),
        })
    }

    /// Adds the activations `delta` to the `f32` residual stream `hidden`, whose storage nothing else may use,
    /// and gives the sum normalised, as activations. All are `[rows, width]`.
    pub fn add_and_apply(&self, hidden: &mut Tensor, delta: Option<&Tensor>) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.backend.gpu {
            return crate::cuda::add_rms_norm(gpu, hidden, delta, self, self.output_dtype);
        }
        cpu::add_rms_norm(&self.backend.cpu, hidden, delta, &self.weight, self.eps)
    }

    /// Normalises activations, `[rows, width]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.backend.gpu {
            return crate::cuda::add_rms_norm(gpu, x, None, self, self.output_dtype);
        }
        self.add_and_apply(&mut x.to_dtype(DType::F32)?, None)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// GELU by its approximation with tanh.
    GeluTanh,
}

/// `[rows, gate | up]` → `activation(gate) * up`, both activations.
pub fn gated(backend: &Backend, activation: Activation, gate_up: &Tensor) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = &backend.gpu {
        return crate::cuda::gated(gpu, activation, gate_up);
    }
    cpu::gated(&backend.cpu, activation, gate_up)
}
