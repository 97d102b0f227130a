//! The pool that all reading goes through.
//!
//! In PostgreSQL each query is a transaction. Only that keeps a pooler from sending its parts to different sessions,
//! and lets it set a timeout without changing a session that others share.

use std::future::ready;
use std::time::Duration;

use futures::channel::mpsc;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use sqlx::any::{AnyQueryResult, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, AssertSqlSafe, Either, Execute, Executor, SqlStr};

use super::{ANSWER_TIMEOUT, LOCK_TIMEOUT, Row, SCAN_TIMEOUT, Transaction, within};

#[derive(Clone, Debug)]
pub(crate) struct Readers {
    pub(crate) pool: AnyPool,
    /// `None` for SQLite, where a reader waits for nothing but the disk.
    timeout: Option<Duration>,
}

impl Readers {
    pub(crate) fn new(pool: AnyPool, is_local: bool) -> Self {
        Self { pool, timeout: (!is_local).then_some(ANSWER_TIMEOUT) }
    }

    /// For a query that may read a whole table.
    pub fn for_scan(&self) -> Self {
        Self { pool: self.pool.clone(), timeout: self.timeout.and(Some(SCAN_TIMEOUT)) }
    }
}

async fn begin(pool: &AnyPool, timeout: Duration) -> Result<Transaction<'static>, sqlx::Error> {
    let (lock_ms, ms) = (LOCK_TIMEOUT.as_millis(), timeout.as_millis());
    let begin = format!(
        "BEGIN READ ONLY; SET LOCAL lock_timeout = {lock_ms}; SET LOCAL statement_timeout = {ms};
         SET LOCAL idle_in_transaction_session_timeout = {ms}"
    );
    within(LOCK_TIMEOUT, pool.begin_with(AssertSqlSafe(begin))).await
}

impl<'c> Executor<'c> for &'c Readers {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxStream<'e, Result<Either<AnyQueryResult, Row>, sqlx::Error>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        let Some(timeout) = self.timeout else { return self.pool.fetch_many(query) };
        // The rows borrow their transaction, so a future owns both and hands over one row at a time.
        let (mut sender, rows) = mpsc::channel(0);
        let reading = async move {
            let mut transaction = begin(&self.pool, timeout).await?;
            let mut rows = transaction.fetch_many(query);
            while let Some(row) = within(timeout, rows.try_next()).await? {
                let _ = sender.send(Ok(row)).await;
            }
            Ok(())
        };
        let failure = reading.into_stream().filter_map(|ended| ready(ended.err().map(Err)));
        stream::select(rows, failure).boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<Row>, sqlx::Error>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        let Some(timeout) = self.timeout else { return self.pool.fetch_optional(query) };
        async move { within(timeout, begin(&self.pool, timeout).await?.fetch_optional(query)).await }.boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, Result<AnyStatement, sqlx::Error>>
    where
        'c: 'e,
    {
        self.pool.prepare_with(sql, parameters)
    }
}
