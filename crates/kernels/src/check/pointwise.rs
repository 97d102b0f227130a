//! Operations that treat each row by itself.

use candle_core::{DType, Result};

use super::{FORMATS, Trial, floats, random, tolerance};
use crate::{Activation, RmsNorm, gated, reference};

pub(super) fn norms_and_gates(trial: &Trial) -> Result<()> {
    for dtype in FORMATS {
        // Narrower than a warp, not a multiple of 8, and wider than a block. At 64 a gate's exponential overflows.
        for (width, gate_scale) in [(8, 1.0), (577, 4.0), (576, 64.0), (5120, 4.0)] {
            let (start, delta, weight) =
                (random(1, &[3, width])?, random(2, &[3, width])?, random(3, &[width])?);
            let (norm, bound) = (RmsNorm::new(trial.gpu, floats(dtype), &weight, 0.1)?, tolerance(dtype));
            let (mut hidden, case) =
                (trial.upload(&start, DType::F32)?, format!("norm of {dtype:?}, width {width}"));
            for (delta, sum) in
                [(None, start.clone()), (Some(trial.upload(&delta, dtype)?), (&start + &delta)?)]
            {
                let got = norm.add_and_apply(&mut hidden, delta.as_ref())?;
                trial.require(got.dtype(), dtype, &case)?;
                trial.compare(&hidden, &sum, 0.0, &case)?;
                trial.compare(&got, &reference::rms_norm(&sum, &weight, 0.1)?, bound, &case)?;
            }
            let got = norm.apply(&trial.upload(&delta, dtype)?)?;
            trial.compare(&got, &reference::rms_norm(&delta, &weight, 0.1)?, bound, &case)?;

            let gate_up = (random(4, &[3, 2 * width])? * gate_scale)?;
            for gate in [Activation::Silu, Activation::GeluTanh] {
                let got = gated(trial.gpu, gate, &trial.upload(&gate_up, dtype)?)?;
                let case = format!("{gate:?} of {dtype:?}, width {width}");
                trial.compare(&got, &reference::gated(gate, &gate_up)?, bound, &case)?;
            }
        }
    }
    Ok(())
}
