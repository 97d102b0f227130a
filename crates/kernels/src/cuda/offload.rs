//! Blocks of keys and values in the host's pinned memory. Their copies are queued between the steps.

use candle_core::{Error, Result};
use cudarc::driver::PinnedHostSlice;

use super::{gpu::OnCard, memory::Buffer};
use crate::BlockMove;

pub(super) struct HostBlocks {
    block_bytes: usize,
    /// The host touches it only after it has waited for the card.
    memory: PinnedHostSlice<u8>,
}

impl HostBlocks {
    pub fn new(cache: &Buffer, block_bytes: usize, num_blocks: usize) -> Result<Self> {
        // SAFETY: any bits are valid bytes, and a block is offloaded before it is restored.
        let memory =
            unsafe { cache.gpu.stream.context().alloc_pinned_with_flags(num_blocks * block_bytes, 0) };
        let memory = memory.on_card().map_err(|error| {
            Error::msg(format!("cannot pin memory for cached blocks ({error}); pass a smaller --host-cache"))
        })?;
        Ok(Self { block_bytes, memory })
    }

    pub fn apply(&mut self, change: BlockMove, cache: &Buffer) -> Result<()> {
        let block_bytes = self.block_bytes;
        let start = |block: u32| block as usize * block_bytes;
        let (first, end) = match change {
            BlockMove::Offload { host_block, .. } | BlockMove::Restore { host_block, .. } => {
                (host_block, host_block + 1)
            }
            BlockMove::WipeHost { num_blocks } => (0, num_blocks),
        };
        let bytes = self.memory.as_mut_slice().on_card()?.get_mut(start(first)..start(end));
        let bytes = bytes.ok_or_else(|| Error::msg(format!("{change:?} lies outside the host's blocks")))?;
        match change {
            // SAFETY: the host neither reads nor frees them before it has waited for the card.
            BlockMove::Offload { block, .. } => unsafe { cache.read(start(block), bytes) },
            BlockMove::Restore { block, .. } => cache.write(start(block), bytes),
            BlockMove::WipeHost { .. } => cache.gpu.synchronize().map(|()| bytes.fill(0)),
        }
    }
}
