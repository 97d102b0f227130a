//! Grouped-query attention with RoPE, over the paged KV cache.

use std::sync::Arc;

use candle_core::Result;
use pavio_kernels::{Array, Attention, Rope};

use super::{
    modules::{HeadNorms, Linear},
    pass::Pass,
};
use crate::KvCache;

pub struct SelfAttention {
    pub qkv: Linear,
    pub head_norms: HeadNorms,
    pub rope: Arc<Rope>,
    pub sinks: Option<Array>,
    pub settings: Attention,
    /// Which of the cache's stores has its keys and values.
    pub store: usize,
    pub output: Linear,
}

impl SelfAttention {
    /// `[rows, hidden size]` → `[rows, query heads * head size]`, the input of `output`.
    pub fn attend(&self, pass: &Pass, x: &Array, cache: &mut KvCache) -> Result<Array> {
        let qkv = self.qkv.forward(pass, x)?;
        let qk_norm = self.head_norms.apply_or_defer(pass, &qkv, self.settings)?;
        cache.stores[self.store].write_and_attend(
            &qkv,
            &self.rope,
            qk_norm,
            self.sinks.as_ref(),
            self.settings,
            pass.batch,
        )
    }
}
