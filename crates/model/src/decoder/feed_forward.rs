//! The part of a layer that treats each token by itself.

use candle_core::Result;
use pavio_kernels::{Activation, Array, DType, Experts};

use super::{
    modules::{Linear, Norm},
    pass::Pass,
    residual::Residual,
};
use crate::config::Role;

/// `down(activation(gate(x)) * up(x))`.
pub struct Mlp {
    pub gate_up: Linear,
    pub activation: Activation,
    pub down: Linear,
}

/// The weighted sum of the few MLPs that the router chooses for each token, and of one that every token takes.
pub struct RoutedExperts {
    pub layer: usize,
    pub router: Linear,
    pub experts: Experts,
    pub shared: Option<Mlp>,
}

/// An MLP beside experts. The router and the experts each read the residual stream through a norm of their own.
pub struct Branches {
    pub dense: Mlp,
    pub dense_output_norm: Norm,
    pub router_norm: Norm,
    pub experts_norm: Norm,
    pub experts: RoutedExperts,
    pub experts_output_norm: Norm,
}

pub enum FeedForward {
    Dense(Box<Mlp>),
    Experts(Box<RoutedExperts>),
    Both(Box<Branches>),
}

impl Mlp {
    fn forward(&self, pass: &Pass, x: &Array) -> Result<Array> {
        let inner = self.gate_up.forward_gated(pass, x, self.activation)?;
        self.down.forward(pass, &inner)
    }
}

impl RoutedExperts {
    fn forward(&self, pass: &Pass, for_router: &Array, x: &Array) -> Result<Array> {
        let logits = self.router.forward_as(pass, for_router, DType::F32)?;
        let shared = self.shared.as_ref().map(|mlp| mlp.forward(pass, x)).transpose()?;
        self.experts.forward(x, &logits, shared.as_ref(), pass.updates((self.layer, Role::ExpertGateUp(0))))
    }
}

impl Branches {
    fn forward(&self, pass: &Pass, x: &Array, residual: &mut Residual) -> Result<Array> {
        let sum = self.dense_output_norm.forward(pass, &self.dense.forward(pass, x)?)?;
        let for_router = residual.normed(pass, &self.router_norm)?;
        let of_experts =
            self.experts.forward(pass, &for_router, &residual.normed(pass, &self.experts_norm)?)?;
        sum.add(&self.experts_output_norm.forward(pass, &of_experts)?)?;
        Ok(sum)
    }
}

impl FeedForward {
    /// `x` is `residual` after the part's norm. It and the result are `[rows, hidden size]`.
    pub fn forward(&self, pass: &Pass, x: &Array, residual: &mut Residual) -> Result<Array> {
        match self {
            Self::Dense(mlp) => mlp.forward(pass, x),
            Self::Experts(experts) => experts.forward(pass, x, x),
            Self::Both(branches) => branches.forward(pass, x, residual),
        }
    }
}
