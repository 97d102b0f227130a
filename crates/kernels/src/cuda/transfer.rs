//! Moves a step's few words between the host and the card, without stopping either.

use std::sync::Arc;

use candle_core::{Result, bail};
use cudarc::driver::{CudaEvent, PinnedHostSlice};

use super::{
    gpu::{Address, Gpu, OnCard},
    memory::Buffer,
};

/// Words on the card, and as many in pinned memory: a copy from or to other memory may wait for the whole stream.
pub(super) struct Transfer {
    // Dropped first, which waits for the copies that use `host`.
    device: Buffer,
    host: PinnedHostSlice<u32>,
    /// The end of the last copy, until which the host may not touch its words.
    copied: CudaEvent,
}

impl Transfer {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let context = gpu.stream.context();
        // SAFETY: the words are set before anything reads them.
        let mut host = unsafe { context.alloc_pinned_with_flags(len, 0) }.on_card()?;
        // SAFETY: that is their number.
        unsafe { std::ptr::write_bytes(host.as_mut_ptr().on_card()?, 0, len) };
        let device = Buffer::new(gpu, len * size_of::<u32>())?;
        Ok(Self { device, host, copied: context.new_event(None).on_card()? })
    }

    /// That of a word on the card.
    pub fn address(&self, index: usize) -> Address {
        self.device.address + (index * size_of::<u32>()) as u64
    }

    /// Makes room for `len` words, which may move them and loses what they held.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.host.len() {
            *self = Self::new(&self.device.gpu, len.next_power_of_two())?;
        }
        Ok(())
    }

    /// Queues a copy to the card. It waits only if the card has not yet reached the previous one.
    pub fn upload(&mut self, words: &[u32]) -> Result<()> {
        self.check_len(words.len())?;
        if !self.copied.try_is_complete().on_card()? {
            self.wait()?;
        }
        let host = &mut self.host.as_mut_slice().on_card()?[..words.len()];
        host.copy_from_slice(words);
        self.device.write(0, bytemuck::cast_slice(host))?;
        self.copied.record(&self.device.gpu.stream).on_card()
    }

    /// Queues a copy of the first `len` words to the host.
    pub fn download(&mut self, len: usize) -> Result<()> {
        self.check_len(len)?;
        let host = &mut self.host.as_mut_slice().on_card()?[..len];
        // SAFETY: the host's words are not read or freed before `copied`.
        unsafe { self.device.read(0, bytemuck::cast_slice_mut(host)) }?;
        self.copied.record(&self.device.gpu.stream).on_card()
    }

    /// Waits for the last copy, and for nothing that was queued after it. Gives the host's words.
    pub fn wait(&self) -> Result<&[u32]> {
        self.device.gpu.activity().syncs += 1;
        self.copied.synchronize().on_card()?;
        self.host.as_slice().on_card()
    }

    fn check_len(&self, len: usize) -> Result<()> {
        if len > self.host.len() {
            bail!("a step of {len} words exceeds the runner's limits, which allow {}", self.host.len());
        }
        Ok(())
    }
}
