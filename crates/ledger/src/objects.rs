//! Files and batches: what a key stores and can list.
//!
//! Each has a row of `objects`, with nothing that its client wrote, and a sealed *head* in `responses`, with the rest. A
//! file's parts are rows there too, each with its own subjects, so an erasure takes one person's lines and no others.

use jiff::Timestamp;
use sqlx::{AssertSqlSafe, Row as _};

use crate::database::{Connection, RESPONSE_IS_HELD, Row, now, timestamp};
use crate::responses::being_erased;
use crate::seal::OVERHEAD_BYTES;
use crate::{
    Error, Ledger, NewObject, ObjectKind, Part, SealedResponse, Secret, StoredResponse, Subjects, Tie,
};

/// The place of a part that has no bytes, and only names subjects with whom the whole file is erased.
const TIE: i64 = -1;
/// About what one reading of parts gives.
const PAGE_BYTES: i64 = 1 << 20;
const PAGE_PARTS: i64 = 512;

const SELECT: &str = "SELECT objects.id, objects.key_name, created, objects.expires, details, secret, salt, sealed.response
    FROM objects JOIN responses ON responses.id = objects.id JOIN sealed ON sealed.id = objects.id
    WHERE details IS NOT NULL AND salt IS NOT NULL AND (objects.expires IS NULL OR objects.expires > $1) AND kind = $2";

/// A key, as the one who stores and lists.
#[derive(Clone, Debug)]
pub struct Owner {
    /// Empty while the server has no keys.
    pub key: String,
    /// It opens the secrets of the key's objects, so that a list can give whole ids.
    pub list_secret: Secret,
}

impl Owner {
    /// `head` is what the client wrote of the object, and `id` is without its secret.
    pub fn begin(
        &self,
        kind: ObjectKind,
        id: &str,
        secret: &Secret,
        head: String,
        expires: Timestamp,
    ) -> NewObject {
        let head = StoredResponse {
            id: id.to_owned(),
            key: self.key.clone(),
            time: Timestamp::now(),
            subjects: Subjects::default(),
            input: String::new(),
            response: head,
        };
        NewObject {
            kind,
            expires,
            head: SealedResponse { is_of_object: true, ..head.seal(secret, false) },
            wrapped_secret: self.list_secret.wrap(id, secret),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Object {
    /// Without its secret.
    pub id: String,
    pub key: String,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    pub details: String,
    /// Its secret and its head, if its id or its owner had the secret.
    pub opened: Option<(Secret, String)>,
}

impl Object {
    /// `secret` makes its own of the wrapped one.
    fn read(row: &Row, secret: impl FnOnce(&str, Vec<u8>) -> Option<Secret>) -> Result<Self, Error> {
        let id: String = row.try_get("id")?;
        let (salt, head): (Vec<u8>, _) = (row.try_get("salt")?, row.try_get("response")?);
        let opened = secret(&id, row.try_get("secret")?).and_then(|secret| {
            let head = String::from_utf8(secret.open(&salt.try_into().ok()?, "response", head)?).ok()?;
            Some((secret, head))
        });
        Ok(Self {
            key: row.try_get("key_name")?,
            created: timestamp(row.try_get("created")?)?,
            expires: row.try_get::<Option<i64>, _>("expires")?.map(timestamp).transpose()?,
            details: row.try_get("details")?,
            id,
            opened,
        })
    }

    /// For its client: with its secret, if that is known.
    pub fn whole_id(&self) -> String {
        self.opened.as_ref().map_or_else(|| self.id.clone(), |(secret, _)| secret.join(&self.id))
    }
}

pub(crate) async fn insert(connection: &mut Connection, object: &NewObject) -> Result<(), Error> {
    sqlx::query(
        "INSERT INTO objects (id, kind, key_name, created, expires, secret) VALUES ($1, $2, $3, $4, $5, $6)",
    )
    .bind(&object.head.id)
    .bind(object.kind.name())
    .bind(&object.head.key)
    .bind(object.head.time.as_millisecond())
    .bind(object.expires.as_millisecond())
    .bind(&object.wrapped_secret[..])
    .execute(connection)
    .await?;
    Ok(())
}

pub(crate) async fn complete(
    connection: &mut Connection,
    id: &str,
    details: &str,
    expires: Option<Timestamp>,
) -> Result<(), Error> {
    let update =
        sqlx::query("UPDATE objects SET details = $2, expires = $3 WHERE id = $1 AND details IS NULL");
    update.bind(id).bind(details).bind(expires.map(Timestamp::as_millisecond)).execute(connection).await?;
    Ok(())
}

/// The row to store for a tie, unless its key has no such file or the file has that tie already.
pub(crate) async fn row_for(
    connection: &mut Connection,
    Tie { file, key, subjects, time }: &Tie,
) -> Result<Option<SealedResponse>, Error> {
    let select = sqlx::query(
        "SELECT 1 FROM objects WHERE id = $1 AND key_name = $2 AND kind = $3
             AND NOT EXISTS (SELECT 1 FROM responses WHERE parent = $1 AND place = $4 AND subjects = $5)",
    );
    let select = select.bind(file).bind(key).bind(ObjectKind::File.name()).bind(TIE).bind(subjects.stored());
    Ok(select.fetch_optional(connection).await?.map(|_| {
        let part = Part {
            place: TIE,
            time: *time,
            subjects: subjects.clone(),
            bytes: Vec::new(),
            remark: String::new(),
        };
        let id = format!("{file}.{}", hex::encode(rand::random::<[u8; 8]>()));
        SealedResponse { id, ..part.seal(file, key, &Secret::random(), false) }
    }))
}

pub(crate) async fn withdraw(connection: &mut Connection, id: &str) -> Result<(), Error> {
    sqlx::query("UPDATE objects SET expires = 0 WHERE id = $1").bind(id).execute(connection).await?;
    Ok(())
}

impl Ledger {
    /// `id` may lack its secret, but a wrong one finds nothing.
    pub async fn object(&self, owner: &Owner, kind: ObjectKind, id: &str) -> Result<Option<Object>, Error> {
        let (id, given) = Secret::split(id);
        let found = match given {
            Some(secret) => self.open_object(kind, id, secret).await?,
            None => {
                let row = self.object_row(kind, id).await?;
                row.map(|row| Object::read(&row, |id, wrapped| owner.list_secret.unwrap(id, wrapped)))
                    .transpose()?
            }
        };
        Ok(found.filter(|object| object.key == owner.key))
    }

    pub(crate) async fn open_object(
        &self,
        kind: ObjectKind,
        id: &str,
        secret: Secret,
    ) -> Result<Option<Object>, Error> {
        let found = self.object_row(kind, id).await?.map(|row| Object::read(&row, |_, _| Some(secret)));
        Ok(found.transpose()?.filter(|object| object.opened.is_some()))
    }

    async fn object_row(&self, kind: ObjectKind, id: &str) -> Result<Option<Row>, Error> {
        let select = sqlx::query(AssertSqlSafe(format!("{SELECT} AND objects.id = $3")));
        Ok(select.bind(now()).bind(kind.name()).bind(id).fetch_optional(&self.readers).await?)
    }

    /// Oldest first.
    pub async fn objects(&self, owner: &Owner, kind: ObjectKind) -> Result<Vec<Object>, Error> {
        let select =
            sqlx::query(AssertSqlSafe(format!("{SELECT} AND objects.key_name = $3 ORDER BY objects.seq")));
        let rows = select.bind(now()).bind(kind.name()).bind(&owner.key).fetch_all(&self.readers).await?;
        rows.iter()
            .map(|row| Object::read(row, |id, wrapped| owner.list_secret.unwrap(id, wrapped)))
            .collect()
    }

    /// The same, for a list that opens few of them.
    pub async fn object_ids(&self, key: &str, kind: ObjectKind) -> Result<Vec<String>, Error> {
        let select = sqlx::query_scalar(
            "SELECT id FROM objects WHERE key_name = $1 AND kind = $2 AND expires > $3 ORDER BY seq",
        );
        Ok(select.bind(key).bind(kind.name()).bind(now()).fetch_all(&self.readers).await?)
    }

    /// Those that are not yet whole count too.
    pub async fn count_objects(&self, key: &str, kind: ObjectKind) -> Result<usize, Error> {
        let select =
            sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM objects WHERE key_name = $1 AND kind = $2");
        Ok(select.bind(key).bind(kind.name()).fetch_one(&self.readers).await? as usize)
    }

    /// The next parts of a file from place `first` on, and the place to go on from. Erased ones are left out.
    pub async fn page_of_parts(
        &self,
        file: &str,
        secret: &Secret,
        first: i64,
    ) -> Result<Option<(Vec<Part>, i64)>, Error> {
        let select = sqlx::query_as(
            "SELECT place, size FROM responses JOIN sealed USING (id)
             WHERE parent = $1 AND place >= $2 ORDER BY place LIMIT $3",
        );
        let sizes: Vec<(i64, i64)> =
            select.bind(file).bind(first).bind(PAGE_PARTS).fetch_all(&self.readers).await?;
        let (mut end, mut num_bytes) = (first, 0);
        for (place, size) in sizes {
            if num_bytes < PAGE_BYTES {
                (end, num_bytes) = (place + 1, num_bytes + size);
            }
        }
        Ok(if end == first { None } else { Some((self.parts(file, secret, first..end).await?, end)) })
    }

    /// Erased ones are left out.
    pub async fn parts(
        &self,
        file: &str,
        secret: &Secret,
        places: std::ops::Range<i64>,
    ) -> Result<Vec<Part>, Error> {
        let select = sqlx::query_as::<_, (i64, i64, Option<String>, Vec<u8>, Vec<u8>, Vec<u8>)>(
            "SELECT place, time, subjects, salt, sealed.input, sealed.response FROM responses JOIN sealed USING (id)
             WHERE parent = $1 AND place >= $2 AND place < $3 AND salt IS NOT NULL ORDER BY place",
        );
        let rows = select.bind(file).bind(places.start).bind(places.end).fetch_all(&self.readers).await?;
        let erased = being_erased(&self.readers).await?;
        let mut parts = Vec::new();
        for (place, time, subjects, salt, bytes, remark) in rows {
            let damaged = || Error::damaged(format_args!("part {place} of {file} cannot be opened"));
            let salt = salt.try_into().map_err(|_| damaged())?;
            let remark = secret.open(&salt, "response", remark).ok_or_else(damaged)?;
            parts.push(Part {
                place,
                time: timestamp(time)?,
                subjects: Subjects::from_stored(subjects),
                bytes: secret.open(&salt, "input", bytes).ok_or_else(damaged)?,
                remark: String::from_utf8(remark).map_err(|_| damaged())?,
            });
        }
        parts.retain(|part| !part.subjects.contains_any(&erased));
        Ok(parts)
    }

    pub(crate) async fn files_tied_to(&self, subject: &Subjects) -> Result<Vec<String>, Error> {
        let select = sqlx::query_scalar(
            "SELECT DISTINCT parent FROM responses WHERE parent IS NOT NULL AND place = $1 AND replace(subjects, $2, '') <> subjects",
        );
        Ok(select.bind(TIE).bind(subject.stored()).fetch_all(&self.readers.for_scan()).await?)
    }

    /// Of a file whose parts have no remarks.
    pub async fn file_size(&self, file: &str) -> Result<u64, Error> {
        let select = sqlx::query_scalar::<_, i64>(
            "SELECT CAST(COALESCE(SUM(size - $2), 0) AS BIGINT) FROM responses JOIN sealed USING (id) WHERE parent = $1",
        );
        Ok(select.bind(file).bind(2 * OVERHEAD_BYTES as i64).fetch_one(&self.readers).await? as u64)
    }

    /// Those that have expired or were withdrawn, or whose head was erased.
    pub(crate) async fn objects_due(&self) -> Result<Vec<String>, Error> {
        let select = sqlx::query_scalar(
            "SELECT id FROM objects WHERE expires <= $1 OR NOT EXISTS (SELECT 1 FROM sealed WHERE sealed.id = objects.id)",
        );
        Ok(select.bind(now()).fetch_all(&self.readers.for_scan()).await?)
    }

    /// An object's head and parts: their rows in `responses`, each with its size.
    pub(crate) async fn rows_of_object(&self, id: &str) -> Result<Vec<(i64, i64)>, Error> {
        let select = format!(
            "SELECT seq, COALESCE((SELECT size FROM sealed WHERE sealed.id = responses.id), 0) FROM responses
             WHERE (id = $1 OR parent = $1) AND {RESPONSE_IS_HELD} ORDER BY seq"
        );
        Ok(sqlx::query_as(AssertSqlSafe(select)).bind(id).fetch_all(&self.readers.for_scan()).await?)
    }
}

/// Once its head and its parts are emptied.
pub(crate) async fn forget(connection: &mut Connection, id: &str) -> Result<(), Error> {
    for delete in [
        "DELETE FROM answered_lines WHERE batch = $1",
        "DELETE FROM batches WHERE id = $1",
        "DELETE FROM objects WHERE id = $1",
    ] {
        sqlx::query(delete).bind(id).execute(&mut *connection).await?;
    }
    Ok(())
}
