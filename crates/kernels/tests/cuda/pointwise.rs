use candle_core::{DType, Tensor};
use pavio_kernels::{RmsNorm, reference, swiglu};

use crate::{FORMATS, assert_close, card, floats, on, random, tolerance, values};

/// Narrower than a warp, not a multiple of 8, and wider than a block.
const WIDTHS: [usize; 4] = [8, 577, 576, 5120];

#[test]
fn add_and_norm_match_the_reference() {
    let card = card();
    for dtype in FORMATS {
        for width in WIDTHS {
            let (start, delta, weight) =
                (random(1, &[3, width]), random(2, &[3, width]), random(3, &[width]));
            let norm = RmsNorm::new(&card, floats(dtype), &weight, 0.1).unwrap();
            let mut hidden = on(&card, DType::F32, &start);
            for (delta, sum) in
                [(None, start.clone()), (Some(on(&card, dtype, &delta)), (&start + &delta).unwrap())]
            {
                let got = norm.add_and_apply(&mut hidden, delta.as_ref()).unwrap();
                let expected = reference::rms_norm(&sum, &weight, 0.1).unwrap();
                assert_eq!((got.dtype(), values(&hidden)), (dtype, values(&sum)));
                assert_close(&got, &expected, tolerance(dtype), &format!("{dtype:?}, width {width}"));
            }
        }
    }
}

#[test]
fn swiglu_matches_the_reference() {
    let card = card();
    for dtype in FORMATS {
        // At 64 the exponential overflows.
        for (width, scale) in WIDTHS.into_iter().zip([1.0, 4.0, 64.0, 4.0]) {
            let gate_up = (random(4, &[3, 2 * width]) * scale).unwrap();
            let got = swiglu(&card, &on(&card, dtype, &gate_up)).unwrap();
            let expected = reference::swiglu(&gate_up).unwrap();
            assert_close(&got, &expected, tolerance(dtype), &format!("{dtype:?}, width {width}"));
        }
    }
}

#[test]
fn an_operand_that_a_kernel_would_misread_is_refused() {
    let card = card();
    let norm = RmsNorm::new(&card, floats(DType::BF16), &random(1, &[16]), 1e-6).unwrap();
    let shifted =
        on(&card, DType::BF16, &random(2, &[33])).narrow(0, 1, 32).unwrap().reshape((2, 16)).unwrap();
    let deltas: [(Tensor, &str); 5] = [
        (on(&card, DType::BF16, &random(2, &[1, 16])), "[1, 16]"),
        (on(&card, DType::F32, &random(2, &[2, 16])), "not F32"),
        (on(&card, DType::BF16, &random(2, &[16, 2])).t().unwrap(), "contiguous"),
        (random(2, &[2, 16]).to_dtype(DType::BF16).unwrap(), "CUDA tensor"),
        (shifted, "whole row"),
    ];
    for (delta, cause) in deltas {
        let mut hidden = on(&card, DType::F32, &random(3, &[2, 16]));
        let error = norm.add_and_apply(&mut hidden, Some(&delta)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
