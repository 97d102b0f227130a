//! Which sequences run: who starts next, and who is preempted.
//!
//! Within a scope, sequences start in order of arrival and read their prompts one after another, so that each finds
//! in the cache what it shares with those before it. Between scopes, the one with the fewest sequences running goes
//! first, displacing those that `shares` allows. If it does not fit, scopes within an equal share of the pool pass it.
//!
//! A sequence is admitted with the blocks that reading its prompt takes, so only growth can exhaust the pool. One that
//! is preempted later computes again whatever the cache has lost.
//!
//! A sequence that needs more than its share could be passed and displaced for ever. So one whose scope has had
//! nothing running for long enough is *overdue*: none passes it, and none displaces it until it has had its turn. The
//! pool holds one whole context, so none starves.

use std::collections::BTreeMap;

use super::{Scheduler, Sequence, SequenceId, shares::Shares};
use crate::block_hash::BlockHash;

/// The first waiting sequence of a scope. The least is the first in line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head {
    is_background: bool,
    can_wait: bool,
    num_running: usize,
    id: SequenceId,
    scope: BlockHash,
}

impl Scheduler {
    /// Gives the running sequences the blocks that their next step needs.
    pub(super) fn grow(&mut self) {
        while !self
            .running
            .iter_mut()
            .all(|sequence| sequence.grow(&mut self.pools.blocks, self.limits.max_tokens))
        {
            if !self.preempt_background() {
                self.preempt(self.shares().most_exposed());
            }
        }
    }

    /// Starts one sequence, and says whether any could. Only with `may_displace` is room made for it.
    pub(super) fn admit(&mut self, may_displace: bool) -> bool {
        let mut is_passing = false;
        for head in self.heads() {
            if head.is_background && !self.has_room_in_background() {
                break;
            }
            if self.try_start(head, is_passing, may_displace && !head.is_background) {
                return true;
            }
            if !head.can_wait || head.is_background {
                break;
            }
            is_passing = true;
        }
        false
    }

    /// Counts a step for the scopes that it leaves out altogether.
    pub(super) fn count_waits(&mut self) {
        for head in self.heads().into_iter().filter(|head| head.num_running == 0 && !head.is_background) {
            first_waiting(&mut self.waiting, head.scope).wait(self.turn_steps);
        }
    }

    /// In order. A scope that is reading a prompt has none.
    fn heads(&self) -> Vec<Head> {
        let head = |(&scope, line): (&BlockHash, &BTreeMap<SequenceId, Sequence>)| {
            let own = || self.running.iter().filter(|sequence| sequence.scope == scope);
            let (&id, sequence) = line.first_key_value().filter(|_| !own().any(Sequence::is_reading))?;
            Some(Head {
                is_background: sequence.is_background,
                can_wait: !sequence.is_overdue(),
                num_running: own().count(),
                id,
                scope,
            })
        };
        let mut heads: Vec<_> = self.waiting.iter().filter_map(head).collect();
        heads.sort();
        heads
    }

    fn try_start(&mut self, head: Head, is_passing: bool, may_displace: bool) -> bool {
        let Head { id, scope, .. } = head;
        let sequence = first_waiting(&mut self.waiting, scope);
        if sequence.has_stand_in || sequence.awaits_snapshot(&self.running, &self.pools) {
            return false;
        }
        let num_needed = sequence.num_needed_blocks(&self.pools, self.limits.max_tokens);
        let has_seat = self.running.len() < self.limits.max_sequences;
        let fits = has_seat && num_needed <= self.pools.blocks.num_free();
        if !fits && may_displace && self.preempt_background() {
            return self.try_start(head, is_passing, may_displace);
        }
        let may_make_room = may_displace && self.running.iter().any(|other| other.scope != scope);
        if !(fits || may_make_room) || is_passing && !self.shares().is_within_share(scope, num_needed) {
            return false;
        }
        if !fits {
            let Some(displaced) = self.shares().make_room(scope, num_needed, has_seat) else { return false };
            displaced.into_iter().for_each(|id| self.preempt(id));
        }
        let mut sequence = self.take_waiting(id).expect("it is a head");
        sequence.start(&mut self.pools, self.limits.max_tokens);
        self.num_reads += 1;
        sequence.last_read = self.num_reads;
        self.running.push(sequence);
        true
    }

    fn shares(&self) -> Shares {
        // The background has no share to keep free.
        let waiting = self
            .waiting
            .iter()
            .filter(|(_, line)| line.values().next().is_some_and(|first| !first.is_background));
        Shares::new(&self.running, waiting.map(|(&scope, _)| scope), self.pools.blocks.num_blocks())
    }

    pub(super) fn preempt(&mut self, id: SequenceId) {
        let mut sequence = self.take_running(id).expect("only a running sequence gives way");
        sequence.release(&mut self.pools);
        self.add(sequence);
        self.num_preemptions += 1;
    }
}

fn first_waiting(
    waiting: &mut BTreeMap<BlockHash, BTreeMap<SequenceId, Sequence>>,
    scope: BlockHash,
) -> &mut Sequence {
    waiting.get_mut(&scope).and_then(|line| line.values_mut().next()).expect("the scope has a head")
}
