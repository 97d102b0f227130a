//! The ledger's connections. All that differs between the two databases is in `sqlite` and `postgres`.

mod postgres;
mod sqlite;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ed25519_dalek::SigningKey;
use jiff::Timestamp;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{AnyPool, ConnectOptions, Connection as _, SqlSafeStr};

pub use self::postgres::PostgresUrl;
use crate::Error;
use crate::folder::Folder;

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
    /// For reading, and writes that need no transaction. After a failed write sqlx may be wrong about whether a transaction is open, so each
    /// writer has a connection of its own, which it can drop.
    pub(crate) readers: AnyPool,
    pub(crate) folder: Folder,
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
        let (readers, signing_key) = match &place.postgres {
            Some(url) => postgres::open(url, &folder, may_create).await?,
            None => (sqlite::open(&folder, may_create).await?, folder.read_key()?),
        };
        Ok(Self {
            readers,
            folder,
            is_local: place.postgres.is_none(),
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
        self.readers.close().await;
    }

    pub(crate) async fn connect(&self) -> Result<Connection, Error> {
        let mut connection = self.readers.connect_options().connect().await?;
        if self.is_local {
            sqlite::configure(&mut connection).await?;
        }
        Ok(connection)
    }

    /// Drops the earlier versions of emptied rows. False if a reader is in the way.
    pub(crate) async fn scrub(&self) -> Result<bool, Error> {
        let mut connection = self.connect().await?;
        match self.is_local {
            true => sqlite::scrub(&mut connection).await,
            false => postgres::scrub(&mut connection).await.map(|()| true),
        }
    }

    /// Frees the space of emptied rows.
    pub(crate) async fn reclaim(&self) -> Result<(), Error> {
        let mut connection = self.connect().await?;
        for (table, column) in [("personal", "salt"), ("responses", "response")] {
            let sql = match self.is_local {
                true => sqlite::deletion(table, column),
                false => format!("DELETE FROM {table} WHERE {column} IS NULL"),
            };
            sqlx::query(sqlx::AssertSqlSafe(sql)).execute(&mut connection).await?;
        }
        Ok(())
    }
}

/// Starts a transaction that no other writer, of any process, runs beside.
pub(crate) async fn begin_write(connection: &mut Connection) -> Result<Transaction<'_>, Error> {
    let is_sqlite = connection.backend_name() == <sqlx::Sqlite as sqlx::Database>::NAME;
    Ok(connection.begin_with(if is_sqlite { sqlite::BEGIN } else { postgres::BEGIN }).await?)
}

pub(crate) fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

pub(crate) fn timestamp(milliseconds: i64) -> Result<Timestamp, Error> {
    Timestamp::from_millisecond(milliseconds).map_err(Error::damaged)
}

/// `migrations` are names and scripts, from version 1 on.
async fn migrate(pool: &AnyPool, migrations: &[(&'static str, &'static str)]) -> Result<(), Error> {
    let migration = |(version, &(name, sql)): (i64, &(&'static str, &'static str))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let migrator = Migrator::with_migrations((1..).zip(migrations).map(migration).collect());
    migrator.run(pool).await.map_err(|error| match error {
        MigrateError::VersionMissing(version) => Error::TooNew(version),
        other => Error::Database(other.to_string()),
    })
}
