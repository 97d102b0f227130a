//! Operations that treat each row by itself.

use candle_core::{DType, Result};

use super::{FORMATS, Trial, floats, random, tolerance};
use crate::{
    Activation, Array, Backend, Columns, DeviceChoice, GateKind, Gates, LayerNorm, RmsNorm, Unary,
    apply_gates, gated, map, reference, soft_cap,
};

fn check_width(trial: &Trial, dtype: DType, width: usize, gate_scale: f64) -> Result<()> {
    let (start, delta, weight) = (random(1, &[3, width])?, random(2, &[3, width])?, random(3, &[width])?);
    let (norm, bound) = (RmsNorm::new(trial.gpu, floats(dtype), &weight, 0.1)?, tolerance(dtype));
    let (mut hidden, case) = (trial.upload(&start, DType::F32)?, format!("norm of {dtype:?}, width {width}"));
    for (delta, sum) in
        [(None, start.clone()), (Some(trial.upload(&delta, dtype)?), ((&start + &delta)? / 2.0)?)]
    {
        let got = norm.add_scale_and_apply(&mut hidden, delta.as_ref(), 0.5)?;
        trial.require(got.dtype(), dtype, &case)?;
        trial.compare(&hidden, &sum, 0.0, &case)?;
        trial.compare(&got, &reference::rms_norm(&sum, &weight, 0.1)?, bound, &case)?;
    }
    let got = norm.apply(&trial.upload(&delta, dtype)?)?;
    trial.compare(&got, &reference::rms_norm(&delta, &weight, 0.1)?, bound, &case)?;

    let (bias, off_centre) = (random(5, &[width])?, (&start + 3.0)?);
    let got = LayerNorm::new(trial.gpu, &weight, &bias, 0.1)?
        .apply(&trial.upload(&off_centre, DType::F32)?, dtype)?;
    trial.compare(
        &got,
        &reference::layer_norm(&off_centre, &weight, &bias, 0.1)?,
        bound,
        &format!("layer {case}"),
    )?;

    let gate_up = (random(4, &[3, 2 * width])? * gate_scale)?;
    for gate in [Activation::Silu, Activation::GeluTanh, Activation::ClampedSwiglu] {
        let got = gated(trial.gpu, gate, &trial.upload(&gate_up, dtype)?)?;
        let case = format!("{gate:?} of {dtype:?}, width {width}");
        trial.compare(&got, &reference::gated(gate, &gate_up)?, bound, &case)?;
    }
    for function in [Unary::Gelu, Unary::GeluTanh, Unary::Clamp(-0.5, 0.25)] {
        let got = map(trial.gpu, function, &trial.upload(&gate_up, dtype)?)?;
        let case = format!("{function:?} of {dtype:?}, width {width}");
        trial.compare(&got, &reference::map(function, &gate_up)?, bound, &case)?;
    }
    let run_len = if width.is_multiple_of(4) { width / 4 } else { width };
    for kind in
        [GateKind::Sigmoid, GateKind::Activated(Activation::Silu), GateKind::Reversed(Activation::GeluTanh)]
    {
        let gates = Gates { first_column: run_len, run_len, stride: 2 * run_len, kind };
        let got =
            apply_gates(trial.gpu, &trial.upload(&delta, dtype)?, &trial.upload(&gate_up, dtype)?, gates)?;
        let case = format!("{gates:?} of {dtype:?}");
        trial.compare(&got, &reference::apply_gates(&delta, &gate_up, gates)?, bound, &case)?;
    }
    Ok(())
}

pub(super) fn norms_and_gates(trial: &Trial) -> Result<()> {
    // Narrower than a warp, not a multiple of 8, and wider than a block. At 64 a gate's exponential overflows.
    let widths = [(8, 1.0), (577, 4.0), (576, 64.0), (5120, 4.0)];
    FORMATS.into_iter().try_for_each(|dtype| {
        widths.into_iter().try_for_each(|(width, gate_scale)| check_width(trial, dtype, width, gate_scale))
    })
}

pub(super) fn served(trial: &Trial, dtype: DType) -> Result<()> {
    check_width(trial, dtype, 5120, 4.0)
}

/// What adapters with weights of their own do to some rows and columns, against the same on the CPU.
pub(super) fn edits(trial: &Trial) -> Result<()> {
    let cpu = Backend::open(DeviceChoice::Cpu, Some(1)).map_err(candle_core::Error::wrap)?;
    for (dtype, width) in FORMATS.into_iter().zip([64, 18, 24]) {
        let edit = |backend: &Backend| {
            let upload = |seed, shape: &[usize], dtype| Array::upload(backend, &random(seed, shape)?, dtype);
            let activations = upload(1, &[4, 5 * width], backend.activation_dtype(floats(dtype)))?;
            let (some, norm) =
                (activations.rows(1..3)?, RmsNorm::new(backend, floats(dtype), &random(2, &[width])?, 0.1)?);
            norm.apply_into(&some, width..4 * width, &some)?;
            activations.rows(2..4)?.shift(3, &upload(3, &[width], DType::F32)?)?;

            activations.add(&upload(8, &[4, 5 * width], activations.dtype())?)?;

            let logits = upload(4, &[4, width], DType::F32)?;
            logits.scale(1.5)?;
            logits.rows(0..2)?.multiply_add(&random(5, &[2, width])?, &random(6, &[2, width])?)?;
            let some = logits.rows(1..4)?;
            some.forbid_from(width - 5)?;
            some.set_columns(
                &Columns::new(backend, &[width as u32 - 2, 0, 7])?,
                &upload(7, &[3, 3], DType::F32)?,
            )?;
            let logits = soft_cap(backend, logits, 3.0)?;
            // A comparison needs finite numbers.
            Result::Ok((activations, logits.download()?.maximum(-9.0)?))
        };
        let ((activations, logits), expected) = (edit(trial.gpu)?, edit(&cpu)?);
        trial.compare(
            &activations,
            &expected.0.download()?,
            2.0 * tolerance(dtype),
            &format!("edits of {dtype:?}"),
        )?;
        trial.compare(
            &logits.into(),
            &expected.1,
            tolerance(DType::F32),
            &format!("edits of {width} logits"),
        )?;
    }
    Ok(())
}
