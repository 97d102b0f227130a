use candle_core::{DType, Device, Tensor};
use pavio_kernels::{
    Array, Attention, BLOCK_SIZE, Backend, Batch, Heads, KvStore, Matrix, Precision, QkNorm, Rope, Runner,
};

use crate::{LIMITS, card, floats, load, random, rope, values};

const NUM_BLOCKS: usize = 8;
const INT8: Precision = Precision { dtype: DType::BF16, quantization: None, has_int8_cache: true };

/// One attention layer, whose `qkv` is looked up by token.
struct Layer {
    dtype: DType,
    qkv: Matrix,
    rope: Rope,
    attention: Attention,
    cache: KvStore,
    runner: Runner,
}

impl Layer {
    fn new(card: &Backend, precision: Precision, heads: Heads, qkv: &Tensor) -> Self {
        Self {
            dtype: precision.dtype,
            qkv: load(card, floats(DType::F32), qkv),
            rope: rope(card, heads.dim),
            attention: Attention::full(heads),
            cache: KvStore::new(card, precision, heads, NUM_BLOCKS).unwrap(),
            runner: Runner::new(card, LIMITS).unwrap(),
        }
    }

    fn run(&mut self, batch: &Batch) -> Array {
        let output = self.runner.run(batch, &mut |batch| {
            let qkv = self.qkv.embed(batch, 2)?.to_dtype(self.dtype)?;
            self.cache
                .write_and_attend(&qkv, &self.rope, QkNorm::default(), None, self.attention, batch)?
                .to_dtype(DType::F32)
                .map(Some)
        });
        output.unwrap().unwrap()
    }
}

#[test]
fn a_reused_block_keeps_nothing_of_its_last_owner() {
    let (card, heads) = (card(), Heads { num_query: 1, num_kv: 1, dim: 64 });
    // Bytes hold signs exactly, and make infinities into a scale that is not finite.
    let clean = random(1, &[1, heads.qkv_width()]).sign().unwrap();
    let qkv = Tensor::cat(&[(&clean * f64::INFINITY).unwrap(), clean.clone()], 0).unwrap();
    for precision in [floats(DType::BF16), floats(DType::F32), INT8] {
        let mut layer = Layer::new(&card, precision, heads, &qkv);
        let mut run = |tokens: &[u32]| {
            let mut batch = Batch::default();
            batch.push(tokens, 0, &[[0, 1]], tokens.len());
            values(&layer.run(&batch))
        };
        // The last is a prefill.
        for len in [1, 2, BLOCK_SIZE + 1] {
            assert!(run(&[0; 2 * BLOCK_SIZE])[0].is_nan());
            let got = run(&vec![1; len]);
            assert_eq!(
                got[..64],
                values(&clean.clone().into())[128..],
                "the first token attends to its own value"
            );
            assert!(got.iter().all(|value| value.is_finite()));
        }
    }
}

#[test]
fn wiping_zeroes_those_blocks_alone() {
    let (card, heads) = (card(), Heads { num_query: 2, num_kv: 2, dim: 64 });
    // The second token is all zeros, so it gives the mean of the values before it and its own.
    let ones = Tensor::ones((1, heads.qkv_width()), DType::F32, &Device::Cpu).unwrap();
    let qkv = Tensor::cat(&[&ones, &ones.zeros_like().unwrap()], 0).unwrap();
    let (mut fill, mut probe) = (Batch::default(), Batch::default());
    for block in 0..6 {
        fill.push(&[0; 15], 0, &[[block]], 15);
        probe.push(&[1], 15, &[[block]], 1);
    }
    for precision in [floats(DType::BF16), INT8] {
        let mut layer = Layer::new(&card, precision, heads, &qkv);
        layer.run(&fill);
        layer.cache.wipe(&[4, 1, 2]).unwrap();
        let expected = [0.9375, 0.0, 0.0, 0.9375, 0.0, 0.9375].map(|mean| [mean; 128]);
        assert_eq!(values(&layer.run(&probe)), expected.as_flattened());
        assert!(layer.cache.wipe(&[NUM_BLOCKS as u32]).is_err());
    }
}
