//! How the weights are held, and the memory that they take.

use pavio_kernels::{BLOCK_FORMATS, GgmlDType, Precision};

use super::{ModelConfig, Module};

impl ModelConfig {
    pub fn num_weights(&self) -> u64 {
        self.modules().iter().map(|module| module.shape.iter().product::<usize>() as u64).sum()
    }

    /// The memory that the loaded weights take, but for the few bytes of norms and biases.
    pub fn weight_bytes(&self, precision: Precision) -> u64 {
        self.modules().iter().filter(|it| it.is_matrix()).map(|it| self.matrix_bytes(it, precision)).sum()
    }

    pub(crate) fn matrix_bytes(&self, module: &Module, precision: Precision) -> u64 {
        let num_weights = module.shape.iter().product::<usize>();
        match self.held_format(module, precision) {
            Some(format) => (num_weights / format.block_size() * format.type_size()) as u64,
            None => (num_weights * precision.dtype.size_in_bytes()) as u64,
        }
    }

    /// The block formats among its matrices.
    pub fn block_formats(&self, precision: Precision) -> Vec<GgmlDType> {
        let held: Vec<_> =
            self.modules().iter().filter_map(|module| self.held_format(module, precision)).collect();
        BLOCK_FORMATS.into_iter().filter(|format| held.contains(format)).collect()
    }

    fn held_format(&self, module: &Module, precision: Precision) -> Option<GgmlDType> {
        self.stored_formats.get(&module.name).copied().or_else(|| module.block_format(precision))
    }

    /// How the matrices are held, such as `bf16` or `q4_k and q6_k`.
    pub fn describe_weights(&self, precision: Precision) -> String {
        let name = |format| format!("{format:?}").replace('K', "_K").to_lowercase();
        let names: std::collections::BTreeSet<_> = self.stored_formats.values().map(name).collect();
        match names.is_empty() {
            true => precision.to_string(),
            false => Vec::from_iter(names).join(" and "),
        }
    }
}
