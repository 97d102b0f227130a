//! Times a GPU's two ceilings, and a few layers with each tile size.

use std::time::{Duration, Instant};

use candle_core::{DType, Result, Tensor};

use super::{
    floats,
    model::{Model, Shape},
    random,
};
use crate::{BLOCK_SIZE, Backend, Batch, Runner, StepLimits, Tiles};

/// A round lasts at least this long, so that waiting for its end costs nothing.
const ROUND: Duration = Duration::from_millis(20);
const NUM_ROUNDS: usize = 5;
/// A smaller gain over the default is taken for noise.
const LEAST_GAIN: f64 = 0.01;

/// The median seconds of `work`, which only queues it. Its first two calls load kernels and capture graphs.
fn time(gpu: &Backend, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = |num_calls: u32| {
        gpu.device().synchronize()?;
        let start = Instant::now();
        (0..num_calls).try_for_each(|_| work())?;
        gpu.device().synchronize()?;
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
    let source = Tensor::rand(-1.0_f32, 1.0, num_bytes / size_of::<f32>(), gpu.device())?;
    Ok(2.0 * num_bytes as f64 / time(gpu, || source.copy().map(drop))?)
}

/// Takes the card's memory but for `free_bytes`, until the result is dropped.
pub fn hold_memory(gpu: &Backend, free_bytes: u64) -> Result<Option<Tensor>> {
    let excess = gpu.free_memory().map_err(candle_core::Error::wrap)?.saturating_sub(free_bytes) as usize;
    let held = (excess > 0).then(|| Tensor::zeros(excess, DType::U8, gpu.device())).transpose()?;
    gpu.device().synchronize()?;
    Ok(held)
}

/// One kind of step.
#[derive(Clone, Copy, Debug)]
pub enum Workload {
    Prefill { num_tokens: usize },
    Decode { num_streams: usize, context: usize },
}

impl Workload {
    /// Its sequences, the tokens that each has before the step, and those that each adds.
    fn extent(self) -> (usize, usize, usize) {
        match self {
            Self::Prefill { num_tokens } => (1, 0, num_tokens),
            Self::Decode { num_streams, context } => (num_streams, context, 1),
        }
    }

    fn num_blocks(self) -> usize {
        let (num_sequences, position, len) = self.extent();
        num_sequences * (position + len).div_ceil(BLOCK_SIZE)
    }

    fn batch(self, vocabulary: usize) -> Batch {
        let (num_sequences, position, len) = self.extent();
        let (mut batch, blocks) = (Batch::default(), Vec::from_iter(0..self.num_blocks() as u32));
        for (sequence, blocks) in blocks.chunks(blocks.len() / num_sequences).enumerate() {
            let tokens = Vec::from_iter((sequence..sequence + len).map(|at| (at % vocabulary) as u32));
            batch.push(&tokens, position, blocks, 1);
        }
        batch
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

/// Times a model of this shape in bf16, whose weights should dwarf the card's caches. The products alone are timed
/// for `product_rows` rows.
pub fn measure_speeds(
    gpu: &Backend,
    shape: Shape,
    product_rows: usize,
    workloads: &[Workload],
) -> Result<Speeds> {
    let num_blocks = workloads.iter().map(|workload| workload.num_blocks()).max().unwrap_or(1);
    let max_sequences = workloads.iter().map(|workload| workload.extent().0).max().unwrap_or(1);
    let limits = StepLimits {
        max_tokens: num_blocks * BLOCK_SIZE,
        max_sequences,
        max_context: num_blocks * BLOCK_SIZE,
    };
    let mut model = Model::new(gpu, floats(DType::BF16), shape, num_blocks)?;
    // Fills the cache, since memory that was never written may be read faster.
    let filling = Workload::Prefill { num_tokens: limits.max_tokens }.batch(shape.vocabulary);
    model.run(&mut Runner::new(gpu, limits)?, &filling)?;

    gpu.set_tiles(Tiles { gemv_rows: 0, ..Tiles::default() });
    let inputs = shape
        .matrices()
        .into_iter()
        .map(|(_, width)| random(1, &[product_rows, width])?.to_dtype(DType::BF16)?.to_device(gpu.device()));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let products = time(gpu, || {
        let mut products = model.layers.iter().flat_map(|(matrices, _)| matrices.iter().zip(&inputs));
        products.try_for_each(|(matrix, x)| matrix.project(x).map(drop))
    })?;

    let mut time_all = |tiles| {
        gpu.set_tiles(tiles);
        let mut runner = Runner::new(gpu, limits)?;
        let times = workloads.iter().map(|workload| {
            let batch = workload.batch(shape.vocabulary);
            Ok(time(gpu, || model.run(&mut runner, &batch).map(drop))? / shape.num_layers as f64)
        });
        times.collect::<Result<Vec<_>>>()
    };
    let default = time_all(Tiles::default())?;
    let variations = Tiles::variations().chain([("default again".to_owned(), Tiles::default())]);
    let variations = variations.map(|(name, tiles)| Ok((name, time_all(tiles)?))).collect::<Result<_>>()?;
    Ok(Speeds { products: products / shape.num_layers as f64, default, variations })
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
