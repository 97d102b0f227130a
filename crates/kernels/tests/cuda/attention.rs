use candle_core::{DType, Device, Tensor};
use pavio_kernels::{BLOCK_SIZE, Backend, Batch, Heads, KvLayer, Matrix, QkNorm, RmsNorm, Rope, Runner};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{LIMITS, assert_close, card, cpu, floats, load, random, rope, tolerance, values};

const NUM_TOKENS: usize = 300;
const NUM_BLOCKS: usize = 160;

/// One attention layer. Its `qkv` is looked up by token, so that decode steps run as graphs.
struct Layer {
    dtype: DType,
    qkv: Matrix,
    rope: Rope,
    qk_norm: Option<QkNorm>,
    cache: KvLayer,
    runner: Runner,
}

impl Layer {
    /// On the CPU it is the reference, which keeps its cache in `dtype` and all else in `f32`.
    fn new(backend: &Backend, dtype: DType, heads: Heads, has_norm: bool, qkv: &Tensor) -> Self {
        let norm =
            |seed, eps| RmsNorm::new(backend, floats(dtype), &random(seed, &[heads.dim]), eps).unwrap();
        let cache = match backend.is_gpu() {
            true => KvLayer::new(backend, floats(dtype), heads, NUM_BLOCKS),
            false => KvLayer::plain(&Device::Cpu, dtype, heads, NUM_BLOCKS),
        };
        Self {
            dtype: backend.activation_dtype(floats(dtype)),
            qkv: load(backend, floats(DType::F32), qkv),
            rope: rope(backend, heads.dim),
            qk_norm: has_norm.then(|| QkNorm { query: norm(1, 0.1), key: norm(2, 0.5) }),
            cache: cache.unwrap(),
            runner: Runner::new(backend, LIMITS).unwrap(),
        }
    }

    fn run(&mut self, batch: &Batch) -> Tensor {
        let output = self.runner.run(batch, &mut |batch| {
            let qkv = self.qkv.embed(batch)?.to_dtype(self.dtype)?;
            let output = self.cache.write_and_attend(&qkv, &self.rope, self.qk_norm.as_ref(), batch)?;
            output.to_dtype(DType::F32).map(Some)
        });
        output.unwrap().unwrap()
    }
}

/// Runs steps of (sequence, position, tokens). Blocks are out of order, and sequence 2 shares the first of sequence 0.
fn compare(card: &Backend, dtype: DType, heads: Heads, has_norm: bool, steps: &[&[(usize, usize, usize)]]) {
    let mut rng = StdRng::seed_from_u64(7);
    let mut blocks: Vec<u32> = (0..NUM_BLOCKS as u32).collect();
    blocks.shuffle(&mut rng);
    let tables = [blocks[..100].to_vec(), blocks[100..140].to_vec(), [&blocks[..1], &blocks[140..]].concat()];
    let qkv = random(3, &[NUM_TOKENS, heads.qkv_width()]);
    let mut layers = [card, &cpu()].map(|backend| Layer::new(backend, dtype, heads, has_norm, &qkv));
    for (index, step) in steps.iter().enumerate() {
        let mut batch = Batch::default();
        for &(sequence, position, len) in *step {
            let tokens: Vec<u32> = (0..len).map(|_| rng.random_range(0..NUM_TOKENS as u32)).collect();
            batch.push(&tokens, position, &tables[sequence], len);
        }
        let [got, expected] = layers.each_mut().map(|layer| layer.run(&batch));
        // Besides the result, the kernels round the rotated queries and the softmax's weights.
        assert_close(&got, &expected, 3.0 * tolerance(dtype), &format!("{dtype:?}, {heads:?}, step {index}"));
    }
}

/// Prefill in chunks that cross pages and tiles, decode across a block's end, and both at once. The first step
/// reads a block that a later sequence of the same step writes.
const MIXED: &[&[(usize, usize, usize)]] = &[
    &[(2, 16, 3), (1, 0, 1), (0, 0, 21)],
    &[(0, 21, 106), (1, 1, 30)],
    &[(1, 31, 1), (0, 127, 1), (2, 19, 1)],
    &[(1, 32, 1), (0, 128, 1), (2, 20, 1)],
    &[(1, 33, 2), (0, 129, 1), (2, 21, 17)],
];

#[test]
fn tensor_core_attention_matches_the_reference() {
    let card = card();
    // The last group is wider than a warp's rows.
    for (num_query, num_kv, dim, has_norm) in [
        (9, 3, 64, false),
        (2, 2, 64, true),
        (8, 2, 128, true),
        (7, 1, 96, false),
        (2, 1, 256, true),
        (18, 1, 64, false),
    ] {
        for dtype in [DType::BF16, DType::F16] {
            compare(&card, dtype, Heads { num_query, num_kv, dim }, has_norm, MIXED);
        }
    }
}

#[test]
fn scalar_attention_matches_the_reference() {
    let card = card();
    for (dtype, num_query, num_kv, dim, has_norm) in
        [(DType::F32, 4, 2, 64, true), (DType::BF16, 3, 1, 18, true), (DType::F16, 1, 1, 144, false)]
    {
        compare(&card, dtype, Heads { num_query, num_kv, dim }, has_norm, MIXED);
    }
}

/// The first decode step is captured while every context is short, and then serves long ones.
#[test]
fn long_contexts_are_split_and_merged() {
    let mut steps = vec![vec![(0, 0, 1), (1, 0, 1)]];
    steps.extend((0..6).map(|chunk| vec![(0, 1 + 200 * chunk, 200), (1, 1 + 45 * chunk, 45)]));
    steps.extend([
        vec![(1, 271, 1), (0, 1201, 1)],
        vec![(0, 1202, 1), (2, 16, 5), (1, 272, 1)],
        vec![(0, 1203, 1)],
    ]);
    let steps: Vec<_> = steps.iter().map(Vec::as_slice).collect();
    compare(&card(), DType::F16, Heads { num_query: 4, num_kv: 2, dim: 128 }, false, &steps);
}

#[test]
fn a_reused_block_keeps_nothing_of_its_last_owner() {
    let (card, heads) = (card(), Heads { num_query: 1, num_kv: 1, dim: 64 });
    let clean = random(1, &[1, heads.qkv_width()]);
    let qkv = Tensor::cat(&[(&clean * f64::NAN).unwrap(), clean.clone()], 0).unwrap();
    for dtype in [DType::BF16, DType::F32] {
        let mut layer = Layer::new(&card, dtype, heads, false, &qkv);
        let mut run = |tokens: &[u32]| {
            let mut batch = Batch::default();
            batch.push(tokens, 0, &[0], tokens.len());
            values(&layer.run(&batch))
        };
        for tokens in [&[1][..], &[1, 1]] {
            assert!(run(&[0; BLOCK_SIZE])[0].is_nan());
            assert_eq!(run(tokens)[..64], values(&clean)[128..], "the first token attends to its own value");
        }
    }
}

#[test]
fn wiping_zeroes_those_blocks_alone() {
    let (card, heads) = (card(), Heads { num_query: 2, num_kv: 2, dim: 64 });
    // The second token is all zeros, so it gives the mean of the values before it and its own.
    let ones = Tensor::ones((1, heads.qkv_width()), DType::F32, &Device::Cpu).unwrap();
    let qkv = Tensor::cat(&[&ones, &ones.zeros_like().unwrap()], 0).unwrap();
    let mut layer = Layer::new(&card, DType::BF16, heads, false, &qkv);
    let (mut fill, mut probe) = (Batch::default(), Batch::default());
    for block in 0..6 {
        fill.push(&[0; 15], 0, &[block], 15);
        probe.push(&[1], 15, &[block], 1);
    }
    layer.run(&fill);
    layer.cache.wipe(&[4, 1, 2]).unwrap();
    let expected = [0.9375, 0.0, 0.0, 0.9375, 0.0, 0.9375].map(|mean| [mean; 128]);
    assert_eq!(values(&layer.run(&probe)), expected.as_flattened());
    assert!(layer.cache.wipe(&[NUM_BLOCKS as u32]).is_err());
}
