//! Responses that are stored on disk for later turns.

use jiff::Timestamp;
use sqlx::Row as _;

use crate::database::{Connection, timestamp};
use crate::{Day, Error, Filter, Ledger, Subjects};

#[derive(Clone, Debug, PartialEq)]
pub struct StoredResponse {
    pub id: String,
    /// The only key that can read it. Empty while the server has no keys.
    pub key: String,
    /// That of the oldest turn whose text it holds, so that retention reaches the copy with the original.
    pub time: Timestamp,
    pub subjects: Subjects,
    /// Every item before the response's own, as JSON text, so that a chain outlives its earlier responses.
    pub input: String,
    /// JSON text.
    pub response: String,
}

pub(crate) async fn insert(connection: &mut Connection, stored: &StoredResponse) -> Result<(), Error> {
    sqlx::query(
        "INSERT INTO responses (id, key_name, time, subjects, input, response) VALUES ($1, $2, $3, $4, $5, $6)",
    )
    .bind(&stored.id)
    .bind(&stored.key)
    .bind(stored.time.as_millisecond())
    .bind(stored.subjects.stored())
    .bind(&stored.input)
    .bind(&stored.response)
    .execute(connection)
    .await?;
    Ok(())
}

impl Ledger {
    pub async fn stored_response(&self, key: &str, id: &str) -> Result<Option<StoredResponse>, Error> {
        let select = sqlx::query_as(
            "SELECT time, subjects, input, response FROM responses
             WHERE id = $1 AND key_name = $2 AND response IS NOT NULL",
        );
        let row = select.bind(id).bind(key).fetch_optional(&self.readers).await?;
        let Some((time, subjects, input, response)) = row else { return Ok(None) };
        let (time, subjects) = (timestamp(time)?, Subjects::from_stored(subjects));
        // An erasure that is under way has not emptied the row yet, and a new turn would copy it.
        if !subjects.is_empty() {
            let select = sqlx::query_scalar("SELECT subject FROM notices WHERE subject IS NOT NULL");
            let erased: Vec<String> = select.fetch_all(&self.readers).await?;
            if erased.iter().any(|subject| subjects.contains(subject)) {
                return Ok(None);
            }
        }
        Ok(Some(StoredResponse { id: id.to_owned(), key: key.to_owned(), time, subjects, input, response }))
    }

    /// The first of the filter's subject after row `after`, with its row. One at a time, as each may be megabytes.
    pub(crate) async fn next_response(
        &self,
        filter: &Filter,
        after: i64,
    ) -> Result<Option<(i64, StoredResponse)>, Error> {
        let subjects = filter.subjects()?;
        let Some(subject) = subjects.stored() else { return Ok(None) };
        let row = sqlx::query(
            "SELECT * FROM responses
             WHERE seq > $1 AND replace(subjects, $2, '') <> subjects AND time >= $3 AND time < $4
                 AND ($5 IS NULL OR id = $5) AND ($6 IS NULL OR key_name = $6)
                 AND ($7 IS NULL OR id IN (SELECT id FROM records WHERE run = $7))
             ORDER BY seq LIMIT 1",
        )
        .bind(after)
        .bind(subject)
        .bind(filter.since.map_or(i64::MIN, Day::start))
        .bind(filter.until.map_or(i64::MAX, Day::end))
        .bind(&filter.id)
        .bind(&filter.key)
        .bind(&filter.run)
        .fetch_optional(&self.readers)
        .await?;
        let Some(row) = row else { return Ok(None) };
        let stored = StoredResponse {
            id: row.try_get("id")?,
            key: row.try_get("key_name")?,
            time: timestamp(row.try_get("time")?)?,
            subjects: Subjects::from_stored(row.try_get("subjects")?),
            input: row.try_get("input")?,
            response: row.try_get("response")?,
        };
        Ok(Some((row.try_get("seq")?, stored)))
    }

    pub async fn delete_response(&self, key: &str, id: &str) -> Result<(), Error> {
        let update = sqlx::query(
            "UPDATE responses SET subjects = NULL, input = NULL, response = NULL WHERE id = $1 AND key_name = $2",
        );
        let update = update.bind(id).bind(key);
        if !self.is_local {
            // Any key may ask for this, so it takes no connection of its own, and leaves the rest to autovacuum.
            return Ok(update.execute(&self.readers).await.map(drop)?);
        }
        update.execute(&mut self.connect().await?).await?;
        if !self.scrub().await? {
            tracing::warn!(
                "another program reads the database, so a deleted response stays in its write-ahead log"
            );
        }
        Ok(())
    }
}
