use candle_core::DType;
use pavio_kernels::RmsNorm;

use crate::{card, floats, on, random};

#[test]
fn an_operand_that_a_kernel_would_misread_is_refused() {
    let card = card();
    let norm = RmsNorm::new(&card, floats(DType::BF16), &random(1, &[16]), 1e-6).unwrap();
    let deltas = [
        (on(&card, DType::BF16, &random(2, &[1, 16])), "[1, 16]"),
        (on(&card, DType::F32, &random(2, &[2, 16])), "not F32"),
        (on(&card, DType::BF16, &random(2, &[16, 2])), "[16, 2]"),
        (random(2, &[2, 16]).to_dtype(DType::BF16).unwrap().into(), "on the CPU"),
    ];
    for (delta, cause) in deltas {
        let mut hidden = on(&card, DType::F32, &random(3, &[2, 16]));
        let error = norm.add_and_apply(&mut hidden, Some(&delta)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
