//! Bounds what stored responses take, by age and by size. Each key has a share of its own, so none can push out
//! another's.

use crate::database::{Connection, now};
use crate::erase::Rows;
use crate::{Error, Ledger, responses};

/// In bytes, for each key.
pub const DEFAULT_RESPONSE_STORAGE: u64 = 1 << 30;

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
        responses::discard(connection, &seqs).await?;
    }
    Ok(excess > 0)
}

impl Ledger {
    /// Sets the bytes that the responses of each key may take, when this process stores one.
    pub fn with_response_storage(mut self, limit: u64) -> Self {
        self.response_storage = limit;
        self
    }

    /// Removes the responses whose time is up, and frees the space of all emptied rows.
    pub async fn sweep(&self) -> Result<(), Error> {
        let select = sqlx::query_as(
            "SELECT seq, size FROM sealed JOIN responses USING (id)
             WHERE sealed.key_name IN (SELECT key_name FROM shares) AND expires <= $1 ORDER BY seq",
        );
        let expired: Vec<(i64, i64)> = select.bind(now()).fetch_all(&self.readers.for_scan()).await?;
        if !expired.is_empty() {
            let room = self.make_room();
            self.empty(Rows::Responses, &expired, room.is_some()).await?;
            self.scrub().await?;
        }
        self.reclaim().await
    }
}
