//! Responses that are stored on disk for later turns.

use jiff::Timestamp;

use crate::database::{Connection, timestamp};
use crate::{Error, Ledger, Subjects};

#[derive(Clone, Debug, PartialEq)]
pub struct StoredResponse {
    pub id: String,
    /// The only key that can read it. Empty while the server has no keys.
    pub key: String,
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

    pub async fn delete_response(&self, key: &str, id: &str) -> Result<(), Error> {
        let update = sqlx::query(
            "UPDATE responses SET subjects = NULL, input = NULL, response = NULL WHERE id = $1 AND key_name = $2",
        );
        update.bind(id).bind(key).execute(&mut self.connect().await?).await?;
        Ok(())
    }
}
