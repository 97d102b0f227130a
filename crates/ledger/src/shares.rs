//! Bounds what stored responses take, by age and by size. Each key has a share of its own, so none can push out
//! another's.

use sqlx::AssertSqlSafe;

use crate::database::{Connection, RESPONSE_IS_HELD, list};
use crate::{Error, Ledger};

/// The name of the share that a key's files and batches count towards. No key can have it.
pub(crate) fn of_objects(key: &str) -> String {
    format!("(files) {key}")
}

/// Counts `size` more bytes for a key, and gives all that it then holds.
pub(crate) async fn add(connection: &mut Connection, key: &str, size: i64) -> Result<i64, Error> {
    let upsert = sqlx::query_scalar(
        "INSERT INTO shares (key_name, size) VALUES ($1, $2)
         ON CONFLICT (key_name) DO UPDATE SET size = shares.size + $2 RETURNING size",
    );
    Ok(upsert.bind(key).bind(size).fetch_all(connection).await?.pop().unwrap_or(size))
}

/// Counts a response that is about to be stored, and drops its key's oldest if they then pass `limit` bytes. Says
/// whether they did.
pub(crate) async fn take(
    connection: &mut Connection,
    key: &str,
    size: i64,
    limit: u64,
) -> Result<bool, Error> {
    let excess = add(connection, key, size).await? - i64::try_from(limit).unwrap_or(i64::MAX);
    // A limit that was lowered is reached little by little, so that it holds up no request.
    let mut wanted = excess.min(2 * size);
    while wanted > 0 {
        let select = sqlx::query_as(
            "SELECT seq, size FROM sealed JOIN responses USING (id)
             WHERE sealed.key_name = $1 AND expires IS NOT NULL ORDER BY expires, seq LIMIT 64",
        );
        let oldest: Vec<(i64, i64)> = select.bind(key).fetch_all(&mut *connection).await?;
        if oldest.is_empty() {
            break;
        }
        let mut seqs = Vec::new();
        for (seq, size) in oldest {
            if wanted > 0 {
                seqs.push(seq);
                wanted -= size;
            }
        }
        discard(connection, &seqs).await?;
    }
    Ok(excess > 0)
}

/// Empties these rows of `responses`, and frees their shares. It needs the writers' lock.
pub(crate) async fn discard(connection: &mut Connection, seqs: &[i64]) -> Result<(), Error> {
    let seqs = list(seqs);
    let delete = format!(
        "DELETE FROM sealed WHERE id IN (SELECT id FROM responses WHERE seq IN ({seqs}))
         RETURNING key_name, expires, size"
    );
    let delete = sqlx::query_as::<_, (String, Option<i64>, i64)>(AssertSqlSafe(delete)).persistent(false);
    let deleted = delete.fetch_all(&mut *connection).await?;
    let counted = Vec::from_iter(deleted.into_iter().filter(|(_, expires, _)| expires.is_some()));
    for of_one_key in counted.chunk_by(|one, next| one.0 == next.0) {
        let size: i64 = of_one_key.iter().map(|(_, _, size)| size).sum();
        add(connection, &of_one_key[0].0, -size).await?;
    }
    let update = format!(
        "UPDATE responses SET subjects = NULL, input = NULL, response = NULL, salt = NULL
         WHERE seq IN ({seqs}) AND {RESPONSE_IS_HELD}"
    );
    sqlx::query(AssertSqlSafe(update)).persistent(false).execute(connection).await?;
    Ok(())
}

impl Ledger {
    /// Sets the bytes that the responses of each key may take, when this process stores one.
    pub fn with_response_storage(mut self, limit: u64) -> Self {
        self.response_storage = limit;
        self
    }

    /// In bytes.
    pub async fn room_for_files(&self, key: &str) -> Result<u64, Error> {
        let select = sqlx::query_scalar("SELECT size FROM shares WHERE key_name = $1").bind(of_objects(key));
        let taken: i64 = select.fetch_optional(&self.readers).await?.unwrap_or(0);
        Ok(self.response_storage.saturating_sub(taken as u64))
    }
}
