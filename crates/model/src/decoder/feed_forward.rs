//! The part of a layer that treats each token by itself.

use candle_core::Result;
use pavio_kernels::{Activation, Array, DType, Experts};

use super::{modules::Linear, pass::Pass};
use crate::config::Role;

/// `down(activation(gate(x)) * up(x))`.
pub struct Mlp {
    pub gate_up: Linear,
    pub activation: Activation,
    pub down: Linear,
}

pub enum FeedForward {
    Dense(Mlp),
    /// The weighted sum of the few MLPs that the router chooses for each token, and of one that every token takes.
    Experts {
        layer: usize,
        router: Linear,
        experts: Experts,
        shared: Option<Box<Mlp>>,
    },
}

impl Mlp {
    fn forward(&self, pass: &Pass, x: &Array) -> Result<Array> {
        let inner = self.gate_up.forward_gated(pass, x, self.activation)?;
        self.down.forward(pass, &inner)
    }
}

impl FeedForward {
    /// Both are `[rows, hidden size]`.
    pub fn forward(&self, pass: &Pass, x: &Array) -> Result<Array> {
        match self {
            Self::Dense(mlp) => mlp.forward(pass, x),
            Self::Experts { layer, router, experts, shared } => {
                let logits = router.forward_as(pass, x, DType::F32)?;
                let shared = shared.as_ref().map(|mlp| mlp.forward(pass, x)).transpose()?;
                experts.forward(x, &logits, shared.as_ref(), pass.updates((*layer, Role::ExpertGateUp(0))))
            }
        }
    }
}
