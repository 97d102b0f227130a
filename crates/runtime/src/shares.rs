//! The threads and the memory that requests work with, shared fairly between keys.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use pavio_chat::{Cancellation, RequestError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::JobError;

/// How many times a key's share each pool holds.
const MAX_KEYS_AT_FULL_SHARE: usize = 4;

/// An amount of something, of which no key can hold more than its share. A key's requests line up for its share first,
/// and only then for the whole, so a key with a long line keeps no other waiting behind it.
pub struct Pool {
    whole: Arc<Semaphore>,
    size: usize,
    share: usize,
    /// Amounts up to this are given without counting.
    negligible: usize,
    shares: Mutex<HashMap<String, Arc<Semaphore>>>,
    was_used: AtomicBool,
}

/// A part of a pool, until it is dropped.
#[derive(Default)]
pub struct Portion {
    _permits: Option<[OwnedSemaphorePermit; 2]>,
}

impl Pool {
    /// It has room for several keys' `share` at once, and gives amounts up to `negligible` without counting.
    pub fn for_each_key(share: usize, negligible: usize) -> Self {
        Self::new(MAX_KEYS_AT_FULL_SHARE * share, share, negligible)
    }

    fn new(size: usize, share: usize, negligible: usize) -> Self {
        let whole = Arc::new(Semaphore::new(size));
        Self { whole, size, share, negligible, shares: Mutex::default(), was_used: false.into() }
    }

    /// Whether any of it was held since the last call.
    pub fn was_used(&self) -> bool {
        self.was_used.swap(self.whole.available_permits() < self.size, Ordering::Relaxed)
    }

    fn share_of(&self, key: &str) -> Arc<Semaphore> {
        let mut shares = self.shares.lock().unwrap_or_else(PoisonError::into_inner);
        shares.entry(key.to_owned()).or_insert_with(|| Arc::new(Semaphore::new(self.share))).clone()
    }

    /// One request counts for most of a share at most, so that it need not wait for every small one to end.
    fn permits(&self, amount: usize) -> Option<u32> {
        (amount > self.negligible).then(|| amount.min(self.share - self.share / 4) as u32)
    }

    pub async fn take(&self, key: &str, amount: usize) -> Portion {
        let Some(permits) = self.permits(amount) else { return Portion::default() };
        let own = self.share_of(key).acquire_many_owned(permits).await.expect("it is never closed");
        let common = self.whole.clone().acquire_many_owned(permits).await.expect("it is never closed");
        self.was_used.store(true, Ordering::Relaxed);
        Portion { _permits: Some([own, common]) }
    }

    /// For what is held as long as a reply takes, which is too long to wait for.
    pub fn take_now(&self, key: &str, amount: usize) -> Result<Portion, RequestError> {
        let Some(permits) = self.permits(amount) else { return Ok(Portion::default()) };
        let full = |whose: &str| {
            let message =
                format!("running requests fill {whose} memory for requests; try again when they end");
            RequestError::new(RequestError::MEMORY_FULL, "", message)
        };
        let own = self
            .share_of(key)
            .try_acquire_many_owned(permits)
            .map_err(|_| full("this key's share of the"))?;
        let common = self.whole.clone().try_acquire_many_owned(permits).map_err(|_| full("the server's"))?;
        self.was_used.store(true, Ordering::Relaxed);
        Ok(Portion { _permits: Some([own, common]) })
    }
}

/// Runs slow work off the async threads, a few jobs at a time.
#[derive(Clone)]
pub struct Workers(Arc<Pool>);

impl Workers {
    /// A job can take seconds, so there are enough for several keys to have their `share` at once.
    pub fn for_each_key(share: usize) -> Self {
        Self(Arc::new(Pool::for_each_key(share, 0)))
    }

    /// Keys take turns with it.
    pub fn single() -> Self {
        Self(Arc::new(Pool::new(1, 1, 0)))
    }

    /// A job whose client leaves while it waits never runs, and one that has begun is told.
    pub async fn run_for<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Cancellation) -> T + Send + 'static,
    ) -> Result<T, JobError> {
        let worker = self.0.take(key, 1).await;
        let guard = CancelOnDrop::default();
        let cancellation = guard.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _worker = worker;
            work(&cancellation)
        });
        task.await.map_err(|_| JobError::Failed("the server failed while it worked on this request".into()))
    }
}

#[derive(Default)]
struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_key_with_a_long_line_goes_after_one_that_has_just_come() {
        let pool = Pool::new(1, 1, 0);
        let running = pool.take("busy", 1).await;
        let (mut second, mut newcomer) = (pool.take("busy", 1).boxed(), pool.take("quiet", 1).boxed());
        assert!((&mut second).now_or_never().is_none() && (&mut newcomer).now_or_never().is_none());
        drop(running);
        assert!((&mut second).now_or_never().is_none());
        assert!(newcomer.now_or_never().is_some() && second.now_or_never().is_some());
    }

    #[test]
    fn a_full_share_refuses_only_its_own_key_and_not_its_small_requests() {
        let pool = Pool::new(400, 100, 10);
        let held = [pool.take_now("busy", 1000), pool.take_now("busy", 25)].map(Result::unwrap);
        assert_eq!(pool.take_now("busy", 11).err().unwrap().code, "memory_full");
        assert!(pool.take_now("busy", 10).is_ok() && pool.take_now("quiet", 75).is_ok());
        drop(held);
        assert!(pool.take_now("busy", 75).is_ok());
    }

    #[tokio::test]
    async fn a_job_is_told_that_its_client_has_left() {
        let (has_begun, begun) = tokio::sync::oneshot::channel();
        let workers = Workers::single();
        let job = workers.run_for("key", |cancellation| {
            has_begun.send(cancellation.clone()).unwrap();
            while cancellation.check().is_ok() {
                std::thread::yield_now();
            }
        });
        let cancellation = tokio::select! { _ = job => unreachable!(), begun = begun => begun.unwrap() };
        assert!(cancellation.check().is_err());
        assert!(workers.run_for("key", |_| ()).await.is_ok());
    }
}
