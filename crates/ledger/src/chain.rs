//! Links records. These hashes are a stored format: a change would fail every existing ledger.
//!
//! A record's hash covers the one before it and all its own columns. What can be erased enters only as an HMAC
//! under a random salt that is erased with it, so what stays behind cannot confirm a guess.

use hmac::Mac;
use sha2::{Digest, Sha256};

use crate::database::{Connection, answered, begin_write};
use crate::seal::mac;
use crate::{Entry, Error, Ledger};

pub(crate) type Hash = [u8; 32];

const HEAD: &str = "SELECT seq, hash FROM head";

/// The columns of a record.
pub(crate) struct Link<'a> {
    pub seq: i64,
    pub time: i64,
    pub kind: &'a str,
    pub id: &'a str,
    pub key: Option<&'a str>,
    pub run: Option<&'a str>,
    pub details: &'a str,
    pub commitment: Option<&'a [u8]>,
}

impl Link<'_> {
    pub fn hash(&self, previous: &Hash) -> Hash {
        let mut hasher = Sha256::new_with_prefix(previous);
        hasher.update(self.seq.to_be_bytes());
        hasher.update(self.time.to_be_bytes());
        let texts = [Some(self.kind), Some(self.id), self.key, self.run, Some(self.details)];
        for field in texts.map(|text| text.map(str::as_bytes)).into_iter().chain([self.commitment]) {
            frame(field, |bytes| hasher.update(bytes));
        }
        hasher.finalize().into()
    }
}

pub(crate) fn commitment(salt: &[u8], subjects: Option<&str>, content: Option<&str>) -> Hash {
    let mut mac = mac(salt);
    for field in [subjects, content] {
        frame(field.map(str::as_bytes), |bytes| mac.update(bytes));
    }
    mac.finalize().into_bytes().into()
}

/// A length comes first, -1 for null, so that no two rows give the same bytes.
fn frame(field: Option<&[u8]>, mut write: impl FnMut(&[u8])) {
    write(&field.map_or(-1, |bytes| bytes.len() as i64).to_be_bytes());
    write(field.unwrap_or_default());
}

/// The end of the chain. To append, read it inside a write transaction, and save it before that commits.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Chain {
    pub seq: i64,
    pub hash: Hash,
}

impl Chain {
    pub const EMPTY: Self = Self { seq: 0, hash: [0; 32] };

    pub async fn read(connection: &mut Connection) -> Result<Self, Error> {
        Self::from_head(sqlx::query_as(HEAD).fetch_optional(connection).await?)
    }

    fn from_head(row: Option<(i64, Vec<u8>)>) -> Result<Self, Error> {
        let head = row.and_then(|(seq, hash)| Some(Self { seq, hash: hash.try_into().ok()? }));
        head.ok_or_else(|| Error::damaged("the trail's head is missing"))
    }

    /// Whether the trail has passed through this head.
    pub async fn is_stored(&self, connection: &mut Connection) -> Result<bool, Error> {
        let select = sqlx::query("SELECT 1 FROM records WHERE seq = $1 AND hash = $2");
        Ok(select.bind(self.seq).bind(&self.hash[..]).fetch_optional(connection).await?.is_some())
    }

    pub async fn append(&mut self, connection: &mut Connection, entry: &Entry) -> Result<(), Error> {
        let seq = self.seq + 1;
        let (subjects, content) = (entry.subjects.stored(), entry.content.as_deref());
        let mut committed = None;
        if subjects.or(content).is_some() {
            let salt: [u8; 32] = rand::random();
            committed = Some(commitment(&salt, subjects, content));
            let insert =
                sqlx::query("INSERT INTO personal (seq, salt, subjects, content) VALUES ($1, $2, $3, $4)");
            insert.bind(seq).bind(&salt[..]).bind(subjects).bind(content).execute(&mut *connection).await?;
        }
        let (kind, details) = entry.kind_and_details();
        let link = Link {
            seq,
            time: entry.time.as_millisecond(),
            kind,
            id: &entry.id,
            key: entry.key.as_deref(),
            run: entry.run.as_deref(),
            details: &details,
            commitment: committed.as_ref().map(Hash::as_slice),
        };
        let hash = link.hash(&self.hash);
        sqlx::query(
            "INSERT INTO records (seq, time, kind, id, key_name, run, details, commitment, hash)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
        )
        .bind(link.seq)
        .bind(link.time)
        .bind(link.kind)
        .bind(link.id)
        .bind(link.key)
        .bind(link.run)
        .bind(link.details)
        .bind(link.commitment)
        .bind(&hash[..])
        .execute(connection)
        .await?;
        *self = Self { seq, hash };
        Ok(())
    }

    pub async fn save(&self, connection: &mut Connection) -> Result<(), Error> {
        let update = sqlx::query("UPDATE head SET seq = $1, hash = $2").bind(self.seq).bind(&self.hash[..]);
        update.execute(connection).await?;
        Ok(())
    }

    pub async fn append_one(connection: &mut Connection, entry: &Entry) -> Result<Self, Error> {
        let mut chain = Self::read(connection).await?;
        chain.append(connection, entry).await?;
        chain.save(connection).await?;
        Ok(chain)
    }
}

impl Ledger {
    /// Writes one event in a transaction of its own, and gives the new head.
    pub(crate) async fn append(&self, entry: &Entry) -> Result<Chain, Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let chain = Chain::append_one(&mut transaction, entry).await?;
            transaction.commit().await?;
            Ok(chain)
        })
        .await
    }

    pub(crate) async fn head(&self) -> Result<Chain, Error> {
        Chain::from_head(sqlx::query_as(HEAD).fetch_optional(&self.readers).await?)
    }
}
