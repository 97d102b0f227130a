//! The card's memory: allocations, and the buffers that a runner's steps reuse.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use candle_core::{CpuStorage, Error, Result, Storage, Tensor, bail};
use cudarc::driver::{DriverError, result, sys::CUresult};

use super::gpu::{Address, Gpu, OnCard, lock};

/// One allocation. It starts unset.
pub(super) struct Buffer {
    pub gpu: Arc<Gpu>,
    pub address: Address,
    pub len: usize,
}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        gpu.bind()?;
        gpu.activity().allocations += 1;
        // SAFETY: the host never holds a reference to device memory, and any bits are a valid number.
        match unsafe { result::malloc_sync(len.max(1)) } {
            Ok(address) => Ok(Self { gpu: gpu.clone(), address, len }),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::Msg(format!("the card has no room for {} MiB more", len.div_ceil(1 << 20))))
            }
            Err(error) => Err(error).on_card(),
        }
    }

    fn start_of(&self, bytes: Range<usize>) -> Result<Address> {
        if bytes.end > self.len {
            bail!("bytes {bytes:?} lie outside the {} of a buffer", self.len);
        }
        self.gpu.bind()?;
        Ok(self.address + bytes.start as u64)
    }

    /// Queues a copy to the card. The driver has read `bytes` when this returns, unless they are pinned.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.start_of(offset..offset + bytes.len())?;
        if self.gpu.is_rehearsing() || bytes.is_empty() {
            return Ok(());
        }
        self.gpu.activity().uploaded_bytes += bytes.len() as u64;
        // SAFETY: the range was checked.
        unsafe { result::memcpy_htod_async(to, bytes, self.gpu.stream.cu_stream()) }.on_card()
    }

    /// [`write`](Self::write) of a CPU tensor's elements.
    pub fn write_tensor(&self, offset: usize, tensor: &Tensor) -> Result<()> {
        let tensor = tensor.contiguous()?;
        let (storage, layout) = tensor.storage_and_layout();
        let elements = layout.start_offset()..layout.start_offset() + tensor.elem_count();
        let bytes: &[u8] = match &*storage {
            Storage::Cpu(CpuStorage::BF16(data)) => bytemuck::cast_slice(&data[elements]),
            Storage::Cpu(CpuStorage::F16(data)) => bytemuck::cast_slice(&data[elements]),
            Storage::Cpu(CpuStorage::F32(data)) => bytemuck::cast_slice(&data[elements]),
            Storage::Cpu(CpuStorage::U32(data)) => bytemuck::cast_slice(&data[elements]),
            _ => bail!("no CUDA kernel takes {}", tensor.dtype().as_str()),
        };
        self.write(offset, bytes)
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    /// `bytes` are neither read nor freed until the stream has reached the copy.
    pub unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.start_of(offset..offset + bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        self.gpu.activity().downloaded_bytes += bytes.len() as u64;
        // SAFETY: the range was checked, and the caller vouches for the host's side.
        unsafe { result::memcpy_dtoh_async(bytes, from, self.gpu.stream.cu_stream()) }.on_card()
    }

    pub fn zero(&self, bytes: Range<usize>) -> Result<()> {
        let start = self.start_of(bytes.clone())?;
        // SAFETY: the range was checked.
        unsafe { result::memset_d8_async(start, 0, bytes.len(), self.gpu.stream.cu_stream()) }.on_card()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let context = self.gpu.stream.context();
        // Work that is queued may still use it.
        context.record_err(self.gpu.stream.synchronize());
        // SAFETY: it is this buffer's own allocation, and the card is done with it.
        context.record_err(unsafe { result::free_sync(self.address) });
    }
}

/// A claim on a buffer, which lasts while any array holds it. The buffer itself may outlive it, in a graph.
pub(super) struct Lease(pub Arc<Buffer>);

/// A buffer of which there is one, since its users take turns in the stream's order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Logits,
    /// What `low_rank_reduce` leaves for a product.
    Reduced,
    /// The experts that were chosen for each row.
    Choices,
    /// Whatever else lives within one operation.
    Scratch,
}

/// The buffers that a runner's steps reuse.
///
/// Activations take a buffer for rows of their size, which is as large as the most rows that were ever asked for. How
/// many of each size a pass holds at once does not depend on its rows. So once the largest step has been rehearsed, no
/// step needs another buffer, and there is no fragmentation to allow for.
#[derive(Default)]
pub(super) struct Workspace {
    /// By the bytes of a row.
    for_rows: Mutex<HashMap<usize, Vec<Arc<Lease>>>>,
    for_purpose: Mutex<HashMap<Purpose, Arc<Lease>>>,
}

pub(super) fn lease(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Lease>> {
    Ok(Arc::new(Lease(Arc::new(Buffer::new(gpu, len)?))))
}

impl Workspace {
    pub fn take_rows(&self, gpu: &Arc<Gpu>, num_rows: usize, row_bytes: usize) -> Result<Arc<Lease>> {
        let mut all = lock(&self.for_rows);
        let leases = all.entry(row_bytes).or_default();
        let free = leases.iter().position(|lease| Arc::strong_count(lease) == 1);
        if let Some(fitting) = free.map(|at| &leases[at]).filter(|it| it.0.len >= num_rows * row_bytes) {
            return Ok(fitting.clone());
        }
        let new = lease(gpu, leases.iter().map(|it| it.0.len).fold(num_rows * row_bytes, usize::max))?;
        match free {
            Some(at) => leases[at] = new.clone(),
            None => leases.push(new.clone()),
        }
        Ok(new)
    }

    pub fn take(&self, gpu: &Arc<Gpu>, purpose: Purpose, len: usize) -> Result<Arc<Lease>> {
        let mut all = lock(&self.for_purpose);
        if let Some(fitting) = all.get(&purpose).filter(|it| it.0.len >= len) {
            return Ok(fitting.clone());
        }
        let new = lease(gpu, crate::spec::with_room_for_added_tokens(len))?;
        all.insert(purpose, new.clone());
        Ok(new)
    }

    /// A graph holds these, so that a buffer which is replaced by a larger one stays where the graph expects it.
    pub fn buffers(&self) -> Vec<Arc<Buffer>> {
        let (for_rows, for_purpose) = (lock(&self.for_rows), lock(&self.for_purpose));
        for_rows.values().flatten().chain(for_purpose.values()).map(|lease| lease.0.clone()).collect()
    }
}
