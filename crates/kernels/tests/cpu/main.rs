//! Each CPU kernel against its reference, in every instruction set that this processor has.

mod attention;
mod delta;
mod experts;
mod low_rank;
mod matrix;
mod pointwise;
mod sampling;

use candle_core::{DType, Device, Tensor};
use pavio_kernels::{
    Array, Backend, Batch, Matrix, Precision, Runner, StagedBatch, StepLimits, Updates,
    cpu::{Cpu, Isa},
};
use rand::{Rng, SeedableRng, rngs::StdRng};

const EXACT: Precision = Precision { dtype: DType::F32, quantization: None, has_int8_cache: false };

fn backends() -> impl Iterator<Item = Backend> {
    Isa::available().into_iter().map(|isa| Backend::from_cpu(Cpu::new(isa, Some(3)).unwrap()))
}

fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = StdRng::seed_from_u64(seed);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| rng.random_range(-2.0..2.0)).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

fn staged(backend: &Backend, batch: &Batch, mut f: impl FnMut(&StagedBatch) -> Array) -> Tensor {
    let limits = StepLimits { max_tokens: 512, max_sequences: 8, max_context: 512 };
    Runner::new(backend, limits)
        .unwrap()
        .run(batch, &mut |batch| Ok(Some(f(batch))))
        .unwrap()
        .unwrap()
        .download()
        .unwrap()
}

fn array(tensor: &Tensor) -> Array {
    tensor.clone().into()
}

fn project(matrix: &Matrix, x: &Tensor) -> Tensor {
    matrix.project(&array(x), Updates::None).unwrap().download().unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// No element is off by more than `tolerance` times the largest.
#[track_caller]
fn assert_close(got: &Tensor, expected: &Tensor, tolerance: f32, case: &str) {
    assert_eq!(got.dims(), expected.dims(), "{case}");
    let (got, expected) = (values(got), values(expected));
    let bound = tolerance * expected.iter().fold(0.0, |most, x| x.abs().max(most));
    for (at, (got, expected)) in got.iter().zip(&expected).enumerate() {
        assert!((got - expected).abs() <= bound, "{case}: element {at} is {got}, not {expected}");
    }
}

#[test]
fn a_cpu_build_says_how_to_use_an_nvidia_card() {
    let root = tempfile::tempdir().unwrap();
    assert_eq!(Backend::unused_gpu_notice(root.path()), None);
    std::fs::create_dir(root.path().join("dev")).unwrap();
    std::fs::write(root.path().join("dev/nvidiactl"), "").unwrap();
    let says_how =
        Backend::unused_gpu_notice(root.path()).is_some_and(|notice| notice.contains("--features cuda"));
    assert_eq!(says_how, cfg!(not(feature = "cuda")));
}
