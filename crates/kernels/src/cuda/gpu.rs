//! An open card, and launching kernels on it.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use candle_core::{DType, Error, Result, bail};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, DeviceRepr, LaunchArgs, LaunchConfig, PushKernelArg,
    sys::{self, CUdevice_attribute, CUfunction_attribute},
};

use super::blas::Blas;
use crate::spec::{Activity, Tiles};

pub(super) const WARP: usize = 32;

/// What build.rs made of each file in `kernels/`.
const MODULES: &[&str] = &include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// An address in the card's memory, or 0.
pub(super) type Address = sys::CUdeviceptr;

/// Turns an error of the driver or of cuBLAS into the crate's.
pub(super) trait OnCard<T> {
    fn on_card(self) -> Result<T>;
}

impl<T, E: fmt::Display> OnCard<T> for std::result::Result<T, E> {
    fn on_card(self) -> Result<T> {
        self.map_err(|error| Error::Msg(error.to_string()))
    }
}

/// The driver compiles a module when the first of its kernels is needed.
struct Kernel {
    module: usize,
    function: OnceLock<CudaFunction>,
}

pub(crate) struct Gpu {
    pub(super) stream: Arc<CudaStream>,
    pub(super) num_multiprocessors: usize,
    pub(super) blas: Blas,
    modules: Vec<OnceLock<Arc<CudaModule>>>,
    kernels: HashMap<&'static str, Kernel>,
    /// During a rehearsal, the shapes that cuBLAS has been given.
    rehearsal: Mutex<Option<HashSet<[usize; 5]>>>,
    tiles: Mutex<Tiles>,
    activity: Mutex<Activity>,
    description: String,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub(super) fn open(ordinal: usize, description: String) -> Result<Self> {
        let context = CudaContext::new(ordinal).on_card()?;
        // SAFETY: there is one stream and no memory yet. Events would add nothing, and they break a capture.
        unsafe { context.disable_event_tracking() };
        // The default stream cannot be captured.
        let stream = context.new_stream().on_card()?;
        let mut kernels = HashMap::new();
        for (module, ptx) in MODULES.iter().enumerate() {
            for (name, _) in ptx.split(".entry ").skip(1).filter_map(|entry| entry.split_once('(')) {
                kernels.insert(name, Kernel { module, function: OnceLock::new() });
            }
        }
        let num_multiprocessors =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        Ok(Self {
            num_multiprocessors: num_multiprocessors.on_card()? as usize,
            blas: Blas::new(&stream)?,
            stream,
            modules: MODULES.iter().map(|_| OnceLock::new()).collect(),
            kernels,
            rehearsal: Mutex::default(),
            tiles: Mutex::default(),
            activity: Mutex::default(),
            description,
        })
    }

    /// Makes the card this thread's, which the driver's own functions need.
    pub(super) fn bind(&self) -> Result<()> {
        self.stream.context().bind_to_thread().on_card()
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().on_card()
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        Ok(self.stream.context().mem_get_info().on_card()?.0 as u64)
    }

    pub(crate) fn tiles(&self) -> Tiles {
        *lock(&self.tiles)
    }

    pub(crate) fn set_tiles(&self, tiles: Tiles) {
        *lock(&self.tiles) = tiles;
    }

    pub(crate) fn activity(&self) -> MutexGuard<'_, Activity> {
        lock(&self.activity)
    }

    /// Runs `work` for the memory that it takes, and not for its results. Our kernels are loaded but not launched,
    /// nothing is copied, and cuBLAS gets each shape once, since it loads its kernels as it meets them.
    pub(super) fn rehearse<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        *lock(&self.rehearsal) = Some(HashSet::new());
        let result = work();
        *lock(&self.rehearsal) = None;
        result
    }

    pub(super) fn is_rehearsing(&self) -> bool {
        lock(&self.rehearsal).is_some()
    }

    /// Whether a rehearsal has given this shape to cuBLAS already.
    pub(super) fn has_rehearsed(&self, shape: [usize; 5]) -> bool {
        lock(&self.rehearsal).as_mut().is_some_and(|shapes| !shapes.insert(shape))
    }

    pub(super) fn has_kernel(&self, name: &str, dtype: DType) -> bool {
        self.kernels.contains_key(format!("{name}_{}", dtype.as_str()).as_str())
    }

    fn kernel(&self, name: &str, dtype: DType) -> Result<&CudaFunction> {
        let name = format!("{name}_{}", dtype.as_str());
        let Some(Kernel { module, function }) = self.kernels.get(name.as_str()) else {
            bail!("there is no CUDA kernel {name}")
        };
        if let Some(function) = function.get() {
            return Ok(function);
        }
        let module = match self.modules[*module].get() {
            Some(loaded) => loaded,
            None => {
                let loaded = self.stream.context().load_module(MODULES[*module].into()).on_card()?;
                self.modules[*module].get_or_init(|| loaded)
            }
        };
        self.bind()?;
        let loaded = module.load_function(&name).on_card()?;
        Ok(function.get_or_init(|| loaded))
    }

    /// Loads every kernel of the families whose names start so. Loading takes memory, so a step must not be the first.
    pub(super) fn load_kernels(&self, families: &[&str], dtype: DType) -> Result<()> {
        let suffix = format!("_{}", dtype.as_str());
        let names = self.kernels.keys().filter_map(|name| name.strip_suffix(&suffix));
        let mut wanted = names.filter(|name| families.iter().any(|family| name.starts_with(family)));
        wanted.try_for_each(|name| self.kernel(name, dtype).map(drop))
    }

    /// Lifts a kernel's default limit of 48 KiB.
    pub(super) fn allow_shared_bytes(&self, name: &str, dtype: DType, num_bytes: usize) -> Result<()> {
        self.bind()?;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.kernel(name, dtype)?.set_attribute(attribute, num_bytes as i32).on_card()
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
        let kernel = self.kernel(name, dtype)?;
        if grid.blocks.0 * grid.blocks.1 == 0 || self.is_rehearsing() {
            return Ok(());
        }
        let config = LaunchConfig {
            grid_dim: (grid.blocks.0 as u32, grid.blocks.1 as u32, 1),
            block_dim: (grid.num_threads as u32, 1, 1),
            shared_mem_bytes: grid.shared_bytes as u32,
        };
        let mut launch = self.stream.launch_builder(kernel);
        arguments.iter().for_each(|argument| argument.push_to(&mut launch));
        self.activity().kernel_launches += 1;
        // SAFETY: as the caller promises.
        let launched = unsafe { launch.launch(config) };
        launched.map(drop).map_err(|error| format!("the kernel {name}: {error}")).on_card()
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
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
