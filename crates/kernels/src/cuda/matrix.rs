//! Weight matrices on the card: floats through cuBLAS, and blocks through candle's quantized matmul.

use std::{
    ffi::c_void,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use candle_core::{
    CpuStorage, DType, Module, Result, Storage, Tensor, bail,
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
    quantized::{
        GgmlType, QMatMul, QTensor,
        cuda::{MATRIX_ROW_PADDING, load_quantized},
        k_quants::BlockQ8_0,
    },
};

use super::{
    DeviceBatch,
    gpu::{Gpu, address, operand},
    pointwise::gather,
};
use crate::{Precision, Quantization, matrix::ReadRows};

/// The elements read at a time while loading.
const PIECE_LEN: usize = 4 << 20;

pub(crate) struct DeviceMatrix {
    gpu: Arc<Gpu>,
    num_rows: usize,
    num_columns: usize,
    weight: Weight,
}

enum Weight {
    Floats(Tensor),
    /// With a row of zeros added to an odd number of rows, because candle's kernels read rows in pairs.
    Blocks(QMatMul),
}

impl DeviceMatrix {
    pub fn load(
        gpu: &Arc<Gpu>,
        precision: Precision,
        shape: (usize, usize),
        read_rows: ReadRows,
    ) -> Result<Self> {
        let weight = match precision.quantization_for(shape.1) {
            None => Weight::Floats(load_floats(gpu, precision.dtype, shape, read_rows)?),
            Some(Quantization::Q8_0) => Weight::Blocks(load_blocks::<BlockQ8_0>(gpu, shape, read_rows)?),
        };
        Ok(Self { gpu: gpu.clone(), num_rows: shape.0, num_columns: shape.1, weight })
    }

    /// `dtype` is that of `x`, or `f32`.
    pub fn project(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let shape = (x.dim(0)?, self.num_rows);
        match &self.weight {
            Weight::Floats(weight) => {
                let output = self.gpu.uninitialised(shape, dtype)?;
                self.gpu.blas.project(x, weight, &output)?;
                Ok(output)
            }
            Weight::Blocks(weight) => {
                self.gpu.quantized_scratch.note_use(shape.0, self.num_columns);
                let output = weight.forward(&x.to_dtype(dtype)?)?;
                if output.dim(1)? == self.num_rows {
                    return Ok(output);
                }
                // SAFETY: `output` has that many rows.
                unsafe { gather(&self.gpu, &output, 0, shape, dtype) }
            }
        }
    }

    pub fn embed(&self, batch: &DeviceBatch) -> Result<Tensor> {
        let tokens = batch.tokens_below(self.num_rows)?;
        match &self.weight {
            Weight::Floats(weight) => {
                let shape = (tokens.elem_count(), self.num_columns);
                // SAFETY: every token names a row.
                unsafe { gather(&self.gpu, weight, address(&tokens)?, shape, DType::F32) }
            }
            Weight::Blocks(weight) => weight.embedding(&tokens)?.to_dtype(DType::F32),
        }
    }
}

fn pieces(rows: Range<usize>, num_columns: usize) -> impl Iterator<Item = Range<usize>> {
    let num_rows = PIECE_LEN.div_ceil(num_columns);
    rows.clone().step_by(num_rows).map(move |start| start..rows.end.min(start + num_rows))
}

fn load_floats(gpu: &Gpu, dtype: DType, shape: (usize, usize), read_rows: ReadRows) -> Result<Tensor> {
    let weight = gpu.uninitialised(shape, dtype)?;
    for rows in pieces(0..shape.0, shape.1) {
        let start = rows.start * shape.1;
        let piece = read_rows(rows.clone())?.to_dtype(dtype)?.reshape(rows.len() * shape.1)?.contiguous()?;
        let (storage, layout) = piece.storage_and_layout();
        let elements = layout.start_offset()..layout.start_offset() + piece.elem_count();
        match &*storage {
            Storage::Cpu(CpuStorage::BF16(data)) => gpu.upload(&data[elements], &weight, start)?,
            Storage::Cpu(CpuStorage::F16(data)) => gpu.upload(&data[elements], &weight, start)?,
            Storage::Cpu(CpuStorage::F32(data)) => gpu.upload(&data[elements], &weight, start)?,
            _ => bail!("cannot load a matrix as {dtype:?} from {:?}", piece.device()),
        }
    }
    Ok(weight)
}

/// Quantizes on the CPU. candle's `quantize_onto` would leave the padding that its kernels read unset.
fn load_blocks<Block: GgmlType + 'static>(
    gpu: &Gpu,
    shape: (usize, usize),
    read_rows: ReadRows,
) -> Result<QMatMul> {
    let (num_rows, num_columns) = shape;
    let (padded_rows, row_len) = (num_rows.next_multiple_of(2), num_columns / Block::BLCK_SIZE);
    let mut blocks = vec![Block::zeros(); padded_rows * row_len];
    let rows_per_thread = num_rows.div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(1);
    let quantize = &|first: usize, share: &mut [Block]| -> Result<()> {
        for rows in pieces(first..first + share.len() / row_len, num_columns) {
            let to = &mut share[(rows.start - first) * row_len..(rows.end - first) * row_len];
            let piece = read_rows(rows.clone())?.to_dtype(DType::F32)?.reshape(rows.len() * num_columns)?;
            Block::from_float(&piece.to_vec1()?, to);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let shares = blocks[..num_rows * row_len].chunks_mut(rows_per_thread * row_len).enumerate();
        let threads: Vec<_> = shares
            .map(|(index, share)| scope.spawn(move || quantize(index * rows_per_thread, share)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    let storage = load_quantized(gpu.device.as_cuda_device()?, &blocks)?;
    let weight = QTensor::new(storage, (padded_rows, num_columns))?;
    // The first lookup has the driver compile all of candle's quantized PTX, which no request should wait for.
    weight.embedding(&Tensor::zeros(1, DType::U32, &gpu.device)?)?;
    Ok(QMatMul::QTensor(Arc::new(weight)))
}

/// Follows the two scratch buffers of candle's quantized matmuls. Each moves when it grows, and a graph captured
/// before that would write to freed memory.
#[derive(Default)]
pub(super) struct QuantizedScratch {
    /// The largest input so far of up to 8 rows, and of more.
    largest: [AtomicUsize; 2],
    num_moves: AtomicUsize,
}

impl QuantizedScratch {
    fn note_use(&self, num_rows: usize, width: usize) {
        let len = num_rows * width.next_multiple_of(MATRIX_ROW_PADDING);
        if self.largest[usize::from(num_rows > 8)].fetch_max(len, Relaxed) < len {
            self.num_moves.fetch_add(1, Relaxed);
        }
    }

    pub fn num_moves(&self) -> usize {
        self.num_moves.load(Relaxed)
    }
}

/// A cuBLAS handle of our own: candle's matmul cannot give an `f32` result for 16-bit operands.
pub(super) struct Blas {
    handle: CudaBlas,
    stream: Arc<CudaStream>,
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
        Ok(Self { handle, stream: stream.clone(), _workspace: workspace })
    }

    /// `output = x * weightᵀ`, summed in `f32`.
    fn project(&self, x: &Tensor, weight: &Tensor, output: &Tensor) -> Result<()> {
        let ((num_outputs, num_inputs), num_rows) = (weight.dims2()?, x.dim(0)?);
        let format = |tensor: &Tensor| match tensor.dtype() {
            DType::BF16 => Ok(cudaDataType::CUDA_R_16BF),
            DType::F16 => Ok(cudaDataType::CUDA_R_16F),
            DType::F32 => Ok(cudaDataType::CUDA_R_32F),
            other => bail!("cannot multiply matrices of {other:?}"),
        };
        let (one, zero) = (1.0_f32, 0.0_f32);
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the shapes are checked. cuBLAS is column-major, so it computes `outputᵀ = weight * xᵀ`.
        unsafe {
            gemm_ex(
                *self.handle.handle(),
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                num_outputs as i32,
                num_rows as i32,
                num_inputs as i32,
                (&raw const one).cast(),
                address(weight)? as *const c_void,
                format(weight)?,
                num_inputs as i32,
                operand(x, &[num_rows, num_inputs], weight.dtype())? as *const c_void,
                format(x)?,
                num_inputs as i32,
                (&raw const zero).cast(),
                operand(output, &[num_rows, num_outputs], output.dtype())? as *mut c_void,
                format(output)?,
                num_outputs as i32,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }
}
