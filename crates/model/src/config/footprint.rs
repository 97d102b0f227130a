//! How the weights are held, and the memory that they take.

use pavio_kernels::{BLOCK_FORMATS, BlockFormat, Precision};

use super::{ModelConfig, Module, Role};
use crate::{Checkpoint, checkpoint::Encoding, packing::Packing};

impl ModelConfig {
    /// Before the weights are downloaded, takes every matrix to be packed that may be.
    pub(super) fn expect_formats(&mut self, packing: Option<Packing>) {
        let (format, only_experts) = match packing {
            Some(Packing::Integers(settings)) => (settings.format(), false),
            Some(Packing::Mxfp4) => (BlockFormat::MXFP4, true),
            Some(Packing::Fp8 { .. }) | None => return,
        };
        let is_packed = |it: &Module| {
            it.is_matrix() && !it.is_table() && it.slot.1 != Role::Router && (it.is_expert() || !only_experts)
        };
        self.stored_formats =
            self.modules().into_iter().filter(is_packed).map(|module| (module.name, format)).collect();
    }

    pub(super) fn note_formats(&mut self, checkpoint: &Checkpoint) {
        let formats = checkpoint.tensors().iter().filter_map(|(name, tensor)| match tensor.encoding {
            Encoding::Blocks(format) => Some((name.strip_suffix(".weight")?.to_owned(), format)),
            _ => None,
        });
        self.stored_formats = formats.collect();
    }

    pub fn num_weights(&self) -> u64 {
        self.modules().iter().map(|module| module.shape.iter().product::<usize>() as u64).sum()
    }

    /// The name and the shape of each tensor that a checkpoint must have, biases aside.
    pub fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        self.modules().into_iter().map(|module| (module.weight(), module.shape)).collect()
    }

    /// The memory that the loaded weights take, but for the few bytes of norms and biases.
    pub fn weight_bytes(&self, precision: Precision) -> u64 {
        self.modules().iter().filter(|it| it.is_matrix()).map(|it| self.matrix_bytes(it, precision)).sum()
    }

    /// The weights that a step of one token reads: of the experts only those that it chooses, and of the tables only
    /// the head.
    pub fn active_bytes(&self, precision: Precision) -> u64 {
        self.bytes_read(precision, |module| !module.is_of_draft_head())
    }

    /// What one guess of the draft head reads, as a share of what a step does.
    pub fn draft_cost(&self, precision: Precision) -> Option<f32> {
        let of_guess = || self.bytes_read(precision, |module| module.is_of_draft_head() || module.is_table());
        self.has_draft_head().then(|| of_guess() as f32 / self.active_bytes(precision) as f32)
    }

    fn bytes_read(&self, precision: Precision, takes_part: impl Fn(&Module) -> bool) -> u64 {
        let num_chosen = self.mixture.map_or(0, |mixture| mixture.routing.num_chosen);
        let is_read = |module: &&Module| match module.slot.1 {
            Role::Embedding => self.has_tied_embeddings,
            Role::LayerEmbedding => false,
            Role::ExpertGateUp(expert) | Role::ExpertDown(expert) => expert < num_chosen,
            _ => module.is_matrix(),
        };
        let modules = self.modules();
        modules
            .iter()
            .filter(is_read)
            .filter(|it| takes_part(it))
            .map(|it| self.matrix_bytes(it, precision))
            .sum()
    }

    pub(crate) fn matrix_bytes(&self, module: &Module, precision: Precision) -> u64 {
        let num_weights = module.shape.iter().product::<usize>();
        match self.held_format(module, precision) {
            Some(format) => format.held_bytes(num_weights) as u64,
            None => (num_weights * precision.dtype.size_in_bytes()) as u64,
        }
    }

    /// The block formats among its matrices.
    pub fn block_formats(&self, precision: Precision) -> Vec<BlockFormat> {
        let held: Vec<_> =
            self.modules().iter().filter_map(|module| self.held_format(module, precision)).collect();
        BLOCK_FORMATS.into_iter().filter(|format| held.contains(format)).collect()
    }

    fn held_format(&self, module: &Module, precision: Precision) -> Option<BlockFormat> {
        self.stored_formats.get(&module.name).copied().or_else(|| module.block_format(precision))
    }

    /// How the matrices are held, such as `bf16` or `q4_k and q6_k`.
    pub fn describe_weights(&self, precision: Precision) -> String {
        let names: std::collections::BTreeSet<_> =
            self.stored_formats.values().map(ToString::to_string).collect();
        match names.is_empty() {
            true => precision.to_string(),
            false => Vec::from_iter(names).join(" and "),
        }
    }
}
