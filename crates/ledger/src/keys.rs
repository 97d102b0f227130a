//! API keys. A key is 256 random bits, so a plain hash of it cannot be guessed back.

use std::num::NonZeroU32;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use sqlx::Row as _;

use crate::chain::Chain;
use crate::database::{Row, answered, begin_write, now, timestamp};
use crate::money::{check_amount, stored_amount};
use crate::{Entry, Error, Ledger, LogContent};

pub(crate) const PREFIX: &str = "pavio-";
const MAX_NAME_BYTES: usize = 64;
const MAX_MODELS: usize = 256;

/// What a key may do. An unknown field is refused, as a misspelt limit would be no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KeySettings {
    pub admin: bool,
    pub expires: Option<Timestamp>,
    /// Empty allows every local model and every route. An upstream's model is allowed only by its name.
    pub models: Vec<String>,
    /// Whether its requests never go to an upstream, whatever a route says.
    pub local_only: bool,
    /// Requests a minute.
    pub rate_limit: Option<NonZeroU32>,
    pub budget: Option<Decimal>,
    /// Whether the budget starts anew with each calendar month, in UTC.
    pub monthly: bool,
    /// `None` follows the server.
    pub log_content: Option<LogContent>,
}

impl KeySettings {
    /// These settings, with the fields in `changes` replaced. Null puts a field back to its default, and
    /// `monthly` goes with the budget.
    pub fn with(&self, changes: &Map<String, Value>) -> Result<Self, Error> {
        let Value::Object(mut fields) = json!(self) else { unreachable!("a struct is an object") };
        if changes.get("budget").is_some_and(Value::is_null) {
            fields.insert("monthly".into(), false.into());
        }
        for (name, value) in changes {
            let invalid = |why: String| Error::Invalid(format!("invalid `{name:.40}`: {why:.200}"));
            if value.is_null() && fields.remove(name).is_some() {
                continue;
            }
            Self::deserialize(json!({ name: value })).map_err(|error| invalid(error.to_string()))?;
            fields.insert(name.clone(), value.clone());
        }
        Self::deserialize(Value::Object(fields)).map_err(Error::damaged)
    }

    fn check(&self) -> Result<(), Error> {
        self.budget.map(check_amount).transpose()?;
        if self.monthly && self.budget.is_none() {
            return Err(Error::Invalid("`monthly` needs a `budget`".into()));
        }
        if self.models.len() > MAX_MODELS || self.models.iter().any(|name| !(1..=512).contains(&name.len())) {
            return Err(Error::Invalid(format!("`models` holds up to {MAX_MODELS} names of 1 to 512 bytes")));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Key {
    pub name: String,
    #[serde(flatten)]
    pub settings: KeySettings,
    pub created: Timestamp,
    pub revoked: Option<Timestamp>,
    /// This month if the budget is monthly, else ever.
    pub spent: Decimal,
    /// That of the first request that cost it anything.
    pub currency: Option<String>,
}

impl Key {
    pub fn is_expired(&self) -> bool {
        self.settings.expires.is_some_and(|time| time <= Timestamp::now())
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let settings: KeySettings = serde_json::from_str(row.try_get("settings")?).map_err(Error::damaged)?;
        let spent = match settings.monthly {
            false => row.try_get("spent")?,
            true if row.try_get::<&str, _>("month")? == month(Timestamp::now()) => {
                row.try_get("month_spent")?
            }
            true => "0",
        };
        Ok(Self {
            name: row.try_get("name")?,
            created: timestamp(row.try_get("created")?)?,
            revoked: row.try_get::<Option<i64>, _>("revoked")?.map(timestamp).transpose()?,
            spent: stored_amount(spent)?,
            currency: row.try_get("currency")?,
            settings,
        })
    }
}

pub(crate) fn month(time: Timestamp) -> String {
    time.strftime("%Y-%m").to_string()
}

pub(crate) async fn by_name(
    database: impl sqlx::Executor<'_, Database = sqlx::Any>,
    name: &str,
) -> Result<Key, Error> {
    let row = sqlx::query("SELECT * FROM keys WHERE name = $1").bind(name).fetch_optional(database).await?;
    Key::read(&row.ok_or_else(|| Error::UnknownKey(name.to_owned()))?)
}

fn check_name(name: &str) -> Result<(), Error> {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    if name.len() > MAX_NAME_BYTES
        || !name.starts_with(char::is_alphanumeric)
        || !name.chars().all(is_allowed)
    {
        return Err(Error::Invalid(format!(
            "a key's name has up to {MAX_NAME_BYTES} bytes: a letter or digit, then those or - _ ."
        )));
    }
    Ok(())
}

impl Ledger {
    /// Returns the key itself, which is stored nowhere. `actor` is the name of the key that asks.
    pub async fn create_key(&self, name: &str, settings: &KeySettings, actor: &str) -> Result<String, Error> {
        check_name(name)?;
        settings.check()?;
        if settings.expires.is_some_and(|time| time <= Timestamp::now()) {
            return Err(Error::Invalid("`expires` is in the past".into()));
        }
        let secret = format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()));
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let insert = sqlx::query(
                "INSERT INTO keys (name, hash, settings, created) VALUES ($1, $2, $3, $4)
                 ON CONFLICT DO NOTHING",
            );
            let insert =
                insert.bind(name).bind(Sha256::digest(&secret).to_vec()).bind(json!(settings).to_string());
            if insert.bind(now()).execute(&mut *transaction).await?.rows_affected() == 0 {
                return Err(Error::KeyExists(name.to_owned()));
            }
            let entry = Entry::event("key_created", actor, json!({"name": name, "settings": settings}));
            Chain::append_one(&mut transaction, &entry).await?;
            transaction.commit().await?;
            Ok(secret)
        })
        .await
    }

    /// Applies `changes` as [`KeySettings::with`] does.
    pub async fn update_key(
        &self,
        name: &str,
        changes: &Map<String, Value>,
        actor: &str,
    ) -> Result<Key, Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let key = by_name(&mut *transaction, name).await?;
            if key.revoked.is_some() {
                return Err(Error::Invalid(format!(
                    "the key `{name}` was revoked, which is final; make another"
                )));
            }
            let settings = key.settings.with(changes)?;
            settings.check()?;
            let update = sqlx::query("UPDATE keys SET settings = $1 WHERE name = $2");
            update.bind(json!(settings).to_string()).bind(name).execute(&mut *transaction).await?;
            let entry = Entry::event("key_updated", actor, json!({"name": name, "settings": settings}));
            Chain::append_one(&mut transaction, &entry).await?;
            let key = by_name(&mut *transaction, name).await?;
            transaction.commit().await?;
            Ok(key)
        })
        .await
    }

    /// Revoking twice changes nothing.
    pub async fn revoke_key(&self, name: &str, actor: &str) -> Result<Key, Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let update = sqlx::query("UPDATE keys SET revoked = $1 WHERE name = $2 AND revoked IS NULL");
            if update.bind(now()).bind(name).execute(&mut *transaction).await?.rows_affected() > 0 {
                Chain::append_one(
                    &mut transaction,
                    &Entry::event("key_revoked", actor, json!({"name": name})),
                )
                .await?;
            }
            let key = by_name(&mut *transaction, name).await?;
            transaction.commit().await?;
            Ok(key)
        })
        .await
    }

    pub async fn keys(&self) -> Result<Vec<Key>, Error> {
        let rows = sqlx::query("SELECT * FROM keys ORDER BY name").fetch_all(&self.readers).await?;
        rows.iter().map(Key::read).collect()
    }

    pub async fn key(&self, name: &str) -> Result<Key, Error> {
        by_name(&self.readers, name).await
    }

    /// Revoked keys count, so that revoking the last one does not open the server to all.
    pub async fn has_keys(&self) -> Result<bool, Error> {
        Ok(sqlx::query("SELECT 1 FROM keys LIMIT 1").fetch_optional(&self.readers).await?.is_some())
    }

    /// The key, even if it is revoked or expired. Nothing is cached, so a change holds from the next request.
    pub async fn find_key(&self, secret: &str) -> Result<Option<Key>, Error> {
        if !secret.starts_with(PREFIX) {
            return Ok(None);
        }
        let query = sqlx::query("SELECT * FROM keys WHERE hash = $1").bind(Sha256::digest(secret).to_vec());
        query.fetch_optional(&self.readers).await?.as_ref().map(Key::read).transpose()
    }
}
