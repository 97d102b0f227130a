//! Large products, by cuBLAS.

use std::{ffi::c_void, sync::Arc};

use candle_core::{DType, Result, bail};
use cudarc::{
    cublas::{
        CudaBlas,
        result::gemm_ex,
        sys::{self, cublasOperation_t, cudaDataType},
    },
    driver::{CudaSlice, CudaStream, DevicePtr},
};

use super::{Gpu, array::View, gpu::OnCard};

pub(super) struct Blas {
    handle: CudaBlas,
    /// Without one, cuBLAS allocates inside every captured graph.
    _workspace: CudaSlice<u8>,
}

impl Blas {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let handle = CudaBlas::new(stream.clone()).on_card()?;
        // The size that NVIDIA recommends for an H100, the largest.
        let workspace = stream.alloc_zeros::<u8>(32 << 20).on_card()?;
        let start = workspace.device_ptr(stream).0 as *mut c_void;
        // Otherwise a sum that is split over blocks may be finished in 16 bits.
        let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the workspace is dropped after the handle.
        unsafe {
            sys::cublasSetWorkspace_v2(*handle.handle(), start, workspace.len()).result().on_card()?;
            sys::cublasSetMathMode(*handle.handle(), mode).result().on_card()?;
        }
        Ok(Self { handle, _workspace: workspace })
    }
}

/// `output = x * weightᵀ`, summed in `f32`. The output has the format of the others, or `f32`.
pub(super) fn multiply(gpu: &Gpu, x: View, weight: View, output: View) -> Result<()> {
    let fits = (x.width, output.num_rows, output.width) == (weight.width, x.num_rows, weight.num_rows);
    if !fits || x.dtype != weight.dtype || ![x.dtype, DType::F32].contains(&output.dtype) {
        bail!("{x:?} times the transpose of {weight:?} does not give {output:?}");
    }
    if gpu.has_rehearsed([x.num_rows, x.width, output.width, output.stride, output.dtype.size_in_bytes()]) {
        return Ok(());
    }
    let format = |view: View| match view.dtype {
        DType::BF16 => Ok(cudaDataType::CUDA_R_16BF),
        DType::F16 => Ok(cudaDataType::CUDA_R_16F),
        DType::F32 => Ok(cudaDataType::CUDA_R_32F),
        other => bail!("cannot multiply matrices of {other:?}"),
    };
    let (one, zero) = (1.0_f32, 0.0_f32);
    gpu.bind()?;
    gpu.activity().kernel_launches += 1;
    gpu.activity().weight_bytes += (weight.num_rows * weight.width * weight.dtype.size_in_bytes()) as u64;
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
            (&raw const zero).cast(),
            output.address as *mut c_void,
            format(output)?,
            output.stride as i32,
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .on_card()
}
