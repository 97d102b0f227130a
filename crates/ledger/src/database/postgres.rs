//! A ledger that machines share.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use ed25519_dalek::SigningKey;
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::postgres::PgConnectOptions;
use sqlx::{AnyPool, ConnectOptions, Connection as _};

use super::{Connection, begin_write, migrate};
use crate::Error;
use crate::checkpoint::public_half;
use crate::folder::Folder;

const MIGRATIONS: &[(&str, &str)] = &[("ledger", include_str!("../../migrations/postgres/0001_ledger.sql"))];
const SIGNER: &str = "SELECT public_key FROM signer";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The lock lets readers pass. A writer that freezes while it holds the lock loses its connection, in less time than
/// the others wait.
pub const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '10s';
    SET LOCAL idle_in_transaction_session_timeout = '5s';
    LOCK TABLE head IN EXCLUSIVE MODE";

/// It is displayed without its user and password.
#[derive(Clone)]
pub struct PostgresUrl {
    options: AnyConnectOptions,
    name: String,
}

impl FromStr for PostgresUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let options = text.trim().parse::<AnyConnectOptions>().ok();
        let options = options.filter(|it| matches!(it.database_url.scheme(), "postgres" | "postgresql"));
        // An `@` elsewhere is that of a password which was not escaped, and whose end would be displayed.
        let options = options.filter(|AnyConnectOptions { database_url: url, .. }| {
            url.fragment().is_none()
                && !url.path().contains('@')
                && !url.query_pairs().any(|(name, _)| name.contains('@'))
        });
        let parts = options.as_ref().and_then(|it| PgConnectOptions::from_url(&it.database_url).ok());
        let (Some(options), Some(parts)) = (options, parts) else {
            let form = "postgres://USER:PASSWORD@HOST/DATABASE, with any of @ : / ? # in the password as %XX";
            return Err(Error::Invalid(format!("the ledger's URL should look like {form}")));
        };
        let database = parts.get_database().unwrap_or(parts.get_username());
        let name = format!("postgres://{}:{}/{database}", parts.get_host(), parts.get_port());
        Ok(Self { options: options.disable_statement_logging(), name })
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

pub async fn open(
    url: &PostgresUrl,
    folder: &Folder,
    may_create: bool,
) -> Result<(AnyPool, Option<SigningKey>), Error> {
    let unreachable = |cause: String| Error::Unreachable { place: url.to_string(), cause };
    let connecting = tokio::time::timeout(CONNECT_TIMEOUT, url.options.connect()).await;
    let mut connection = connecting
        .map_err(|_| unreachable(format!("no answer in {CONNECT_TIMEOUT:?}")))?
        .map_err(|error| unreachable(crate::error::cause(error)))?;
    let select = sqlx::query_as::<_, (String, bool)>(
        "SELECT current_setting('server_encoding'), to_regclass('signer') IS NOT NULL",
    );
    let (encoding, exists) = select.fetch_one(&mut connection).await?;
    // A record that the database cannot hold would fail every commit after it.
    if !matches!(encoding.as_str(), "UTF8" | "SQL_ASCII") {
        return Err(Error::Invalid(format!(
            "{url} holds text as {encoding}; give a database with ENCODING 'UTF8'"
        )));
    }
    if !exists && !may_create {
        return Err(Error::NoLedger(url.to_string()));
    }
    let pool = AnyPoolOptions::new().max_connections(8).acquire_timeout(CONNECT_TIMEOUT);
    let pool = pool.connect_lazy_with(url.options.clone());
    let version = sqlx::query_scalar::<_, i64>("SELECT MAX(version) FROM _sqlx_migrations");
    // An auditor's role can only read.
    if may_create || version.fetch_one(&mut connection).await? != MIGRATIONS.len() as i64 {
        migrate(&pool, MIGRATIONS).await?;
    }
    if may_create {
        offer_key(&mut connection, folder).await?;
    }
    let signer = sqlx::query_scalar::<_, String>(SIGNER).fetch_optional(&mut connection).await?;
    connection.close().await?;
    match folder.read_key()? {
        Some(key) if signer == Some(public_half(&key)) => Ok((pool, Some(key))),
        Some(_) if folder.is_key_given() => Err(Error::OtherKey(folder.key_file())),
        // The folder's own key may be that of an unrelated ledger.
        _ => Ok((pool, None)),
    }
}

/// The first to come gives the ledger its key. The secret half stays out of the database, or whoever can change
/// records could also sign for them.
async fn offer_key(connection: &mut Connection, folder: &Folder) -> Result<(), Error> {
    let mut transaction = begin_write(connection).await?;
    if sqlx::query(SIGNER).fetch_optional(&mut *transaction).await?.is_none() {
        let key = folder.read_key()?.map_or_else(|| folder.create_key(), Ok)?;
        sqlx::query("INSERT INTO signer VALUES ($1)")
            .bind(public_half(&key))
            .execute(&mut *transaction)
            .await?;
    }
    Ok(transaction.commit().await?)
}

/// Frees the earlier versions of rows. Their bytes stay until the space is used again.
pub async fn scrub(connection: &mut Connection) -> Result<(), Error> {
    // Truncating would lock out writers.
    sqlx::raw_sql("VACUUM (TRUNCATE false) personal, responses, notices").execute(connection).await?;
    Ok(())
}
