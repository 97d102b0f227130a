//! The part of a layer that treats each token by itself.

use candle_core::Result;
use pavio_kernels::{Activation, Array};

use super::{modules::Linear, pass::Pass};

pub enum FeedForward {
    /// `down(activation(gate(x)) * up(x))`.
    Dense { gate_up: Linear, activation: Activation, down: Linear },
}

impl FeedForward {
    /// Both are `[rows, hidden size]`.
    pub fn forward(&self, pass: &Pass, x: &Array) -> Result<Array> {
        match self {
            Self::Dense { gate_up, activation, down } => {
                let inner = gate_up.forward_gated(pass, x, *activation)?;
                down.forward(pass, &inner)
            }
        }
    }
}
