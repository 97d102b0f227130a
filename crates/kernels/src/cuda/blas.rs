//! A cuBLAS handle of our own: candle's matmul cannot give an `f32` result for 16-bit operands.

use std::{ffi::c_void, sync::Arc};

use candle_core::{
    DType, Result, bail,
    cuda::{
        WrapErr,
        cudarc::{
            cublas::{
                CudaBlas,
                result::gemm_ex,
                sys::{self, cublasOperation_t, cudaDataType},
            },
            driver::{CudaSlice, CudaStream, DevicePtr},
        },
    },
};

use super::{Gpu, view::View};

pub(super) struct Blas {
    handle: CudaBlas,
    /// Without one, cuBLAS allocates inside every captured graph.
    _workspace: CudaSlice<u8>,
}

impl Blas {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let handle = CudaBlas::new(stream.clone()).w()?;
        // The size that NVIDIA recommends for an H100, the largest.
        let workspace = stream.alloc_zeros::<u8>(32 << 20).w()?;
        let start = workspace.device_ptr(stream).0 as *mut c_void;
        // Otherwise a sum that is split over blocks may be finished in 16 bits.
        let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the workspace is dropped after the handle.
        unsafe {
            sys::cublasSetWorkspace_v2(*handle.handle(), start, workspace.len()).result().w()?;
            sys::cublasSetMathMode(*handle.handle(), mode).result().w()?;
        }
        Ok(Self { handle, _workspace: workspace })
    }
}

/// `output = x * weightᵀ + kept * output`, summed in `f32`. With a `kept` of 0 the output is not read.
pub(super) fn multiply(gpu: &Gpu, x: View, weight: View, kept: f32, output: View) -> Result<()> {
    output.check_product(x, weight)?;
    let format = |view: View| match view.dtype {
        DType::BF16 => Ok(cudaDataType::CUDA_R_16BF),
        DType::F16 => Ok(cudaDataType::CUDA_R_16F),
        DType::F32 => Ok(cudaDataType::CUDA_R_32F),
        other => bail!("cannot multiply matrices of {other:?}"),
    };
    let one = 1.0_f32;
    gpu.stream.context().bind_to_thread().w()?;
    gpu.activity().kernel_launches += 1;
    // SAFETY: the shapes were checked. cuBLAS is column-major, so it computes `outputᵀ = weight * xᵀ`.
    unsafe {
        gemm_ex(
            *gpu.blas.handle.handle(),
            cublasOperation_t::CUBLAS_OP_T,
            cublasOperation_t::CUBLAS_OP_N,
            output.width as i32,
            output.num_rows as i32,
            x.width as i32,
            (&raw const one).cast(),
            weight.address as *const c_void,
            format(weight)?,
            weight.stride as i32,
            x.address as *const c_void,
            format(x)?,
            x.stride as i32,
            (&raw const kept).cast(),
            output.address as *mut c_void,
            format(output)?,
            output.stride as i32,
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .w()
}
