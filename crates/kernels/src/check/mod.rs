//! Checks a GPU: its kernels against their references on the CPU, and its speed with each tile size.
//!
//! Every input is seeded noise, so nothing is read from disk. `pavio gpu-check` prints the results, and a server runs
//! the few cases of `start`.

mod attention;
mod delta;
mod experts;
mod model;
mod pointwise;
mod products;
mod sampling;
mod speed;
mod start;
mod steps;

use std::{cell::Cell, ops::Range};

use candle_core::{DType, Device, Result, Tensor, bail};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{
    Array, Backend, BlockFormat, Matrix, Precision, Rope, Tiles, quantize,
    spec::ggml::{Format, with_format},
};
pub use model::Shape;
pub use speed::{Speeds, Workload, hold_memory, measure_copy_bandwidth, measure_speeds};
pub use start::{Served, before_serving};

const FORMATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// One kind of kernel, and the cases that it must get right.
pub struct Check {
    pub name: &'static str,
    cases: fn(&Trial) -> Result<()>,
}

pub const CHECKS: [Check; 18] = [
    Check { name: "products of floats", cases: products::floats },
    Check { name: "products of quantized blocks", cases: products::blocks },
    Check { name: "low-rank updates", cases: products::low_rank },
    Check { name: "mixtures of experts", cases: experts::mixtures },
    Check { name: "embeddings", cases: products::embeddings },
    Check { name: "norms and gates", cases: pointwise::norms_and_gates },
    Check { name: "edits of rows and columns", cases: pointwise::edits },
    Check { name: "attention", cases: attention::head_shapes },
    Check { name: "kinds of attention", cases: attention::kinds },
    Check { name: "attention over long contexts", cases: attention::long_contexts },
    Check { name: "attention over shared prefixes", cases: attention::shared_prefixes },
    Check { name: "attention over an 8-bit cache", cases: attention::int8_cache },
    Check { name: "the gated delta rule", cases: delta::states },
    Check { name: "sampling and logprobs", cases: sampling::draws },
    Check { name: "graph replay against eager steps", cases: steps::replays },
    Check { name: "adapters in company against alone", cases: steps::adapters },
    Check { name: "overlapped against waited-for steps", cases: steps::overlaps },
    Check { name: "every tile size against the default", cases: steps::tile_sizes },
];

/// What a check that passed has compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Passed {
    pub num_comparisons: usize,
    /// The largest error, as a share of what it was allowed.
    pub largest_error: f32,
}

impl Check {
    /// `is_small` leaves out the cases that are as large as a real model's. The error names the first case that is
    /// wrong. The backend is left with the default tile sizes.
    pub fn run(&self, gpu: &Backend, is_small: bool) -> Result<Passed> {
        let trial = Trial { gpu, is_small, passed: Cell::default() };
        gpu.set_tiles(Tiles::default());
        let result = (self.cases)(&trial);
        gpu.set_tiles(Tiles::default());
        result.map(|()| trial.passed.get())
    }
}

/// A check as it runs.
struct Trial<'a> {
    gpu: &'a Backend,
    is_small: bool,
    passed: Cell<Passed>,
}

impl Trial<'_> {
    fn upload(&self, tensor: &Tensor, dtype: DType) -> Result<Array> {
        Array::upload(self.gpu, tensor, dtype)
    }

    /// No element may be off by more than `tolerance` times the largest in its row. NaN never passes.
    fn compare(&self, got: &Array, expected: &Tensor, tolerance: f32, case: &str) -> Result<()> {
        let got = &got.download()?;
        if got.dims() != expected.dims() {
            bail!("{case}: the shape is {:?}, not {:?}", got.dims(), expected.dims());
        }
        let rows = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.to_vec2::<f32>();
        let mut passed = self.passed.get();
        for (row, (got, expected)) in rows(got)?.into_iter().zip(rows(expected)?).enumerate() {
            let bound = tolerance * expected.iter().fold(0.0, |most, x| x.abs().max(most));
            for (at, (got, expected)) in got.into_iter().zip(expected).enumerate() {
                let error = (got - expected).abs();
                if error > bound || error.is_nan() {
                    bail!("{case}: [{row}, {at}] is {got}, not {expected} ± {bound}");
                }
                passed.largest_error = passed.largest_error.max(error / bound);
            }
        }
        self.passed.set(Passed { num_comparisons: passed.num_comparisons + 1, ..passed });
        Ok(())
    }

    fn require<T: PartialEq + std::fmt::Debug>(&self, got: T, expected: T, case: &str) -> Result<()> {
        if got != expected {
            bail!("{case}: {got:?}, not {expected:?}");
        }
        self.passed.update(|passed| Passed { num_comparisons: passed.num_comparisons + 1, ..passed });
        Ok(())
    }
}

/// Twice the rounding error of a 16-bit result. For `f32`, what a few hundred roundings add up to.
fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 1.0 / 128.0,
        DType::F16 => 1.0 / 1024.0,
        _ => 1e-5,
    }
}

fn floats(dtype: DType) -> Precision {
    Precision { dtype, quantization: None, has_int8_cache: false }
}

/// `f32` on the CPU, of values from -2 to 2 that every format holds exactly.
fn random(seed: u64, shape: &[usize]) -> Result<Tensor> {
    let mut bytes = vec![0_i8; shape.iter().product()];
    StdRng::seed_from_u64(seed).fill(&mut bytes[..]);
    Tensor::from_vec(bytes.into_iter().map(|byte| f32::from(byte) / 64.0).collect(), shape, &Device::Cpu)
}

/// The blocks of `floats`. A format with a table can only be read, so it gets random blocks of about their size.
pub fn blocks_like(format: BlockFormat, floats: &Tensor) -> Result<Vec<u8>> {
    if with_format!(format, F => F::TABLE.is_none()) {
        return quantize(format, floats);
    }
    let largest = floats.abs()?.max_all()?.to_scalar::<f32>()?;
    let is_sized = |bytes: &Vec<u8>| {
        with_format!(format, F => {
            F::dequantize(bytes).all(|weight| weight.abs() <= largest)
                && F::dequantize(bytes).any(|weight| weight.abs() > largest / 2.0)
        })
    };
    let mut rng = StdRng::seed_from_u64(floats.sum_all()?.to_scalar::<f32>()?.to_bits().into());
    let stretches =
        std::iter::repeat_with(|| Vec::from_iter((&mut rng).random_iter().take(format.type_size())));
    Ok(stretches.filter(is_sized).take(floats.elem_count() / format.block_size()).flatten().collect())
}

fn rows_of(tensor: &Tensor, rows: Range<usize>) -> Result<Tensor> {
    tensor.narrow(0, rows.start, rows.len())
}

fn load(backend: &Backend, precision: Precision, weight: &Tensor) -> Result<Matrix> {
    Matrix::load(backend, precision, weight.dims2()?, &|rows| rows_of(weight, rows))
}

/// Turns the first `width` elements of a head.
fn rope(backend: &Backend, width: usize, num_positions: usize) -> Result<Rope> {
    let frequencies: Vec<f32> =
        (0..width / 2).map(|at| 1e4_f32.powf(-2.0 * at as f32 / width as f32)).collect();
    Rope::scaled(backend, &frequencies, 1.0, num_positions)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DeviceChoice;

    #[test]
    fn a_wrong_element_fails_a_comparison() {
        let backend = Backend::open(DeviceChoice::Cpu, Some(1)).unwrap();
        let trial = Trial { gpu: &backend, is_small: true, passed: Cell::default() };
        let row = |last: f32| Tensor::new(&[[-4.0, last]], &Device::Cpu).unwrap();
        trial.compare(&row(1.25).into(), &row(1.0), 0.125, "near").unwrap();
        assert_eq!(trial.passed.get().largest_error, 0.5);
        for wrong in [1.75, f32::NAN, f32::INFINITY] {
            let error = trial.compare(&row(wrong).into(), &row(1.0), 0.125, "far").unwrap_err().to_string();
            assert!(error.contains("far: [0, 1]"), "{error}");
        }
    }
}
