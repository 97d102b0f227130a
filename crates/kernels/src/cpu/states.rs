//! The memory of recurrent states. `delta` says what lies in it.

use candle_core::{DType, Result, Tensor, bail};
use memmap2::{MmapMut, MmapOptions};

use super::{Cpu, Shared, delta::Advance, output, with_slice};
use crate::spec::{DeltaHeads, DeltaWeights, Sequences, StateChange, StateCounts};

/// Records of equal size, as `f32` `[records, layers, key heads, the rest]`.
struct Records {
    memory: MmapMut,
    record_bytes: usize,
}

impl Records {
    fn new(count: usize, record_bytes: usize) -> Result<Self> {
        Ok(Self {
            memory: MmapOptions::new().len(count * record_bytes).no_reserve_swap().map_anon()?,
            record_bytes,
        })
    }

    fn get(&mut self, index: u32) -> &mut [u8] {
        &mut self.memory[index as usize * self.record_bytes..][..self.record_bytes]
    }
}

pub struct HostStates {
    cpu: Cpu,
    heads: DeltaHeads,
    num_layers: usize,
    num_slots: usize,
    settled: Records,
    journals: Records,
    snapshots: Records,
}

impl HostStates {
    /// `heads` have been [checked](DeltaHeads::check).
    pub fn new(cpu: &Cpu, heads: DeltaHeads, num_layers: usize, counts: StateCounts) -> Result<Self> {
        let (StateCounts { num_slots, num_snapshots }, state_bytes) =
            (counts, num_layers * heads.state_bytes(DType::F32));
        Ok(Self {
            cpu: cpu.clone(),
            heads,
            num_layers,
            num_slots,
            settled: Records::new(num_slots, state_bytes)?,
            journals: Records::new(num_slots, num_layers * heads.journal_bytes(DType::F32, false))?,
            snapshots: Records::new(num_snapshots, state_bytes)?,
        })
    }

    pub fn change(&mut self, change: StateChange) {
        let Self { settled, journals, snapshots, .. } = self;
        match change {
            StateChange::Save { slot, snapshot } => {
                snapshots.get(snapshot).copy_from_slice(settled.get(slot))
            }
            StateChange::Restore { snapshot, slot } => {
                settled.get(slot).copy_from_slice(snapshots.get(snapshot))
            }
            StateChange::WipeSlot(slot) => {
                [settled, journals].into_iter().for_each(|it| it.get(slot).fill(0))
            }
            StateChange::WipeSnapshot(snapshot) => snapshots.get(snapshot).fill(0),
        }
    }

    /// `layer` exists, and `weights` are for these heads.
    pub fn advance(
        &mut self,
        layer: usize,
        input: &Tensor,
        weights: DeltaWeights<Tensor>,
        batch: &Sequences,
    ) -> Result<Tensor> {
        let (heads, num_layers, num_rows) = (self.heads, self.num_layers, batch.num_rows());
        let norm =
            weights.norm.map(|norm| norm.weight.to_vec1().map(|weight| (weight, norm.eps))).transpose()?;
        let norm_fits = norm.as_ref().is_none_or(|(weight, _)| weight.len() == heads.value_dim);
        if input.dims2()? != (num_rows, heads.input_width()) || !norm_fits {
            bail!("{heads:?} got {num_rows} tokens as {:?}, or a norm of another size", input.dims());
        }
        let (spans, decay) = (batch.states(self.num_slots)?, weights.decay.to_vec2()?);
        let [settled, journals] =
            [&mut self.settled, &mut self.journals].map(|it| Shared(it.memory.as_mut_ptr().cast()));
        let num_tasks = spans.len() * heads.num_key;
        with_slice(input, |input| {
            // SAFETY: there is a task for each span and key head, the spans' slots exist and differ, and the shapes
            // are checked.
            with_slice(weights.convolution, |convolution| unsafe {
                output(num_rows, heads.output_width(), |outputs| {
                    let advance = Advance {
                        heads,
                        layer,
                        num_layers,
                        spans,
                        input,
                        convolution,
                        decay,
                        norm,
                        settled,
                        journals,
                        outputs,
                    };
                    self.cpu.run(num_tasks, &advance);
                })
            })
        })
    }
}
