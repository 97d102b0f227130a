//! Which layers have a mixture of experts, and of what size.

use pavio_kernels::{Activation, Mixture, Routing};
use serde::Deserialize;

use super::{MAX_COUNT, MAX_WIDTH, Size, family::Mixtures};

/// The keys of `config.json` that bear on it.
#[derive(Deserialize)]
pub(super) struct WrittenExperts {
    /// transformers reads either, and writes the second.
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    /// These two are Gemma 4's.
    top_k_experts: Option<usize>,
    enable_moe_block: Option<bool>,
    intermediate_size: Size<MAX_WIDTH>,
    moe_intermediate_size: Option<Size<MAX_WIDTH>>,
    shared_expert_intermediate_size: Option<Size<MAX_WIDTH>>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<Size<MAX_COUNT>>,
    mlp_only_layers: Option<Vec<usize>>,
}

impl WrittenExperts {
    /// That of each layer that has one.
    pub fn mixture(&self, kind: Mixtures, activation: Activation) -> Option<Mixture> {
        let own_width = self.moe_intermediate_size.unwrap_or(self.intermediate_size);
        let (width, is_normalised) = match kind {
            Mixtures::Never => return None,
            Mixtures::Everywhere => (self.intermediate_size, true),
            Mixtures::Spaced => (own_width, self.norm_topk_prob == Some(true)),
            Mixtures::BesideDense if self.enable_moe_block != Some(true) => return None,
            Mixtures::WithShared | Mixtures::BesideDense => (own_width, true),
        };
        let routing = Routing {
            num_experts: self.num_local_experts.or(self.num_experts).filter(|&count| count > 0)?,
            num_chosen: self.top_k_experts.or(self.num_experts_per_tok).unwrap_or(0),
            is_normalised,
            has_shared: self.shared_width(kind).is_some(),
        };
        Some(Mixture { routing, width: width.0, activation })
    }

    pub fn shared_width(&self, kind: Mixtures) -> Option<usize> {
        self.shared_expert_intermediate_size
            .filter(|_| matches!(kind, Mixtures::WithShared))
            .map(|size| size.0)
    }

    pub fn is_dense(&self, kind: Mixtures, layer: usize) -> bool {
        let is_skipped = self.decoder_sparse_step.is_some_and(|step| !(layer + 1).is_multiple_of(step.0));
        let is_listed = self.mlp_only_layers.as_ref().is_some_and(|layers| layers.contains(&layer));
        matches!(kind, Mixtures::Spaced) && (is_skipped || is_listed)
    }
}
