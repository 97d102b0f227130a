//! Moves a step's few words between the host and the card, without stopping either.

use candle_core::{
    DType, Result, Tensor, bail,
    cuda::{
        WrapErr,
        cudarc::driver::{CudaEvent, PinnedHostSlice, result},
    },
};

use super::gpu::{Gpu, address};

/// Words on the card, and as many in pinned memory: a copy from or to other memory may wait for the whole stream.
pub(super) struct Transfer {
    pub device: Tensor,
    host: PinnedHostSlice<u32>,
    /// The end of the last copy, until which the host may not touch its words.
    copied: CudaEvent,
}

impl Transfer {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        let context = gpu.stream.context();
        // SAFETY: the words are set before anything reads them.
        let mut host = unsafe { context.alloc_pinned_with_flags(len, 0) }.w()?;
        // SAFETY: that is their number.
        unsafe { std::ptr::write_bytes(host.as_mut_ptr().w()?, 0, len) };
        Ok(Self { device: gpu.uninitialised(len, DType::U32)?, host, copied: context.new_event(None).w()? })
    }

    /// Makes room for `len` words, which may move them and loses what they held.
    pub fn reserve(&mut self, gpu: &Gpu, len: usize) -> Result<()> {
        if len > self.host.len() {
            *self = Self::new(gpu, len.next_power_of_two())?;
        }
        Ok(())
    }

    /// Queues a copy to the card. It waits only if the card has not yet reached the previous one.
    pub fn upload(&mut self, gpu: &Gpu, words: &[u32]) -> Result<()> {
        self.check_len(words.len())?;
        if !self.copied.try_is_complete().w()? {
            self.wait(gpu)?;
        }
        let host = &mut self.host.as_mut_slice().w()?[..words.len()];
        host.copy_from_slice(words);
        gpu.upload(host, &self.device, 0)?;
        self.copied.record(&gpu.stream).w()
    }

    /// Queues a copy of the first `len` words to the host.
    pub fn download(&mut self, gpu: &Gpu, len: usize) -> Result<()> {
        self.check_len(len)?;
        let host = &mut self.host.as_mut_slice().w()?[..len];
        let mut activity = gpu.activity();
        activity.downloads += 1;
        activity.downloaded_bytes += size_of_val(host) as u64;
        // SAFETY: both sides have that many words, and the host's are not read or freed before `copied`.
        unsafe { result::memcpy_dtoh_async(host, address(&self.device)?, gpu.stream.cu_stream()) }.w()?;
        self.copied.record(&gpu.stream).w()
    }

    /// Waits for the last copy, and for nothing that was queued after it. Gives the host's words.
    pub fn wait(&self, gpu: &Gpu) -> Result<&[u32]> {
        gpu.activity().syncs += 1;
        self.copied.synchronize().w()?;
        self.host.as_slice().w()
    }

    fn check_len(&self, len: usize) -> Result<()> {
        if len > self.host.len() {
            bail!("a step of {len} words exceeds the runner's limits, which allow {}", self.host.len());
        }
        Ok(())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.copied.context().record_err(self.copied.synchronize());
    }
}
