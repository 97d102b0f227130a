//! Keeps one key's grammars from holding up the other keys' tokens.
//!
//! A constraint usually takes microseconds for a token, and runs on the engine's thread. One whose grammar is slow, or
//! whose key has had its share of that thread, goes to a worker for each token instead, and its choice sits out the
//! engine's draws until it is back. Neither changes what is generated.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pavio_chat::{Constraint, ConstraintError, Output};
use pavio_engine::{TokenConstraint, TokenId};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use crate::Workers;

/// A step of a constraint that takes less than this is part of what any token costs.
const ORDINARY_STEP: Duration = Duration::from_millis(1);
/// A key's longer steps may take one part in this many of the engine's time, and this much at once.
const ENGINE_PARTS: u32 = 4;
const BURST: Duration = Duration::from_millis(25);
/// How long after it has sent a constraint to a worker the engine still waits for it.
const PATIENCE: Duration = Duration::from_millis(5);
const CRASHED: &str = "the output's constraint crashed";

pub struct Pacing {
    workers: Workers,
    lanes: Mutex<HashMap<String, Arc<Lane>>>,
}

impl Default for Pacing {
    fn default() -> Self {
        let num_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { workers: Workers::for_each_key((num_cores / 4).clamp(1, 8)), lanes: Mutex::default() }
    }
}

impl Pacing {
    pub(super) fn lane(&self, key: &str) -> Arc<Lane> {
        let new = || Lane {
            key: key.to_owned(),
            workers: self.workers.clone(),
            runtime: Handle::current(),
            repaid_at: Instant::now().into(),
            away: Arc::default(),
        };
        let mut lanes = self.lanes.lock().unwrap_or_else(PoisonError::into_inner);
        lanes.entry(key.to_owned()).or_insert_with(|| new().into()).clone()
    }
}

/// What one key's constraints have in common.
pub(super) struct Lane {
    key: String,
    workers: Workers,
    runtime: Handle,
    /// When the engine's time that the key has had will have been its fair part.
    repaid_at: Mutex<Instant>,
    /// Each job on a quick grammar holds a clone. Its lexer is locked meanwhile, for all the choices that share it.
    away: Arc<()>,
}

impl Lane {
    fn has_time(&self) -> bool {
        let repaid_at = *self.repaid_at.lock().unwrap_or_else(PoisonError::into_inner);
        repaid_at < Instant::now() + ENGINE_PARTS * BURST
    }

    /// Runs `work` on the engine's thread, at the key's cost.
    fn charge<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        let elapsed = start.elapsed();
        if elapsed > ORDINARY_STEP {
            let mut repaid_at = self.repaid_at.lock().unwrap_or_else(PoisonError::into_inner);
            *repaid_at = start.max(*repaid_at) + ENGINE_PARTS * elapsed;
        }
        outcome
    }
}

/// What may follow the tokens so far.
enum Next {
    /// Not empty.
    Forced(VecDeque<TokenId>),
    /// Nothing is forced, and the mask is still to be computed.
    Choice,
    Mask(Option<Vec<u32>>),
}

type Outcome = Result<Next, ConstraintError>;

fn advance(constraint: &mut Constraint, tokens: &[TokenId], with_mask: bool) -> Outcome {
    tokens.iter().try_for_each(|&token| constraint.accept(token))?;
    Ok(match constraint.forced() {
        forced if !forced.is_empty() => Next::Forced(forced.into()),
        _ if with_mask => Next::Mask(constraint.allowed()?),
        _ => Next::Choice,
    })
}

enum Place {
    /// A choice that waits in the queue has no copy of its grammars.
    Unstarted(Output),
    Here(Box<Constraint>),
    Away(Trip),
    /// The grammar can go no further, so the choice only ends.
    Exhausted,
    Failed(String),
}

struct Trip {
    back: Receiver<(Box<Constraint>, Outcome)>,
    began: Instant,
    job: AbortHandle,
}

impl Drop for Trip {
    fn drop(&mut self) {
        self.job.abort();
    }
}

/// One choice's constraint, as the engine sees it.
pub(super) struct PacedConstraint {
    lane: Arc<Lane>,
    place: Place,
    /// `None` until the constraint has accepted `unread`.
    next: Option<Next>,
    unread: Vec<TokenId>,
    has_called: bool,
    stop_token: Option<TokenId>,
    /// Tells the reply that its stop token was no real end.
    is_cut_off: Arc<AtomicBool>,
}

impl PacedConstraint {
    pub fn new(
        lane: Arc<Lane>,
        output: Output,
        stop_token: Option<TokenId>,
        is_cut_off: Arc<AtomicBool>,
    ) -> Self {
        let place = Place::Unstarted(output);
        Self { lane, place, next: None, unread: Vec::new(), has_called: false, stop_token, is_cut_off }
    }

    /// Finds what may follow, or has a worker begin to, unless that is known or under way.
    fn look_ahead(&mut self, with_mask: bool) {
        if matches!((&self.next, with_mask), (Some(Next::Forced(_) | Next::Mask(_)), _) | (Some(_), false)) {
            return;
        }
        let mut constraint = match std::mem::replace(&mut self.place, Place::Failed(CRASHED.into())) {
            Place::Unstarted(output) => {
                output.constraint().expect("only a constrained output is paced").into()
            }
            Place::Here(constraint) => constraint,
            Place::Exhausted => return self.exhaust(),
            other => return self.place = other,
        };
        let (lane, tokens) = (self.lane.clone(), std::mem::take(&mut self.unread));
        let is_quick = !constraint.is_slow() && lane.has_time() && Arc::strong_count(&lane.away) == 1;
        if is_quick || constraint.is_free_after(&tokens) {
            let outcome = lane.charge(|| advance(&mut constraint, &tokens, with_mask));
            return self.settle(constraint, outcome);
        }
        let (send_back, back) = mpsc::channel();
        let away = (!constraint.is_slow()).then(|| lane.away.clone());
        let work = move |_: &_| {
            let outcome = advance(&mut constraint, &tokens, true);
            drop(away);
            // The choice may have ended meanwhile.
            let _ = send_back.send((constraint, outcome));
        };
        let job = self.lane.runtime.spawn(async move { lane.workers.run_for(&lane.key, work).await });
        (self.next, self.place) =
            (None, Place::Away(Trip { back, began: Instant::now(), job: job.abort_handle() }));
    }

    fn settle(&mut self, constraint: Box<Constraint>, outcome: Outcome) {
        self.has_called = constraint.has_called();
        match outcome {
            Ok(next) => (self.next, self.place) = (Some(next), Place::Here(constraint)),
            Err(ConstraintError::Exhausted) => self.exhaust(),
            Err(error) => (self.next, self.place) = (None, Place::Failed(error.to_string())),
        }
    }

    fn exhaust(&mut self) {
        self.is_cut_off.store(true, Ordering::Relaxed);
        self.next = self.stop_token.map(|token| Next::Forced([token].into()));
        self.place = Place::Exhausted;
    }

    /// Takes the constraint back if it comes within `patience` of leaving.
    fn collect(&mut self, patience: Duration) {
        let Place::Away(trip) = &self.place else { return };
        match self.lane.charge(|| trip.back.recv_timeout(patience.saturating_sub(trip.began.elapsed()))) {
            Ok((constraint, outcome)) => self.settle(constraint, outcome),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => self.place = Place::Failed(CRASHED.into()),
        }
    }
}

impl TokenConstraint for PacedConstraint {
    fn is_ready(&mut self) -> bool {
        self.look_ahead(true);
        self.collect(if self.lane.has_time() { PATIENCE } else { Duration::ZERO });
        !matches!(self.place, Place::Away(_))
    }

    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        self.look_ahead(true);
        self.collect(Duration::MAX);
        match (&mut self.next, &self.place) {
            (_, Place::Failed(message)) => Err(message.clone()),
            (Some(Next::Forced(forced)), _) => {
                Ok(Some([vec![0; forced[0] as usize / 32], vec![1 << (forced[0] % 32)]].concat()))
            }
            (Some(Next::Mask(mask)), _) => Ok(mask.clone()),
            _ => Err(ConstraintError::Exhausted.to_string()),
        }
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.unread.push(token);
        match &mut self.next {
            Some(Next::Forced(forced)) if forced.len() > 1 => drop(forced.pop_front()),
            _ => {
                self.next = None;
                self.look_ahead(false);
            }
        }
        if let Place::Failed(message) = &self.place { Err(message.clone()) } else { Ok(()) }
    }

    fn forced(&mut self) -> Result<Vec<TokenId>, String> {
        self.look_ahead(false);
        self.collect(Duration::ZERO);
        Ok(if let Some(Next::Forced(forced)) = &self.next {
            forced.iter().copied().collect()
        } else {
            Vec::new()
        })
    }

    fn awaits_result(&self) -> bool {
        self.has_called
    }
}
