//! Measures the processor's limits, which benchmarks compare the kernels with.

// Indices over arrays of constant size are what the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::time::Instant;

use super::{
    Cpu,
    simd::{Kernel, LANES, Simd},
    tile::WEIGHT_LOOKAHEAD,
};

impl Cpu {
    /// Measures the `f32` operations a second that all threads reach on fused multiply-adds alone.
    pub fn measure_peak_flops(&self) -> f64 {
        let num_tasks = 64 * self.pool.num_threads();
        let start = Instant::now();
        // SAFETY: the kernel touches no memory.
        unsafe { self.run(num_tasks, &Peak) };
        (num_tasks * Peak::FLOPS) as f64 / start.elapsed().as_secs_f64()
    }

    /// Measures the bytes a second that all threads read from `data`, which should dwarf the caches.
    pub fn measure_read_bandwidth(&self, data: &[f32]) -> f64 {
        let num_tasks = data.len() / Read::TASK_LEN;
        let start = Instant::now();
        // SAFETY: each task's part lies inside `data`.
        unsafe { self.run(num_tasks, &Read(data)) };
        (num_tasks * Read::TASK_LEN * size_of::<f32>()) as f64 / start.elapsed().as_secs_f64()
    }
}

/// Multiply-adds with nothing else to do: the ceiling of prefill.
struct Peak;

impl Peak {
    const ROUNDS: usize = 100_000;
    const FLOPS: usize = Self::ROUNDS * 12 * LANES * 2;

    #[inline(always)]
    unsafe fn spin<S: Simd, const CHAINS: usize>() {
        // SAFETY: the caller has the instruction set.
        unsafe {
            let factor = S::splat(std::hint::black_box(0.5));
            let mut sums = std::hint::black_box([S::splat(1.0); CHAINS]);
            for _ in 0..Self::ROUNDS * 12 / CHAINS {
                for sum in &mut sums {
                    *sum = S::mul_add(factor, factor, *sum);
                }
            }
            std::hint::black_box(sums);
        }
    }
}

impl Kernel for Peak {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, _task: usize) {
        // SAFETY: as the caller promises.
        unsafe { if S::WIDE { Self::spin::<S, 12>() } else { Self::spin::<S, 6>() } }
    }
}

/// Reads with next to nothing else to do: the ceiling of decode.
struct Read<'a>(&'a [f32]);

impl Read<'_> {
    const TASK_LEN: usize = 1 << 18;
}

impl Kernel for Read<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        const STREAMS: usize = 4;
        let part = &self.0[task * Self::TASK_LEN..][..Self::TASK_LEN];
        // SAFETY: the streams divide `part`.
        unsafe {
            let mut sums = [S::splat(0.0); STREAMS];
            for line in 0..Self::TASK_LEN / STREAMS / LANES {
                for stream in 0..STREAMS {
                    let at = part.as_ptr().add(stream * (Self::TASK_LEN / STREAMS) + line * LANES);
                    S::prefetch(at.cast::<u8>().wrapping_offset(WEIGHT_LOOKAHEAD));
                    sums[stream] = S::mul_add(S::load(at), S::splat(1.0), sums[stream]);
                }
            }
            std::hint::black_box(sums);
        }
    }
}
