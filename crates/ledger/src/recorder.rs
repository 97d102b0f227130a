//! A server's one writer. Whatever queues up during one commit shares the next, and so its one sync to disk.
//!
//! Writes take effect in the order in which they were queued. Settling and erasure both rely on that.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use crate::budget::{self, Quote, Shortfall};
use crate::chain::Chain;
use crate::database::{Connection, begin_write};
use crate::record::Details;
use crate::servers::{self, Presence};
use crate::usage::Totals;
use crate::{Entry, Error, Ledger, StoredResponse, responses};

const MAX_GROUP: usize = 512;
/// How many records wait in memory for a disk that takes no writes.
const MAX_BACKLOG: usize = 10_000;
/// A database on another machine may never answer. This is longer than a writer waits for the lock.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Resolves once a write is on disk. The write is already queued, and happens even if this is dropped.
pub type Pending<T = ()> = BoxFuture<'static, Result<T, Error>>;

enum Write {
    Record(Entry),
    Reserve(Quote),
    Store(StoredResponse),
    Heartbeat {
        notice: i64,
    },
    /// The server's last.
    Leave,
}

impl Write {
    fn is_erasable(&self) -> bool {
        match self {
            Self::Record(entry) => !entry.subjects.is_empty() || entry.content.is_some(),
            Self::Store(_) => true,
            _ => false,
        }
    }
}

/// Only a reservation has one.
type Answer = Option<Result<u64, Shortfall>>;
type Queued = (Write, oneshot::Sender<Result<Answer, String>>);

pub struct Recorder {
    queue: mpsc::UnboundedSender<Queued>,
    failure: Arc<Mutex<Option<String>>>,
    pub(crate) presence: Presence,
    pub(crate) ledger: Ledger,
}

impl Recorder {
    /// Joins the ledger as a server that listens at `url`.
    pub async fn start(ledger: &Ledger, url: &str) -> Result<Self, Error> {
        let presence = Presence::join(ledger, url).await?;
        let (queue, queued) = mpsc::unbounded_channel();
        let failure = Arc::default();
        let writer = Writer {
            ledger: ledger.clone(),
            presence: presence.clone(),
            confirmed: presence.first_notice,
            connection: None,
            backlog: Vec::new(),
            num_lost: 0,
            doubt: None,
            failure: Arc::clone(&failure),
        };
        tokio::spawn(writer.run(queued));
        Ok(Self { queue, failure, presence, ledger: ledger.clone() })
    }

    /// Appends a record, and settles its cost. If that fails, it is written later as a failed request.
    pub fn record(&self, entry: Entry) -> Pending {
        self.send(Write::Record(entry), drop)
    }

    /// On success, the most tokens that a choice may generate. The record with the quote's id ends the reservation.
    pub fn reserve(&self, quote: Quote) -> Pending<Result<u64, Shortfall>> {
        self.send(Write::Reserve(quote), |answer| answer.expect("a reservation has an answer"))
    }

    pub fn store(&self, response: StoredResponse) -> Pending {
        self.send(Write::Store(response), drop)
    }

    /// Keeps this server's reservations alive, and says that it has acted on all notices up to `notice`.
    pub fn heartbeat(&self, notice: i64) -> Pending {
        self.send(Write::Heartbeat { notice }, drop)
    }

    /// Waits for all that is queued, and leaves the ledger's servers. It then folds SQLite's write-ahead log into the
    /// database, unless a reader is in the way.
    pub async fn stop(&self) -> Result<(), Error> {
        self.send(Write::Leave, drop).await?;
        if self.ledger.is_local {
            self.ledger.folder.forget_server(&self.presence.id)?;
            self.ledger.scrub().await?;
        }
        Ok(())
    }

    /// The last commit's error, if it had one. No request should run then, as it might leave no record.
    pub fn check(&self) -> Result<(), Error> {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner).clone();
        failure.map_or(Ok(()), |cause| Err(Error::Database(cause)))
    }

    fn send<T: 'static>(&self, write: Write, read: fn(Answer) -> T) -> Pending<T> {
        let (reply, answer) = oneshot::channel();
        // If the writer is gone, so is `reply`, which `answer` then reports.
        let _ = self.queue.send((write, reply));
        let stopped = |_| Err("its writer has stopped".to_owned());
        answer.map(move |answer| answer.unwrap_or_else(stopped).map(read).map_err(Error::Database)).boxed()
    }
}

struct Writer {
    ledger: Ledger,
    presence: Presence,
    /// The last notice that the server had acted on before it queued what is still to be written.
    confirmed: i64,
    connection: Option<Connection>,
    /// Records whose commit failed. They go first in the next.
    backlog: Vec<Entry>,
    num_lost: u64,
    doubt: Option<Doubt>,
    failure: Arc<Mutex<Option<String>>>,
}

/// A commit whose answer did not come. If it took effect all the same, writing its records again would bill them twice.
struct Doubt {
    /// The head that it would have left.
    chain: Chain,
    /// The ids of its records, and the lost ones that it counted.
    ids: HashSet<String>,
    num_lost: u64,
}

impl Writer {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Queued>) {
        let mut group = Vec::new();
        while queue.recv_many(&mut group, MAX_GROUP).await > 0 {
            let (mut writes, replies): (Vec<_>, Vec<_>) = group.drain(..).unzip();
            let is_last = writes.iter().any(|write| matches!(write, Write::Leave));
            let committed = tokio::time::timeout(COMMIT_TIMEOUT, self.commit(&mut writes, is_last)).await;
            let answers = match committed.unwrap_or_else(|_| Err(Error::no_answer())) {
                Ok(answers) => {
                    (self.backlog, self.num_lost) = (Vec::new(), 0);
                    self.report(None);
                    answers.into_iter().map(Ok).collect()
                }
                Err(error) => {
                    let cause = if let Error::Database(cause) = error { cause } else { error.to_string() };
                    writes.into_iter().for_each(|write| self.keep_for_later(write));
                    self.report(Some(cause.clone()));
                    vec![Err(cause); replies.len()]
                }
            };
            for (reply, answer) in replies.into_iter().zip(answers) {
                let _ = reply.send(answer);
            }
            // A heartbeat would bring the server back.
            if is_last {
                return;
            }
        }
    }

    async fn commit(&mut self, writes: &mut [Write], is_last: bool) -> Result<Vec<Answer>, Error> {
        // It is put back only on success.
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.ledger.connect().await?,
        };
        let mut transaction = begin_write(&mut connection).await?;
        if let Some(Doubt { chain, ids, num_lost }) = &self.doubt
            && chain.is_stored(&mut transaction).await?
        {
            self.backlog.retain(|entry| !ids.contains(&entry.id));
            self.num_lost -= num_lost;
        }
        self.doubt = None;
        let start = Chain::read(&mut transaction).await?;
        let (mut chain, mut totals) = (start, Totals::default());
        // Read under the lock, so that a later erasure finds these writes and an earlier one stops them, however
        // long the server was paused.
        let (mut notices, mut confirmed) = (Vec::new(), self.confirmed);
        if !self.backlog.is_empty() || writes.iter().any(Write::is_erasable) {
            notices = servers::notices_after(&mut transaction, confirmed).await?;
        }
        for entry in &mut self.backlog {
            entry.obey(&notices);
            settle(&mut transaction, &mut chain, &mut totals, entry).await?;
        }
        if self.num_lost > 0 {
            let entry = Entry::event("records_lost", "(server)", serde_json::json!({"count": self.num_lost}));
            chain.append(&mut transaction, &entry).await?;
        }
        // After a silence its own reservations would not count, until its next heartbeat.
        if writes.iter().any(|write| matches!(write, Write::Reserve(_))) {
            servers::beat(&mut transaction, &self.presence, confirmed).await?;
        }
        let mut answers = vec![None; writes.len()];
        for (write, answer) in writes.iter_mut().zip(&mut answers) {
            match write {
                Write::Record(entry) => {
                    entry.obey(&notices);
                    settle(&mut transaction, &mut chain, &mut totals, entry).await?;
                }
                Write::Reserve(quote) => {
                    *answer = Some(budget::reserve(&mut transaction, &self.presence.id, quote).await?);
                }
                Write::Store(response) => {
                    if !notices.iter().any(|notice| notice.covers(&response.subjects, response.time)) {
                        responses::insert(&mut transaction, response).await?;
                    }
                }
                Write::Heartbeat { notice } => {
                    servers::beat(&mut transaction, &self.presence, *notice).await?;
                    confirmed = *notice;
                    notices.retain(|notice| notice.seq > confirmed);
                }
                // It comes after the whole group, which may hold a later heartbeat.
                Write::Leave => {}
            }
        }
        if is_last {
            servers::leave(&mut transaction, &self.presence).await?;
        }
        totals.save(&mut transaction).await?;
        if chain != start {
            chain.save(&mut transaction).await?;
            let written =
                writes.iter().filter_map(|it| if let Write::Record(entry) = it { Some(entry) } else { None });
            let ids = self.backlog.iter().chain(written).map(|entry| entry.id.clone()).collect();
            self.doubt = Some(Doubt { chain, ids, num_lost: self.num_lost });
        }
        transaction.commit().await?;
        (self.connection, self.confirmed, self.doubt) = (Some(connection), confirmed, None);
        Ok(answers)
    }

    fn keep_for_later(&mut self, write: Write) {
        let Write::Record(mut entry) = write else { return };
        entry.drop_content();
        if let Details::Request(request) = &mut entry.details {
            request.fail_unwritten();
        }
        // Only requests that were running at the failure hold reservations, so those are few.
        if self.backlog.len() < MAX_BACKLOG || entry.is_reserved {
            self.backlog.push(entry);
        } else {
            self.num_lost += 1;
        }
    }

    fn report(&self, failure: Option<String>) {
        let mut current = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        match (&*current, &failure) {
            (None, Some(cause)) => tracing::error!("the ledger cannot be written, so requests fail: {cause}"),
            (Some(_), None) => tracing::info!("the ledger can be written again"),
            _ => {}
        }
        *current = failure;
    }
}

async fn settle(
    connection: &mut Connection,
    chain: &mut Chain,
    totals: &mut Totals,
    entry: &Entry,
) -> Result<(), Error> {
    chain.append(connection, entry).await?;
    if entry.is_reserved {
        budget::release(connection, &entry.id).await?;
    }
    let Details::Request(request) = &entry.details else { return Ok(()) };
    totals.add(entry, request);
    match (&entry.key, &request.currency) {
        (Some(key), Some(currency)) if !request.cost.is_zero() => {
            budget::charge(connection, key, request.cost, currency).await
        }
        _ => Ok(()),
    }
}
