//! Operations that treat each row by itself.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use crate::{
    Array, Backend, cpu,
    spec::{Activation, Gates, Norm, Precision, Unary},
};

pub struct RmsNorm {
    /// `f32` `[width]`.
    weight: Array,
    eps: f32,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    output_dtype: DType,
    backend: Backend,
}

impl RmsNorm {
    pub fn new(backend: &Backend, precision: Precision, weight: &Tensor, eps: f32) -> Result<Self> {
        Ok(Self {
            weight: Array::upload(backend, weight, DType::F32)?,
            eps,
            output_dtype: backend.activation_dtype(precision),
            backend: backend.clone(),
        })
    }

    /// As the kernels of the device read it whose arrays `place` gives.
    pub(crate) fn on<A>(&self, place: impl Fn(&Array) -> Result<&A>) -> Result<Norm<'_, A>> {
        Ok(Norm { weight: place(&self.weight)?, eps: self.eps })
    }

    /// Adds the activations `delta` to the `f32` residual stream `hidden`, whose memory nothing else may use,
    /// and gives the sum normalised, as activations. All are `[rows, width]`.
    pub fn add_and_apply(&self, hidden: &mut Array, delta: Option<&Array>) -> Result<Array> {
        self.add_scale_and_apply(hidden, delta, 1.0)
    }

    /// [`add_and_apply`](Self::add_and_apply), where a sum with a `delta` is also multiplied by `factor`.
    pub fn add_scale_and_apply(
        &self,
        hidden: &mut Array,
        delta: Option<&Array>,
        factor: f32,
    ) -> Result<Array> {
        #[cfg(feature = "cuda")]
        if self.backend.is_gpu() {
            let (hidden, delta) = (hidden.on_card()?, delta.map(Array::on_card).transpose()?);
            let output = hidden.sibling(hidden.num_rows, hidden.width, self.output_dtype)?;
            crate::cuda::add_rms_norm(
                self.on(Array::on_card)?,
                hidden,
                delta.map(|delta| (delta, factor)),
                0..hidden.width,
                &output,
            )?;
            return Ok(output.into());
        }
        let (mut sum, delta) = (hidden.on_host()?.clone(), delta.map(Array::on_host).transpose()?);
        let normed =
            cpu::add_rms_norm(&self.backend.cpu, &mut sum, delta, factor, self.weight.on_host()?, self.eps)?;
        *hidden = sum.into();
        Ok(normed.into())
    }

    /// Normalises activations, `[rows, width]`.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        self.add_and_apply(&mut x.clone(), None)
    }

    /// Normalises some columns of `x`, each run of this norm's width by itself, into the same columns of `output`,
    /// which may be `x`.
    pub fn apply_into(&self, x: &Array, columns: Range<usize>, output: &Array) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.backend.is_gpu() {
            return crate::cuda::add_rms_norm(
                self.on(Array::on_card)?,
                x.on_card()?,
                None,
                columns,
                output.on_card()?,
            );
        }
        let part = x.on_host()?.narrow(1, columns.start, columns.len())?;
        let normed = self.apply(&part.reshape(((), self.weight.dims().1))?.into())?;
        output.on_host()?.slice_set(&normed.on_host()?.reshape(part.shape())?, 1, columns.start)
    }
}

pub struct LayerNorm {
    /// Both are `f32` `[width]`.
    weight: Array,
    bias: Array,
    eps: f32,
    backend: Backend,
}

impl LayerNorm {
    pub fn new(backend: &Backend, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Self> {
        let [weight, bias] = [weight, bias].map(|vector| Array::upload(backend, vector, DType::F32));
        Ok(Self { weight: weight?, bias: bias?, eps, backend: backend.clone() })
    }

    /// Normalises the `f32` `[rows, width]` `x`. `dtype` is that of activations, or `f32`.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn apply(&self, x: &Array, dtype: DType) -> Result<Array> {
        #[cfg(feature = "cuda")]
        if self.backend.is_gpu() {
            let norm = Norm { weight: self.weight.on_card()?, eps: self.eps };
            return crate::cuda::layer_norm(norm, self.bias.on_card()?, x.on_card()?, dtype).map(Array::from);
        }
        let norm = Norm { weight: self.weight.on_host()?, eps: self.eps };
        cpu::layer_norm(&self.backend.cpu, norm, self.bias.on_host()?, x.on_host()?).map(Array::from)
    }
}

/// `function` of each of the activations `x`.
pub fn map(backend: &Backend, function: Unary, x: &Array) -> Result<Array> {
    #[cfg(feature = "cuda")]
    if backend.is_gpu() {
        return crate::cuda::map(function, x.on_card()?).map(Array::from);
    }
    cpu::map(&backend.cpu, function, x.on_host()?).map(Array::from)
}

/// `[rows, gate | up]` → `activation(gate) * up`, both activations.
pub fn gated(backend: &Backend, activation: Activation, gate_up: &Array) -> Result<Array> {
    #[cfg(feature = "cuda")]
    if backend.is_gpu() {
        let gate_up = gate_up.on_card()?;
        let output = gate_up.sibling(gate_up.num_rows, gate_up.width / 2, gate_up.dtype)?;
        crate::cuda::gate_into(activation, gate_up, output.view())?;
        return Ok(output.into());
    }
    cpu::gated(&backend.cpu, activation, gate_up.on_host()?).map(Array::from)
}

/// Multiplies each element of `x` by its gate in `source`. Both are activations.
pub fn apply_gates(backend: &Backend, x: &Array, source: &Array, gates: Gates) -> Result<Array> {
    gates.check(x.dims(), source.dims())?;
    #[cfg(feature = "cuda")]
    if backend.is_gpu() {
        // SAFETY: the gates were checked.
        return unsafe { crate::cuda::apply_gates(x.on_card()?, source.on_card()?, gates) }.map(Array::from);
    }
    cpu::apply_gates(&backend.cpu, x.on_host()?, source.on_host()?, gates).map(Array::from)
}

/// `cap * tanh(logits / cap)`, in which -inf stays. On a GPU it changes the logits in place.
pub fn soft_cap(backend: &Backend, logits: Array, cap: f32) -> Result<Array> {
    #[cfg(feature = "cuda")]
    if backend.is_gpu() {
        crate::cuda::soft_cap(logits.on_card()?, cap)?;
        return Ok(logits);
    }
    cpu::soft_cap(&backend.cpu, logits.on_host()?, cap).map(Array::from)
}
