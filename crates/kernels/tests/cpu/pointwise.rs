use candle_core::{Device, Tensor};
use pavio_kernels::{Activation, RmsNorm, gated, reference};

use crate::{EXACT, array, assert_close, backends, random, values};

#[test]
fn add_and_norm_match_the_reference() {
    for backend in backends() {
        for shape in [[1, 576], [37, 70]] {
            let (before, delta, weight) = (random(1, &shape), random(2, &shape), random(3, &shape[1..]));
            let (sum, mut hidden) = ((&before + &delta).unwrap(), array(&before));
            let norm = RmsNorm::new(&backend, EXACT, &weight, 0.1).unwrap();
            let normed = norm.add_and_apply(&mut hidden, Some(&array(&delta))).unwrap().download().unwrap();
            assert_eq!(values(&hidden.download().unwrap()), values(&sum));
            assert_close(
                &normed,
                &reference::rms_norm(&sum, &weight, 0.1).unwrap(),
                1e-6,
                &backend.to_string(),
            );
        }
    }
}

#[test]
fn swiglu_matches_the_reference_element_by_element() {
    let extremes =
        Tensor::new(&[[-1e4_f32, -90.0, 0.0, 90.0, 1e4, 1.0, 1.0, 1.0, 1.0, 1.0]], &Device::Cpu).unwrap();
    for backend in backends() {
        for gate_up in [(random(4, &[35, 142]) * 10.0).unwrap(), extremes.clone()] {
            let expected = values(&reference::gated(Activation::Silu, &gate_up).unwrap());
            for (got, expected) in
                values(&gated(&backend, Activation::Silu, &array(&gate_up)).unwrap().download().unwrap())
                    .into_iter()
                    .zip(expected)
            {
                assert!(
                    (got - expected).abs() <= 1e-6 * expected.abs() + 1e-30,
                    "{backend}: {got} is not {expected}"
                );
            }
        }
    }
}

#[test]
fn the_gelu_gate_matches_the_reference() {
    let gate_up = (random(5, &[35, 142]) * 3.0).unwrap();
    let expected = reference::gated(Activation::GeluTanh, &gate_up).unwrap();
    for backend in backends() {
        assert_close(
            &gated(&backend, Activation::GeluTanh, &array(&gate_up)).unwrap().download().unwrap(),
            &expected,
            1e-6,
            &backend.to_string(),
        );
    }
}
