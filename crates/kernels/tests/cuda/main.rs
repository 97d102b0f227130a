//! The checks of `pavio gpu-check`, and what the CUDA side refuses or must leave alone. These
//! tests need a card, or a simulator of one.

mod attention;
mod pointwise;
mod runner;
mod sampling;

use std::{
    ops::Deref,
    sync::{Mutex, MutexGuard, PoisonError},
};

use candle_core::{DType, Device, Tensor};
use pavio_kernels::{
    Array, Backend, BlockFormat, DeltaHeads, DeviceChoice, Heads, Matrix, Precision, Quantization, Rope,
    Routing, StepLimits,
    check::{CHECKS, Served, before_serving, hold_memory},
};
use rand::{Rng, SeedableRng, rngs::StdRng};

const FORMATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
const Q8_0: Precision =
    Precision { dtype: DType::BF16, quantization: Some(Quantization::Q8_0), has_int8_cache: false };
const LIMITS: StepLimits = StepLimits { max_tokens: 256, max_sequences: 160, max_context: 2048 };

/// The card, for one test at a time: opening it synchronises the device, which would break another's capture.
struct Card {
    backend: Backend,
    _turn: MutexGuard<'static, ()>,
}

impl Deref for Card {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.backend
    }
}

fn card() -> Card {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Card { backend: Backend::open(DeviceChoice::Cuda(0), Some(1)).unwrap(), _turn: turn }
}

fn floats(dtype: DType) -> Precision {
    Precision { dtype, quantization: None, has_int8_cache: false }
}

/// `f32` on the CPU, of values that every format holds exactly.
fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = StdRng::seed_from_u64(seed);
    let len: usize = shape.iter().product();
    let values: Vec<f32> = (0..len).map(|_| f32::from(rng.random::<i8>()) / 64.0).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

fn on(backend: &Backend, dtype: DType, tensor: &Tensor) -> Array {
    Array::upload(backend, tensor, dtype).unwrap()
}

fn load(backend: &Backend, precision: Precision, weight: &Tensor) -> Matrix {
    let read_rows = |rows: std::ops::Range<usize>| weight.narrow(0, rows.start, rows.len());
    Matrix::load(backend, precision, weight.dims2().unwrap(), &read_rows).unwrap()
}

fn rope(backend: &Backend, dim: usize) -> Rope {
    let frequencies: Vec<f32> = (0..dim / 2).map(|at| 1e4_f32.powf(-2.0 * at as f32 / dim as f32)).collect();
    Rope::scaled(backend, &frequencies, 1.0, LIMITS.max_context).unwrap()
}

fn values(array: &Array) -> Vec<f32> {
    let tensor = array.download().unwrap();
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// Twice the rounding error of a 16-bit result. For `f32`, what a few hundred roundings add up to.
fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 1.0 / 128.0,
        DType::F16 => 1.0 / 1024.0,
        _ => 1e-5,
    }
}

/// No element is off by more than `tolerance` times the largest in its row.
#[track_caller]
fn assert_close(got: &Array, expected: &Array, tolerance: f32, case: &str) {
    assert_eq!(got.dims(), expected.dims(), "{case}");
    let (width, got, expected) = (got.dims().1, values(got), values(expected));
    for (row, (got, expected)) in got.chunks(width).zip(expected.chunks(width)).enumerate() {
        let bound = tolerance * expected.iter().fold(0.0, |most, x| x.abs().max(most));
        for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
            assert!(
                (got - expected).abs() <= bound,
                "{case}: [{row}, {at}] is {got}, not {expected} ± {bound}"
            );
        }
    }
}

#[test]
fn every_kernel_passes_its_check() {
    let (card, mut failures) = (card(), Vec::new());
    for check in CHECKS {
        let start = std::time::Instant::now();
        match check.run(&card, true) {
            Ok(passed) => println!("{}: {passed:?} in {:.1?}", check.name, start.elapsed()),
            Err(error) => failures.push(format!("{}: {error}", check.name)),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_check_before_serving_passes() {
    let (card, heads) = (card(), Heads { num_query: 6, num_kv: 2, dim: 64 });
    for precision in [Precision { has_int8_cache: true, ..floats(DType::F16) }, floats(DType::F32)] {
        let routing = Some(Routing { num_experts: 6, num_chosen: 2, is_normalised: true, has_shared: false });
        let delta_heads =
            Some(DeltaHeads { num_key: 4, num_value: 8, key_dim: 16, value_dim: 32, is_tiled: true });
        let served =
            Served { precision, shapes: vec![heads], delta_heads, routing, formats: vec![BlockFormat::Q4K] };
        assert!(before_serving(&card, &served).unwrap() > 100);
    }
}

#[test]
fn a_failed_read_fails_the_load() {
    let card = card();
    for precision in [floats(DType::BF16), Q8_0] {
        let error =
            Matrix::load(&card, precision, (300, 32), &|_| candle_core::bail!("disk error")).err().unwrap();
        assert!(error.to_string().contains("disk error"));
    }
}

#[test]
fn auto_takes_the_card_and_a_missing_one_is_refused() {
    let card = card();
    let auto = Backend::open(DeviceChoice::Auto, Some(1)).unwrap();
    assert!(auto.is_gpu());
    assert_eq!(auto.to_string(), card.to_string());
    assert!(card.to_string().contains("NVIDIA"), "{}", *card);
    let error = Backend::open(DeviceChoice::Cuda(99), Some(1)).err().unwrap().to_string();
    assert!(error.contains("no cuda:99") && error.contains("--device cuda:0"), "{error}");
}

#[test]
fn free_memory_follows_what_is_held() {
    const SIZE: u64 = 256 << 20;
    let card = card();
    let before = card.free_memory().unwrap();
    let held = hold_memory(&card, before - SIZE).unwrap();
    assert!(card.free_memory().unwrap() < before - SIZE / 2);
    drop(held);
    assert!(card.free_memory().unwrap() > before - SIZE / 2);
}
