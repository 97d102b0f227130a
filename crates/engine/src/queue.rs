//! Counts the requests that wait for the engine, and refuses those past the limit.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use crate::block_hash::BlockHash;

/// Each choice waits with its own copy of the prompt and the grammar, so a request takes a place for each this many.
const CHOICES_PER_PLACE: usize = 4;

pub struct Queue {
    limit: usize,
    /// The places that each scope has taken. No count is 0.
    by_scope: Mutex<HashMap<BlockHash, usize>>,
}

/// A request's room in the queue, until it is dropped.
pub struct Place {
    queue: Arc<Queue>,
    scope: BlockHash,
    size: usize,
}

impl Queue {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, by_scope: Mutex::default() })
    }

    /// A full queue still takes a scope that has less than an equal share of it, or one caller could shut out all
    /// the others. One free place is enough for any request, so that none is too large ever to enter.
    pub fn enter(self: &Arc<Self>, scope: BlockHash, num_choices: usize) -> Option<Place> {
        let mut by_scope = self.by_scope.lock().unwrap_or_else(PoisonError::into_inner);
        let own = by_scope.get(&scope).copied().unwrap_or(0);
        let has_its_share = own > 0 && own >= self.limit / by_scope.len();
        if has_its_share && by_scope.values().sum::<usize>() >= self.limit {
            return None;
        }
        let size = num_choices.div_ceil(CHOICES_PER_PLACE).max(1);
        by_scope.insert(scope, own + size);
        Some(Place { queue: self.clone(), scope, size })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut by_scope = self.queue.by_scope.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(own) = by_scope.remove(&self.scope).filter(|&own| own > self.size) {
            by_scope.insert(self.scope, own - self.size);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(queue: &Arc<Queue>, scope: u8, num_choices: usize) -> Vec<Place> {
        std::iter::from_fn(|| queue.enter(BlockHash::root(&[scope]), num_choices)).collect()
    }

    #[test]
    fn a_full_queue_takes_only_scopes_below_their_share() {
        let queue = Queue::new(6);
        let places = [0, 1, 2, 0].map(|scope| fill(&queue, scope, 1));
        assert_eq!(places.each_ref().map(Vec::len), [6, 3, 2, 0]);
        drop(places);
        assert_eq!(fill(&queue, 2, 1).len(), 6);
    }

    #[test]
    fn every_scope_has_a_place_however_short_the_queue() {
        let queue = Queue::new(1);
        let places = [0, 1, 2, 0].map(|scope| fill(&queue, scope, 128));
        assert_eq!(places.each_ref().map(Vec::len), [1, 1, 1, 0]);
    }

    #[test]
    fn many_choices_take_many_places() {
        let queue = Queue::new(256);
        assert_eq!([1, 4, 5, 128].map(|num_choices| fill(&queue, 0, num_choices).len()), [256, 256, 128, 8]);
    }
}
