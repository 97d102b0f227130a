//! Commits a group of writes at a time, and tells the server when it cannot.

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::backlog::Backlog;
use super::commit::Commit;
use super::{Answer, Queued, Write};
use crate::chain::Chain;
use crate::database::{Connection, answered, begin_write};
use crate::servers::{self, Presence};
use crate::usage::Totals;
use crate::{Error, Ledger};

const MAX_GROUP: usize = 512;
/// How long a new request waits for the ledger's lock. Other writers hold it for milliseconds.
const PATIENCE: Duration = Duration::from_secs(2);
const STALLED: &str = "it is locked, or does not answer";
const FULL: &str = "its disk is full";

pub struct Writer {
    ledger: Ledger,
    presence: Presence,
    queue: mpsc::UnboundedReceiver<Queued>,
    /// The writes of the commit that is under way.
    group: Vec<Queued>,
    /// The last notice that the server had acted on before it queued what is still to be written.
    confirmed: i64,
    connection: Option<Connection>,
    backlog: Backlog,
    failure: Arc<Mutex<Option<String>>>,
    last_failure: Option<Instant>,
}

impl Writer {
    pub fn new(
        ledger: Ledger,
        presence: Presence,
        queue: mpsc::UnboundedReceiver<Queued>,
        failure: Arc<Mutex<Option<String>>>,
    ) -> Self {
        Self {
            confirmed: presence.first_notice,
            ledger,
            presence,
            queue,
            group: Vec::new(),
            connection: None,
            backlog: Backlog::default(),
            failure,
            last_failure: None,
        }
    }

    pub async fn run(mut self) {
        while self.queue.recv_many(&mut self.group, MAX_GROUP).await > 0 {
            let committed = answered(self.commit()).await;
            let is_last = self.is_last();
            match committed {
                Ok(answers) => {
                    for ((_, reply), answer) in self.group.drain(..).zip(answers) {
                        let _ = reply.send(Ok(answer));
                    }
                }
                Err(Error::Database(cause)) => self.refuse(&cause, |_| true),
                Err(error) => self.refuse(&error.to_string(), |_| true),
            }
            // A heartbeat would bring the server back.
            if is_last {
                return;
            }
        }
    }

    fn is_last(&self) -> bool {
        self.group.iter().any(|(write, _)| matches!(write, Write::Leave))
    }

    /// Gives an answer for each write that is left in the group.
    async fn commit(&mut self) -> Result<Vec<Answer>, Error> {
        let ledger = self.ledger.clone();
        // It is put back only on success.
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.wait_for(ledger.connect()).await?,
        };
        let mut transaction = self.wait_for(begin_write(&mut connection)).await?;
        self.backlog.resolve(&mut transaction).await?;

        let confirmed = self.confirmed;
        let has_urgent = self.group.iter().any(|(write, _)| write.is_urgent(confirmed));
        let _room = has_urgent.then(|| ledger.make_room());
        let is_full = ledger.spare.as_ref().is_some_and(|spare| spare.is_all_that_is_left());
        if is_full {
            self.refuse(FULL, |write| !write.is_urgent(confirmed));
            if self.is_last() {
                self.backlog.shorten();
            }
        }

        let has_backlog = !is_full || self.is_last();
        let (answers, confirmed) = self.write_group(&mut transaction, has_backlog).await?;
        transaction.commit().await?;
        self.backlog.confirm();
        (self.connection, self.confirmed) = (Some(connection), confirmed);
        if !is_full {
            self.report(None);
        }
        Ok(answers)
    }

    /// Waits for a connection or the lock. If that takes long, it meanwhile refuses the writes that are not patient.
    async fn wait_for<T>(&mut self, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        if let Ok(done) = tokio::time::timeout(PATIENCE, &mut step).await {
            return done;
        }
        self.refuse(STALLED, |write| !write.is_patient());
        loop {
            tokio::select! {
                biased;
                done = &mut step => return done,
                Some(queued) = self.queue.recv() => match queued.0.is_patient() {
                    true => self.group.push(queued),
                    false => self.fail(queued, STALLED),
                },
            }
        }
    }

    /// Also gives the last notice that the server has then confirmed.
    async fn write_group(
        &mut self,
        connection: &mut Connection,
        has_backlog: bool,
    ) -> Result<(Vec<Answer>, i64), Error> {
        let start = Chain::read(connection).await?;
        let mut commit = Commit { connection, chain: start, totals: Totals::default() };
        // Read under the lock, so that a later erasure finds these writes and an earlier one stops them, however
        // long the server was paused.
        let (mut notices, mut confirmed) = (Vec::new(), self.confirmed);
        if !self.backlog.entries.is_empty() || self.group.iter().any(|(write, _)| write.is_erasable()) {
            notices = servers::notices_after(commit.connection, confirmed).await?;
        }
        self.backlog.entries.iter_mut().for_each(|entry| entry.obey(&notices));
        if has_backlog {
            let lost = self.backlog.lost();
            for entry in self.backlog.entries.iter().chain(&lost) {
                commit.settle(entry).await?;
            }
        }
        // After a silence its own reservations would not count, until its next heartbeat.
        if self.group.iter().any(|(write, _)| matches!(write, Write::Admit(..))) {
            servers::beat(commit.connection, &self.presence, confirmed).await?;
        }

        let mut answers = vec![None; self.group.len()];
        for ((write, _), answer) in self.group.iter_mut().zip(&mut answers) {
            match write {
                Write::Admit(entry, quote) => {
                    entry.obey(&notices);
                    *answer = commit.admit(&self.presence.id, entry, quote.as_ref()).await?;
                }
                Write::Record(entry) => {
                    entry.obey(&notices);
                    commit.make_changes(entry).await?;
                    commit.settle(entry).await?;
                }
                Write::Change(changes) => {
                    for change in changes.iter().filter(|change| !change.is_covered(&notices)) {
                        commit.apply(change).await?;
                    }
                }
                Write::Heartbeat { notice } => {
                    servers::beat(commit.connection, &self.presence, *notice).await?;
                    confirmed = *notice;
                    notices.retain(|notice| notice.seq > confirmed);
                    // What silenced this server may have silenced the others too.
                    if self.ledger.is_local || self.last_failure.is_none_or(|it| it.elapsed() > servers::GONE)
                    {
                        self.ledger.remove_dead_servers(commit.connection, &mut commit.chain).await?;
                    }
                }
                // It comes after the whole group, which may hold a later heartbeat.
                Write::Leave => {}
            }
        }
        if self.is_last() {
            servers::leave(commit.connection, &self.presence).await?;
        }

        let Commit { connection, chain, totals } = commit;
        totals.save(connection).await?;
        if chain != start {
            chain.save(connection).await?;
            let ids = self.group.iter().filter_map(|(write, _)| match write {
                Write::Record(entry) => Some(entry.id.clone()),
                _ => None,
            });
            self.backlog.expect(chain, ids.collect(), has_backlog);
        }
        Ok((answers, confirmed))
    }

    /// Reports a failure, and fails these writes of the group.
    fn refuse(&mut self, cause: &str, is_refused: impl Fn(&Write) -> bool) {
        self.last_failure = Some(Instant::now());
        self.report(Some(cause.to_owned()));
        for queued in Vec::from_iter(self.group.extract_if(.., |(write, _)| is_refused(write))) {
            self.fail(queued, cause);
        }
    }

    fn fail(&mut self, (write, reply): Queued, cause: &str) {
        if let Write::Record(entry) = write {
            self.backlog.keep(entry);
        }
        let _ = reply.send(Err(cause.to_owned()));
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
