//! A mixture of experts: gated MLPs, of which a router chooses a few for each row.

use candle_core::{Result, bail};

use super::Activation;

/// Both are what `choose_experts` has room for on a GPU.
const MAX_EXPERTS: usize = 1024;
const MAX_CHOSEN: usize = 32;

/// A row takes the experts with the highest logits, and of equals the first. Their results are weighted by a softmax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub num_experts: usize,
    pub num_chosen: usize,
    /// Whether the softmax is over the chosen experts, so that their weights add up to 1. Otherwise it is over all.
    pub is_normalised: bool,
    /// Whether every row also takes a shared expert. Its weight is the sigmoid of one more logit, the last.
    pub has_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mixture {
    pub routing: Routing,
    /// The inner width of one expert.
    pub width: usize,
    pub activation: Activation,
}

impl Routing {
    pub fn num_logits(self) -> usize {
        self.num_experts + usize::from(self.has_shared)
    }

    pub fn check(self) -> Result<()> {
        let Self { num_experts, num_chosen, .. } = self;
        if num_experts > MAX_EXPERTS || !(1..=num_experts.min(MAX_CHOSEN)).contains(&num_chosen) {
            bail!(
                "a token cannot take {num_chosen} of {num_experts} experts; Pavio runs up to {MAX_CHOSEN} of up to \
                 {MAX_EXPERTS}"
            );
        }
        Ok(())
    }
}
