//! RMSNorm with the residual add, and SwiGLU.

use candle_core::{Result, Tensor, bail};

use super::{
    Cpu, output,
    simd::{self, Kernel, Simd},
    with_slice,
};

/// Rows in a task: enough that a decode step keeps them on one thread.
const TASK_ROWS: usize = 16;

/// Calls a function with each row's index.
struct Rows<F> {
    num_rows: usize,
    each: F,
}

impl<F: Fn(usize) + Sync> Kernel for Rows<F> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        for row in task * TASK_ROWS..self.num_rows.min((task + 1) * TASK_ROWS) {
            (self.each)(row);
        }
    }
}

fn for_each_row(cpu: &Cpu, num_rows: usize, each: impl Fn(usize) + Sync) {
    // SAFETY: the kernel only calls a safe function.
    unsafe { cpu.run(num_rows.div_ceil(TASK_ROWS), &Rows { num_rows, each }) }
}

#[inline(always)]
pub(super) fn normalise(x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = 1.0 / (simd::sum(x, |x| x * x) / x.len() as f32 + eps).sqrt();
    for (x, weight) in x.iter_mut().zip(weight) {
        *x = *x * scale * weight;
    }
}

pub fn add_rms_norm(
    cpu: &Cpu,
    hidden: &mut Tensor,
    delta: Option<&Tensor>,
    weight: &Tensor,
    eps: f32,
) -> Result<Tensor> {
    let (num_rows, width) = hidden.dims2()?;
    if weight.dims() != [width] {
        bail!("a norm of shape {:?} got rows of {width}", weight.dims());
    }
    if let Some(delta) = delta {
        *hidden = (&*hidden + delta)?;
    }
    with_slice(hidden, |hidden| {
        with_slice(weight, |weight| {
            output(num_rows, width, |normed| {
                for_each_row(
                    cpu,
                    num_rows,
                    #[inline(always)]
                    |row| {
                        // SAFETY: each row is written once.
                        let normed = unsafe { normed.slice(row * width, width) };
                        normed.copy_from_slice(&hidden[row * width..][..width]);
                        normalise(normed, weight, eps);
                    },
                );
            })
        })
    })
}

pub fn swiglu(cpu: &Cpu, gate_up: &Tensor) -> Result<Tensor> {
    let (num_rows, both) = gate_up.dims2()?;
    let width = both / 2;
    with_slice(gate_up, |gate_up| {
        output(num_rows, width, |products| {
            for_each_row(
                cpu,
                num_rows,
                #[inline(always)]
                |row| {
                    let (gates, ups) = gate_up[row * both..][..both].split_at(width);
                    // SAFETY: each row is written once.
                    let products = unsafe { products.slice(row * width, width) };
                    for ((product, gate), up) in products.iter_mut().zip(gates).zip(ups) {
                        *product = gate / (1.0 + simd::exp(-gate)) * up;
                    }
                },
            );
        })
    })
}
