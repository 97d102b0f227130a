//! How many recurrent states there is room for.

use std::fmt;

use bytesize::ByteSize;
use candle_core::DType;
use pavio_kernels::StateCounts;

use super::MemoryRequest;
use crate::ModelConfig;

/// Slots take up to one part in this many of what the device has left for caches, and snapshots as much of the host's.
const SHARE: u64 = 4;
/// The most for each of the two on a CPU, whose memory other programs need too.
const CPU_BYTES: u64 = 2 << 30;
/// A GPU's snapshots are pinned, so the system can never page them out.
const PINNED_BYTES: u64 = 6 << 30;
const MAX_SNAPSHOTS: u64 = 128;

#[derive(Clone, Copy, Debug)]
pub(super) struct StatePlan {
    pub counts: StateCounts,
    slot_bytes: u64,
    snapshot_bytes: u64,
    is_gpu: bool,
}

impl StatePlan {
    /// `spare` is what the device has left for caches, of which the KV cache needs `least_kv`. There is always a slot.
    pub fn new(
        config: &ModelConfig,
        request: MemoryRequest,
        max_sequences: usize,
        spare: u64,
        least_kv: u64,
    ) -> Option<Self> {
        let (heads, is_gpu) = (config.delta_heads()?, request.is_gpu);
        let dtype = if is_gpu { request.precision.dtype } else { DType::F32 };
        let of_all_layers = |layer_bytes: usize| (config.cache.num_recurrent_layers() * layer_bytes) as u64;
        let snapshot_bytes = of_all_layers(heads.state_bytes(dtype));
        let slot_bytes = snapshot_bytes + of_all_layers(heads.journal_bytes(dtype, is_gpu));

        let unclaimed = spare.saturating_sub(least_kv);
        let for_slots = (spare / SHARE).min(if is_gpu { unclaimed } else { CPU_BYTES.min(unclaimed / 2) });
        let num_slots = (for_slots / slot_bytes).clamp(1, max_sequences as u64);
        let for_snapshots = match is_gpu {
            true => (request.host_bytes / SHARE).min(PINNED_BYTES),
            false => (spare / SHARE).min(CPU_BYTES).min(unclaimed.saturating_sub(num_slots * slot_bytes)),
        };
        let num_snapshots = (for_snapshots / snapshot_bytes).min(MAX_SNAPSHOTS);
        let counts = StateCounts { num_slots: num_slots as usize, num_snapshots: num_snapshots as usize };
        Some(Self { counts, slot_bytes, snapshot_bytes, is_gpu })
    }

    fn snapshots_bytes(self) -> u64 {
        self.counts.num_snapshots as u64 * self.snapshot_bytes
    }

    pub fn device_bytes(self) -> u64 {
        self.counts.num_slots as u64 * self.slot_bytes + if self.is_gpu { 0 } else { self.snapshots_bytes() }
    }
}

impl fmt::Display for StatePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StateCounts { num_slots, num_snapshots } = self.counts;
        write!(
            f,
            "{} recurrent states ({num_slots} running, {num_snapshots} cached",
            ByteSize(self.device_bytes())
        )?;
        if self.is_gpu {
            write!(f, " in {} of the host's memory", ByteSize(self.snapshots_bytes()))?;
        }
        write!(f, ")")
    }
}
