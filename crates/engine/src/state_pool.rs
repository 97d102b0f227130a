//! Recurrent states: the slots of running sequences, and the snapshots that the prefix cache resumes from.
//!
//! It moves no memory. It lists the changes that must be made, in order, before the next step.

use std::collections::HashMap;

use pavio_kernels::{StateChange, StateCounts};

use crate::block_hash::BlockHash;

pub type SlotId = u32;

struct Snapshot {
    id: u32,
    /// The lowest is evicted first.
    rank: u64,
    is_lasting: bool,
}

pub struct StatePool {
    /// These two are stacks, so that memory that was touched is used again before any that was not.
    free_slots: Vec<SlotId>,
    free_snapshots: Vec<u32>,
    is_slot_written: Vec<bool>,
    /// By the hash of the last block that each has settled.
    snapshots: HashMap<BlockHash, Snapshot>,
    num_uses: u64,
    changes: Vec<StateChange>,
}

impl StatePool {
    pub fn new(StateCounts { num_slots, num_snapshots }: StateCounts) -> Self {
        Self {
            free_slots: (0..num_slots as SlotId).rev().collect(),
            free_snapshots: (0..num_snapshots as u32).rev().collect(),
            is_slot_written: vec![false; num_slots],
            snapshots: HashMap::new(),
            num_uses: 0,
            changes: Vec::new(),
        }
    }

    /// The blocks of `prefix` up to its last snapshot.
    pub fn num_resumable(&self, prefix: &[BlockHash]) -> usize {
        prefix.iter().rposition(|hash| self.snapshots.contains_key(hash)).map_or(0, |last| last + 1)
    }

    /// Gives a slot with the state after `prefix`, which is empty or [resumable](Self::num_resumable).
    pub fn resume(&mut self, prefix: &[BlockHash]) -> SlotId {
        let slot = self.free_slots.pop().expect("there is a slot for each sequence that may run");
        self.is_slot_written[slot as usize] = true;
        let Some((last, earlier)) = prefix.split_last() else { return slot };
        self.changes.push(StateChange::Restore { snapshot: self.snapshots[last].id, slot });

        // The conversation has moved past its other snapshots. It may yet come back to the start of its last turn,
        // and another conversation to the system prompt.
        let mut lasting = Vec::new();
        for hash in earlier {
            match self.snapshots.get_mut(hash) {
                Some(Snapshot { is_lasting: true, .. }) => lasting.push(hash),
                Some(passed) => passed.rank = 0,
                None => {}
            }
        }
        lasting.first().into_iter().chain(lasting.last()).chain([&last]).for_each(|hash| self.touch(hash));
        slot
    }

    /// Offers what is settled in a slot to later sequences. A lasting snapshot stays useful after its conversation has
    /// gone on from it.
    pub fn save(&mut self, slot: SlotId, hash: BlockHash, is_lasting: bool) {
        if !self.snapshots.contains_key(&hash) {
            let Some(id) = self.free_snapshots.pop().or_else(|| self.evict()) else { return };
            self.snapshots.insert(hash, Snapshot { id, rank: 0, is_lasting });
            self.changes.push(StateChange::Save { slot, snapshot: id });
        }
        self.snapshots.entry(hash).and_modify(|snapshot| snapshot.is_lasting |= is_lasting);
        self.touch(&hash);
    }

    fn touch(&mut self, hash: &BlockHash) {
        self.num_uses += 1;
        self.snapshots.entry(*hash).and_modify(|snapshot| snapshot.rank = self.num_uses);
    }

    fn evict(&mut self) -> Option<u32> {
        let (&hash, _) = self.snapshots.iter().min_by_key(|(_, snapshot)| (snapshot.rank, snapshot.id))?;
        Some(self.snapshots.remove(&hash)?.id)
    }

    pub fn release(&mut self, slot: SlotId, must_wipe: bool) {
        if must_wipe {
            self.wipe(slot);
        }
        self.free_slots.push(slot);
    }

    fn wipe(&mut self, slot: SlotId) {
        if std::mem::take(&mut self.is_slot_written[slot as usize]) {
            self.changes.push(StateChange::WipeSlot(slot));
        }
    }

    /// Wipes every snapshot and every free slot.
    pub fn clear_cache(&mut self) {
        for (_, Snapshot { id, .. }) in self.snapshots.drain() {
            self.changes.push(StateChange::WipeSnapshot(id));
            self.free_snapshots.push(id);
        }
        self.free_slots.clone().into_iter().for_each(|slot| self.wipe(slot));
    }

    pub fn take_changes(&mut self) -> Vec<StateChange> {
        std::mem::take(&mut self.changes)
    }
}
