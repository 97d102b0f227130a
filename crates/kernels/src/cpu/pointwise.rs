//! RMSNorm with the residual add, and gates.

use candle_core::{Device, Result, Tensor, bail};

use super::{
    Cpu, Shared, filled, output,
    simd::{self, Kernel, Simd},
    with_slice,
};
use crate::spec::{Activation, CLAMPED_LIMIT, CLAMPED_SLOPE, GateKind, Gates};

/// Rows in a task: enough that a decode step keeps them on one thread.
pub(super) const TASK_ROWS: usize = 16;

/// The rows of a task.
pub(super) fn rows_of(task: usize, num_rows: usize) -> std::ops::Range<usize> {
    task * TASK_ROWS..num_rows.min((task + 1) * TASK_ROWS)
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
    factor: f32,
    weight: &Tensor,
    eps: f32,
) -> Result<Tensor> {
    let (num_rows, width) = hidden.dims2()?;
    if weight.dims() != [width] {
        bail!("a norm of shape {:?} got rows of {width}", weight.dims());
    }
    if delta.is_some_and(|delta| delta.dims() != hidden.dims()) {
        bail!("a residual stream of shape {:?} got a change of another", hidden.dims());
    }
    let norm = |hidden: &[f32], addition: Option<(&[f32], Shared<f32>)>| {
        // SAFETY: the tasks cover the rows, and the shapes are checked.
        with_slice(weight, |weight| unsafe {
            output(num_rows, width, |normed| {
                cpu.run(
                    num_rows.div_ceil(TASK_ROWS),
                    &Norm { hidden, addition, factor, weight, eps, normed },
                );
            })
        })
    };
    let Some(delta) = delta else { return with_slice(hidden, |hidden| norm(hidden, None)) };
    let (sums, normed) = with_slice(hidden, |hidden| {
        with_slice(delta, |delta| {
            let mut normed = None;
            // SAFETY: the kernel writes every sum, and a failure drops them unread.
            let sums =
                unsafe { filled(hidden.len(), |sums| normed = Some(norm(hidden, Some((delta, sums))))) };
            Ok((sums, normed.expect("`filled` calls its function")?))
        })
    })?;
    *hidden = Tensor::from_vec(sums, (num_rows, width), &Device::Cpu)?;
    Ok(normed)
}

struct Norm<'a> {
    hidden: &'a [f32],
    /// What to add first, and where the sums go.
    addition: Option<(&'a [f32], Shared<f32>)>,
    /// Multiplies the sums.
    factor: f32,
    weight: &'a [f32],
    eps: f32,
    normed: Shared<f32>,
}

impl Kernel for Norm<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let width = self.weight.len();
        for start in rows_of(task, self.hidden.len() / width).map(|row| row * width) {
            // SAFETY: this task alone writes its rows.
            let normed = unsafe { self.normed.slice(start, width) };
            normed.copy_from_slice(&self.hidden[start..][..width]);
            if let Some((delta, sums)) = &self.addition {
                for (sum, delta) in normed.iter_mut().zip(&delta[start..]) {
                    *sum = (*sum + delta) * self.factor;
                }
                // SAFETY: as above.
                unsafe { sums.slice(start, width) }.copy_from_slice(normed);
            }
            normalise(normed, self.weight, self.eps);
        }
    }
}

pub fn gated(cpu: &Cpu, activation: Activation, gate_up: &Tensor) -> Result<Tensor> {
    let (num_rows, width) = (gate_up.dim(0)?, gate_up.dim(1)? / 2);
    // SAFETY: the tasks cover the rows.
    with_slice(gate_up, |gate_up| unsafe {
        output(num_rows, width, |products| {
            cpu.run(num_rows.div_ceil(TASK_ROWS), &Gate { gate_up, width, activation, products });
        })
    })
}

struct Gate<'a> {
    gate_up: &'a [f32],
    width: usize,
    activation: Activation,
    products: Shared<f32>,
}

impl Kernel for Gate<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let Self { gate_up, width, activation, .. } = *self;
        for row in rows_of(task, gate_up.len() / (2 * width)) {
            let (gates, ups) = gate_up[2 * row * width..][..2 * width].split_at(width);
            // SAFETY: this task alone writes its rows.
            let products = unsafe { self.products.slice(row * width, width) };
            activate::<S>(activation, gates, ups, products);
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(activation: Activation, gates: &[f32], ups: &[f32], products: &mut [f32]) {
    // Each is `x * sigmoid(linear * x + cubic * x^3)`.
    let (linear, cubic) = match activation {
        Activation::Silu => (1.0, 0.0),
        Activation::GeluTanh => {
            let factor = (8.0 / std::f32::consts::PI).sqrt();
            (factor, factor * 0.044_715)
        }
        Activation::ClampedSwiglu => (CLAMPED_SLOPE, 0.0),
    };
    for ((product, &gate), &up) in products.iter_mut().zip(gates).zip(ups) {
        let (gate, up) = match activation {
            Activation::ClampedSwiglu => {
                (gate.clamp(f32::MIN, CLAMPED_LIMIT), up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT) + 1.0)
            }
            _ => (gate, up),
        };
        let slope = simd::mul_add::<S>(cubic * gate, gate, linear);
        *product = gate / (1.0 + simd::exp::<S>(-gate * slope)) * up;
    }
}

/// `gates` have been [checked](Gates::check).
pub fn apply_gates(cpu: &Cpu, x: &Tensor, source: &Tensor, gates: Gates) -> Result<Tensor> {
    let ((num_rows, width), source_width) = (x.dims2()?, source.dim(1)?);
    with_slice(x, |x| {
        // SAFETY: the tasks cover the rows.
        with_slice(source, |source| unsafe {
            output(num_rows, width, |products| {
                cpu.run(
                    num_rows.div_ceil(TASK_ROWS),
                    &ApplyGates { x, width, source, source_width, gates, products },
                );
            })
        })
    })
}

struct ApplyGates<'a> {
    x: &'a [f32],
    width: usize,
    source: &'a [f32],
    source_width: usize,
    gates: Gates,
    products: Shared<f32>,
}

impl Kernel for ApplyGates<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let Self { x, width, source, source_width, gates, .. } = *self;
        for row in rows_of(task, x.len() / width) {
            // SAFETY: this task alone writes its rows.
            let products = unsafe { self.products.slice(row * width, width) };
            for (run, products) in products.chunks_exact_mut(gates.run_len).enumerate() {
                let x = &x[row * width + run * gates.run_len..];
                let own = &source[row * source_width + gates.first_column + run * gates.stride..];
                match gates.kind {
                    GateKind::Activated(activation) => activate::<S>(activation, own, x, products),
                    GateKind::Reversed(activation) => activate::<S>(activation, x, own, products),
                    GateKind::Sigmoid => {
                        for ((product, x), &gate) in products.iter_mut().zip(x).zip(own) {
                            *product = x * simd::sigmoid::<S>(gate);
                        }
                    }
                }
            }
        }
    }
}

/// `cap * tanh(logits / cap)`, but -inf stays.
pub fn soft_cap(cpu: &Cpu, logits: &Tensor, cap: f32) -> Result<Tensor> {
    let (num_rows, width) = logits.dims2()?;
    // SAFETY: the tasks cover the elements.
    with_slice(logits, |logits| unsafe {
        output(num_rows, width, |capped| {
            cpu.run(logits.len().div_ceil(SoftCap::TASK_LEN), &SoftCap { logits, cap, capped })
        })
    })
}

struct SoftCap<'a> {
    logits: &'a [f32],
    cap: f32,
    capped: Shared<f32>,
}

impl SoftCap<'_> {
    const TASK_LEN: usize = 1 << 14;
}

impl Kernel for SoftCap<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let (logits, cap) = (&self.logits[task * Self::TASK_LEN..], self.cap);
        // SAFETY: this task alone writes its elements.
        let capped = unsafe { self.capped.slice(task * Self::TASK_LEN, logits.len().min(Self::TASK_LEN)) };
        for (capped, &logit) in capped.iter_mut().zip(logits) {
            let tanh = 2.0 * simd::sigmoid::<S>(2.0 / cap * logit) - 1.0;
            *capped = if logit == f32::NEG_INFINITY { logit } else { cap * tanh };
        }
    }
}
