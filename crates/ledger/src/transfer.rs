//! Moves a ledger from SQLite to PostgreSQL. Rows are copied as they are, so every hash and checkpoint still holds.

use futures::TryStreamExt;
use sqlx::any::AnyArguments;
use sqlx::{Arguments, AssertSqlSafe, Row as _};

use crate::chain::Chain;
use crate::database::{Connection, Row, begin_write};
use crate::trail::MAX_PAGE_BYTES;
use crate::{Error, Ledger, Place};

const ROWS_PER_INSERT: usize = 200;

/// Each table's name, order, and columns with their types. What concerns only running servers is left behind.
const TABLES: [(&str, &str, &str); 14] = [
    ("records", "seq", "seq:int time:int kind id key_name run details commitment:bytes hash:bytes"),
    ("personal", "seq", "seq:int salt:bytes subjects content"),
    ("responses", "seq", "id key_name time:int subjects input response salt:bytes parent place:int"),
    ("sealed", "id", "id key_name expires:int size:int response:bytes input:bytes"),
    ("shares", "key_name", "key_name size:int"),
    ("objects", "seq", "id kind key_name created:int expires:int details secret:bytes"),
    ("batches", "id", "id completed:int failed:int cancelled:int ended:int ending"),
    ("answered_lines", "batch", "batch place:int"),
    ("versions", "seq", "seq:int kind name version:int definition previous:int time:int actor"),
    ("adapter_files", "digest", "digest name place:int bytes:bytes"),
    ("dataset_records", "dataset", "dataset version:int record:int held_out:int"),
    (
        "keys",
        "name",
        "name hash:bytes settings created:int revoked:int currency spent month month_spent other_spent warned rotated:int",
    ),
    ("old_secrets", "hash", "hash:bytes key_name expires:int"),
    (
        "usage",
        "day",
        "day key_name model currency requests:int input_tokens:int cached_tokens:int output_tokens:int cost \
         first_time:int last_time:int upstream_requests:int copied_requests:int upstream_copies:int \
         estimated_requests:int saved",
    ),
];

impl Ledger {
    /// Copies the SQLite ledger of `place`'s folder to its PostgreSQL database, and deletes the file, which no
    /// erasure would reach. It gives the number of records. Until the copy is verified, the file is still the ledger.
    pub async fn move_to_postgres(place: &Place) -> Result<i64, Error> {
        let source = Self::open_existing(&Place { postgres: None, ..place.clone() }).await?;
        // No other process opens it from here on, and none that has can write.
        let _lock = source.folder.enter()?;
        let mut reader = source.connect().await?;
        let _room = source.make_room();
        source.record_dead_servers(&mut reader).await?;
        let mut frozen = begin_write(&mut reader).await?;
        if !source.living_servers().await?.is_empty() {
            return Err(Error::Invalid("a server is running on this data folder; stop it first".into()));
        }
        let (head, checkpoint) = (Chain::read(&mut frozen).await?, source.checkpoint().await?);
        if let Some(fault) = source.verify(&[]).await?.fault {
            return Err(Error::Invalid(format!("nothing was moved, as {}", fault.message)));
        }

        let target = Self::open(place).await?;
        let taken = || Error::Invalid(format!("{place} holds another ledger; give an empty database"));
        target.check_signing_key().map_err(|_| taken())?;
        let mut writer = target.connect().await?;
        let mut transaction = begin_write(&mut writer).await?;
        let present = Chain::read(&mut transaction).await?;
        if present == Chain::EMPTY {
            for table in TABLES {
                copy(table, &mut frozen, &mut transaction).await?;
            }
            head.save(&mut transaction).await?;
        } else if present != head {
            // An equal head is that of a move that was cut short after its commit.
            return Err(taken());
        }
        transaction.commit().await?;
        if let Some(fault) = target.verify(&[checkpoint]).await?.fault {
            return Err(Error::Invalid(format!(
                "the copy is not whole, as {}; empty it and try again",
                fault.message
            )));
        }
        source.folder.mark_moved(&place.to_string())?;
        source.folder.delete_database()?;
        target.close().await;
        Ok(head.seq)
    }

    /// The requests that a crash cut short would otherwise be left behind with no record.
    async fn record_dead_servers(&self, connection: &mut Connection) -> Result<(), Error> {
        let mut transaction = begin_write(connection).await?;
        let mut chain = Chain::read(&mut transaction).await?;
        self.remove_dead_servers(&mut transaction, &mut chain).await?;
        chain.save(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }
}

async fn copy(
    (table, order, columns): (&str, &str, &str),
    from: &mut Connection,
    to: &mut Connection,
) -> Result<(), Error> {
    let (names, types): (Vec<_>, Vec<_>) =
        columns.split(' ').map(|column| column.split_once(':').unwrap_or((column, "text"))).unzip();
    let (width, names) = (names.len(), names.join(", "));
    let mut rows =
        sqlx::query(AssertSqlSafe(format!("SELECT {names} FROM {table} ORDER BY {order}"))).fetch(from);
    loop {
        let (mut values, mut tuples, mut num_bytes) = (AnyArguments::default(), Vec::new(), 0);
        while tuples.len() < ROWS_PER_INSERT
            && num_bytes < MAX_PAGE_BYTES
            && let Some(row) = rows.try_next().await?
        {
            let places = Vec::from_iter((1..=width).map(|column| format!("${}", values.len() + column)));
            tuples.push(format!("({})", places.join(", ")));
            num_bytes += add_row(&row, &types, &mut values)?;
        }
        if tuples.is_empty() {
            return Ok(());
        }
        let insert = AssertSqlSafe(format!("INSERT INTO {table} ({names}) VALUES {}", tuples.join(", ")));
        sqlx::query_with(insert, values).execute(&mut *to).await?;
    }
}

/// Gives the size of its texts and bytes.
fn add_row(row: &Row, types: &[&str], values: &mut AnyArguments) -> Result<usize, Error> {
    let mut num_bytes = 0;
    for (column, &kind) in types.iter().enumerate() {
        let added = match kind {
            "int" => values.add(row.try_get::<Option<i64>, _>(column)?),
            "bytes" => {
                let bytes = row.try_get::<Option<Vec<u8>>, _>(column)?;
                num_bytes += bytes.as_ref().map_or(0, Vec::len);
                values.add(bytes)
            }
            _ => {
                let text = row.try_get::<Option<String>, _>(column)?;
                num_bytes += text.as_ref().map_or(0, String::len);
                values.add(text)
            }
        };
        added.map_err(Error::damaged)?;
    }
    Ok(num_bytes)
}
