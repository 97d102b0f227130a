//! Counts the requests that wait for the engine, and refuses those past the limit.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use crate::block_pool::BlockHash;

pub struct Queue {
    limit: usize,
    /// No count is 0.
    by_scope: Mutex<HashMap<BlockHash, usize>>,
}

/// A request's place, until it is dropped.
pub struct Place {
    queue: Arc<Queue>,
    scope: BlockHash,
}

impl Queue {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, by_scope: Mutex::default() })
    }

    /// A full queue still takes a scope that has less than an equal share of it, or one caller could shut out all
    /// the others.
    pub fn enter(self: &Arc<Self>, scope: BlockHash) -> Option<Place> {
        let mut by_scope = self.by_scope.lock().unwrap_or_else(PoisonError::into_inner);
        let own = by_scope.get(&scope).copied().unwrap_or(0);
        let share = self.limit / (by_scope.len() + usize::from(own == 0));
        if own >= share && by_scope.values().sum::<usize>() >= self.limit {
            return None;
        }
        by_scope.insert(scope, own + 1);
        Some(Place { queue: self.clone(), scope })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut by_scope = self.queue.by_scope.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(count @ 2..) = by_scope.remove(&self.scope) {
            by_scope.insert(self.scope, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_takes_only_scopes_below_their_share() {
        let queue = Queue::new(6);
        let fill = |scope| std::iter::from_fn(|| queue.enter(BlockHash::root(&[scope]))).collect::<Vec<_>>();
        let places = [0, 1, 2, 0].map(fill);
        assert_eq!(places.each_ref().map(Vec::len), [6, 3, 2, 0]);
        drop(places);
        assert_eq!(fill(2).len(), 6);
    }
}
