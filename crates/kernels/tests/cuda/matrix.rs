use candle_core::{
    DType, Device, Tensor,
    quantized::{GgmlDType, QTensor},
};
use pavio_kernels::{Batch, Matrix, Precision, Runner, reference};

use crate::{FORMATS, LIMITS, Q8_0, assert_close, card, floats, load, on, random, tolerance, values};

fn dequantized(weight: &Tensor) -> Tensor {
    QTensor::quantize(weight, GgmlDType::Q8_0).unwrap().dequantize(&Device::Cpu).unwrap()
}

#[test]
fn float_products_match_the_reference_and_logits_are_not_rounded() {
    let card = card();
    for dtype in FORMATS {
        // The last is loaded in two pieces.
        for shape in [[64, 96], [203, 50], [1100, 4096]] {
            let weight = random(1, &shape);
            let matrix = load(&card, floats(dtype), &weight);
            for num_rows in [1, 13] {
                let (x, case) =
                    (random(2, &[num_rows, shape[1]]), format!("{dtype:?}, {num_rows} rows by {shape:?}"));
                let (expected, x) = (reference::project(&x, &weight).unwrap(), on(&card, dtype, &x));
                let (rounded, logits) = (matrix.project(&x).unwrap(), matrix.project_to_f32(&x).unwrap());
                assert_eq!((rounded.dtype(), logits.dtype()), (dtype, DType::F32));
                assert_close(&rounded, &expected, tolerance(dtype), &case);
                assert_close(&logits, &expected, tolerance(DType::F32), &case);
            }
        }
    }
}

/// candle quantizes the activations too, and has one kernel for up to 8 rows and another for more. It reads past
/// a width that 256 does not divide, and past an odd number of rows.
#[test]
fn quantized_products_match_the_reference() {
    let card = card();
    for (dtype, shape) in [(DType::BF16, [101, 1024]), (DType::F16, [130, 576]), (DType::F32, [65, 96])] {
        let weight = random(3, &shape);
        let matrix = load(&card, Precision { dtype, ..Q8_0 }, &weight);
        for num_rows in [1, 2, 8, 9, 33] {
            let (x, case) =
                (random(4, &[num_rows, shape[1]]), format!("{dtype:?}, {num_rows} rows by {shape:?}"));
            let (expected, x) =
                (reference::project(&x, &dequantized(&weight)).unwrap(), on(&card, dtype, &x));
            let (rounded, logits) = (matrix.project(&x).unwrap(), matrix.project_to_f32(&x).unwrap());
            assert_eq!((rounded.dtype(), logits.dtype()), (dtype, DType::F32));
            assert_close(&rounded, &expected, 0.01 + tolerance(dtype), &case);
            assert_close(&logits, &expected, 0.01, &case);
        }
    }
}

#[test]
fn embedding_gives_the_stored_rows_and_logit_rows_are_kept() {
    let (card, mut batch) = (card(), Batch::default());
    batch.push(&[5, 100, 0], 0, &[0], 2);
    batch.push(&[9], 0, &[1], 0);
    batch.push(&[3, 17, 17], 0, &[2], 2);
    for precision in FORMATS.map(floats).into_iter().chain([Q8_0]) {
        for width in [64, 1056, 50] {
            let weight = random(5, &[101, width]);
            let matrix = load(&card, precision, &weight);
            let stored = if precision == Q8_0 && width != 50 { dequantized(&weight) } else { weight };
            let mut runner = Runner::new(&card, LIMITS).unwrap();
            let got = runner.run(&batch, &mut |batch| batch.keep_logit_rows(&matrix.embed(batch)?).map(Some));
            let expected = reference::embed(&stored, &[100, 0, 17, 17]).unwrap();
            assert_eq!(values(&got.unwrap().unwrap()), values(&expected), "{precision}, width {width}");
        }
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
