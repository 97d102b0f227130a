//! Which records went into which dataset, and which adapters came from it. The ledger keeps none of a dataset's text.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use crate::database::{answered, begin_write, list};
use crate::versions::{self, Definition, Edit, Version};
use crate::{Adapter, Error, Ledger};

const ROWS_PER_STATEMENT: usize = 2000;

/// One export. Exporting under the same name again makes the next version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dataset {
    /// The model that answered.
    pub model: Option<String>,
    /// In the file for training.
    pub conversations: usize,
    pub held_out_conversations: usize,
    pub records: usize,
    /// Of the file for training.
    pub sha256: String,
}

impl Definition for Dataset {
    const KIND: &'static str = "dataset";
    const LISTED_BY: &'static str = "pavio dataset list";
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DatasetId {
    pub name: String,
    pub version: i64,
}

impl fmt::Display for DatasetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.version)
    }
}

impl Version<Dataset> {
    pub fn id(&self) -> DatasetId {
        DatasetId { name: self.name.clone(), version: self.version }
    }
}

/// A record whose content is in a dataset.
pub struct Member {
    pub seq: i64,
    pub is_held_out: bool,
}

/// What was made from records that are erased. The erasure does not reach it.
#[derive(Debug, Default, Serialize)]
pub struct Derived {
    pub datasets: Vec<TouchedDataset>,
    pub adapters: Vec<TrainedAdapter>,
}

#[derive(Debug, Serialize)]
pub struct TouchedDataset {
    #[serde(flatten)]
    pub id: DatasetId,
    /// Those of its records that are erased.
    pub records: i64,
    /// Those of them that were only held out, so that no adapter learnt from them.
    pub held_out_records: i64,
}

#[derive(Debug, Serialize)]
pub struct TrainedAdapter {
    pub name: String,
    pub version: i64,
    pub dataset: DatasetId,
}

pub fn check_dataset_name(name: &str) -> Result<(), Error> {
    versions::check_name::<Dataset>(name, "- _ .")
}

impl Ledger {
    /// It fails if a member has been erased since it was read. An erasure that comes later finds the dataset.
    pub async fn add_dataset(
        &self,
        name: &str,
        dataset: Dataset,
        members: &[Member],
        actor: &str,
    ) -> Result<Version<Dataset>, Error> {
        check_dataset_name(name)?;
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            let mut edit = Edit::begin(&mut transaction, name, actor).await?;
            let added = edit.set(&mut transaction, "dataset_exported", Some(dataset)).await?;
            for is_held_out in [false, true] {
                let seqs = Vec::from_iter(
                    members.iter().filter(|it| it.is_held_out == is_held_out).map(|it| it.seq),
                );
                for seqs in seqs.chunks(ROWS_PER_STATEMENT) {
                    let insert = format!(
                        "INSERT INTO dataset_records (dataset, version, record, held_out)
                         SELECT $1, $2, seq, $3 FROM personal WHERE seq IN ({}) AND salt IS NOT NULL",
                        list(seqs)
                    );
                    let insert = sqlx::query(AssertSqlSafe(insert)).bind(name).bind(added.version);
                    let inserted = insert.bind(i64::from(is_held_out)).execute(&mut *transaction).await?;
                    if inserted.rows_affected() != seqs.len() as u64 {
                        return Err(Error::Invalid(
                            "a record was erased during the export; run it again".into(),
                        ));
                    }
                }
            }
            transaction.commit().await?;
            Ok(added)
        })
        .await
    }

    /// `text` is NAME for the latest version, or NAME@VERSION.
    pub async fn find_dataset(&self, text: &str) -> Result<DatasetId, Error> {
        let (name, version) =
            text.split_once('@').map_or((text, None), |(name, version)| (name, Some(version)));
        let history = self.history::<Dataset>(name).await?;
        let found = version.map_or(Some(history.latest()), |version| history.get(version.parse().ok()?));
        found.map(Version::id).ok_or_else(|| versions::unknown::<Dataset>(text))
    }

    /// What was made from any record that has been erased.
    pub async fn derived_from_erased(&self) -> Result<Derived, Error> {
        self.derived_where(["record IN (SELECT seq FROM personal WHERE salt IS NULL)".to_owned()]).await
    }

    pub(crate) async fn derived_from(&self, records: &[i64]) -> Result<Derived, Error> {
        let conditions = records.chunks(ROWS_PER_STATEMENT).map(|seqs| format!("record IN ({})", list(seqs)));
        self.derived_where(Vec::from_iter(conditions)).await
    }

    async fn derived_where(&self, conditions: impl IntoIterator<Item = String>) -> Result<Derived, Error> {
        let mut touched = BTreeMap::<DatasetId, (i64, i64)>::new();
        for condition in conditions {
            let select = format!(
                "SELECT dataset, version, COUNT(*), CAST(SUM(held_out) AS BIGINT) FROM dataset_records
                 WHERE {condition} GROUP BY dataset, version"
            );
            let rows: Vec<(String, i64, i64, i64)> =
                sqlx::query_as(AssertSqlSafe(select)).fetch_all(&self.readers.for_scan()).await?;
            for (name, version, num_records, num_held_out) in rows {
                let counts = touched.entry(DatasetId { name, version }).or_default();
                *counts = (counts.0 + num_records, counts.1 + num_held_out);
            }
        }
        // Two exports with the same bytes are one to an adapter, whichever it names.
        let exports = self.histories::<Dataset>().await?;
        let digest =
            |id: &DatasetId| Some(&exports.get(&id.name)?.get(id.version)?.definition.as_ref()?.sha256);
        let in_training = touched.iter().filter(|(_, (all, held_out))| all > held_out);
        let learnt = Vec::from_iter(in_training.map(|(id, _)| digest(id)));
        let was_learnt = |id: &DatasetId| learnt.contains(&digest(id));
        let versions = self.histories::<Adapter>().await?.into_values().flat_map(|history| history.0);
        let adapters = versions.filter_map(|Version { name, version, definition, .. }| {
            Some(TrainedAdapter { name, version, dataset: definition?.dataset.filter(was_learnt)? })
        });
        let adapters = adapters.collect();
        let datasets = touched.into_iter().map(|(id, (records, held_out_records))| TouchedDataset {
            id,
            records,
            held_out_records,
        });
        Ok(Derived { datasets: datasets.collect(), adapters })
    }
}
