//! The ledger's connections.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ed25519_dalek::SigningKey;
use jiff::Timestamp;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection as _, SqlSafeStr};

use crate::Error;
use crate::folder::Folder;

pub(crate) type Connection = sqlx::SqliteConnection;
pub(crate) type Row = sqlx::sqlite::SqliteRow;
pub(crate) type Transaction<'a> = sqlx::Transaction<'a, sqlx::Sqlite>;

const MIGRATIONS: &[(&str, &str)] = &[("ledger", include_str!("../migrations/sqlite/0001_ledger.sql"))];
/// How long a write waits for another process's.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// An open ledger. Clones share it.
#[derive(Clone)]
pub struct Ledger {
    /// Only for reading. After a failed write sqlx may be wrong about whether a transaction is open, so each
    /// writer has a connection of its own, which it can drop.
    pub(crate) readers: sqlx::SqlitePool,
    pub(crate) folder: Folder,
    /// An auditor's copy has none.
    signing_key: Option<Arc<SigningKey>>,
}

impl Ledger {
    /// Opens the ledger in `data_dir`, and makes it if there is none.
    pub async fn open(data_dir: &Path) -> Result<Self, Error> {
        let folder = Folder::new(data_dir);
        let prepare = tokio::task::spawn_blocking(move || folder.prepare());
        let _lock = prepare.await.expect("preparing files does not panic")?;
        Self::start(data_dir).await?.migrate().await
    }

    /// Makes no file. For commands that would mislead if a mistyped folder gave them an empty ledger.
    pub async fn open_existing(data_dir: &Path) -> Result<Self, Error> {
        let folder = Folder::new(data_dir);
        let enter = tokio::task::spawn_blocking(move || folder.enter());
        let _lock = enter.await.expect("looking at files does not panic")?;
        let ledger = Self::start(data_dir).await?;
        let select = sqlx::query("SELECT 1 FROM sqlite_schema WHERE name = 'records'");
        if select.fetch_optional(&ledger.readers).await?.is_none() {
            ledger.close().await;
            return Err(Error::NoLedger(data_dir.to_owned()));
        }
        ledger.migrate().await
    }

    async fn start(data_dir: &Path) -> Result<Self, Error> {
        let folder = Folder::new(data_dir);
        let signing_key = folder.read_key()?.map(Arc::new);
        let options = SqliteConnectOptions::new()
            .filename(folder.database())
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(BUSY_TIMEOUT)
            .pragma("secure_delete", "ON")
            // Or a statement's journal would put erased pages in the system's temporary folder.
            .pragma("temp_store", "MEMORY")
            // On macOS a plain sync stops at the drive's cache.
            .pragma("fullfsync", "ON")
            .disable_statement_logging();
        let pool = SqlitePoolOptions::new().max_connections(8).test_before_acquire(false);
        // An open connection keeps the log's index file, which a full disk could not make again.
        let readers = pool.idle_timeout(None).max_lifetime(None).connect_with(options).await?;
        Ok(Self { readers, folder, signing_key })
    }

    async fn migrate(self) -> Result<Self, Error> {
        migrator().run(&self.readers).await.map_err(|error| match error {
            MigrateError::VersionMissing(version) => Error::TooNew(version),
            other => Error::Database(other.to_string()),
        })?;
        Ok(self)
    }

    pub(crate) fn signing_key(&self) -> Result<&SigningKey, Error> {
        self.signing_key.as_deref().ok_or_else(|| Error::NoSigningKey(self.folder.key_file()))
    }

    /// The last process to close folds the write-ahead log into the database.
    pub async fn close(self) {
        self.readers.close().await;
    }

    pub(crate) async fn connect(&self) -> Result<Connection, Error> {
        Ok(self.readers.connect_options().connect().await?)
    }

    /// Empties the write-ahead log, which holds earlier versions of pages. False if a reader is in the way.
    pub(crate) async fn scrub(&self) -> Result<bool, Error> {
        // Writers wait for as long as this does, so it tries often and briefly.
        let options = (*self.readers.connect_options()).clone().busy_timeout(Duration::from_millis(100));
        let mut connection = options.connect().await?;
        for _ in 0..50 {
            let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
            let is_blocked: bool = checkpoint.fetch_one(&mut connection).await?;
            if !is_blocked {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(false)
    }

    /// Frees the pages of emptied rows. A deletion moves the rows of neighbouring pages (see the migration), so it
    /// stays several pages' worth of rows short of the first that is in use.
    pub(crate) async fn reclaim(&self) -> Result<(), Error> {
        let mut connection = self.connect().await?;
        for (table, column) in [("personal", "salt"), ("responses", "response")] {
            let sql = format!(
                "DELETE FROM {table} WHERE seq < (SELECT seq FROM {table} WHERE seq <= COALESCE(
                     (SELECT MIN(seq) FROM {table} WHERE {column} IS NOT NULL), (SELECT MAX(seq) FROM {table}))
                 ORDER BY seq DESC LIMIT 1 OFFSET 4096)"
            );
            sqlx::query(AssertSqlSafe(sql)).execute(&mut connection).await?;
        }
        Ok(())
    }
}

/// Starts a transaction that no other writer, of any process, runs beside.
pub(crate) async fn begin_write(connection: &mut Connection) -> Result<Transaction<'_>, Error> {
    Ok(connection.begin_with("BEGIN IMMEDIATE").await?)
}

pub(crate) fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

pub(crate) fn timestamp(milliseconds: i64) -> Result<Timestamp, Error> {
    Timestamp::from_millisecond(milliseconds).map_err(Error::damaged)
}

fn migrator() -> Migrator {
    let migration = |(version, &(name, sql)): (i64, &(&'static str, &'static str))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect())
}
