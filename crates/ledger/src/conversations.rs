//! Conversations. Each is one row of `responses` at a time, which the next version replaces, so erasure, retention and
//! expiry take a conversation whole.

use serde::Deserialize;
use serde_json::value::RawValue;
use sqlx::{Any, Executor};

use crate::database::{Connection, now, timestamp};
use crate::responses::{self, being_erased};
use crate::{ConversationEdit, Edit, Error, Ledger, SealedResponse, Secret, StoredResponse, Subjects};

async fn read(
    database: impl Executor<'_, Database = Any>,
    id: &str,
    secret: &Secret,
) -> Result<Option<StoredResponse>, Error> {
    let select = sqlx::query_as::<_, (String, i64, Option<String>, Vec<u8>, Vec<u8>, Vec<u8>)>(
        "SELECT responses.key_name, time, subjects, salt, sealed.input, sealed.response
         FROM responses JOIN sealed USING (id)
         WHERE parent = $1 AND place = 0 AND salt IS NOT NULL AND (expires IS NULL OR expires > $2)",
    );
    let row = select.bind(id).bind(now()).fetch_optional(database).await?;
    Ok(row.and_then(|(key, time, subjects, salt, input, response)| {
        let salt = salt.try_into().ok()?;
        let open = |label, sealed| String::from_utf8(secret.open(&salt, label, sealed)?).ok();
        Some(StoredResponse {
            id: id.to_owned(),
            key,
            time: timestamp(time).ok()?,
            subjects: Subjects::from_stored(subjects),
            input: open("input", input)?,
            response: open("response", response)?,
        })
    }))
}

/// Removes the present version, and gives the next. One that was deleted or erased meanwhile has none.
pub(crate) async fn take_edited(
    connection: &mut Connection,
    ConversationEdit { id, secret, subjects, is_readable, edit, .. }: &ConversationEdit,
) -> Result<Option<SealedResponse>, Error> {
    let Some(mut version) = read(&mut *connection, id, secret).await? else { return Ok(None) };
    if version.subjects.contains_any(&being_erased(&mut *connection).await?) {
        return Ok(None);
    }
    version.subjects.extend(subjects);
    match edit {
        Edit::Append(more) => version.input = list(items(&version.input)?.into_iter().chain(items(more)?)),
        Edit::RemoveItem(unwanted) => {
            version.input = list(items(&version.input)?.into_iter().filter(|item| !has_id(item, unwanted)))
        }
        Edit::Describe(description) => version.response.clone_from(description),
    }
    responses::delete(connection, id).await?;
    Ok(Some(version.seal_version(secret, *is_readable)))
}

fn items(list: &str) -> Result<Vec<&RawValue>, Error> {
    serde_json::from_str(list).map_err(Error::damaged)
}

fn list<'a>(items: impl Iterator<Item = &'a RawValue>) -> String {
    format!("[{}]", Vec::from_iter(items.map(RawValue::get)).join(","))
}

fn has_id(item: &RawValue, id: &str) -> bool {
    #[derive(Deserialize)]
    struct Item {
        id: String,
    }

    serde_json::from_str::<Item>(item.get()).is_ok_and(|item| item.id == id)
}

impl Ledger {
    /// A wrong secret finds nothing, like a wrong key.
    pub async fn conversation(
        &self,
        key: &str,
        id: &str,
        secret: &Secret,
    ) -> Result<Option<StoredResponse>, Error> {
        let found = read(&self.readers, id, secret).await?.filter(|found| found.key == key);
        let erased = being_erased(&self.readers).await?;
        Ok(found.filter(|found| !found.subjects.contains_any(&erased)))
    }
}
