//! A ledger that machines share.

use ed25519_dalek::SigningKey;
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyPool, AssertSqlSafe, ConnectOptions, Connection as _, Row as _};

use super::{Connection, SCAN_TIMEOUT, answered, begin_write, migrate, within};
use crate::folder::{Folder, public_half};
use crate::{Error, PostgresUrl};

const MIGRATIONS: &[(&str, &str)] = &[
    ("ledger", include_str!("../../migrations/postgres/0001_ledger.sql")),
    ("running and sealed", include_str!("../../migrations/postgres/0002_running_and_sealed.sql")),
    ("files and batches", include_str!("../../migrations/postgres/0003_files_and_batches.sql")),
    ("routes and datasets", include_str!("../../migrations/postgres/0004_routes_and_datasets.sql")),
    ("limits and rotation", include_str!("../../migrations/postgres/0005_limits_and_rotation.sql")),
];
const SIGNER: &str = "SELECT public_key FROM signer";

/// The first lock lets readers pass. A writer that freezes while it holds it loses its connection, in less time than
/// the others wait. The second is taken early, so that a table under maintenance shows before any work is done.
pub const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '10s';
    SET LOCAL statement_timeout = '30s';
    SET LOCAL idle_in_transaction_session_timeout = '5s';
    LOCK TABLE head IN EXCLUSIVE MODE;
    LOCK TABLE records, personal, responses, sealed, shares, notices, keys, servers, reservations, running_subjects,
        usage IN ROW EXCLUSIVE MODE";

/// sqlx's own lock belongs to a session, which a pooler would hand on to others with the lock still held. The number
/// is "pavio" in ASCII.
const BEGIN_MIGRATION: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '20s';
    SET LOCAL idle_in_transaction_session_timeout = '5s';
    SELECT pg_advisory_xact_lock(482671487343)";

/// sqlx sets `extra_float_digits` as it connects. If the session did not get that from its client, a pooler stands
/// between them.
const SURVEY: &str = "SELECT current_setting('server_encoding'), to_regclass('signer') IS NOT NULL,
    (SELECT source = 'client' FROM pg_settings WHERE name = 'extra_float_digits')";

fn unreachable(url: &PostgresUrl, error: sqlx::Error) -> Error {
    // sqlx reports a certificate that rustls refused as invalid data.
    let is_about_tls = matches!(&error, sqlx::Error::Tls(_))
        || matches!(&error, sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData);
    let (place, cause) = (url.to_string(), crate::error::cause(error));
    if is_about_tls && url.verifies_unasked {
        return Error::Unverified { place, cause };
    }
    Error::Unreachable { place, cause }
}

pub async fn open(
    url: &PostgresUrl,
    folder: &Folder,
    may_create: bool,
) -> Result<(AnyPool, Option<SigningKey>), Error> {
    let without_sessions = url.without_sessions();
    let connecting = within(url.connect_timeout, without_sessions.connect());
    let mut connection = connecting.await.map_err(|error| unreachable(url, error))?;
    let survey = answered(sqlx::raw_sql(SURVEY).fetch_one(&mut connection)).await?;
    let (encoding, exists, is_direct): (&str, bool, bool) =
        (survey.try_get(0)?, survey.try_get(1)?, survey.try_get(2)?);
    // A record that the database cannot hold would fail every commit after it.
    if !matches!(encoding, "UTF8" | "SQL_ASCII") {
        return Err(Error::Invalid(format!(
            "{url} holds text as {encoding}; give a database with ENCODING 'UTF8'"
        )));
    }
    if !exists && !may_create {
        return Err(Error::NoLedger(url.to_string()));
    }
    // An auditor's role can only read.
    if !exists || version(&mut connection).await? != MIGRATIONS.len() as i64 {
        within(SCAN_TIMEOUT, migrate_alone(&mut connection)).await?;
    }
    let signer = answered(sqlx::raw_sql(SIGNER).fetch_all(&mut connection)).await?;
    let signer = match signer.first() {
        Some(row) => Some(row.try_get(0)?),
        None if may_create => Some(answered(offer_key(&mut connection, folder)).await?),
        None => None,
    };
    connection.close().await?;

    let pool = AnyPoolOptions::new().max_connections(8).acquire_timeout(url.connect_timeout);
    let pool = pool.connect_lazy_with(if is_direct { url.options.clone() } else { without_sessions });
    match folder.read_key()? {
        Some(key) if signer == Some(public_half(&key)) => Ok((pool, Some(key))),
        Some(_) if folder.is_key_given() => Err(Error::OtherKey(folder.key_file())),
        // The folder's own key may be that of an unrelated ledger.
        _ => Ok((pool, None)),
    }
}

async fn version(connection: &mut Connection) -> Result<i64, Error> {
    let select = sqlx::raw_sql("SELECT MAX(version) FROM _sqlx_migrations");
    Ok(answered(select.fetch_one(connection)).await?.try_get(0)?)
}

/// In one transaction, beside which no other process migrates.
async fn migrate_alone(connection: &mut Connection) -> Result<(), Error> {
    let mut transaction = answered(connection.begin_with(BEGIN_MIGRATION)).await?;
    migrate(&mut transaction, MIGRATIONS).await?;
    Ok(transaction.commit().await?)
}

/// The first to come gives the ledger its key, whose public half this returns. The secret half stays out of the
/// database, or whoever can change records could also sign for them.
async fn offer_key(connection: &mut Connection, folder: &Folder) -> Result<String, Error> {
    let mut transaction = begin_write(connection).await?;
    let signer = match sqlx::query_scalar(SIGNER).fetch_optional(&mut *transaction).await? {
        Some(signer) => signer,
        None => {
            let signer = public_half(&folder.read_key()?.map_or_else(|| folder.create_key(), Ok)?);
            sqlx::query("INSERT INTO signer VALUES ($1)").bind(&signer).execute(&mut *transaction).await?;
            signer
        }
    };
    transaction.commit().await?;
    Ok(signer)
}

/// Frees the earlier versions of rows. Their bytes stay until the space is used again.
pub async fn scrub(connection: &mut Connection) -> Result<(), Error> {
    // Truncating would lock out writers.
    let vacuum = sqlx::raw_sql(
        "VACUUM (TRUNCATE false) personal, responses, notices, running_subjects, adapter_files",
    );
    within(SCAN_TIMEOUT, vacuum.execute(connection)).await?;
    Ok(())
}

/// Deletes the rows of `table` that are not `held`. Statements that are sent together are one transaction.
pub async fn reclaim(connection: &mut Connection, table: &str, held: &str) -> Result<(), Error> {
    let delete = format!(
        "SET LOCAL lock_timeout = '10s'; SET LOCAL statement_timeout = {}; DELETE FROM {table} WHERE NOT {held}",
        SCAN_TIMEOUT.as_millis()
    );
    within(SCAN_TIMEOUT, sqlx::raw_sql(AssertSqlSafe(delete)).execute(connection)).await?;
    Ok(())
}
