//! Which device to open, and why that can fail.

use std::str::FromStr;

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

pub const CUDA_BUILD: &str = "build it with `cargo build --release --features cuda` (see docs/cuda.md)";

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
