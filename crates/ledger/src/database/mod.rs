//! The ledger's connections. All that differs between the two databases is in this folder.
//!
//! A pooler may stand before PostgreSQL, so every statement with parameters runs in a transaction: that of
//! [`begin_write`], or the one that `readers` gives it.

pub(crate) mod postgres;
mod readers;
pub(crate) mod sqlite;

use std::io;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{Connection as _, SqlSafeStr};

pub(crate) use self::readers::Readers;
use crate::Error;

/// Whether a row of `responses` has not been emptied.
pub(crate) const RESPONSE_IS_HELD: &str = "(response IS NOT NULL OR salt IS NOT NULL)";

/// How long anything waits for another's lock.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// A database on another machine may never answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// For work that grows with the ledger.
const SCAN_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) type Connection = sqlx::AnyConnection;
pub(crate) type Row = sqlx::any::AnyRow;
pub(crate) type Transaction<'a> = sqlx::Transaction<'a, sqlx::Any>;

/// Starts a transaction that no other writer, of any process, runs beside.
pub(crate) async fn begin_write(connection: &mut Connection) -> Result<Transaction<'_>, Error> {
    let is_sqlite = connection.backend_name() == <sqlx::Sqlite as sqlx::Database>::NAME;
    Ok(connection.begin_with(if is_sqlite { sqlite::BEGIN } else { postgres::BEGIN }).await?)
}

/// Fails work that a database has not answered in good time.
pub(crate) async fn answered<T, E: From<sqlx::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    within(ANSWER_TIMEOUT, work).await
}

pub(crate) async fn within<T, E: From<sqlx::Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
        Err(sqlx::Error::Io(io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}")))
            .into())
    })
}

/// Between the transactions of a long job. SQLite's writers poll for the lock, so they get it only if it stays free for
/// a while.
pub(crate) async fn let_writers_in() {
    tokio::time::sleep(Duration::from_millis(10)).await;
}

/// For `IN (…)`.
pub(crate) fn list(numbers: &[i64]) -> String {
    Vec::from_iter(numbers.iter().map(i64::to_string)).join(",")
}

pub(crate) fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

pub(crate) fn timestamp(milliseconds: i64) -> Result<Timestamp, Error> {
    Timestamp::from_millisecond(milliseconds).map_err(Error::damaged)
}

/// `migrations` are names and scripts, from version 1 on. The caller keeps other processes from migrating.
async fn migrate(
    connection: &mut Connection,
    migrations: &[(&'static str, &'static str)],
) -> Result<(), Error> {
    let migration = |(version, &(name, sql)): (i64, &(&'static str, &'static str))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let mut migrator = Migrator::with_migrations((1..).zip(migrations).map(migration).collect());
    migrator.set_locking(false).run(connection).await.map_err(|error| match error {
        MigrateError::VersionMissing(version) => Error::TooNew(version),
        other => Error::Database(other.to_string()),
    })
}
