use candle_core::{
    DType, Device, Tensor,
    quantized::{GgmlDType, QTensor},
};
use pavio_kernels::{Backend, Batch, Matrix, Precision, Quantization, reference};

use crate::{EXACT, assert_close, backends, random, staged, values};

const PRECISIONS: [Precision; 4] = [
    EXACT,
    Precision { dtype: DType::F16, quantization: None },
    Precision { dtype: DType::BF16, quantization: None },
    Precision { dtype: DType::BF16, quantization: Some(Quantization::Q8_0) },
];

fn load(backend: &Backend, precision: Precision, weight: &Tensor) -> Matrix {
    Matrix::load(backend, precision, weight.dims2().unwrap(), &|rows| {
        weight.narrow(0, rows.start, rows.len())
    })
    .unwrap()
}

/// The weights after candle's own conversion.
fn rounded(weight: &Tensor, precision: Precision) -> Tensor {
    if precision.quantization.is_some() && weight.dim(1).unwrap().is_multiple_of(32) {
        return QTensor::quantize(weight, GgmlDType::Q8_0).unwrap().dequantize(&Device::Cpu).unwrap();
    }
    weight.to_dtype(precision.dtype).unwrap().to_dtype(DType::F32).unwrap()
}

#[test]
fn products_match_the_reference_for_every_tile_shape() {
    for backend in backends() {
        for precision in PRECISIONS {
            for shape in [[1, 32], [64, 96], [203, 576], [70, 50]] {
                let weight = random(1, &shape);
                let matrix = load(&backend, precision, &weight);
                for num_rows in [1, 2, 3, 4, 5, 6, 7, 13, 40] {
                    let x = random(num_rows as u64, &[num_rows, shape[1]]);
                    let expected = reference::project(&x, &rounded(&weight, precision)).unwrap();
                    let case = format!("{backend}, {precision}, {num_rows} rows by {shape:?}");
                    let tolerance = if precision.quantization.is_some() { 2e-4 } else { 1e-5 };
                    assert_close(&matrix.project(&x).unwrap(), &expected, tolerance, &case);
                }
            }
        }
    }
}

#[test]
fn a_row_gets_the_same_bits_alone_and_in_a_batch() {
    for backend in backends() {
        for precision in PRECISIONS {
            let (matrix, x) = (load(&backend, precision, &random(2, &[130, 192])), random(3, &[11, 192]));
            let alone = matrix.project(&x.narrow(0, 7, 1).unwrap()).unwrap();
            assert_eq!(
                values(&alone),
                values(&matrix.project(&x).unwrap().get(7).unwrap()),
                "{backend}, {precision}"
            );
        }
    }
}

#[test]
fn embedding_gives_the_stored_rows() {
    let (tokens, mut batch) = ([99, 0, 17, 17, 64], Batch::default());
    batch.push(&tokens, 0, &[0], 1);
    for backend in backends() {
        for precision in PRECISIONS {
            let weight = random(4, &[100, 64]);
            let matrix = load(&backend, precision, &weight);
            let expected = reference::embed(&rounded(&weight, precision), &tokens).unwrap();
            assert_eq!(
                values(&staged(&backend, &batch, |batch| matrix.embed(batch).unwrap())),
                values(&expected)
            );
        }
    }
}

#[test]
fn a_failed_read_fails_the_load() {
    let read = |rows: std::ops::Range<usize>| match rows.start {
        128 => candle_core::bail!("disk error"),
        _ => Ok(random(5, &[rows.len(), 32])),
    };
    let error = Matrix::load(&backends().next().unwrap(), EXACT, (300, 32), &read).err().unwrap();
    assert!(error.to_string().contains("disk error"));
}
