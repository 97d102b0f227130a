//! Divides a device's memory: by estimate before anything is loaded, and on a GPU again by what the warm-up took.

mod states;

use std::fmt;

use bytesize::ByteSize;
use pavio_kernels::{BLOCK_SIZE, Precision, Quantization, StateCounts, StepLimits};

use crate::ModelConfig;
use states::StatePlan;

/// The default KV pool on a CPU, whose memory other programs need too.
const CPU_KV_BYTES: u64 = 2 << 30;

/// A default context shorter than this serves no agent, so the model counts as not fitting.
const MIN_DEFAULT_CONTEXT: usize = 1024;

/// The most of a GPU that is kept for adapters which are loaded later. It holds 24 of rank 16 for an 8B model.
const MAX_ADAPTER_BYTES: u64 = 2 << 30;
/// They get no more than one part in this many of what the KV cache could have.
const ADAPTER_SHARE: u64 = 5;

/// By default, the blocks that a GPU evicts take one part in this many of the host's free memory, up to these bytes and
/// twice the card's own pool.
const HOST_CACHE_SHARE: u64 = 8;
const MAX_HOST_CACHE_BYTES: u64 = 8 << 30;

/// What stays free on a GPU for the driver, and for the kernels that cuBLAS loads as it meets new shapes.
pub(crate) const SPARE_BYTES: u64 = 256 << 20;

/// The context is the model's.
pub(crate) const GPU_LIMITS: StepLimits = StepLimits { max_tokens: 2048, max_sequences: 128, max_context: 0 };
/// A CPU reaches its peak with few rows, and a longer step would only delay the streams that are running.
const CPU_LIMITS: StepLimits = StepLimits { max_tokens: 256, max_sequences: 64, max_context: 0 };

/// What the device has and what the user asked for.
#[derive(Clone, Copy, Debug)]
pub struct MemoryRequest {
    pub is_gpu: bool,
    pub free_bytes: u64,
    /// What is free in the host's memory, beside a GPU.
    pub host_bytes: u64,
    pub precision: Precision,
    pub kv_bytes: Option<u64>,
    pub max_context: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub num_blocks: usize,
    /// What the pool holds when each sequence is as long as it may be.
    pub num_tokens: usize,
    pub limits: StepLimits,
    /// With the longest context that [`measured`](Self::measured) can give.
    pub widest_limits: StepLimits,
    request: MemoryRequest,
    weight_bytes: u64,
    working_bytes: u64,
    kv_bytes: u64,
    has_windows: bool,
    states: Option<StatePlan>,
    adapter_bytes: u64,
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
        let ModelConfig { max_positions, natural_context, .. } = *config;
        if let Some(context) = request.max_context.filter(|&context| context > max_positions) {
            return Err(PlanError::ContextTooLong { context, max_positions });
        }
        let max_context = request.max_context.unwrap_or(natural_context);
        let usual = if request.is_gpu { GPU_LIMITS } else { CPU_LIMITS };
        let max_tokens = usual.max_tokens.max(config.longest_image + usual.max_sequences);
        let limits = StepLimits { max_context, max_tokens, ..usual };
        Self::divide(config, request, limits, estimate_working_bytes(config, request.is_gpu, limits), false)
    }

    /// The plan for a GPU on which `left_bytes` are free with the weights loaded and a runner warmed up. If it
    /// `takes_adapters` later, some of that is kept for them.
    pub fn measured(
        &self,
        config: &ModelConfig,
        left_bytes: u64,
        takes_adapters: bool,
    ) -> Result<Self, PlanError> {
        let working_bytes =
            self.request.free_bytes.saturating_sub(self.weight_bytes + left_bytes) + SPARE_BYTES;
        Self::divide(config, self.request, self.widest_limits, working_bytes, takes_adapters)
    }

    fn divide(
        config: &ModelConfig,
        request: MemoryRequest,
        widest_limits: StepLimits,
        working_bytes: u64,
        takes_adapters: bool,
    ) -> Result<Self, PlanError> {
        let MemoryRequest { is_gpu, free_bytes, precision, .. } = request;
        let (natural_context, weight_bytes) = (config.natural_context, config.weight_bytes(precision));
        let (cache, StepLimits { max_tokens, max_context, .. }) = (&config.cache, widest_limits);
        let block_bytes = cache.block_bytes(precision);
        let bytes_for = |context: usize| cache.blocks_for(context, max_tokens) as u64 * block_bytes;

        let least_default = if request.kv_bytes.is_some() { BLOCK_SIZE } else { MIN_DEFAULT_CONTEXT };
        let least_context = request.max_context.unwrap_or(least_default.min(natural_context));
        let least_kv = request.kv_bytes.unwrap_or(bytes_for(least_context));
        let for_caches = free_bytes.saturating_sub(weight_bytes + working_bytes);
        let states = StatePlan::new(config, request, widest_limits.max_sequences, for_caches, least_kv);
        let beside_kv = working_bytes + states.map_or(0, StatePlan::device_bytes);
        let spare = free_bytes.saturating_sub(weight_bytes + beside_kv);
        if least_kv > spare {
            let fitting_context =
                cache.longest_context((spare / block_bytes) as usize, max_tokens, max_context);
            let fitting_format = [Quantization::Q8_0, Quantization::Q4K]
                .map(|it| Precision { quantization: Some(it), ..precision })
                .into_iter()
                .find(|&it| config.weight_bytes(it) + beside_kv + bytes_for(least_context) <= free_bytes);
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
                needed: ByteSize(least_kv.saturating_add(weight_bytes + beside_kv)),
                weights: ByteSize(weight_bytes),
                kv: ByteSize(least_kv),
                working: ByteSize(beside_kv),
                free: ByteSize(free_bytes),
                remedy,
            });
        }

        let adapter_bytes = match takes_adapters {
            true if request.kv_bytes.is_some() => spare - least_kv,
            true => (spare / ADAPTER_SHARE).min(MAX_ADAPTER_BYTES).min(spare - least_kv),
            false => 0,
        };
        let pool =
            request.kv_bytes.unwrap_or(if is_gpu { spare - adapter_bytes } else { spare.min(CPU_KV_BYTES) });
        if bytes_for(least_context) > pool {
            let (needed, pool) = (ByteSize(bytes_for(least_context)), ByteSize(pool));
            return Err(PlanError::PoolTooSmall { context: least_context, needed, pool });
        }
        let num_blocks = ((pool / block_bytes) as usize).min(u32::MAX as usize / BLOCK_SIZE);
        let max_context = cache.longest_context(num_blocks, max_tokens, max_context);
        let max_sequences = states.map_or(widest_limits.max_sequences, |states| states.counts.num_slots);
        let limits = StepLimits { max_context, max_sequences, ..widest_limits };
        let num_tokens = num_blocks * max_context.div_ceil(BLOCK_SIZE)
            / cache.blocks_for(max_context, max_tokens)
            * BLOCK_SIZE;
        let widest_limits = if is_gpu { widest_limits } else { limits };
        let kv_bytes = num_blocks as u64 * block_bytes;
        Ok(Self {
            num_blocks,
            limits,
            widest_limits,
            request,
            weight_bytes,
            working_bytes,
            kv_bytes,
            num_tokens,
            has_windows: config.sliding_window().is_some(),
            states,
            adapter_bytes,
        })
    }

    /// The blocks in the host's memory that a GPU offloads to, given the bytes that the user asked for.
    pub fn num_host_blocks(&self, wanted_bytes: Option<u64>) -> usize {
        let usual =
            (self.request.host_bytes / HOST_CACHE_SHARE).min(MAX_HOST_CACHE_BYTES).min(2 * self.kv_bytes);
        let bytes = if self.request.is_gpu { wanted_bytes.unwrap_or(usual) } else { 0 };
        (bytes / (self.kv_bytes / self.num_blocks as u64)).min(u32::MAX.into()) as usize
    }

    /// There is a slot for each of the limits' sequences, if the model has recurrent layers.
    pub fn states(&self) -> StateCounts {
        self.states.map(|states| states.counts).unwrap_or_default()
    }
}

/// A bound on the activations and logits of the largest step.
pub(crate) fn step_bytes(config: &ModelConfig, limits: StepLimits) -> u64 {
    let widest_layer = config.layers.iter().map(|layer| layer.row_width(config.hidden_size)).max();
    let layer_inputs = config.layer_inputs.map_or(0, |inputs| 3 * config.num_layers * inputs.width);
    let row = 4 * config.hidden_size + layer_inputs + widest_layer.unwrap_or(0);
    let logits = limits.max_logit_rows() * config.vocab_size;
    ((limits.max_tokens * row + logits) * size_of::<f32>()) as u64
}

/// All that is held besides weights and cache.
fn estimate_working_bytes(config: &ModelConfig, is_gpu: bool, limits: StepLimits) -> u64 {
    let rope =
        config.ropes.iter().map(|rope| 2 * rope.frequencies(0).len()).sum::<usize>() * limits.max_context;
    // On a GPU: cuBLAS, the kernels' code and the graphs. On a CPU: the program and its tokenizer.
    let fixed = if is_gpu { 2 * SPARE_BYTES } else { 128 << 20 };
    fixed + step_bytes(config, limits) + (rope * size_of::<f32>()) as u64
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [weights, kv, working, free] =
            [self.weight_bytes, self.kv_bytes, self.working_bytes, self.request.free_bytes].map(ByteSize);
        write!(f, "{weights} weights + {kv} KV cache ({} tokens", self.num_tokens)?;
        if self.has_windows {
            write!(f, " in contexts of {}", self.limits.max_context)?;
        }
        write!(f, ")")?;
        if let Some(states) = self.states {
            write!(f, " + {states}")?;
        }
        write!(f, " + {working} working")?;
        if self.adapter_bytes > 0 {
            write!(f, " + {} for adapters", ByteSize(self.adapter_bytes))?;
        }
        write!(f, ", of {free} free")
    }
}
