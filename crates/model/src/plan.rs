//! Divides a device's memory before anything is loaded.

use std::fmt;

use bytesize::ByteSize;
use pavio_kernels::{BLOCK_SIZE, Precision, Quantization, StepLimits};

use crate::ModelConfig;

/// The default KV pool on a CPU, whose memory other programs need too.
const CPU_KV_BYTES: u64 = 2 << 30;

/// A default context shorter than this serves no agent, so the model counts as not fitting.
const MIN_DEFAULT_CONTEXT: usize = 1024;

/// What the device has and what the user asked for.
#[derive(Clone, Copy, Debug)]
pub struct MemoryRequest {
    pub is_gpu: bool,
    pub free_bytes: u64,
    pub precision: Precision,
    pub kv_bytes: Option<u64>,
    pub max_context: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub num_blocks: usize,
    pub limits: StepLimits,
    free_bytes: u64,
    weight_bytes: u64,
    working_bytes: u64,
    kv_bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(
        "the model does not fit: it needs {needed} ({weights} of weights, {kv} of KV cache and {working} to work in) \
         and {free} is free; {remedy}"
    )]
    DoesNotFit {
        needed: ByteSize,
        weights: ByteSize,
        kv: ByteSize,
        working: ByteSize,
        free: ByteSize,
        remedy: String,
    },
    #[error(
        "a context of {context} tokens needs {needed} of KV cache, and the pool has {pool}; pass --kv-memory {}MiB, \
         or a smaller --max-context",
        needed.as_u64().div_ceil(1 << 20)
    )]
    PoolTooSmall { context: usize, needed: ByteSize, pool: ByteSize },
    #[error(
        "the model has {max_positions} positions, not {context}; pass --max-context {max_positions} or less"
    )]
    ContextTooLong { context: usize, max_positions: usize },
}

impl MemoryPlan {
    pub fn new(config: &ModelConfig, request: MemoryRequest) -> Result<Self, PlanError> {
        let MemoryRequest { is_gpu, free_bytes, precision, .. } = request;
        let ModelConfig { max_positions, natural_context, .. } = *config;
        if let Some(context) = request.max_context.filter(|&context| context > max_positions) {
            return Err(PlanError::ContextTooLong { context, max_positions });
        }
        // A CPU reaches its peak with few rows, and a longer step would only delay the streams that are running.
        let (max_tokens, max_sequences) = if is_gpu { (2048, 128) } else { (256, 64) };
        let mut limits = StepLimits {
            max_tokens,
            max_sequences,
            max_context: natural_context.max(request.max_context.unwrap_or(0)),
        };
        let (weight_bytes, working_bytes) =
            (config.weight_bytes(precision), working_bytes(config, is_gpu, limits));
        let block_bytes = config.num_layers as u64 * config.heads.block_bytes(precision);
        let bytes_for = |context: usize| context.div_ceil(BLOCK_SIZE) as u64 * block_bytes;

        let least_default = if request.kv_bytes.is_some() { BLOCK_SIZE } else { MIN_DEFAULT_CONTEXT };
        let least_context = request.max_context.unwrap_or(least_default.min(natural_context));
        let least_kv = request.kv_bytes.unwrap_or(bytes_for(least_context));
        let spare = free_bytes.saturating_sub(weight_bytes + working_bytes);
        if least_kv > spare {
            let fitting_context = (spare / block_bytes) as usize * BLOCK_SIZE;
            let fitting_format = [Quantization::Q8_0, Quantization::Q4K]
                .map(|it| Precision { quantization: Some(it), ..precision })
                .into_iter()
                .find(|&it| config.weight_bytes(it) + working_bytes + bytes_for(least_context) <= free_bytes);
            let remedy = if request.kv_bytes.is_some() && fitting_context >= least_context {
                format!("pass --kv-memory {}MiB or less", spare >> 20)
            } else if fitting_context >= BLOCK_SIZE {
                format!("pass --max-context {fitting_context} or less")
            } else if let Some(quantized) = fitting_format {
                format!(
                    "pass --quantize {quantized}, which leaves {} of weights",
                    ByteSize(config.weight_bytes(quantized))
                )
            } else {
                "it does not fit with --quantize q4_k either, so free some memory or choose a smaller model"
                    .to_owned()
            };
            return Err(PlanError::DoesNotFit {
                needed: ByteSize(least_kv.saturating_add(weight_bytes + working_bytes)),
                weights: ByteSize(weight_bytes),
                kv: ByteSize(least_kv),
                working: ByteSize(working_bytes),
                free: ByteSize(free_bytes),
                remedy,
            });
        }

        let pool = request.kv_bytes.unwrap_or(if is_gpu { spare } else { spare.min(CPU_KV_BYTES) });
        if bytes_for(least_context) > pool {
            let (needed, pool) = (ByteSize(bytes_for(least_context)), ByteSize(pool));
            return Err(PlanError::PoolTooSmall { context: least_context, needed, pool });
        }
        let num_blocks = ((pool / block_bytes) as usize).min(u32::MAX as usize / BLOCK_SIZE);
        limits.max_context = request.max_context.unwrap_or(natural_context.min(num_blocks * BLOCK_SIZE));
        let kv_bytes = num_blocks as u64 * block_bytes;
        Ok(Self { num_blocks, limits, free_bytes, weight_bytes, working_bytes, kv_bytes })
    }
}

/// A bound on the activations and logits of the largest step.
pub(crate) fn step_bytes(config: &ModelConfig, limits: StepLimits) -> u64 {
    let row = 3 * config.intermediate_size + 4 * config.hidden_size + 2 * config.heads.qkv_width();
    let logits = 2 * limits.max_sequences * config.vocab_size;
    ((limits.max_tokens * row + logits) * size_of::<f32>()) as u64
}

/// A bound on all that is held besides weights and cache.
fn working_bytes(config: &ModelConfig, is_gpu: bool, limits: StepLimits) -> u64 {
    let rope = config.ropes.len() * limits.max_context * config.heads.dim;
    // On a GPU: cuBLAS, the kernels' code and the graphs. On a CPU: the program and its tokenizer.
    let fixed = if is_gpu { 1 << 30 } else { 128 << 20 };
    fixed + step_bytes(config, limits) + (rope * size_of::<f32>()) as u64
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [weights, kv, working, free] =
            [self.weight_bytes, self.kv_bytes, self.working_bytes, self.free_bytes].map(ByteSize);
        let num_tokens = self.num_blocks * BLOCK_SIZE;
        write!(
            f,
            "{weights} weights + {kv} KV cache ({num_tokens} tokens) + {working} working, of {free} free"
        )
    }
}
