//! Times a GPU's two ceilings, and a few layers with each tile size.

use std::{
    fmt,
    time::{Duration, Instant},
};

use candle_core::{DType, Result};

use super::{
    floats,
    model::{Model, Shape},
    random,
};
use crate::{Array, BLOCK_SIZE, Backend, Batch, Precision, Quantization, Runner, StepLimits, Tiles, Updates};

/// A round lasts at least this long, so that waiting for its end costs nothing.
const ROUND: Duration = Duration::from_millis(20);
const NUM_ROUNDS: usize = 5;
/// A smaller gain over the default is taken for noise.
const LEAST_GAIN: f64 = 0.01;

/// The median seconds of `work`, which only queues it. Its first two calls do not count.
fn time(gpu: &Backend, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = |num_calls: u32| {
        gpu.synchronize()?;
        let start = Instant::now();
        (0..num_calls).try_for_each(|_| work())?;
        gpu.synchronize()?;
        Result::Ok(start.elapsed() / num_calls)
    };
    round(1)?;
    let num_calls = ROUND.div_duration_f64(round(1)?).ceil().min(1000.0) as u32;
    let mut times = (0..NUM_ROUNDS).map(|_| round(num_calls)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[NUM_ROUNDS / 2].as_secs_f64())
}

/// The bytes a second, read plus written, of a copy on the card. `num_bytes` should dwarf its caches.
pub fn measure_copy_bandwidth(gpu: &Backend, num_bytes: usize) -> Result<f64> {
    let noise = random(1, &[num_bytes / size_of::<f32>()])?;
    let (source, target) = (Array::upload(gpu, &noise, DType::F32)?, Array::upload(gpu, &noise, DType::F32)?);
    Ok(2.0 * num_bytes as f64 / time(gpu, || target.copy_from(&source))?)
}

/// Takes the card's memory but for `free_bytes`, until the result is dropped.
pub fn hold_memory(gpu: &Backend, free_bytes: u64) -> Result<Array> {
    let excess = gpu.free_memory().map_err(candle_core::Error::wrap)?.saturating_sub(free_bytes);
    Array::unset(gpu, excess as usize)
}

/// One kind of step: sequences that have `context` tokens each, and add `len`.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub num_sequences: usize,
    pub context: usize,
    pub len: usize,
    /// Whether the whole blocks of the context are the same for all.
    pub is_shared: bool,
    pub is_quantized: bool,
}

impl Workload {
    pub fn decode(num_sequences: usize, context: usize) -> Self {
        Self { num_sequences, context, len: 1, is_shared: false, is_quantized: false }
    }

    pub fn prefill(len: usize, context: usize) -> Self {
        Self { len, ..Self::decode(1, context) }
    }

    fn num_shared_blocks(self) -> usize {
        if self.is_shared { self.context / BLOCK_SIZE } else { 0 }
    }

    fn num_own_blocks(self) -> usize {
        (self.context + self.len).div_ceil(BLOCK_SIZE) - self.num_shared_blocks()
    }

    /// Each counted once.
    pub fn num_blocks(self) -> usize {
        self.num_shared_blocks() + self.num_sequences * self.num_own_blocks()
    }

    /// The new tokens and the blocks of each sequence.
    pub fn sequences(self, vocabulary: usize) -> impl Iterator<Item = (Vec<u32>, Vec<u32>)> {
        let (num_shared, num_own) = (self.num_shared_blocks(), self.num_own_blocks());
        (0..self.num_sequences).map(move |sequence| {
            let tokens = (sequence..sequence + self.len).map(|at| (at % vocabulary) as u32);
            let first_own = num_shared + sequence * num_own;
            let blocks = (0..num_shared).chain(first_own..first_own + num_own);
            (tokens.collect(), blocks.map(|block| block as u32).collect())
        })
    }

    fn batch(self, vocabulary: usize) -> Batch {
        let mut batch = Batch::default();
        self.sequences(vocabulary)
            .for_each(|(tokens, blocks)| batch.push(&tokens, self.context, &[&blocks], 1));
        batch
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { len: 1, num_sequences, context, .. } => write!(f, "{num_sequences} x {context}")?,
            Self { len, context: 0, .. } => write!(f, "{len} new")?,
            Self { len, context, .. } => write!(f, "{len} after {context}")?,
        }
        f.write_str(if self.is_shared { " shared" } else { "" })?;
        f.write_str(if self.is_quantized { " in Q4_K" } else { "" })
    }
}

/// Seconds for one layer.
pub struct Speeds {
    /// cuBLAS alone, on the four matrices.
    pub products: f64,
    /// Each workload with the default tile sizes.
    pub default: Vec<f64>,
    /// The same with one size changed. The last changes none, and so shows the noise.
    pub variations: Vec<(String, Vec<f64>)>,
}

impl Speeds {
    /// The changes that save time over all workloads, as [`Tiles`] reads them: the best one for each size.
    pub fn better_tiles(&self) -> Option<String> {
        let gain = |times: &[f64]| {
            self.default.iter().zip(times).map(|(default, own)| (default / own).ln()).sum::<f64>()
                / times.len() as f64
        };
        let ((_, again), variations) = self.variations.split_last()?;
        let sizes = variations.chunk_by(|a, b| a.0.split('=').next() == b.0.split('=').next());
        let best =
            sizes.filter_map(|choices| choices.iter().max_by(|a, b| gain(&a.1).total_cmp(&gain(&b.1))));
        let better = best.filter(|(_, times)| gain(times) > LEAST_GAIN + gain(again).abs());
        Some(better.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(","))
            .filter(|text| !text.is_empty())
    }
}

/// Times a model of this shape in bf16 and in Q4_K, whose weights should dwarf the card's caches. The products alone
/// are timed for `product_rows` rows. Other tile sizes are tried only if it `varies_tiles`.
pub fn measure_speeds(
    gpu: &Backend,
    shape: Shape,
    product_rows: usize,
    workloads: &[Workload],
    varies_tiles: bool,
) -> Result<Speeds> {
    let most = |of: fn(&Workload) -> usize| workloads.iter().map(of).max().unwrap_or(1);
    let (num_blocks, max_tokens) = (most(|it| it.num_blocks()), most(|it| it.num_sequences * it.len));
    let limits = StepLimits {
        max_tokens,
        max_sequences: most(|it| it.num_sequences),
        max_context: num_blocks * BLOCK_SIZE,
    };
    let mut models = Vec::new();
    for quantization in [None, Some(Quantization::Q4K)] {
        if quantization.is_none() || workloads.iter().any(|it| it.is_quantized) {
            let mut model =
                Model::new(gpu, Precision { quantization, ..floats(DType::BF16) }, shape, num_blocks)?;
            fill_cache(gpu, &mut model, shape, limits)?;
            models.push(model);
        }
    }

    gpu.set_tiles(Tiles { gemv_rows: 0, ..Tiles::default() });
    let operands = shape.matrices().map(|(num_outputs, num_inputs)| {
        let [x, y] = [num_inputs, num_outputs]
            .map(|width| Array::upload(gpu, &random(1, &[product_rows, width])?, DType::BF16));
        Ok((x?, y?))
    });
    let operands = operands.into_iter().collect::<Result<Vec<_>>>()?;
    let products = time(gpu, || {
        let mut products = models[0].layers.iter().flat_map(|(matrices, _)| matrices.iter().zip(&operands));
        products.try_for_each(|(matrix, (x, y))| matrix.project_into(x, Updates::None, y, 0))
    })?;

    let mut time_all = |tiles| {
        gpu.set_tiles(tiles);
        let mut runners =
            models.iter_mut().map(|model| model.warmed_up(limits)).collect::<Result<Vec<_>>>()?;
        let times = workloads.iter().map(|workload| {
            let (batch, at) = (workload.batch(shape.vocabulary), usize::from(workload.is_quantized));
            Ok(time(gpu, || models[at].run(&mut runners[at], &batch).map(drop))? / shape.num_layers as f64)
        });
        times.collect::<Result<Vec<_>>>()
    };
    let default = time_all(Tiles::default())?;
    let variations = Tiles::variations().chain([("default again".to_owned(), Tiles::default())]);
    let variations = variations.filter(|_| varies_tiles).map(|(name, tiles)| Ok((name, time_all(tiles)?)));
    Ok(Speeds {
        products: products / shape.num_layers as f64,
        default,
        variations: variations.collect::<Result<_>>()?,
    })
}

/// Memory that was never written may be read faster.
fn fill_cache(gpu: &Backend, model: &mut Model, shape: Shape, limits: StepLimits) -> Result<()> {
    let (mut runner, blocks) =
        (Runner::new(gpu, limits)?, Vec::from_iter(0..(limits.max_context / BLOCK_SIZE) as u32));
    blocks.chunks((limits.max_tokens / BLOCK_SIZE).max(1)).try_for_each(|blocks| {
        let mut batch = Batch::default();
        let tokens =
            (0..limits.max_tokens.min(blocks.len() * BLOCK_SIZE)).map(|at| (at % shape.vocabulary) as u32);
        batch.push(&Vec::from_iter(tokens), 0, &[blocks], 1);
        model.run(&mut runner, &batch).map(drop)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_best_gain_of_a_size_above_the_noise_is_advised() {
        let advice = |again: f64| {
            let rows = [
                ("gemv-rows=0", [9.0, 10.0]),
                ("gemv-rows=16", [8.0, 10.0]),
                ("gemv-warps=4", [9.0, 12.0]),
                ("prefill-rows=128", [10.0, 9.4]),
                ("default again", [again; 2]),
            ];
            let variations = rows.map(|(name, times)| (name.to_owned(), times.to_vec())).to_vec();
            Speeds { products: 1.0, default: vec![10.0; 2], variations }.better_tiles()
        };
        assert_eq!(advice(10.0).unwrap(), "gemv-rows=16,prefill-rows=128");
        assert_eq!(advice(10.5).unwrap(), "gemv-rows=16");
        assert_eq!(advice(8.0), None);
    }
}
