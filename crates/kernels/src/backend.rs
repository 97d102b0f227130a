//! The device that a model runs on.

use std::fmt;

use candle_core::DType;

use crate::{
    cpu::{Cpu, Isa},
    spec::{Activity, BackendError, CUDA_BUILD, DeviceChoice, Precision, Tiles},
};

/// An open device. Clones share it.
///
/// On a GPU, only the thread that calls [`Runner::run`](crate::Runner::run) may use it meanwhile: work from another
/// would be captured into a graph.
#[derive(Clone)]
pub struct Backend {
    pub(crate) cpu: Cpu,
    #[cfg(feature = "cuda")]
    pub(crate) gpu: Option<std::sync::Arc<crate::cuda::Gpu>>,
}

impl Backend {
    /// Opens a device. `num_threads` defaults to the processors that this process may use.
    pub fn open(choice: DeviceChoice, num_threads: Option<usize>) -> Result<Self, BackendError> {
        #[cfg(not(feature = "cuda"))]
        if let DeviceChoice::Cuda(_) = choice {
            return Err(BackendError::BuiltWithoutCuda);
        }
        let backend = Self::from_cpu(Cpu::new(Isa::best(), num_threads)?);
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::open(choice)? {
            return Ok(Self { gpu: Some(gpu.into()), ..backend });
        }
        Ok(backend)
    }

    /// The CPU, held to one instruction set.
    pub fn from_cpu(cpu: Cpu) -> Self {
        Self {
            cpu,
            #[cfg(feature = "cuda")]
            gpu: None,
        }
    }

    pub fn is_gpu(&self) -> bool {
        #[cfg(feature = "cuda")]
        if self.gpu.is_some() {
            return true;
        }
        false
    }

    /// Waits for all the work that is queued.
    pub fn synchronize(&self) -> candle_core::Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return gpu.synchronize();
        }
        Ok(())
    }

    /// Matters only on a GPU. A [`Runner`](crate::Runner) may keep the sizes that it was made with.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn set_tiles(&self, tiles: Tiles) {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            gpu.set_tiles(tiles);
        }
    }

    /// What the operations of this crate have asked of the GPU since the last call.
    pub fn take_activity(&self) -> Activity {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return std::mem::take(&mut *gpu.activity());
        }
        Activity::default()
    }

    /// The CPU kernels take and give `f32` whatever the weights' format.
    pub fn activation_dtype(&self, precision: Precision) -> DType {
        if self.is_gpu() { precision.dtype } else { DType::F32 }
    }

    /// The least head size from `dim` up for which attention has its fast kernels.
    pub fn fast_head_size(&self, dim: usize) -> usize {
        let on_tensor_cores = [64, 96, 128, 256, 512].into_iter().find(|&size| self.is_gpu() && size >= dim);
        on_tensor_cores.unwrap_or(dim.next_multiple_of(16))
    }

    /// The bytes that can still be allocated on the device, within a container's limit too.
    pub fn free_memory(&self) -> Result<u64, BackendError> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            let failed =
                |error| format!("cannot read the GPU's free memory: {error}; check that nvidia-smi works");
            return gpu.free_memory().map_err(|error| BackendError::Cuda(failed(error)));
        }
        Ok(Self::free_host_memory())
    }

    /// [`free_memory`](Self::free_memory) of the CPU.
    pub fn free_host_memory() -> u64 {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // A container's page cache counts as used but can be reclaimed, so only its anonymous memory is deducted.
        let in_container =
            system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
        system.available_memory().min(in_container.unwrap_or(u64::MAX))
    }

    /// What to tell a user whose machine has an NVIDIA card that this build cannot use. `root` is the file
    /// system's root.
    pub fn unused_gpu_notice(root: &std::path::Path) -> Option<String> {
        let has_card = ["proc/driver/nvidia/version", "dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"]
            .iter()
            .any(|path| root.join(path).exists());
        (has_card && cfg!(not(feature = "cuda"))).then(|| {
            format!("This machine has an NVIDIA card, but this Pavio runs on the CPU only; {CUDA_BUILD}.")
        })
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return gpu.fmt(f);
        }
        self.cpu.fmt(f)
    }
}
