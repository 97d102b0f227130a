//! Per-layer embeddings: a token's second embedding, of which each layer takes a slice.

use std::f32::consts::FRAC_1_SQRT_2;

use candle_core::Result;
use pavio_kernels::{Activation, Array, DType, GateKind, Gates, Matrix, apply_gates};

use super::{
    modules::{Linear, Norm},
    pass::Pass,
};

/// Makes all the slices.
pub struct LayerInputs {
    pub embedding: Matrix,
    pub embedding_scale: f32,
    /// From the first embedding.
    pub projection: Linear,
    /// Of each slice of that.
    pub norm: Norm,
    /// The activations'.
    pub dtype: DType,
}

impl LayerInputs {
    /// `f32` `[rows, hidden size]` → `[rows, layers * slice width]`.
    pub fn forward(&self, pass: &Pass, embedded: &Array) -> Result<Array> {
        let projected = self.projection.forward_as(pass, &embedded.to_dtype(self.dtype)?, DType::F32)?;
        projected.scale((pass.config.hidden_size as f32).sqrt().recip())?;
        self.norm.apply_in_place(pass, &projected, 0..projected.dims().1)?;
        let inputs = self.embedding.embed(pass.batch, pass.vocab_size())?;
        inputs.scale(self.embedding_scale)?;
        inputs.add(&projected)?;
        inputs.scale(FRAC_1_SQRT_2)?;
        inputs.to_dtype(self.dtype)
    }
}

/// The part of a layer that takes its slice.
pub struct LayerInput {
    pub layer: usize,
    pub gate: Linear,
    pub activation: Activation,
    pub output: Linear,
    pub norm: Norm,
}

impl LayerInput {
    /// `norm(output(activation(gate(x)) * slice))`, which like `x` is `[rows, hidden size]`.
    pub fn forward(&self, pass: &Pass, x: &Array, inputs: &Array) -> Result<Array> {
        let gates = self.gate.forward(pass, x)?;
        let width = gates.dims().1;
        let slice = Gates {
            first_column: self.layer * width,
            run_len: width,
            stride: 0,
            kind: GateKind::Reversed(self.activation),
        };
        let inner = apply_gates(pass.backend, &gates, inputs, slice)?;
        self.norm.forward(pass, &self.output.forward(pass, &inner)?)
    }
}
