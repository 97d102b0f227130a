//! The gated delta rule, over each sequence's recurrent state.

use candle_core::Result;
use pavio_kernels::{Activation, Array, DeltaRule, GateKind, Gates, apply_gates};

use super::{
    modules::{Linear, Norm},
    pass::Pass,
};
use crate::KvCache;

pub struct GatedDelta {
    /// To `gate | queries | keys | values | strengths | steps`.
    pub input: Linear,
    pub rule: DeltaRule,
    /// Of each head's output.
    pub norm: Norm,
    /// Which layer of the cache's states is its own.
    pub store: usize,
    pub output: Linear,
}

impl GatedDelta {
    /// `[rows, hidden size]` → `[rows, value heads * value size]`, the input of `output`.
    pub fn advance(&self, pass: &Pass, x: &Array, cache: &mut KvCache) -> Result<Array> {
        let (input, shared_norm) = (self.input.forward(pass, x)?, self.norm.of_all_rows(pass));
        let mixed = cache.states()?.advance(self.store, &input, &self.rule, shared_norm, pass.batch)?;
        if shared_norm.is_some() {
            return Ok(mixed);
        }
        let width = mixed.dims().1;
        self.norm.apply_in_place(pass, &mixed, 0..width)?;
        apply_gates(
            pass.backend,
            &mixed,
            &input,
            Gates { first_column: 0, run_len: width, stride: 0, kind: GateKind::Activated(Activation::Silu) },
        )
    }
}
