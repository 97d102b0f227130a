//! The part of a layer that treats each token by itself.

use candle_core::Result;
use pavio_kernels::{Activation, Array, DType, Experts};

use super::{modules::Linear, pass::Pass};
use crate::config::Role;

pub enum FeedForward {
    /// `down(activation(gate(x)) * up(x))`.
    Dense { gate_up: Linear, activation: Activation, down: Linear },
    /// The weighted sum of the few such MLPs that the router chooses for each token.
    Experts { layer: usize, router: Linear, experts: Experts },
}

impl FeedForward {
    /// Both are `[rows, hidden size]`.
    pub fn forward(&self, pass: &Pass, x: &Array) -> Result<Array> {
        match self {
            Self::Dense { gate_up, activation, down } => {
                let inner = gate_up.forward_gated(pass, x, *activation)?;
                down.forward(pass, &inner)
            }
            Self::Experts { layer, router, experts } => {
                let logits = router.forward_as(pass, x, DType::F32)?;
                experts.forward(x, &logits, pass.updates((*layer, Role::ExpertGateUp(0))))
            }
        }
    }
}
