//! The device that a model runs on, and the number formats that it uses there.

use std::{fmt, str::FromStr};

use candle_core::{DType, quantized::GgmlDType};

use crate::{
    Activity, Tiles,
    cpu::{Cpu, Isa},
};

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU if this build and this machine have one, else the CPU.
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => other
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok())
                .map(Self::Cuda)
                .ok_or_else(|| "use auto, cpu, cuda or cuda:N".to_owned()),
        }
    }
}

/// A block format that weight matrices are converted to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// Blocks of 32 signed bytes with one `f16` scale, as in GGUF.
    Q8_0,
    /// Blocks of 256 weights of 4 bits, as in GGUF.
    Q4K,
}

/// How a model's numbers are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    /// `F32`, `BF16` or `F16`.
    pub dtype: DType,
    pub quantization: Option<Quantization>,
    /// Whether keys and values are cached in 8 bits, which only a GPU can.
    pub has_int8_cache: bool,
}

impl Precision {
    /// The block format of a matrix of this width. One that blocks do not divide stays in `dtype`.
    pub fn block_format(self, num_columns: usize) -> Option<GgmlDType> {
        let formats: &[GgmlDType] = match self.quantization? {
            Quantization::Q8_0 => &[GgmlDType::Q8_0],
            // Of the formats with short blocks, this is the smallest that loses no more than Q4_K.
            Quantization::Q4K => &[GgmlDType::Q4K, GgmlDType::Q5_0],
        };
        formats.iter().copied().find(|format| num_columns.is_multiple_of(format.block_size()))
    }

    /// The memory that a weight matrix takes.
    pub fn matrix_bytes(self, num_rows: usize, num_columns: usize) -> u64 {
        let row_bytes = match self.block_format(num_columns) {
            Some(format) => num_columns / format.block_size() * format.type_size(),
            None => num_columns * self.dtype.size_in_bytes(),
        };
        num_rows as u64 * row_bytes as u64
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.quantization {
            Some(Quantization::Q8_0) => "q8_0",
            Some(Quantization::Q4K) => "q4_k",
            None => self.dtype.as_str(),
        })
    }
}

const CUDA_BUILD: &str = "build it with `cargo build --release --features cuda` (see docs/cuda.md)";

#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("this build of Pavio has no CUDA support; {CUDA_BUILD}, or pass --device cpu")]
    BuiltWithoutCuda,
    /// The GPU cannot be used. The message names the remedy.
    #[error("{0}")]
    Cuda(String),
    #[error("cannot start the compute threads: {0}; pass a smaller --threads")]
    Threads(#[from] std::io::Error),
}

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

    /// The bytes that can still be allocated on the device, within a container's limit too.
    pub fn free_memory(&self) -> Result<u64, BackendError> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            let failed =
                |error| format!("cannot read the GPU's free memory: {error}; check that nvidia-smi works");
            return gpu.free_memory().map_err(|error| BackendError::Cuda(failed(error)));
        }
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // A container's page cache counts as used but can be reclaimed, so only its anonymous memory is deducted.
        let in_container =
            system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
        Ok(system.available_memory().min(in_container.unwrap_or(u64::MAX)))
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
