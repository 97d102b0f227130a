//! The compute threads.
//!
//! A decode step hands out hundreds of jobs that last microseconds each, so workers spin between jobs and sleep
//! only when the engine is idle. The caller works too, and waits only for workers that joined the job: one that
//! the system has not scheduled delays nothing.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// Longer than the gap between two steps.
const STAY_AWAKE: Duration = Duration::from_millis(2);

/// One thread's tasks. They are neighbours, so that a stream of weights runs on from one into the next.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    shares: &'a [Share],
    panicked: AtomicBool,
}

impl Job<'_> {
    /// Runs this thread's share, and then what is left of the others.
    fn work(&self, thread: usize) {
        let (before, from_own) = self.shares.split_at(thread);
        let run = || {
            for share in from_own.iter().chain(before).filter(|share| share.next.load(Relaxed) < share.end) {
                let tasks = std::iter::repeat_with(|| share.next.fetch_add(1, Relaxed));
                tasks.take_while(|&task| task < share.end).for_each(self.task);
            }
        };
        if catch_unwind(AssertUnwindSafe(run)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

#[derive(Default)]
struct Board {
    /// The open [`Job`], or null.
    job: AtomicPtr<()>,
    num_jobs: AtomicUsize,
    /// Workers that may hold the job's address.
    num_joined: AtomicUsize,
    closed: AtomicBool,
}

impl Board {
    fn serve(&self, thread: usize) {
        let mut seen = 0;
        while !self.closed.load(SeqCst) {
            let idle_since = Instant::now();
            let is_news = || self.num_jobs.load(SeqCst) != seen;
            wait_until(|| is_news() || idle_since.elapsed() > STAY_AWAKE);
            if !is_news() {
                thread::park();
                continue;
            }
            seen = self.num_jobs.load(SeqCst);
            self.num_joined.fetch_add(1, SeqCst);
            // SAFETY: the caller clears the pointer and then waits for `num_joined` to be 0 before the job ends.
            if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Job>().as_ref() } {
                job.work(thread);
            }
            self.num_joined.fetch_sub(1, SeqCst);
        }
    }
}

/// Spins, but lets other threads of a busy machine run.
fn wait_until(done: impl Fn() -> bool) {
    let mut num_spins = 0_u32;
    while !done() {
        num_spins = num_spins.wrapping_add(1);
        if num_spins.is_multiple_of(1024) { thread::yield_now() } else { std::hint::spin_loop() }
    }
}

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// Held for the length of a job.
    shares: Mutex<Vec<Share>>,
}

impl Pool {
    pub fn new(num_threads: usize) -> std::io::Result<Self> {
        let shares = Mutex::new((0..num_threads.max(1)).map(|_| Share::default()).collect());
        let mut pool = Self { board: Arc::default(), workers: Vec::new(), shares };
        for index in 1..num_threads {
            let board = pool.board.clone();
            pool.workers.push(
                thread::Builder::new().name(format!("compute-{index}")).spawn(move || board.serve(index))?,
            );
        }
        Ok(pool)
    }

    pub fn num_threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once with each of `0..num_tasks`. A task must not use the pool.
    pub fn for_each(&self, num_tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        if num_tasks <= 1 {
            return (0..num_tasks).for_each(task);
        }
        let mut shares = self.shares.lock().unwrap_or_else(PoisonError::into_inner);
        let start = |thread: usize| (thread * num_tasks / self.num_threads().min(num_tasks)).min(num_tasks);
        for (thread, share) in shares.iter_mut().enumerate() {
            *share = Share { next: start(thread).into(), end: start(thread + 1) };
        }
        let job = Job { task, shares: &shares, panicked: AtomicBool::new(false) };
        self.board.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.board.num_jobs.fetch_add(1, SeqCst);
        self.workers.iter().take(num_tasks - 1).for_each(|worker| worker.thread().unpark());
        job.work(0);
        self.board.job.store(ptr::null_mut(), SeqCst);
        wait_until(|| self.board.num_joined.load(SeqCst) == 0);
        assert!(!job.panicked.load(Relaxed), "a compute task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}
