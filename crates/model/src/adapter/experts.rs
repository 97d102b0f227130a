//! The updates that PEFT saves for a layer's experts when `target_parameters` names their fused tensors.

use candle_core::{Result, Tensor};

use super::weights::Update;

/// A fused tensor, `[experts, outputs, inputs]`, by its name in the experts' module. They are in the order in which PEFT
/// wraps that module, so the tensors of the first lie under `base_layer` if both are trained.
pub(super) const FUSED: [&str; 2] = ["gate_up_proj", "down_proj"];

/// The saved factors of one fused tensor.
pub(super) struct FusedFactors {
    pub num_experts: usize,
    pub rank: usize,
    /// Whether they multiply to the transpose of each expert's update.
    pub is_transposed: bool,
    /// Whether the outputs of its two halves take turns.
    pub is_interleaved: bool,
}

impl FusedFactors {
    /// Those of `lora_A` and `lora_B`, for experts whose matrices have this shape.
    pub fn shapes(&self, [num_outputs, num_inputs]: [usize; 2]) -> [[usize; 2]; 2] {
        let (of_a, of_b) =
            if self.is_transposed { (num_outputs, num_inputs) } else { (num_inputs, num_outputs) };
        [[self.num_experts * self.rank, of_a], [of_b, self.rank * self.num_experts]]
    }

    /// Each expert's update. `a` has an expert's ranks together, and `b` a rank's experts.
    pub fn split(&self, a: &Tensor, b: &Tensor) -> Result<Vec<Update>> {
        let a = a.reshape((self.num_experts, self.rank, ()))?;
        let b = b.reshape(((), self.rank, self.num_experts))?.permute((2, 0, 1))?;
        let (a, b) = if self.is_transposed { (b.t()?, a.t()?) } else { (a, b) };
        let b = match self.is_interleaved {
            true => b.reshape((self.num_experts, (), 2, self.rank))?.transpose(1, 2)?.flatten(1, 2)?,
            false => b,
        };
        let own = |all: &Tensor, expert| all.get(expert)?.force_contiguous();
        let update = |expert| Ok(Update { a: own(&a, expert)?, b: own(&b, expert)?, scale: None });
        (0..self.num_experts).map(update).collect()
    }
}
