//! What each scope holds of the engine, and so whose sequences give way to whose.
//!
//! Two things run out: seats in the batch, and KV blocks. A scope's oldest running sequence is its *first*, and the
//! others are *extra*. A scope always gives up its youngest, and no extra sequence displaces a first one.

use std::collections::BTreeMap;

use super::{Sequence, SequenceId};
use crate::block_hash::BlockHash;

/// A running sequence.
struct Holder {
    id: SequenceId,
    /// Those that no older sequence holds too, which are what preempting it frees.
    num_blocks: usize,
    is_overdue: bool,
}

/// Oldest first.
#[derive(Default)]
struct Share(Vec<Holder>);

impl Share {
    fn num_blocks(&self) -> usize {
        self.0.iter().map(|holder| holder.num_blocks).sum()
    }

    fn has_extra(&self) -> bool {
        self.0.len() > 1
    }

    /// How soon its youngest is preempted for want of blocks. The highest goes first.
    fn exposure(&self) -> Option<(bool, bool, usize, SequenceId)> {
        let youngest = self.0.last()?;
        Some((self.has_extra(), !youngest.is_overdue, self.num_blocks(), youngest.id))
    }
}

pub struct Shares {
    by_scope: BTreeMap<BlockHash, Share>,
    num_free_blocks: usize,
    /// The pool, divided between the scopes that have a sequence running or waiting.
    equal_share: usize,
}

impl Shares {
    pub fn new(running: &[Sequence], waiting: impl Iterator<Item = BlockHash>, num_blocks: usize) -> Self {
        let mut by_scope: BTreeMap<_, _> = waiting.map(|scope| (scope, Share::default())).collect();
        let (mut is_counted, mut num_free_blocks) = (vec![false; num_blocks], num_blocks);
        for sequence in running {
            let is_new = |block: &u32| !std::mem::replace(&mut is_counted[*block as usize], true);
            let num_blocks = sequence.blocks.held().filter(is_new).count();
            num_free_blocks -= num_blocks;
            let holder = Holder { id: sequence.id, num_blocks, is_overdue: sequence.is_overdue() };
            by_scope.entry(sequence.scope).or_default().0.push(holder);
        }
        Self { equal_share: num_blocks / by_scope.len(), by_scope, num_free_blocks }
    }

    /// Whether a waiting scope would hold no more than an equal share with `num_needed` more blocks.
    pub fn is_within_share(&self, scope: BlockHash, num_needed: usize) -> bool {
        self.by_scope[&scope].num_blocks() + num_needed <= self.equal_share
    }

    /// The sequence to preempt when the running ones outgrow the pool.
    pub fn most_exposed(&self) -> SequenceId {
        let (.., id) = self.by_scope.values().filter_map(Share::exposure).max().expect("a sequence runs");
        id
    }

    /// The sequences to preempt so that a waiting scope has a seat and `num_needed` blocks, or `None` if it has no
    /// right to that many.
    pub fn make_room(
        mut self,
        scope: BlockHash,
        num_needed: usize,
        has_seat: bool,
    ) -> Option<Vec<SequenceId>> {
        let (is_within_share, equal_share) = (self.is_within_share(scope, num_needed), self.equal_share);
        let num_running = self.by_scope.remove(&scope)?.0.len();
        let mut displaced = Vec::new();
        if !has_seat {
            // The other keeps at least as many as this one gets, or the seat would change hands for ever.
            let larger = self.by_scope.values_mut().filter(|share| share.0.len() > num_running + 1);
            let largest = larger.max_by_key(|share| (share.0.len(), share.exposure()))?;
            displaced.extend(largest.0.pop());
        }
        let gives_way = |other: &Share| {
            let is_greedier = is_within_share && other.num_blocks() > equal_share;
            match (num_running, &other.0[..]) {
                (_, []) => false,
                (0, [first]) => is_greedier && !first.is_overdue,
                (0, _) => true,
                _ => is_greedier && other.has_extra(),
            }
        };
        while self.num_free_blocks + displaced.iter().map(|it| it.num_blocks).sum::<usize>() < num_needed {
            let yielding = self.by_scope.values_mut().filter(|other| gives_way(other));
            displaced.extend(yielding.max_by_key(|other| other.exposure())?.0.pop());
        }
        Some(displaced.into_iter().map(|holder| holder.id).collect())
    }
}

/// Divides `total` so that each gets what it wants, or else as much as any other.
pub fn divide(mut total: usize, wants: BTreeMap<BlockHash, usize>) -> BTreeMap<BlockHash, usize> {
    let mut parts = Vec::from_iter(wants);
    parts.sort_by_key(|&(_, want)| want);
    let num_parts = parts.len();
    for (num_served, (_, part)) in parts.iter_mut().enumerate() {
        *part = (*part).min(total / (num_parts - num_served));
        total -= *part;
    }
    parts.into_iter().collect()
}
