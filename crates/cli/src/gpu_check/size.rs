//! How much is measured, and what a step of a model of that size must read.

use pavio_kernels::{BlockFormat, Heads, check::Shape};

#[derive(Clone, Copy)]
pub struct Size {
    pub shape: Shape,
    pub copy_bytes: usize,
    /// The memory that a server gets.
    pub memory_bytes: u64,
    pub prefill_len: usize,
    /// The prompt of a stream, and its reply.
    pub stream_len: usize,
    /// The streams of the goals, and all the numbers of streams that are timed.
    pub num_streams: usize,
    pub stream_counts: &'static [usize],
    /// Also the prompt that agents share.
    pub long_context: usize,
    /// The prompt of each stream when they fill the memory together.
    pub crowd_len: usize,
    /// The new tokens of an agent's turn, and the cached ones before them.
    pub turn_len: usize,
    pub history_len: usize,
}

/// Llama 3 8B.
pub const FULL: Size = Size {
    shape: Shape {
        num_layers: 32,
        vocabulary: 128_256,
        width: 4096,
        mlp_width: 14_336,
        heads: Heads { num_query: 32, num_kv: 8, dim: 128 },
    },
    copy_bytes: 1 << 30,
    memory_bytes: 24_000_000_000,
    prefill_len: 512,
    stream_len: 128,
    num_streams: 32,
    stream_counts: &[1, 2, 4, 8, 16, 32, 64, 128],
    long_context: 8000,
    crowd_len: 1024,
    turn_len: 100,
    history_len: 16_000,
};

pub const SMALL: Size = Size {
    shape: Shape {
        num_layers: 2,
        vocabulary: 512,
        width: 256,
        mlp_width: 256,
        heads: Heads { num_query: 4, num_kv: 1, dim: 64 },
    },
    copy_bytes: 1 << 20,
    memory_bytes: FULL.memory_bytes,
    prefill_len: 32,
    stream_len: 4,
    num_streams: 4,
    stream_counts: &[1, 4],
    long_context: 160,
    crowd_len: 20,
    turn_len: 10,
    history_len: 160,
};

/// How a model's matrices are held.
#[derive(Clone, Copy)]
pub enum Weights {
    Bf16,
    /// With the head in Q6_K.
    Q4K,
}

pub fn layer_weights(shape: Shape) -> usize {
    shape.matrices().iter().map(|(outputs, inputs)| outputs * inputs).sum()
}

/// Of one layer's keys and values, in bf16.
pub fn cache_bytes(shape: Shape, num_tokens: usize) -> usize {
    num_tokens * 2 * shape.heads.num_kv * shape.heads.dim * 2
}

/// What a step must read: the layers, the head, and the keys and values of `num_cached` tokens.
pub fn step_bytes(shape: Shape, weights: Weights, num_cached: usize) -> f64 {
    let (layer_format, head_format) = match weights {
        Weights::Bf16 => (None, None),
        Weights::Q4K => (Some(BlockFormat::Q4K), Some(BlockFormat::Q6K)),
    };
    let bytes = |num_weights: usize, format: Option<BlockFormat>| {
        format.map_or(2 * num_weights, |it| num_weights / it.block_size() * it.type_size())
    };
    let layer = bytes(layer_weights(shape), layer_format) + cache_bytes(shape, num_cached);
    (shape.num_layers * layer + bytes(shape.vocabulary * shape.width, head_format)) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Llama 3 8B has 8,030,261,248 weights, of which the embedding and the head are 525,336,576 each, and the norms
    /// 266,240. GGML gives Q4_K 4.5 bits a weight, and Q6_K 6.5625.
    #[test]
    fn a_step_reads_every_matrix_but_the_embedding() {
        let (head, layers) = (525_336_576.0, 8_030_261_248.0 - 2.0 * 525_336_576.0 - 266_240.0);
        let bytes = |weights, num_cached| step_bytes(FULL.shape, weights, num_cached);
        assert_eq!(bytes(Weights::Bf16, 0), 2.0 * (layers + head));
        assert_eq!(bytes(Weights::Q4K, 0), (4.5 * layers + 6.5625 * head) / 8.0);
        assert_eq!(bytes(Weights::Bf16, 8192) - bytes(Weights::Bf16, 0), f64::from(1 << 30));
    }
}
