//! What only encoders need: LayerNorm, and activations without a gate.

use std::f32::consts::{FRAC_1_SQRT_2, PI};

use candle_core::{Result, Tensor, bail};

use super::{
    Cpu, Shared, output,
    pointwise::{TASK_ROWS, normalise, rows_of},
    simd::{self, Kernel, Simd},
    with_slice,
};
use crate::spec::{Norm, Unary};

pub fn layer_norm(
    cpu: &Cpu,
    Norm { weight, eps }: Norm<Tensor>,
    bias: &Tensor,
    x: &Tensor,
) -> Result<Tensor> {
    let ((num_rows, width), weight, bias) = (x.dims2()?, weight.to_vec1()?, bias.to_vec1()?);
    if [weight.len(), bias.len()] != [width; 2] {
        bail!("a norm of width {} got rows of {width}", weight.len());
    }
    // SAFETY: the tasks cover the rows, and the shapes are checked.
    with_slice(x, |x| unsafe {
        output(num_rows, width, |normed| {
            cpu.run(num_rows.div_ceil(TASK_ROWS), &LayerNorm { x, weight, bias, eps, normed })
        })
    })
}

struct LayerNorm<'a> {
    x: &'a [f32],
    weight: Vec<f32>,
    bias: Vec<f32>,
    eps: f32,
    normed: Shared<f32>,
}

impl Kernel for LayerNorm<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let width = self.weight.len();
        for start in rows_of(task, self.x.len() / width).map(|row| row * width) {
            // SAFETY: this task alone writes its rows.
            let (x, normed) = (&self.x[start..][..width], unsafe { self.normed.slice(start, width) });
            let mean = simd::sum(x, |x| x) / width as f32;
            for (centred, x) in normed.iter_mut().zip(x) {
                *centred = x - mean;
            }
            normalise(normed, &self.weight, self.eps);
            for (normed, bias) in normed.iter_mut().zip(&self.bias) {
                *normed += bias;
            }
        }
    }
}

pub fn map(cpu: &Cpu, function: Unary, x: &Tensor) -> Result<Tensor> {
    let (num_rows, width) = x.dims2()?;
    // SAFETY: the tasks cover the rows.
    with_slice(x, |x| unsafe {
        output(num_rows, width, |mapped| {
            cpu.run(num_rows.div_ceil(TASK_ROWS), &Map { function, x, width, mapped })
        })
    })
}

struct Map<'a> {
    function: Unary,
    x: &'a [f32],
    width: usize,
    mapped: Shared<f32>,
}

impl Kernel for Map<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let rows = rows_of(task, self.x.len() / self.width);
        let (start, len) = (rows.start * self.width, rows.len() * self.width);
        // SAFETY: this task alone writes its rows.
        let pairs = unsafe { self.mapped.slice(start, len) }.iter_mut().zip(&self.x[start..]);
        match self.function {
            Unary::Gelu => {
                for (mapped, &x) in pairs {
                    *mapped = x * normal_below::<S>(x);
                }
            }
            Unary::GeluTanh => {
                for (mapped, &x) in pairs {
                    *mapped = x * simd::sigmoid::<S>((8.0 / PI).sqrt() * x * (1.0 + 0.044_715 * x * x));
                }
            }
            Unary::Clamp(least, most) => {
                for (mapped, &x) in pairs {
                    *mapped = if x < least {
                        least
                    } else if x > most {
                        most
                    } else {
                        x
                    };
                }
            }
        }
    }
}

/// The standard normal distribution, to within 1e-7: formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn normal_below<S: Simd>(x: f32) -> f32 {
    let distance = x.abs() * FRAC_1_SQRT_2;
    let (t, mut series) = (1.0 / (1.0 + 0.327_591_1 * distance), 1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_8, -0.284_496_74, 0.254_829_6] {
        series = simd::mul_add::<S>(series, t, coefficient);
    }
    let tail = 0.5 * series * t * simd::exp::<S>(-distance * distance);
    if x < 0.0 { tail } else { 1.0 - tail }
}
