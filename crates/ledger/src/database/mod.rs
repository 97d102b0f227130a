//! The ledger's connections. All that differs between the two databases is in this folder.
//!
//! A pooler may stand before PostgreSQL, so every statement with parameters runs in a transaction: that of
//! [`begin_write`], or the one that `readers` gives it.

mod postgres;
mod readers;
mod sqlite;
mod url;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use ed25519_dalek::SigningKey;
use jiff::Timestamp;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{ConnectOptions, Connection as _, SqlSafeStr};

use self::readers::Readers;
pub use self::url::PostgresUrl;
use crate::folder::Folder;
use crate::spare::Spare;
use crate::{DEFAULT_RESPONSE_STORAGE, Error, responses};

/// How long anything waits for another's lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// A database on another machine may never answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// For work that grows with the ledger.
const SCAN_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) type Connection = sqlx::AnyConnection;
pub(crate) type Row = sqlx::any::AnyRow;
pub(crate) type Transaction<'a> = sqlx::Transaction<'a, sqlx::Any>;

/// Where a ledger is.
#[derive(Clone, Default)]
pub struct Place {
    pub data_dir: PathBuf,
    /// Without one, the database is a SQLite file in `data_dir`.
    pub postgres: Option<PostgresUrl>,
    /// By default it is in `data_dir`.
    pub signing_key: Option<PathBuf>,
}

impl From<&Path> for Place {
    fn from(data_dir: &Path) -> Self {
        Self { data_dir: data_dir.to_owned(), ..Self::default() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.postgres {
            Some(url) => url.fmt(f),
            None => self.data_dir.display().fmt(f),
        }
    }
}

/// An open ledger. Clones share it.
#[derive(Clone)]
pub struct Ledger {
    /// After a failed write sqlx may be wrong about whether a transaction is open, so each writer has a connection of
    /// its own, which it can drop.
    pub(crate) readers: Readers,
    pub(crate) folder: Folder,
    /// Only SQLite has any.
    pub(crate) spare: Option<Spare>,
    /// In bytes.
    pub(crate) response_storage: u64,
    /// Whether it is in SQLite, and so all its servers are on this machine.
    pub(crate) is_local: bool,
    /// An auditor's copy has none.
    signing_key: Option<Arc<SigningKey>>,
}

impl Ledger {
    /// Opens a ledger, and makes it if there is none.
    pub async fn open(place: &Place) -> Result<Self, Error> {
        Self::start(place, true).await
    }

    /// Makes nothing. For commands that would mislead if a mistyped place gave them an empty ledger.
    pub async fn open_existing(place: &Place) -> Result<Self, Error> {
        Self::start(place, false).await
    }

    async fn start(place: &Place, may_create: bool) -> Result<Self, Error> {
        sqlx::any::install_default_drivers();
        let folder = Folder::new(place);
        let (pool, signing_key) = match &place.postgres {
            Some(url) => postgres::open(url, &folder, may_create).await?,
            None => (sqlite::open(&folder, may_create).await?, folder.read_key()?),
        };
        let is_local = place.postgres.is_none();
        Ok(Self {
            readers: Readers::new(pool, is_local),
            spare: is_local.then(|| folder.spare()),
            folder,
            response_storage: DEFAULT_RESPONSE_STORAGE,
            is_local,
            signing_key: signing_key.map(Arc::new),
        })
    }

    pub(crate) fn signing_key(&self) -> Result<&SigningKey, Error> {
        self.signing_key.as_deref().ok_or_else(|| match self.is_local {
            true => Error::NoSigningKey(self.folder.key_file()),
            false => Error::NoSharedKey(self.folder.key_file()),
        })
    }

    /// Fails if the signing key is missing, which a server needs.
    pub fn check_signing_key(&self) -> Result<(), Error> {
        self.signing_key().map(drop)
    }

    /// The last process to close folds SQLite's write-ahead log into the database.
    pub async fn close(self) {
        let _room = self.make_room();
        let _ = tokio::time::timeout(LOCK_TIMEOUT, self.readers.pool.close()).await;
    }

    pub(crate) async fn connect(&self) -> Result<Connection, Error> {
        let pool = &self.readers.pool;
        let mut connection =
            within(pool.options().get_acquire_timeout(), pool.connect_options().connect()).await?;
        if self.is_local {
            sqlite::configure(&mut connection).await?;
        }
        Ok(connection)
    }

    /// Drops the earlier versions of emptied rows. False if a reader is in the way.
    pub(crate) async fn scrub(&self) -> Result<bool, Error> {
        let _room = self.make_room();
        let mut connection = self.connect().await?;
        match self.is_local {
            true => sqlite::scrub(&mut connection).await,
            false => postgres::scrub(&mut connection).await.map(|()| true),
        }
    }

    /// Frees the space of emptied rows.
    pub(crate) async fn reclaim(&self) -> Result<(), Error> {
        let mut connection = self.connect().await?;
        for (table, held) in [
            ("personal", "(salt IS NOT NULL)"),
            ("responses", responses::IS_HELD),
            ("running_subjects", "(subjects IS NOT NULL)"),
        ] {
            match self.is_local {
                true => sqlite::reclaim(&mut connection, table, held).await?,
                false => postgres::reclaim(&mut connection, table, held).await?,
            }
        }
        Ok(())
    }
}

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

async fn within<T, E: From<sqlx::Error>>(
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
