//! The adapters that are added, replaced and removed while servers run, beside those of their command lines.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::database::{Connection, answered, begin_write};
use crate::versions::{self, Definition, Edit, Histories, Version};
use crate::{DatasetId, Error, Ledger, adapter_files};

/// How many undos find their version's files. Older ones are deleted, as each may take hundreds of megabytes.
const NUM_UNDOS: usize = 3;

/// What a name serves. Without one, it serves what the command line gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// The digest of its files. `None` if it was removed.
    pub files: Option<String>,
    /// The fingerprint of what a server's command line gave: the adapter of this name, or else the base model. The
    /// version holds only for servers whose command lines give the same. `None` if no server was asked.
    pub replaces: Option<String>,
    /// What it was trained on.
    pub dataset: Option<DatasetId>,
}

impl Definition for Adapter {
    const KIND: &'static str = "adapter";
    const LISTED_BY: &'static str = "pavio adapters list";
}

pub enum AdapterChange {
    /// It adds or removes.
    Set(Adapter),
    Undo,
    /// Removes it, and deletes the files of all its versions.
    Purge,
}

pub fn check_adapter_name(name: &str) -> Result<(), Error> {
    versions::check_name::<Adapter>(name, "- _ . : / @")
}

fn files_of(version: &Version<Adapter>) -> Option<&str> {
    version.definition.as_ref()?.files.as_deref()
}

/// The files that are served, or that an undo may need, under any name but `but_for`.
fn needed<'a>(histories: &'a Histories<Adapter>, but_for: Option<&str>) -> BTreeSet<&'a str> {
    let kept = histories.iter().filter(|(name, _)| Some(name.as_str()) != but_for);
    kept.flat_map(|(_, history)| history.way_back().take(1 + NUM_UNDOS)).filter_map(files_of).collect()
}

async fn apply(
    connection: &mut Connection,
    name: &str,
    change: &AdapterChange,
    actor: &str,
) -> Result<Version<Adapter>, Error> {
    let mut edit = Edit::<Adapter>::begin(connection, name, actor).await?;
    let version = match change {
        AdapterChange::Set(adapter) => {
            let event = if adapter.files.is_some() { "adapter_loaded" } else { "adapter_unloaded" };
            edit.set(connection, event, Some(adapter.clone())).await?
        }
        AdapterChange::Undo => edit.undo(connection, "adapter_undone").await?,
        AdapterChange::Purge if !edit.histories.contains_key(name) => {
            return Err(versions::unknown::<Adapter>(name));
        }
        AdapterChange::Purge => {
            let replaces = edit.current().and_then(|adapter| adapter.replaces.clone());
            edit.set(connection, "adapter_purged", Some(Adapter { replaces, ..Adapter::default() })).await?
        }
    };
    if let Some(files) = files_of(&version)
        && !adapter_files::exist(connection, files).await?
    {
        return Err(adapter_files::gone());
    }
    let needed = needed(&edit.histories, matches!(change, AdapterChange::Purge).then_some(name));
    let own = BTreeSet::from_iter(edit.histories[name].0.iter().filter_map(files_of));
    for files in own.difference(&needed) {
        adapter_files::delete(connection, files).await?;
    }
    Ok(version)
}

impl Ledger {
    pub async fn change_adapter(
        &self,
        name: &str,
        change: AdapterChange,
        actor: &str,
    ) -> Result<Version<Adapter>, Error> {
        let _room = self.make_room();
        let version = answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let version = apply(&mut transaction, name, &change, actor).await?;
            transaction.commit().await?;
            Ok::<_, Error>(version)
        })
        .await?;
        if matches!(change, AdapterChange::Purge) && !self.scrub().await? {
            let message = "it is removed, but another program reads the database, so its files are still in the \
                           write-ahead log; purge it again";
            return Err(Error::Invalid(message.into()));
        }
        Ok(version)
    }

    /// Deletes files that were stored for a version which was then refused, unless another has them too.
    pub async fn discard_adapter_files(&self, digest: &str) -> Result<(), Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            if !needed(&versions::histories(&mut *transaction).await?, None).contains(digest) {
                adapter_files::delete(&mut transaction, digest).await?;
            }
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// Leaves every name to the servers' command lines.
    pub async fn reset_adapters(&self, actor: &str) -> Result<(), Error> {
        let _room = self.make_room();
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            for (name, history) in versions::histories::<Adapter>(&mut *transaction).await? {
                if history.latest().definition.is_some() {
                    let mut edit = Edit::<Adapter>::begin(&mut transaction, &name, actor).await?;
                    edit.set(&mut transaction, "adapter_reset", None).await?;
                }
            }
            Ok(transaction.commit().await?)
        })
        .await
    }
}
