//! Arrays on the card, and their parts as kernels address them.

use std::{marker::PhantomData, ops::Range, sync::Arc};

use candle_core::{DType, Device, Result, Tensor, bail};
use cudarc::driver::result;

use super::{
    gpu::{Address, Gpu, OnCard},
    memory::{Lease, Purpose, Workspace, lease},
};

/// Whole rows of a buffer, one after the other. So they are aligned for as many elements at a time, up to 16 bytes, as
/// their width allows.
#[derive(Clone)]
pub(crate) struct CardArray {
    lease: Arc<Lease>,
    offset: usize,
    pub dtype: DType,
    pub num_rows: usize,
    pub width: usize,
    /// Where the results of operations on it go. Outside a step there is none, and each is allocated.
    workspace: Option<Arc<Workspace>>,
}

impl CardArray {
    /// For a kernel to fill.
    pub(super) fn new(
        gpu: &Arc<Gpu>,
        workspace: Option<&Arc<Workspace>>,
        (num_rows, width): (usize, usize),
        dtype: DType,
    ) -> Result<Self> {
        let row_bytes = width * dtype.size_in_bytes();
        let lease = match workspace {
            Some(workspace) => workspace.take_rows(gpu, num_rows, row_bytes)?,
            None => lease(gpu, num_rows * row_bytes)?,
        };
        Ok(Self { lease, offset: 0, dtype, num_rows, width, workspace: workspace.cloned() })
    }

    /// In memory of its own.
    pub fn uninitialised(gpu: &Arc<Gpu>, dims: (usize, usize), dtype: DType) -> Result<Self> {
        Self::new(gpu, None, dims, dtype)
    }

    pub fn upload(gpu: &Arc<Gpu>, tensor: &Tensor) -> Result<Self> {
        let dims = if tensor.rank() == 1 { (1, tensor.dim(0)?) } else { tensor.dims2()? };
        let array = Self::uninitialised(gpu, dims, tensor.dtype())?;
        array.write(tensor)?;
        Ok(array)
    }

    /// An array for the result of an operation on this one.
    pub fn sibling(&self, num_rows: usize, width: usize, dtype: DType) -> Result<Self> {
        Self::new(self.gpu(), self.workspace.as_ref(), (num_rows, width), dtype)
    }

    /// Like [`sibling`](Self::sibling), in the one buffer for that purpose.
    pub(super) fn temporary(&self, purpose: Purpose, dims: (usize, usize), dtype: DType) -> Result<Self> {
        let Some(workspace) = &self.workspace else { return Self::uninitialised(self.gpu(), dims, dtype) };
        let lease = workspace.take(self.gpu(), purpose, dims.0 * dims.1 * dtype.size_in_bytes())?;
        Ok(Self {
            lease,
            offset: 0,
            dtype,
            num_rows: dims.0,
            width: dims.1,
            workspace: Some(workspace.clone()),
        })
    }

    /// For the logits of these rows.
    pub fn logits(&self, width: usize) -> Result<Self> {
        self.temporary(Purpose::Logits, (self.num_rows, width), DType::F32)
    }

    pub(super) fn gpu(&self) -> &Arc<Gpu> {
        &self.lease.0.gpu
    }

    pub(super) fn address(&self) -> Address {
        self.lease.0.address + self.offset as u64
    }

    fn row_bytes(&self) -> usize {
        self.width * self.dtype.size_in_bytes()
    }

    pub(super) fn num_bytes(&self) -> usize {
        self.num_rows * self.row_bytes()
    }

    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        self.view().rows(rows.clone())?;
        Ok(Self { offset: self.offset + rows.start * self.row_bytes(), num_rows: rows.len(), ..self.clone() })
    }

    /// The same elements in rows of another width.
    pub fn reshaped(self, num_rows: usize, width: usize) -> Result<Self> {
        if num_rows * width != self.num_rows * self.width {
            bail!("[{}, {}] cannot become [{num_rows}, {width}]", self.num_rows, self.width);
        }
        Ok(Self { num_rows, width, ..self })
    }

    pub fn view(&self) -> View<'_> {
        let Self { dtype, num_rows, width, .. } = *self;
        View { address: self.address(), dtype, num_rows, width, stride: width, array: PhantomData }
    }

    /// The address of a kernel's input, once it is known to be what the kernel expects.
    pub(super) fn operand(&self, dims: (usize, usize), dtype: DType) -> Result<Address> {
        if (self.num_rows, self.width, self.dtype) != (dims.0, dims.1, dtype) {
            let (expected, own) = ([dims.0, dims.1], [self.num_rows, self.width]);
            bail!("a CUDA kernel needs {dtype:?} {expected:?}, not {:?} {own:?}", self.dtype);
        }
        Ok(self.address())
    }

    /// Queues a copy of a CPU tensor of the same size.
    pub fn write(&self, tensor: &Tensor) -> Result<()> {
        if (tensor.elem_count(), tensor.dtype()) != (self.num_rows * self.width, self.dtype) {
            bail!("{tensor:?} does not fill {:?} [{}, {}]", self.dtype, self.num_rows, self.width);
        }
        self.lease.0.write_tensor(self.offset, tensor)
    }

    /// Queues a copy of another array of the same size.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        let from = source.operand((self.num_rows, self.width), self.dtype)?;
        self.gpu().bind()?;
        // SAFETY: both have that size.
        unsafe {
            result::memcpy_dtod_async(self.address(), from, self.num_bytes(), self.gpu().stream.cu_stream())
        }
        .on_card()
    }

    pub fn download(&self) -> Result<Tensor> {
        let mut bytes = vec![0; self.num_bytes()];
        // SAFETY: they are not touched before the wait.
        unsafe { self.lease.0.read(self.offset, &mut bytes) }?;
        self.gpu().activity().syncs += 1;
        self.gpu().synchronize()?;
        Tensor::from_raw_buffer(&bytes, self.dtype, &[self.num_rows, self.width], &Device::Cpu)
    }
}

/// A rectangle of a live array.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View<'a> {
    pub(super) address: Address,
    pub dtype: DType,
    pub num_rows: usize,
    pub width: usize,
    /// The elements from one row to the next.
    pub stride: usize,
    array: PhantomData<&'a CardArray>,
}

impl View<'_> {
    pub fn rows(self, rows: Range<usize>) -> Result<Self> {
        if rows.start > rows.end || rows.end > self.num_rows {
            bail!("rows {rows:?} lie outside the {} there are", self.num_rows);
        }
        Ok(Self { address: self.element(rows.start * self.stride), num_rows: rows.len(), ..self })
    }

    pub fn columns(self, columns: Range<usize>) -> Result<Self> {
        if columns.start > columns.end || columns.end > self.width {
            bail!("columns {columns:?} lie outside the {} there are", self.width);
        }
        Ok(Self { address: self.element(columns.start), width: columns.len(), ..self })
    }

    fn element(self, index: usize) -> Address {
        self.address + (index * self.dtype.size_in_bytes()) as u64
    }

    /// Its powers of two are the numbers of elements that a kernel may move at a time.
    pub fn alignment(self) -> usize {
        (self.address as usize / self.dtype.size_in_bytes()) | self.width | self.stride
    }
}
