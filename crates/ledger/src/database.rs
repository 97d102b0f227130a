//! The ledger's files and connections.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ed25519_dalek::SigningKey;
use jiff::Timestamp;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection as _, SqlSafeStr};

use crate::Error;

pub(crate) type Connection = sqlx::SqliteConnection;
pub(crate) type Row = sqlx::sqlite::SqliteRow;
pub(crate) type Transaction<'a> = sqlx::Transaction<'a, sqlx::Sqlite>;

const MIGRATIONS: &[(&str, &str)] = &[("ledger", include_str!("../migrations/sqlite/0001_ledger.sql"))];
const DATABASE: &str = "ledger.db";
/// How long a write waits for another process's.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// An open ledger. Clones share it.
#[derive(Clone)]
pub struct Ledger {
    /// Only for reading. After a failed write sqlx may be wrong about whether a transaction is open, so each
    /// writer has a connection of its own, which it can drop.
    pub(crate) readers: sqlx::SqlitePool,
    pub(crate) signing_key: Arc<SigningKey>,
}

impl Ledger {
    /// Opens the ledger in `data_dir`, and makes it if there is none.
    pub async fn open(data_dir: &Path) -> Result<Self, Error> {
        let folder = data_dir.join("ledger");
        let prepare = tokio::task::spawn_blocking({
            let folder = folder.clone();
            move || prepare_files(&folder)
        });
        let (_lock, signing_key) = prepare.await.expect("preparing files does not panic")?;
        let options = SqliteConnectOptions::new()
            .filename(folder.join(DATABASE))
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
        migrator().run(&readers).await.map_err(|error| match error {
            MigrateError::VersionMissing(version) => Error::TooNew(version),
            other => Error::Database(other.to_string()),
        })?;
        Ok(Self { readers, signing_key: Arc::new(signing_key) })
    }

    /// For commands that would mislead if a mistyped folder gave them an empty ledger.
    pub async fn open_existing(data_dir: &Path) -> Result<Self, Error> {
        let path = data_dir.join("ledger").join(DATABASE);
        if !path.try_exists().map_err(Error::file(&path))? {
            return Err(Error::NoLedger(data_dir.to_owned()));
        }
        Self::open(data_dir).await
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

/// The returned lock keeps two processes from migrating at once.
fn prepare_files(folder: &Path) -> Result<(File, SigningKey), Error> {
    create_private_folder(folder).map_err(Error::file(folder))?;
    let path = folder.join("lock");
    let lock = private_file().create(true).open(&path).and_then(|file| file.lock().map(|()| file));
    let lock = lock.map_err(Error::file(&path))?;

    // SQLite gives its other files this one's mode. One that exists must not be opened: closing it would drop
    // the locks that SQLite holds for this process.
    let path = folder.join(DATABASE);
    if !path.exists() {
        private_file().create_new(true).open(&path).map_err(Error::file(&path))?;
    }
    let path = folder.join("signing.key");
    Ok((lock, signing_key(folder, &path).map_err(Error::file(&path))?))
}

fn signing_key(folder: &Path, path: &Path) -> io::Result<SigningKey> {
    if !path.exists() {
        let draft: PathBuf = path.with_extension("draft");
        let mut file = private_file().create(true).truncate(true).open(&draft)?;
        file.write_all(&rand::random::<[u8; 32]>())?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        if cfg!(unix) {
            File::open(folder)?.sync_all()?;
        }
    }
    let bytes = fs::read(path)?.try_into();
    let bytes = bytes.map_err(|_| io::Error::other("it does not hold 32 bytes; restore it from a backup"))?;
    Ok(SigningKey::from_bytes(&bytes))
}

fn create_private_folder(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    // A restored backup may have lost its mode.
    #[cfg(unix)]
    fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    Ok(())
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}
