//! An open card: its memory, and launching kernels.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use candle_core::{
    DType, Device, Result, Shape, Storage, Tensor, bail,
    cuda::{
        CudaStorageSlice, WrapErr,
        cudarc::driver::{
            CudaFunction, CudaStream, DevicePtr, DeviceRepr, LaunchArgs, LaunchConfig, PushKernelArg, result,
            sys::{self, CUdevice_attribute, CUfunction_attribute, CUmemPool_attribute},
        },
    },
};

use super::{blas::Blas, matrix::QuantizedScratch};
use crate::{Activity, Tiles};

pub(super) const WARP: usize = 32;

/// What build.rs made of each file in `kernels/`.
const MODULES: &[&str] = &include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// An address in the card's memory, or 0.
pub(super) type Address = sys::CUdeviceptr;

pub(crate) struct Gpu {
    pub(crate) device: Device,
    pub(super) stream: Arc<CudaStream>,
    pub(super) num_multiprocessors: usize,
    pub(super) blas: Blas,
    pub(super) quantized_scratch: QuantizedScratch,
    kernels: HashMap<&'static str, CudaFunction>,
    tiles: Mutex<Tiles>,
    activity: Mutex<Activity>,
    description: String,
}

impl Gpu {
    pub(super) fn open(ordinal: usize, description: String) -> Result<Self> {
        // The default stream cannot be captured.
        let device = Device::new_cuda_with_stream(ordinal)?;
        let stream = device.as_cuda_device()?.cuda_stream();
        let context = stream.context();
        // SAFETY: there is one stream and no tensor yet. Events would add nothing, and they break a capture.
        unsafe { context.disable_event_tracking() };
        if let Some(pool) = memory_pool(&stream)? {
            // By default the pool returns freed memory at every synchronisation, and the next step maps it again.
            let mut threshold = u64::MAX;
            let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            // SAFETY: this attribute is a `u64`.
            unsafe { result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast()) }.w()?;
        }

        let mut kernels = HashMap::new();
        for ptx in MODULES {
            let module = context.load_module((*ptx).into()).w()?;
            for (name, _) in ptx.split(".entry ").skip(1).filter_map(|entry| entry.split_once('(')) {
                kernels.insert(name, module.load_function(name).w()?);
            }
        }
        let num_multiprocessors =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        Ok(Self {
            num_multiprocessors: num_multiprocessors.w()? as usize,
            blas: Blas::new(&stream)?,
            quantized_scratch: QuantizedScratch::default(),
            device,
            stream,
            kernels,
            tiles: Mutex::default(),
            activity: Mutex::default(),
            description,
        })
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        self.stream.synchronize().w()?;
        if let Some(pool) = memory_pool(&self.stream)? {
            // SAFETY: only memory that no allocation uses is returned.
            unsafe { result::mem_pool::trim_to(pool, 0) }.w()?;
        }
        Ok(self.stream.context().mem_get_info().w()?.0 as u64)
    }

    pub(crate) fn tiles(&self) -> Tiles {
        *self.tiles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_tiles(&self, tiles: Tiles) {
        *self.tiles.lock().unwrap_or_else(PoisonError::into_inner) = tiles;
    }

    pub(crate) fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn kernel(&self, name: &str, dtype: DType) -> Result<&CudaFunction> {
        match self.kernels.get(format!("{name}_{}", dtype.as_str()).as_str()) {
            Some(kernel) => Ok(kernel),
            None => bail!("there is no CUDA kernel {name} for {}", dtype.as_str()),
        }
    }

    /// Lifts a kernel's default limit of 48 KiB.
    pub(super) fn allow_shared_bytes(&self, name: &str, dtype: DType, num_bytes: usize) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.kernel(name, dtype)?.set_attribute(attribute, num_bytes as i32).w()
    }

    /// Queues a kernel, unless the grid is empty.
    ///
    /// # Safety
    /// `arguments` have the types of its parameters, and what it reaches through them on this grid is allocated.
    pub(super) unsafe fn launch(
        &self,
        name: &str,
        dtype: DType,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if grid.blocks.0 * grid.blocks.1 == 0 {
            return Ok(());
        }
        let config = LaunchConfig {
            grid_dim: (grid.blocks.0 as u32, grid.blocks.1 as u32, 1),
            block_dim: (grid.num_threads as u32, 1, 1),
            shared_mem_bytes: grid.shared_bytes as u32,
        };
        let mut launch = self.stream.launch_builder(self.kernel(name, dtype)?);
        arguments.iter().for_each(|argument| argument.push_to(&mut launch));
        self.activity().kernel_launches += 1;
        // SAFETY: as the caller promises.
        unsafe { launch.launch(config) }.w().map(drop)
    }

    /// A tensor for a kernel to fill.
    pub(super) fn uninitialised(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.activity().allocations += 1;
        // SAFETY: the host never holds a reference to device memory, and any bits are a valid number.
        unsafe { Tensor::empty(shape, dtype, &self.device) }
    }

    /// Queues a copy of `data` to the contiguous `tensor`, from its element `start`. The driver has read `data`
    /// when this returns, unless it is pinned.
    pub(super) fn upload<T: DeviceRepr>(&self, data: &[T], tensor: &Tensor, start: usize) -> Result<()> {
        let size = tensor.dtype().size_in_bytes();
        if start * size + size_of_val(data) > tensor.elem_count() * size {
            bail!("{} bytes do not fit in {:?} from element {start}", size_of_val(data), tensor.shape());
        }
        let to = address(tensor)? + (start * size) as u64;
        self.stream.context().bind_to_thread().w()?;
        self.activity().uploads += 1;
        self.activity().uploaded_bytes += size_of_val(data) as u64;
        // SAFETY: the range was checked.
        unsafe { result::memcpy_htod_async(to, data, self.stream.cu_stream()) }.w()
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

/// The pool behind every tensor. Some virtual GPUs have none.
fn memory_pool(stream: &CudaStream) -> Result<Option<sys::CUmemoryPool>> {
    let context = stream.context();
    // SAFETY: the device belongs to a live context.
    context
        .has_async_alloc()
        .then(|| unsafe { result::device::get_mem_pool(context.cu_device()) })
        .transpose()
        .w()
}

/// Where a contiguous tensor starts. Memory is freed in the stream's order, so the address is good for any work
/// that is queued before the tensor is dropped.
pub(super) fn address(tensor: &Tensor) -> Result<Address> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous()) else {
        bail!("a CUDA kernel needs a contiguous CUDA tensor");
    };
    let base = match &storage.slice {
        CudaStorageSlice::U8(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::U32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::BF16(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F16(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()).0,
        _ => bail!("no CUDA kernel takes {}", tensor.dtype().as_str()),
    };
    Ok(base + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

/// The [`address`] of a kernel's input, once it is known to be what the kernel expects.
pub(super) fn operand(tensor: &Tensor, dims: &[usize], dtype: DType) -> Result<Address> {
    if tensor.dims() != dims || tensor.dtype() != dtype {
        bail!("a CUDA kernel needs {dtype:?} {dims:?}, not {:?} {:?}", tensor.dtype(), tensor.dims());
    }
    // Kernels move as many elements at a time, up to 16 bytes, as the width allows. Whole rows of an allocation
    // are always aligned for that.
    let row_bytes = dims.last().unwrap_or(&1) * dtype.size_in_bytes();
    let address = address(tensor)?;
    if address.trailing_zeros() < row_bytes.trailing_zeros().min(4) {
        bail!("a CUDA kernel needs a tensor that starts at a whole row of its storage");
    }
    Ok(address)
}

/// How a kernel is spread over the card.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub blocks: (usize, usize),
    pub num_threads: usize,
    pub shared_bytes: usize,
}

/// A value that a kernel takes as it is.
pub(super) trait Argument {
    fn push_to<'a>(&'a self, launch: &mut LaunchArgs<'a>);
}

impl<T: DeviceRepr> Argument for T {
    fn push_to<'a>(&'a self, launch: &mut LaunchArgs<'a>) {
        launch.arg(self);
    }
}
