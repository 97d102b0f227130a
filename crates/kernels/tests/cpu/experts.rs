use candle_core::{DType, Tensor};
use pavio_kernels::{
    Activation, Backend, BlockFormat, ExpertParts, Experts, Mixture, Part, Routing, Rows, Updates,
    check::CHECKS, quantize,
};

use crate::{EXACT, array, assert_close, backends, random, values};

const ROUTING: Routing = Routing { num_experts: 6, num_chosen: 2, is_normalised: true, has_shared: false };

/// Each matrix has 32 inputs, and is that expert's piece of one random matrix.
fn load(backend: &Backend, dtype: DType, format: Option<BlockFormat>) -> Experts {
    let all = &((random(1, &[6 * 96, 32]) * 8.0).unwrap().round().unwrap() / 64.0).unwrap();
    let readers = Vec::from_iter((0..18).map(|matrix| {
        let floats = move |rows: std::ops::Range<usize>| all.narrow(0, 32 * matrix + rows.start, rows.len());
        (floats, move |rows| quantize(format.unwrap(), &floats(rows)?))
    }));
    let parts = Vec::from_iter(readers.iter().map(|(floats, blocks)| Part {
        num_rows: 32,
        rows: format.map_or(Rows::Floats(floats), |format| Rows::Blocks(format, blocks)),
    }));
    let experts = parts.chunks(3).map(|own| ExpertParts { gate_up: own[..2].into(), down: own[2..].into() });
    let mixture = Mixture { routing: ROUTING, width: 32, activation: Activation::Silu };
    Experts::load(backend, dtype, mixture, 32, &experts.collect::<Vec<_>>()).unwrap()
}

fn forward(experts: &Experts, x: &Tensor, logits: &Tensor) -> Tensor {
    experts.forward(&array(x), &array(logits), None, Updates::None).unwrap().download().unwrap()
}

#[test]
fn experts_match_their_reference_in_every_block_format_and_with_adapters() {
    let check = CHECKS.iter().find(|check| check.name == "mixtures of experts").unwrap();
    for backend in backends() {
        assert!(check.run(&backend, true).unwrap().num_comparisons > 70);
    }
}

#[test]
fn a_row_gets_the_same_bits_alone_and_in_company() {
    let (x, logits) = (random(2, &[90, 32]), random(3, &[90, 6]));
    for backend in backends() {
        let exact = forward(&load(&backend, EXACT.dtype, None), &x, &logits);
        for (dtype, format) in
            [(DType::BF16, None), (DType::F16, None), (DType::F32, Some(BlockFormat::Q8_0))]
        {
            let experts = load(&backend, dtype, format);
            let together = forward(&experts, &x, &logits);
            assert_close(&together, &exact, 0.02, &format!("{dtype:?} {format:?} on {backend}"));
            for row in [0, 47, 89] {
                let own = |all: &Tensor| all.narrow(0, row, 1).unwrap();
                assert_eq!(values(&forward(&experts, &own(&x), &own(&logits))), values(&own(&together)));
            }
        }
    }
}

#[test]
fn logits_that_are_not_numbers_spoil_only_their_own_row() {
    let backend = backends().next().unwrap();
    let (experts, x, mut logits) =
        (load(&backend, DType::F32, None), random(2, &[2, 32]), values(&random(3, &[2, 6])));
    let clean = forward(&experts, &x, &Tensor::from_slice(&logits, (2, 6), x.device()).unwrap());
    logits[..6].fill(f32::NAN);
    let spoiled = values(&forward(&experts, &x, &Tensor::from_slice(&logits, (2, 6), x.device()).unwrap()));
    assert!(spoiled[..32].iter().all(|it| it.is_nan()));
    assert_eq!(spoiled[32..], values(&clean)[32..]);
}
