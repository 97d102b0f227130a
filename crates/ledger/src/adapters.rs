//! What the admin routes did to adapters, which a server does again when it starts.

use serde_json::json;

use crate::chain::Chain;
use crate::database::{answered, begin_write};
use crate::{Entry, Error, Ledger};

/// The last change to one name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdapterChange {
    pub name: String,
    /// The fingerprint of what the command line gave: the adapter of this name, or else the base model. The change
    /// holds only while it gives the same.
    pub replaces: String,
    /// `None` if it was unloaded.
    pub loaded: Option<AdapterVersion>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdapterVersion {
    /// Inside the server's adapter folder.
    pub path: String,
    pub fingerprint: String,
}

impl Ledger {
    pub async fn adapter_changes(&self) -> Result<Vec<AdapterChange>, Error> {
        let select = sqlx::query_as("SELECT name, replaces, path, fingerprint FROM adapters ORDER BY name");
        let rows: Vec<(String, String, Option<String>, Option<String>)> =
            select.fetch_all(&self.readers).await?;
        let changes = rows.into_iter().map(|(name, replaces, path, fingerprint)| AdapterChange {
            name,
            replaces,
            loaded: path.zip(fingerprint).map(|(path, fingerprint)| AdapterVersion { path, fingerprint }),
        });
        Ok(changes.collect())
    }

    /// Saves the changes, each with its record, all or none.
    pub async fn change_adapters(&self, changes: &[(AdapterChange, Entry)]) -> Result<(), Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            for (AdapterChange { name, replaces, loaded }, entry) in changes {
                sqlx::query(
                    "INSERT INTO adapters (name, replaces, path, fingerprint) VALUES ($1, $2, $3, $4)
                     ON CONFLICT (name) DO UPDATE SET replaces = $2, path = $3, fingerprint = $4",
                )
                .bind(name)
                .bind(replaces)
                .bind(loaded.as_ref().map(|it| it.path.clone()))
                .bind(loaded.as_ref().map(|it| it.fingerprint.clone()))
                .execute(&mut *transaction)
                .await?;
                Chain::append_one(&mut transaction, entry).await?;
            }
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// Forgets every change, so that servers start with the adapters of their command lines.
    pub async fn reset_adapters(&self, actor: &str) -> Result<(), Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let delete = sqlx::query_scalar("DELETE FROM adapters RETURNING name");
            let names: Vec<String> = delete.fetch_all(&mut *transaction).await?;
            if !names.is_empty() {
                let entry = Entry::event("adapters_reset", actor, json!({"names": names}));
                Chain::append_one(&mut transaction, &entry).await?;
            }
            Ok(transaction.commit().await?)
        })
        .await
    }
}
