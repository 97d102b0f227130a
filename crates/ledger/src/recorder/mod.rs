//! A server's one writer. Whatever queues up during one commit shares the next, and so its one sync to disk.
//!
//! Writes take effect in the order in which they were queued. Settling and erasure both rely on that. `writer` groups
//! them, `commit` makes them, and `backlog` keeps the records that it could not.

mod backlog;
mod commit;
mod notices;
mod writer;

use std::sync::{Arc, Mutex, PoisonError};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use self::writer::Writer;
use crate::budget::{Quote, Shortfall};
use crate::record::Details;
use crate::servers::Presence;
use crate::{Change, Entry, Error, Ledger, Tokens};

/// Resolves once a write is on disk. The write is already queued, and happens even if this is dropped.
pub type Pending<T = ()> = BoxFuture<'static, Result<T, Error>>;

enum Write {
    Admit(Entry, Option<Quote>),
    Record(Entry),
    Change(Vec<Change>),
    Heartbeat {
        notice: i64,
    },
    /// The server's last.
    Leave,
}

impl Write {
    fn is_erasable(&self) -> bool {
        match self {
            Self::Admit(entry, _) | Self::Record(entry) => entry.is_erasable(),
            Self::Change(_) => true,
            _ => false,
        }
    }

    /// Whether it may use the spare space of a full disk. `confirmed` is the last notice that the server confirmed.
    fn is_urgent(&self, confirmed: i64) -> bool {
        match self {
            Self::Admit(..) => false,
            Self::Record(entry) => entry.is_urgent,
            Self::Heartbeat { notice } => *notice > confirmed,
            Self::Change(changes) => changes.iter().all(Change::frees_space),
            Self::Leave => true,
        }
    }

    /// Whether it goes on waiting for a lock that is held for long. Work that is done would be lost with its record,
    /// but a client that has got nothing yet is better told at once.
    fn is_patient(&self) -> bool {
        match self {
            Self::Record(Entry { details: Details::Request(request), is_urgent, .. }) => {
                *is_urgent || request.tokens != Tokens::default()
            }
            Self::Admit(..) | Self::Change(_) => false,
            Self::Record(_) | Self::Heartbeat { .. } | Self::Leave => true,
        }
    }
}

/// Only an admission with a quote has one.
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
        tokio::spawn(Writer::new(ledger.clone(), presence.clone(), queued, Arc::clone(&failure)).run());
        Ok(Self { queue, failure, presence, ledger: ledger.clone() })
    }

    /// Notes a request as running, until the record with its id. If this server dies first, `entry` becomes its
    /// record, as interrupted. With a quote it reserves that too, and gives the most tokens that a choice may generate.
    pub fn admit(&self, entry: Entry, quote: Option<Quote>) -> Pending<Result<Option<u64>, Shortfall>> {
        self.send(Write::Admit(entry, quote), Option::transpose)
    }

    /// Appends a record, settles its cost and makes its changes. If that fails, it is written later as a failed
    /// request.
    pub fn record(&self, entry: Entry) -> Pending {
        self.send(Write::Record(entry), drop)
    }

    /// Makes all of these changes or none, but for those that an erasure covers.
    pub fn change(&self, changes: Vec<Change>) -> Pending {
        self.send(Write::Change(changes), drop)
    }

    /// Makes changes that remove something, and leaves no copy of it.
    pub async fn remove(&self, changes: Vec<Change>) -> Result<(), Error> {
        self.change(changes).await?;
        self.scrub().await
    }

    /// `id` is without its secret.
    pub async fn delete_file(&self, id: &str) -> Result<(), Error> {
        self.change(vec![Change::Withdraw(id.to_owned())]).await?;
        self.ledger.purge_object(id).await?;
        self.scrub().await
    }

    async fn scrub(&self) -> Result<(), Error> {
        // Any key may ask for this, so PostgreSQL is left to its autovacuum.
        if self.ledger.is_local && !self.ledger.scrub().await? {
            tracing::warn!(
                "another program reads the database, so what was deleted stays in its write-ahead log"
            );
        }
        Ok(())
    }

    /// Keeps this server's reservations alive, and says that it has acted on all notices up to `notice`. It also records
    /// the requests of servers that have died.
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

    /// Why the ledger cannot be written now, if it cannot. No request should run then, as it might leave no record.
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
