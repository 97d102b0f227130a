//! Recurrent states on the card, their snapshots in pinned memory, and the kernels of `kernels/delta.cu`.

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Result};
use cudarc::driver::{DeviceRepr, PinnedHostSlice};

use super::{
    CardArray, DeviceBatch,
    gpu::{Address, Gpu, Grid, OnCard, WARP},
    memory::Buffer,
};
use crate::spec::{CONVOLUTION_WIDTH, DeltaHeads, DeltaWeights, StateChange, StateCounts};

const REMEMBERING_THREADS: usize = 8 * WARP;

/// `DeltaLayer` in the kernels.
#[repr(C)]
struct Layer {
    spans: Address,
    input: Address,
    output: Address,
    settled: Address,
    journal: Address,
    settled_stride: u64,
    journal_stride: u64,
    convolution: Address,
    decay: Address,
    norm: Address,
    eps: f32,
    num_key: u32,
    num_value: u32,
    key_dim: u32,
    value_dim: u32,
    is_tiled: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Layer {}

/// `[slots, layers, layer_bytes]`, so that one copy takes a slot. It starts unset.
struct Slots {
    buffer: Buffer,
    layer_bytes: usize,
    slot_bytes: usize,
}

impl Slots {
    fn new(gpu: &Arc<Gpu>, num_slots: usize, num_layers: usize, layer_bytes: usize) -> Result<Self> {
        let slot_bytes = num_layers * layer_bytes;
        Ok(Self { buffer: Buffer::new(gpu, num_slots * slot_bytes)?, layer_bytes, slot_bytes })
    }

    fn bytes_of(&self, slot: u32) -> Range<usize> {
        slot as usize * self.slot_bytes..(slot as usize + 1) * self.slot_bytes
    }

    /// In the first slot.
    fn address(&self, layer: usize) -> Address {
        self.buffer.address + (layer * self.layer_bytes) as Address
    }
}

pub(crate) struct CardStates {
    heads: DeltaHeads,
    dtype: DType,
    num_slots: usize,
    // Dropped first, which waits for the copies that use `snapshots`.
    settled: Slots,
    journals: Slots,
    /// The host touches one only after it has waited for the card.
    snapshots: Vec<PinnedHostSlice<u8>>,
}

impl CardStates {
    /// `heads` have been [checked](DeltaHeads::check).
    pub fn new(
        gpu: &Arc<Gpu>,
        dtype: DType,
        heads: DeltaHeads,
        num_layers: usize,
        counts: StateCounts,
    ) -> Result<Self> {
        let slots = |layer_bytes| Slots::new(gpu, counts.num_slots, num_layers, layer_bytes);
        let (settled, journals) =
            (slots(heads.state_bytes(dtype))?, slots(heads.journal_bytes(dtype, true))?);
        // SAFETY: any bits are valid bytes, and a snapshot is saved before it is restored.
        let pinned =
            |_| unsafe { gpu.stream.context().alloc_pinned_with_flags(settled.slot_bytes, 0) }.on_card();
        let snapshots = (0..counts.num_snapshots).map(pinned).collect::<Result<_>>()?;
        Ok(Self { heads, dtype, num_slots: counts.num_slots, settled, journals, snapshots })
    }

    /// Its slot and its snapshot exist.
    pub fn change(&mut self, change: StateChange) -> Result<()> {
        let Self { settled, journals, snapshots, .. } = self;
        match change {
            StateChange::Save { slot, snapshot } => {
                let bytes = snapshots[snapshot as usize].as_mut_slice().on_card()?;
                // SAFETY: the host neither reads nor frees them before it has waited for the card.
                unsafe { settled.buffer.read(settled.bytes_of(slot).start, bytes) }
            }
            StateChange::Restore { snapshot, slot } => settled
                .buffer
                .write(settled.bytes_of(slot).start, snapshots[snapshot as usize].as_slice().on_card()?),
            StateChange::WipeSlot(slot) => {
                [settled, journals].iter().try_for_each(|it| it.buffer.zero(it.bytes_of(slot)))
            }
            StateChange::WipeSnapshot(snapshot) => {
                settled.buffer.gpu.synchronize()?;
                snapshots[snapshot as usize].as_mut_slice().on_card()?.fill(0);
                Ok(())
            }
        }
    }

    /// `layer` exists.
    pub fn advance(
        &mut self,
        layer: usize,
        input: &CardArray,
        weights: DeltaWeights<CardArray>,
        batch: &DeviceBatch,
    ) -> Result<CardArray> {
        let (heads @ DeltaHeads { num_key, num_value, key_dim, value_dim, is_tiled }, dtype) =
            (self.heads, self.dtype);
        let output = batch.new_rows(heads.output_width(), dtype)?;
        let (norm, eps) = match weights.norm {
            Some(norm) => (norm.weight.operand((1, value_dim), DType::F32)?, norm.eps),
            None => (0, 0.0),
        };
        let layer = Layer {
            spans: batch.states_below(self.num_slots)?,
            input: input.operand((output.num_rows, heads.input_width()), dtype)?,
            output: output.address(),
            settled: self.settled.address(layer),
            journal: self.journals.address(layer),
            settled_stride: self.settled.slot_bytes as u64,
            journal_stride: self.journals.slot_bytes as u64,
            convolution: weights
                .convolution
                .operand((CONVOLUTION_WIDTH, heads.num_channels()), DType::F32)?,
            decay: weights.decay.operand((2, num_value), DType::F32)?,
            norm,
            eps,
            num_key: num_key as u32,
            num_value: num_value as u32,
            key_dim: key_dim as u32,
            value_dim: value_dim as u32,
            is_tiled: is_tiled.into(),
        };
        let grid = |blocks_per_span, num_threads| Grid {
            blocks: (batch.layout.states.len, blocks_per_span),
            num_threads,
            shared_bytes: 0,
        };
        let by_head = grid(num_value, key_dim.max(value_dim).next_multiple_of(WARP));
        let journal_width = heads.input_width() - heads.output_width();
        let by_column = grid(journal_width.div_ceil(REMEMBERING_THREADS), REMEMBERING_THREADS);
        batch.state_bytes.update(|sum| sum + self.settled.layer_bytes);
        // SAFETY: the shapes were checked, and so were the batch's slots.
        unsafe {
            batch.gpu.launch("advance_states", dtype, by_head, &[&layer])?;
            batch.gpu.launch("remember_inputs", dtype, by_column, &[&layer])?;
        }
        Ok(output)
    }
}
