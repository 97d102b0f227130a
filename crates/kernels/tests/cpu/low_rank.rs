use std::sync::Arc;

use candle_core::{DType, Tensor};
use pavio_kernels::{Batch, LowRankPart, LowRankSet, Matrix, Part, Rows, Updates, reference};

use crate::{array, assert_close, backends, random, staged};

#[test]
fn adapters_change_only_their_own_rows_and_outputs() {
    // An odd width takes the reference's path.
    for (backend, width) in backends().flat_map(|backend| [(backend.clone(), 48), (backend, 47)]) {
        let part = |first_output, num_outputs, rank, has_scale: bool| LowRankPart {
            first_output,
            a: random(1, &[rank, width]),
            b: random(2, &[num_outputs, rank]),
            scale: has_scale.then(|| random(3, &[num_outputs])),
        };
        let adapters = [vec![part(50, 20, 3, true), part(0, 37, 16, false)], vec![part(5, 64, 40, true)]];
        let (weight, bias, x) = (random(4, &[70, width]), random(5, &[70]), random(6, &[50, width]));
        let rows = Rows::Floats(&|rows| weight.narrow(0, rows.start, rows.len()));
        let matrix = Matrix::stack(&backend, DType::F32, width, &[Part { num_rows: 70, rows }]).unwrap();
        let matrix = matrix.with_bias(&backend, &bias).unwrap();

        let runs = [(0..1, Some(0)), (1..3, None), (3..42, Some(1)), (42..48, Some(0)), (48..50, None)];
        let expected = runs.clone().map(|(rows, adapter): (std::ops::Range<usize>, Option<usize>)| {
            let x = x.narrow(0, rows.start, rows.len()).unwrap();
            let parts = adapter.map_or(&[][..], |adapter| &adapters[adapter]);
            reference::adapt(&x, &reference::project(&x, &weight).unwrap(), parts).unwrap()
        });
        let expected = Tensor::cat(&expected, 0).unwrap().broadcast_add(&bias).unwrap();
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 1e-2)] {
            let loaded = adapters
                .clone()
                .map(|parts| Arc::new(LowRankSet::new(&backend, dtype, vec![parts]).unwrap()));
            let mut batch = Batch::default();
            for (rows, adapter) in &runs {
                batch.push(&vec![0; rows.len()], 0, &[[0; 3]], 0);
                adapter.iter().for_each(|&at| batch.adapt(&loaded[at]));
            }
            let got = staged(&backend, &batch, |batch| {
                matrix.project(&array(&x), Updates::OfRows(batch, 0)).unwrap()
            });
            assert_close(&got, &expected, tolerance, &format!("{backend}, {dtype:?}, {width} inputs"));
        }
    }
}
