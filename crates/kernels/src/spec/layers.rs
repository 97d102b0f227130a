//! The parts of a layer beside its attention: norms, activations, and adapters' changes to its matrices.

use candle_core::{Result, Tensor, bail};

/// An RMSNorm. `A` is a device's array.
pub(crate) struct Norm<'a, A> {
    /// `f32` `[width]`.
    pub weight: &'a A,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// GELU by its approximation with tanh.
    GeluTanh,
    /// gpt-oss's: `gate * sigmoid(1.702 gate) * (up + 1)`, with the gate below 7 and `up` between -7 and 7.
    ClampedSwiglu,
}

pub(crate) const CLAMPED_LIMIT: f32 = 7.0;
pub(crate) const CLAMPED_SLOPE: f32 = 1.702;

/// A function of each element by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    Gelu,
    GeluTanh,
    /// Between these two. ReLU is one.
    Clamp(f32, f32),
}

/// What an element `x` and its gate `g` give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateKind {
    /// `x * sigmoid(g)`
    Sigmoid,
    /// `x * activation(g)`
    Activated(Activation),
    /// `activation(x) * g`
    Reversed(Activation),
}

/// Where the gates of a row's elements lie in a row of another array.
#[derive(Clone, Copy, Debug)]
pub struct Gates {
    /// Each run of `run_len` elements has its gates together, `stride` after those of the run before.
    pub first_column: usize,
    pub run_len: usize,
    pub stride: usize,
    pub kind: GateKind,
}

impl Gates {
    pub(crate) fn check(self, gated: (usize, usize), source: (usize, usize)) -> Result<()> {
        let num_runs =
            gated.1.checked_div(self.run_len).filter(|&count| count > 0 && count * self.run_len == gated.1);
        let end = num_runs.map(|count| self.first_column + (count - 1) * self.stride + self.run_len);
        if gated.0 != source.0 || end.is_none_or(|end| end > source.1) {
            bail!("{self:?} of {source:?} do not suit {gated:?}");
        }
        Ok(())
    }
}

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

/// What an adapter's change to each matrix needs of it: the end of the last part's outputs, and the inputs.
#[derive(Clone)]
pub(crate) struct LowRankShapes(Vec<Option<(usize, usize)>>);

impl LowRankShapes {
    /// Each matrix's parts ascend.
    pub fn of(matrices: &[Vec<LowRankPart>]) -> Result<Self> {
        let shape = |parts: &Vec<LowRankPart>| (!parts.is_empty()).then(|| stacked_shape(parts)).transpose();
        matrices.iter().map(shape).collect::<Result<_>>().map(Self)
    }

    /// Whether the adapter may be applied to the matrix of that number and shape.
    pub fn check(&self, matrix: usize, shape: (usize, usize)) -> Result<()> {
        let fits = |(num_outputs, num_inputs)| num_outputs <= shape.0 && num_inputs == shape.1;
        match self.0.get(matrix) {
            Some(change) if change.is_none_or(fits) => Ok(()),
            _ => bail!("an adapter does not fit matrix {matrix}, of shape {shape:?}"),
        }
    }

    pub fn num_changed(&self) -> usize {
        self.0.iter().flatten().count()
    }
}

fn stacked_shape(parts: &[LowRankPart]) -> Result<(usize, usize)> {
    let (num_inputs, mut num_outputs) = (parts[0].a.dim(1)?, 0);
    for part in parts {
        let (width, rank) = part.b.dims2()?;
        let scale_fits = part.scale.as_ref().is_none_or(|scale| scale.dims() == [width]);
        if part.a.dims() != [rank, num_inputs] || part.first_output < num_outputs || !scale_fits {
            bail!("factors of shapes {:?} and {:?} do not fit together", part.a.dims(), part.b.dims());
        }
        num_outputs = part.first_output + width;
    }
    Ok((num_outputs, num_inputs))
}
