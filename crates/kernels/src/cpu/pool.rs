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

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    num_tasks: usize,
    next_task: AtomicUsize,
    panicked: AtomicBool,
}

impl Job<'_> {
    fn work(&self) {
        let tasks = std::iter::repeat_with(|| self.next_task.fetch_add(1, Relaxed));
        let run = || tasks.take_while(|&task| task < self.num_tasks).for_each(self.task);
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
    fn serve(&self) {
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
                job.work();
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
    turn: Mutex<()>,
}

impl Pool {
    pub fn new(num_threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { board: Arc::default(), workers: Vec::new(), turn: Mutex::new(()) };
        for index in 1..num_threads {
            let board = pool.board.clone();
            pool.workers
                .push(thread::Builder::new().name(format!("compute-{index}")).spawn(move || board.serve())?);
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
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let job = Job { task, num_tasks, next_task: AtomicUsize::new(0), panicked: AtomicBool::new(false) };
        self.board.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.board.num_jobs.fetch_add(1, SeqCst);
        self.workers.iter().take(num_tasks - 1).for_each(|worker| worker.thread().unpark());
        job.work();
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
