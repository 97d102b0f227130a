//! Responses that are stored for later turns.
//!
//! A row of `responses` has what erasure and retention search by, and the salt. The text is in `sealed`. Release 0.1
//! stored text in the row itself, under an id with no secret, and a readable copy now goes there.

use std::time::Duration;

use sqlx::{Any, AssertSqlSafe, Executor, Row as _};

use crate::database::{Connection, RESPONSE_IS_HELD, now, timestamp};
use crate::seal::Secret;
use crate::{Day, Error, Filter, Ledger, SealedResponse, StoredResponse, Subjects, shares};

/// From when it is stored, as in the hosted API.
pub const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// Which stored response to read, and how much of it.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub key: &'a str,
    /// As the client has it.
    pub id: &'a str,
    pub with_input: bool,
    /// Whether an id that has lost its secret, as a logged one has, finds the readable copy.
    pub is_operator: bool,
}

pub(crate) async fn insert(connection: &mut Connection, stored: &SealedResponse) -> Result<(), Error> {
    let size = (stored.input.len() + stored.response.len()) as i64;
    let (share, expires) = match stored {
        SealedResponse { is_of_object: true, .. } => (shares::of_objects(&stored.key), Some(i64::MAX)),
        SealedResponse { readable: Some(_), .. } => (stored.key.clone(), None),
        _ => (stored.key.clone(), Some(now() + LIFETIME.as_millis() as i64)),
    };
    if expires.is_some() {
        shares::add(connection, &share, size).await?;
    }
    let (parent, place) = stored.parent.as_ref().map(|(parent, place)| (parent, *place)).unzip();

    let (input, response) = stored.readable.as_ref().map(|(input, response)| (input, response)).unzip();
    sqlx::query(
        "INSERT INTO responses (id, key_name, time, subjects, input, response, salt, parent, place)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
    )
    .bind(&stored.id)
    .bind(&stored.key)
    .bind(stored.time.as_millisecond())
    .bind(stored.subjects.stored())
    .bind(input)
    .bind(response)
    .bind(&stored.salt[..])
    .bind(parent)
    .bind(place)
    .execute(&mut *connection)
    .await?;

    sqlx::query(
        "INSERT INTO sealed (id, key_name, expires, size, response, input) VALUES ($1, $2, $3, $4, $5, $6)",
    )
    .bind(&stored.id)
    .bind(share)
    .bind(expires)
    .bind(size)
    .bind(&stored.response[..])
    .bind(&stored.input[..])
    .execute(&mut *connection)
    .await?;
    Ok(())
}

/// Empties the row that has this id, and the few that have it as their parent.
pub(crate) async fn delete(connection: &mut Connection, id: &str) -> Result<(), Error> {
    let select = format!("SELECT seq FROM responses WHERE (id = $1 OR parent = $1) AND {RESPONSE_IS_HELD}");
    let seqs: Vec<i64> =
        sqlx::query_scalar(AssertSqlSafe(select)).bind(id).fetch_all(&mut *connection).await?;
    if seqs.is_empty() { Ok(()) } else { shares::discard(connection, &seqs).await }
}

/// The subjects of the erasures that are under way. These have not emptied every row yet, and whatever read one would
/// copy it.
pub(crate) async fn being_erased(database: impl Executor<'_, Database = Any>) -> Result<Vec<String>, Error> {
    Ok(sqlx::query_scalar("SELECT subject FROM notices WHERE subject IS NOT NULL")
        .fetch_all(database)
        .await?)
}

/// The time, the subjects, the input and the response.
type Found = (i64, Option<String>, String, String);

impl Ledger {
    /// A wrong secret finds nothing, like a wrong key.
    pub async fn stored_response(&self, lookup: Lookup<'_>) -> Result<Option<StoredResponse>, Error> {
        let (id, secret) = Secret::split(lookup.id);
        let found = match secret {
            Some(secret) => self.open_sealed(Lookup { id, ..lookup }, &secret).await?,
            None => self.find_readable(lookup).await?,
        };
        let Some((time, subjects, input, response)) = found else { return Ok(None) };
        let (time, subjects) = (timestamp(time)?, Subjects::from_stored(subjects));
        if !subjects.is_empty() && subjects.contains_any(&being_erased(&self.readers).await?) {
            return Ok(None);
        }
        let (id, key) = (id.to_owned(), lookup.key.to_owned());
        Ok(Some(StoredResponse { id, key, time, subjects, input, response }))
    }

    async fn open_sealed(&self, lookup: Lookup<'_>, secret: &Secret) -> Result<Option<Found>, Error> {
        let select = sqlx::query_as::<_, (i64, Option<String>, Vec<u8>, Option<Vec<u8>>, Vec<u8>)>(
            "SELECT time, subjects, salt, CASE WHEN $3 = 1 THEN sealed.input END, sealed.response
             FROM responses JOIN sealed USING (id)
             WHERE id = $1 AND responses.key_name = $2 AND salt IS NOT NULL
                 AND (expires IS NULL OR expires > $4)",
        );
        let select = select.bind(lookup.id).bind(lookup.key).bind(i64::from(lookup.with_input)).bind(now());
        let row = select.fetch_optional(&self.readers).await?;
        Ok(row.and_then(|(time, subjects, salt, input, response)| {
            let salt = salt.try_into().ok()?;
            let open = |label, sealed| String::from_utf8(secret.open(&salt, label, sealed)?).ok();
            let input = input.map_or(Some(String::new()), |input| open("input", input))?;
            Some((time, subjects, input, open("response", response)?))
        }))
    }

    async fn find_readable(&self, lookup: Lookup<'_>) -> Result<Option<Found>, Error> {
        let select = sqlx::query_as(
            "SELECT time, subjects, CASE WHEN $3 = 1 THEN input ELSE '' END, response FROM responses
             WHERE id = $1 AND key_name = $2 AND response IS NOT NULL AND (salt IS NULL OR $4 = 1)",
        );
        let select = select.bind(lookup.id).bind(lookup.key);
        let select = select.bind(i64::from(lookup.with_input)).bind(i64::from(lookup.is_operator));
        Ok(select.fetch_optional(&self.readers).await?)
    }

    /// The first after row `after` that the filter chooses but for its text, with its row. One at a time, as each may be
    /// megabytes. Its texts are empty unless it has a readable copy.
    pub(crate) async fn next_response(
        &self,
        filter: &Filter,
        after: i64,
    ) -> Result<Option<(i64, StoredResponse)>, Error> {
        let subjects = filter.subjects()?;
        let row = sqlx::query(
            "SELECT * FROM responses
             WHERE seq > $1 AND ($2 IS NULL OR replace(subjects, $2, '') <> subjects) AND time >= $3 AND time < $4
                 AND ($5 IS NULL OR id = $5) AND ($6 IS NULL OR key_name = $6)
                 AND ($7 IS NULL OR id IN (SELECT id FROM records WHERE run = $7))
                 AND (response IS NOT NULL OR salt IS NOT NULL) AND ($8 = 0 OR response IS NOT NULL OR subjects IS NOT NULL)
             ORDER BY seq LIMIT 1",
        )
        .bind(after)
        .bind(subjects.stored())
        .bind(filter.since.map_or(i64::MIN, Day::start))
        .bind(filter.until.map_or(i64::MAX, Day::end))
        .bind(filter.public_id())
        .bind(&filter.key)
        .bind(filter.public_run())
        .bind(i64::from(filter.containing.is_some()))
        .fetch_optional(&self.readers.for_scan())
        .await?;
        let Some(row) = row else { return Ok(None) };
        let text = |column| row.try_get::<Option<String>, _>(column).map(Option::unwrap_or_default);
        let stored = StoredResponse {
            id: row.try_get("id")?,
            key: row.try_get("key_name")?,
            time: timestamp(row.try_get("time")?)?,
            subjects: Subjects::from_stored(row.try_get("subjects")?),
            input: text("input")?,
            response: text("response")?,
        };
        Ok(Some((row.try_get("seq")?, stored)))
    }
}
