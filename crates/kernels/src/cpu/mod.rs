//! The CPU kernels. They take and give `f32`, and each is written once over [`simd::Simd`].
//!
//! Every output is summed in an order that depends on neither the batch nor the threads, so a sequence gets
//! the same bits alone and in company.

mod attention;
mod blocks;
mod byte_inputs;
mod ceiling;
mod delta;
mod encoding;
mod experts;
mod floats;
mod isa;
mod low_rank;
mod matrix;
mod pointwise;
mod pool;
mod sampling;
mod simd;
mod states;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::{fmt, sync::Arc};

use candle_core::{Device, Result, Storage, Tensor, bail};

pub(crate) use attention::KvBlocks;
pub(crate) use encoding::{layer_norm, map};
pub(crate) use experts::Choices;
pub use isa::Isa;
pub(crate) use low_rank::PackedLowRank;
pub(crate) use matrix::PackedMatrix;
pub(crate) use pointwise::{add_rms_norm, apply_gates, gated, soft_cap};
pub(crate) use sampling::sample;
pub(crate) use states::HostStates;

/// An instruction set and the threads that run it. Clones share the threads.
#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    pool: Arc<pool::Pool>,
}

impl Cpu {
    /// `num_threads` defaults to the physical cores that this process may use: a second thread on a core adds
    /// neither arithmetic units nor bandwidth.
    ///
    /// # Panics
    /// If this processor lacks `isa`.
    pub fn new(isa: Isa, num_threads: Option<usize>) -> std::io::Result<Self> {
        assert!(Isa::available().contains(&isa), "this processor has no {isa}");
        let num_threads = num_threads.unwrap_or_else(|| {
            let allowed = std::thread::available_parallelism().map_or(1, usize::from);
            allowed.min(sysinfo::System::physical_core_count().unwrap_or(allowed))
        });
        Ok(Self { isa, pool: Arc::new(pool::Pool::new(num_threads)?) })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Runs tasks `0..num_tasks` of `kernel` on all threads.
    ///
    /// # Safety
    /// The kernel's own conditions hold for each of them.
    unsafe fn run(&self, num_tasks: usize, kernel: &impl simd::Kernel) {
        // SAFETY: `new` checked the instruction set, and the caller vouches for the kernel.
        self.pool.for_each(num_tasks, &|task| unsafe { self.isa.run(kernel, task) });
    }

    /// [`run`](Self::run) of several kernels as one job, so that the threads share their tasks.
    ///
    /// # Safety
    /// As for `run`, with each.
    unsafe fn run_each(&self, num_tasks: usize, kernels: &[impl simd::Kernel]) {
        // SAFETY: as in `run`.
        self.pool.for_each(kernels.len() * num_tasks, &|task| unsafe {
            self.isa.run(&kernels[task / num_tasks], task % num_tasks)
        });
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let num_threads = self.pool.num_threads();
        write!(f, "CPU, {}, {num_threads} thread{}", self.isa, if num_threads == 1 { "" } else { "s" })
    }
}

/// A pointer through which tasks write parts that do not overlap.
struct Shared<T>(*mut T);

// SAFETY: tasks never touch the same element, and the pool's join orders their writes before later reads.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// # Safety
    /// The range lies inside the buffer, and nothing else uses it meanwhile.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        // SAFETY: as the caller promises.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(start), len) }
    }
}

/// Lends the elements of a contiguous `f32` CPU tensor.
fn with_slice<R>(tensor: &Tensor, f: impl FnOnce(&[f32]) -> Result<R>) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cpu(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
        bail!("a CPU kernel needs a contiguous CPU tensor");
    };
    f(&storage.as_slice()?[start..end])
}

/// A vector that is not cleared first, which would be a pass over memory on one thread.
///
/// # Safety
/// `fill` writes every element before it reads it.
unsafe fn filled<T: Copy>(len: usize, fill: impl FnOnce(Shared<T>)) -> Vec<T> {
    let mut data = Vec::with_capacity(len);
    fill(Shared(data.as_mut_ptr()));
    // SAFETY: as the caller promises.
    unsafe { data.set_len(len) };
    data
}

/// Makes a `[num_rows, width]` tensor.
///
/// # Safety
/// As for [`filled`].
unsafe fn output(num_rows: usize, width: usize, fill: impl FnOnce(Shared<f32>)) -> Result<Tensor> {
    // SAFETY: as the caller promises.
    Tensor::from_vec(unsafe { filled(num_rows * width, fill) }, (num_rows, width), &Device::Cpu)
}
