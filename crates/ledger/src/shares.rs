//! Counts the bytes that each key has stored. A key that has filled its share stores no more, and loses nothing.

use sqlx::AssertSqlSafe;

use crate::database::{Connection, RESPONSE_IS_HELD, list};
use crate::{Error, Ledger};

/// The name of the share that a key's files and batches count towards. No key can have it.
pub(crate) fn of_objects(key: &str) -> String {
    format!("(files) {key}")
}

/// Counts `size` more bytes towards a share.
pub(crate) async fn add(connection: &mut Connection, share: &str, size: i64) -> Result<(), Error> {
    let upsert = sqlx::query(
        "INSERT INTO shares (key_name, size) VALUES ($1, $2)
         ON CONFLICT (key_name) DO UPDATE SET size = shares.size + $2",
    );
    upsert.bind(share).bind(size).execute(connection).await?;
    Ok(())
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
    /// Sets the bytes that each key's responses may take, and its files too.
    pub fn with_response_storage(mut self, limit: u64) -> Self {
        self.response_storage = limit;
        self
    }

    /// In bytes. Conversations count, and what has a readable copy does not.
    pub async fn room_for_responses(&self, key: &str) -> Result<u64, Error> {
        self.room_in(key).await
    }

    /// In bytes.
    pub async fn room_for_files(&self, key: &str) -> Result<u64, Error> {
        self.room_in(&of_objects(key)).await
    }

    async fn room_in(&self, share: &str) -> Result<u64, Error> {
        let select = sqlx::query_scalar("SELECT size FROM shares WHERE key_name = $1").bind(share);
        let taken: i64 = select.fetch_optional(&self.readers).await?.unwrap_or(0);
        Ok(self.response_storage.saturating_sub(taken as u64))
    }
}
