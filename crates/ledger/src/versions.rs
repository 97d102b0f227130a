//! What an operator names and then changes: a route, an adapter or a dataset. A change adds a version, and rewrites none.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use sqlx::{Any, Executor, Row as _};

use crate::chain::Chain;
use crate::database::{Connection, Row, now, timestamp};
use crate::{Entry, Error, Ledger};

pub const MAX_NAME_BYTES: usize = 128;

/// What a version holds.
pub trait Definition: Serialize + DeserializeOwned + Clone + Send {
    /// As a message calls it, and as the table does.
    const KIND: &'static str;
    /// The command that shows the names in use.
    const LISTED_BY: &'static str;
}

#[derive(Clone, Debug, Serialize)]
pub struct Version<T> {
    /// Its place among all changes.
    #[serde(skip)]
    pub seq: i64,
    pub name: String,
    /// From 1, for each name.
    pub version: i64,
    /// `None` for a deletion.
    #[serde(flatten)]
    pub definition: Option<T>,
    /// The version that an undo of this one restores.
    pub previous: Option<i64>,
    pub time: Timestamp,
    pub actor: String,
}

impl<T> Version<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Version<U> {
        let Self { seq, name, version, definition, previous, time, actor } = self;
        Version { seq, name, version, definition: definition.map(change), previous, time, actor }
    }
}

impl<T: Definition> Version<T> {
    fn read(row: &Row) -> Result<Self, Error> {
        let definition = row.try_get::<Option<&str>, _>("definition")?.map(serde_json::from_str);
        Ok(Self {
            seq: row.try_get("seq")?,
            name: row.try_get("name")?,
            version: row.try_get("version")?,
            definition: definition.transpose().map_err(Error::damaged)?,
            previous: row.try_get("previous")?,
            time: timestamp(row.try_get("time")?)?,
            actor: row.try_get("actor")?,
        })
    }
}

/// One name's versions, oldest first. It has at least one.
#[derive(Clone, Debug)]
pub struct History<T>(pub Vec<Version<T>>);

impl<T> History<T> {
    pub fn latest(&self) -> &Version<T> {
        self.0.last().expect("a history has a version")
    }

    pub fn get(&self, version: i64) -> Option<&Version<T>> {
        self.0.get(usize::try_from(version - 1).ok()?)
    }

    /// The latest, and then what each further undo would restore.
    pub fn way_back(&self) -> impl Iterator<Item = &Version<T>> {
        std::iter::successors(Some(self.latest()), |version| self.get(version.previous?))
    }
}

/// By name.
pub type Histories<T> = BTreeMap<String, History<T>>;

pub(crate) async fn histories<T: Definition>(
    database: impl Executor<'_, Database = Any>,
) -> Result<Histories<T>, Error> {
    let select = sqlx::query("SELECT * FROM versions WHERE kind = $1 ORDER BY seq").bind(T::KIND);
    let mut histories = Histories::new();
    for row in select.fetch_all(database).await? {
        let version = Version::read(&row)?;
        histories.entry(version.name.clone()).or_insert(History(Vec::new())).0.push(version);
    }
    Ok(histories)
}

pub(crate) fn unknown<T: Definition>(name: &str) -> Error {
    Error::UnknownName { kind: T::KIND, name: name.to_owned(), listed_by: T::LISTED_BY }
}

/// `marks` may stand in it, beside letters and digits.
pub(crate) fn check_name<T: Definition>(name: &str, marks: &str) -> Result<(), Error> {
    let is_allowed = |c: char| c.is_alphanumeric() || c != ' ' && marks.contains(c);
    let starts_well = name.starts_with(|c: char| c.is_alphanumeric() || c == '*');
    if name.len() <= MAX_NAME_BYTES && starts_well && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the {}'s name has up to {MAX_NAME_BYTES} bytes: a letter or digit, then those or {marks}",
        T::KIND
    )))
}

/// One change to one name, inside a write transaction.
pub(crate) struct Edit<'a, T> {
    name: &'a str,
    actor: &'a str,
    /// Of all names, as the change leaves them.
    pub histories: Histories<T>,
}

impl<'a, T: Definition> Edit<'a, T> {
    pub async fn begin(connection: &mut Connection, name: &'a str, actor: &'a str) -> Result<Self, Error> {
        Ok(Self { name, actor, histories: histories(connection).await? })
    }

    pub fn current(&self) -> Option<&T> {
        self.histories.get(self.name)?.latest().definition.as_ref()
    }

    /// `event` is the kind of its record.
    pub async fn set(
        &mut self,
        connection: &mut Connection,
        event: &'static str,
        definition: Option<T>,
    ) -> Result<Version<T>, Error> {
        let previous = self.histories.get(self.name).map(|history| history.latest().version);
        self.add(connection, event, definition, previous).await
    }

    /// Each undo goes one further back.
    pub async fn undo(
        &mut self,
        connection: &mut Connection,
        event: &'static str,
    ) -> Result<Version<T>, Error> {
        let history = self.histories.get(self.name).ok_or_else(|| unknown::<T>(self.name))?;
        let restored = history.way_back().nth(1).cloned().ok_or_else(|| {
            Error::Invalid(format!(
                "the {} `{}` is as it first was, so there is nothing to undo",
                T::KIND,
                self.name
            ))
        })?;
        self.add(connection, event, restored.definition, restored.previous).await
    }

    async fn add(
        &mut self,
        connection: &mut Connection,
        event: &'static str,
        definition: Option<T>,
        previous: Option<i64>,
    ) -> Result<Version<T>, Error> {
        let seq = last_change(&mut *connection).await? + 1;
        let versions = &mut self.histories.entry(self.name.to_owned()).or_insert(History(Vec::new())).0;
        let (name, actor) = (self.name.to_owned(), self.actor.to_owned());
        let (number, time) = (versions.len() as i64 + 1, timestamp(now())?);
        sqlx::query(
            "INSERT INTO versions (seq, kind, name, version, definition, previous, time, actor)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
        )
        .bind(seq)
        .bind(T::KIND)
        .bind(&name)
        .bind(number)
        .bind(definition.as_ref().map(|definition| json!(definition).to_string()))
        .bind(previous)
        .bind(time.as_millisecond())
        .bind(&actor)
        .execute(&mut *connection)
        .await?;
        let details = json!({"name": name, "version": number, T::KIND: definition});
        Chain::append_one(connection, &Entry::event(event, &actor, details)).await?;
        let version = Version { seq, name, version: number, definition, previous, time, actor };
        versions.push(version.clone());
        Ok(version)
    }
}

async fn last_change(database: impl Executor<'_, Database = Any>) -> Result<i64, Error> {
    Ok(sqlx::query_scalar("SELECT COALESCE(MAX(seq), 0) FROM versions").fetch_one(database).await?)
}

impl Ledger {
    /// It grows with every change, so a server that asks for it knows whether what it has read still holds.
    pub async fn last_change(&self) -> Result<i64, Error> {
        last_change(&self.readers).await
    }

    pub async fn histories<T: Definition>(&self) -> Result<Histories<T>, Error> {
        histories(&self.readers).await
    }

    pub async fn history<T: Definition>(&self, name: &str) -> Result<History<T>, Error> {
        self.histories().await?.remove(name).ok_or_else(|| unknown::<T>(name))
    }
}
