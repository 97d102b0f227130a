//! How many connections may be open, and which is closed to make room for another.
//!
//! A connection that the server is working for is never closed. One that waits for its client may be: it is idle, has
//! sent half a request, or takes none of its reply. So no number of those keeps a new client out.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// What a client has at least to send its request, however many others connect.
const GRACE: Duration = Duration::from_millis(250);

pub struct Seats {
    count: u32,
    free: Arc<Semaphore>,
    /// Each address's, oldest first. No address has none.
    waits: Mutex<HashMap<IpAddr, BTreeMap<u64, Waiter>>>,
    num_waits: AtomicU64,
}

struct Waiter {
    since: Instant,
    eviction: Arc<Notify>,
}

/// A connection's place, until it is dropped.
pub struct Seat {
    seats: Arc<Seats>,
    client: IpAddr,
    eviction: Arc<Notify>,
    _permit: OwnedSemaphorePermit,
}

/// Marks a connection as waiting for its client, until it is dropped.
pub struct Wait {
    seats: Arc<Seats>,
    client: IpAddr,
    number: u64,
}

impl Seats {
    pub fn new(count: u32) -> Arc<Self> {
        let free = Arc::new(Semaphore::new(count as usize));
        Arc::new(Self { count, free, waits: Mutex::default(), num_waits: AtomicU64::new(0) })
    }

    /// Waits only while every connection is being served, or is within its grace.
    pub async fn take(self: &Arc<Self>, client: IpAddr) -> Seat {
        loop {
            if self.free.available_permits() == 0 {
                self.evict();
            }
            let freed = tokio::time::timeout(GRACE / 10, self.free.clone().acquire_owned());
            if let Ok(Ok(permit)) = freed.await {
                return Seat { seats: self.clone(), client, eviction: Arc::default(), _permit: permit };
            }
        }
    }

    /// Closes the connection that has waited longest, of the address that has most waiting.
    pub fn evict(&self) {
        let waits = self.waits();
        let oldest = waits.values().filter_map(|own| Some((own.len(), own.first_key_value()?.1)));
        let longest = oldest.max_by_key(|(count, waiter)| (*count, std::cmp::Reverse(waiter.since)));
        if let Some((_, waiter)) = longest.filter(|(_, waiter)| waiter.since.elapsed() >= GRACE) {
            waiter.eviction.notify_one();
        }
    }

    pub async fn all_free(&self) {
        drop(self.free.acquire_many(self.count).await);
    }

    fn waits(&self) -> MutexGuard<'_, HashMap<IpAddr, BTreeMap<u64, Waiter>>> {
        self.waits.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Seat {
    pub fn wait(&self) -> Wait {
        let number = self.seats.num_waits.fetch_add(1, Ordering::Relaxed);
        let waiter = Waiter { since: Instant::now(), eviction: self.eviction.clone() };
        self.seats.waits().entry(self.client).or_default().insert(number, waiter);
        Wait { seats: self.seats.clone(), client: self.client, number }
    }

    pub fn are_all_taken(&self) -> bool {
        self.seats.free.available_permits() == 0
    }

    /// Ends when the connection must close.
    pub async fn evicted(&self) {
        self.eviction.notified().await;
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let mut waits = self.seats.waits();
        let own = waits.entry(self.client).or_default();
        own.remove(&self.number);
        if own.is_empty() {
            waits.remove(&self.client);
        }
    }
}
