//! Bounds what stored responses take, by age and by size, and shares that size fairly between keys.
//!
//! A key may use all that is free. Once it runs out, the key that holds the most loses its oldest. So a key that holds
//! no more than an equal share never loses anything to another.

use crate::database::{Connection, now};
use crate::erase::Rows;
use crate::{Error, Ledger, responses};

/// In bytes, of all keys together.
pub const DEFAULT_RESPONSE_STORAGE: u64 = 2 << 30;
/// The most responses that one commit drops, so that a limit that was lowered holds up no request.
const MAX_DROPPED: usize = 1000;

pub(crate) async fn add(connection: &mut Connection, key: &str, size: i64) -> Result<(), Error> {
    let upsert = sqlx::query(
        "INSERT INTO shares (key_name, size) VALUES ($1, $2)
         ON CONFLICT (key_name) DO UPDATE SET size = shares.size + $2",
    );
    upsert.bind(key).bind(size).execute(connection).await?;
    Ok(())
}

/// Drops responses until all fit in `limit` bytes, and gives the last key that lost one.
pub(crate) async fn fit(connection: &mut Connection, limit: u64) -> Result<Option<String>, Error> {
    let (mut loser, mut num_dropped) = (None, 0);
    while num_dropped < MAX_DROPPED {
        let select = sqlx::query_as(
            "SELECT key_name, size, CAST((SELECT SUM(size) FROM shares) AS BIGINT) FROM shares
             ORDER BY size DESC LIMIT 2",
        );
        let largest: Vec<(String, i64, i64)> = select.fetch_all(&mut *connection).await?;
        let Some((key, size, total)) = largest.first() else { break };
        let excess = total - i64::try_from(limit).unwrap_or(i64::MAX);
        if excess <= 0 {
            break;
        }
        // Past its lead over the next, it is that key's turn.
        let lead = size - largest.get(1).map_or(0, |(_, size, _)| *size);
        let seqs = oldest(connection, key, excess.min(lead).max(1)).await?;
        if seqs.is_empty() {
            break;
        }
        responses::discard(connection, &seqs).await?;
        (loser, num_dropped) = (Some(key.clone()), num_dropped + seqs.len());
    }
    Ok(loser)
}

/// The rows of a key's oldest responses, up to the one that makes `wanted` bytes.
async fn oldest(connection: &mut Connection, key: &str, mut wanted: i64) -> Result<Vec<i64>, Error> {
    let select = sqlx::query_as(
        "SELECT seq, size FROM sealed JOIN responses USING (id)
         WHERE sealed.key_name = $1 AND expires IS NOT NULL ORDER BY expires, seq LIMIT 64",
    );
    let rows: Vec<(i64, i64)> = select.bind(key).fetch_all(connection).await?;
    let needed = rows.into_iter().take_while(|(_, size)| {
        let is_needed = wanted > 0;
        wanted -= size;
        is_needed
    });
    Ok(needed.map(|(seq, _)| seq).collect())
}

impl Ledger {
    /// Sets the bytes that the responses of all keys may take, when this process stores one.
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
