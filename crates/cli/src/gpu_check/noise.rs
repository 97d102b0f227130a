//! Tensors of random numbers, which are made only when they are written.

use std::borrow::Cow;

use rand::{Rng, RngCore, SeedableRng, rngs::StdRng};
use safetensors::{Dtype, View};

/// A tensor repeats this many numbers, which is quick to write. It is prime, so that rows still differ.
const PERIOD: usize = 262_139;

pub struct Noise {
    shape: Vec<usize>,
    numbers: Numbers,
    seed: u64,
}

enum Numbers {
    /// Spread evenly, in bf16.
    Floats {
        mean: f32,
        deviation: f32,
    },
    Words,
}

impl Noise {
    pub fn around(mean: f32, deviation: f32, shape: &[usize], seed: u64) -> Self {
        Self { shape: shape.into(), numbers: Numbers::Floats { mean, deviation }, seed }
    }

    /// A matrix that multiplies the size of its inputs by `gain`.
    pub fn matrix(shape @ [_, num_inputs]: [usize; 2], gain: f32, seed: u64) -> Self {
        Self::around(0.0, gain / (num_inputs as f32).sqrt(), &shape, seed)
    }

    /// Any bits, as 32-bit integers.
    pub fn words(shape: &[usize], seed: u64) -> Self {
        Self { shape: shape.into(), numbers: Numbers::Words, seed }
    }
}

impl View for Noise {
    fn dtype(&self) -> Dtype {
        match self.numbers {
            Numbers::Floats { .. } => Dtype::BF16,
            Numbers::Words => Dtype::I32,
        }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let (mut rng, len) = (StdRng::seed_from_u64(self.seed), self.data_len() / 2);
        let mut period = vec![0; 2 * len.min(PERIOD)];
        match self.numbers {
            Numbers::Floats { mean, deviation } => {
                let reach = deviation * 3.0_f32.sqrt();
                for number in period.chunks_mut(2) {
                    number.copy_from_slice(&(mean + rng.random_range(-reach..reach)).to_le_bytes()[2..]);
                }
            }
            Numbers::Words => rng.fill_bytes(&mut period),
        }
        let mut bytes = period.repeat(len.div_ceil(PERIOD));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.dtype().bitsize() / 8 * self.shape.iter().product::<usize>()
    }
}
