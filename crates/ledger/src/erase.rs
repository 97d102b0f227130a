//! Removes subjects and content, and leaves a record that says so.
//!
//! Servers are told first. A server's writer reads the notices inside each transaction, so from then on it writes
//! nothing about the requests that it had begun, and the search that follows misses nothing. A server confirms once it
//! has also cleared its memory.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::AssertSqlSafe;

use crate::database::{Connection, answered, begin_write, let_writers_in, list, now};
use crate::{Checkpoint, Derived, Entry, Erasure, Error, Ledger, Subjects, objects, shares, without_secrets};

/// About how much one transaction overwrites. Requests wait for no more than that.
const CHUNK_BYTES: i64 = 2 << 20;
/// The same on a full disk, where the write-ahead log must fit in the spare space.
const SMALL_CHUNK_BYTES: i64 = 128 << 10;
/// However small a row is, its whole page is written.
const PAGE_BYTES: i64 = 4096;

/// A table whose rows can be emptied.
#[derive(Clone, Copy)]
pub(crate) enum Rows {
    Personal,
    Responses,
}

/// Rows' numbers in order, each with its size in bytes.
type Found = Vec<(i64, i64)>;

/// Erases the agent journals and session memories beside the ledger. It may block.
pub type AgentFiles = Arc<dyn Fn(&Erasure) -> Result<AgentFilesErased, String> + Send + Sync>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct AgentFilesErased {
    pub agent_runs: usize,
    pub agent_sessions: usize,
}

/// What was erased. It does not name the subject, so it can be kept.
#[derive(Debug, Serialize)]
pub struct Receipt {
    /// Whether `problems` is empty. If not, erase again once they are mended.
    pub complete: bool,
    pub records: usize,
    pub stored_responses: usize,
    #[serde(flatten)]
    pub files: AgentFilesErased,
    /// The datasets that hold what was erased, and the adapters that learnt from it. They are the operator's to replace.
    #[serde(flatten)]
    pub derived: Derived,
    /// Running servers that have cleared their memory.
    pub servers_cleared: usize,
    /// Running servers that gave no answer. Each clears its memory when it can.
    pub servers_silent: usize,
    pub problems: Vec<String>,
    /// The erasure's own record, signed. An erasure by age that found nothing has none.
    pub checkpoint: Option<Checkpoint>,
}

/// The part of an erasure's record that says which records may lack their subject and content.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Scope {
    pub before: Option<Timestamp>,
    /// First and last, both included.
    pub ranges: Vec<(i64, i64)>,
}

impl Scope {
    fn of(erasure: &Erasure, rows: &Found) -> Self {
        match erasure {
            Erasure::Before(time) => Self { before: Some(*time), ranges: Vec::new() },
            Erasure::Subject(_) => {
                let runs = rows.chunk_by(|a, b| a.0 + 1 == b.0);
                Self { before: None, ranges: runs.map(|run| (run[0].0, run[run.len() - 1].0)).collect() }
            }
        }
    }
}

impl Ledger {
    /// Removes the responses, files and batches whose time is up, and frees the space of all emptied rows.
    pub async fn sweep(&self) -> Result<(), Error> {
        let objects = self.objects_due().await?;
        for id in &objects {
            self.purge_object(id).await?;
        }
        let select = sqlx::query_as(
            "SELECT seq, size FROM sealed JOIN responses USING (id)
             WHERE sealed.key_name IN (SELECT key_name FROM shares) AND expires <= $1 ORDER BY seq",
        );
        let expired: Vec<(i64, i64)> = select.bind(now()).fetch_all(&self.readers.for_scan()).await?;
        if !expired.is_empty() || !objects.is_empty() {
            let room = self.make_room();
            self.empty(Rows::Responses, &expired, room.is_some()).await?;
            self.scrub().await?;
        }
        self.reclaim().await
    }

    /// Removes a file or a batch a little at a time, its head first.
    pub(crate) async fn purge_object(&self, id: &str) -> Result<(), Error> {
        let room = self.make_room();
        self.empty(Rows::Responses, &self.rows_of_object(id).await?, room.is_some()).await?;
        answered(async {
            let mut connection = self.connect().await?;
            let mut transaction = begin_write(&mut connection).await?;
            objects::forget(&mut transaction, id).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    pub async fn erase(&self, erasure: &Erasure, actor: &str, files: &AgentFiles) -> Result<Receipt, Error> {
        let erasure = match erasure {
            Erasure::Subject(subject) => {
                Subjects::one(subject).map(|_| Erasure::Subject(without_secrets(subject).into()))?
            }
            // A time to come would excuse the removal of content that is not yet written.
            Erasure::Before(time) => Erasure::Before((*time).min(Timestamp::now())),
        };
        let signing_key = self.signing_key()?;
        let room = self.make_room();
        let (servers_cleared, servers_silent) = self.notify(&erasure).await?;
        let mut problems = Vec::new();
        if servers_silent > 0 {
            let remedy = if self.is_local { "" } else { ". One that has died counts for a minute" };
            problems.push(format!(
                "a running server has not confirmed that it cleared its memory; resume it or stop it{remedy}"
            ));
        }
        let sweep = tokio::task::spawn_blocking({
            let (files, erasure) = (files.clone(), erasure.clone());
            move || files(&erasure)
        });
        let swept = sweep.await.unwrap_or_else(|error| Err(error.to_string()));
        let files = swept.map_err(|problem| problems.push(problem)).unwrap_or_default();

        // The record comes first, so that the trail verifies at every moment, and after a crash.
        let (records, responses) = self.find(&erasure).await?;
        let is_idle = records.is_empty() && responses.is_empty() && files == AgentFilesErased::default();
        let mut checkpoint = None;
        if !is_idle || matches!(erasure, Erasure::Subject(_)) {
            let details = json!({
                "scope": Scope::of(&erasure, &records),
                "counts": {
                    "records": records.len(),
                    "stored_responses": responses.len(),
                    "agent_runs": files.agent_runs,
                    "agent_sessions": files.agent_sessions,
                },
            });
            let head = self.append(&Entry::event("erasure", actor, details)).await?;
            checkpoint = Some(Checkpoint::sign(head, signing_key));
        }
        // Before the rows that tie them, so that an erasure which is cut short finds them again.
        if let Erasure::Subject(subject) = &erasure {
            for file in self.files_tied_to(&Subjects::one(subject)?).await? {
                self.purge_object(&file).await?;
            }
        }
        self.empty(Rows::Personal, &records, room.is_some()).await?;
        self.empty(Rows::Responses, &responses, room.is_some()).await?;
        match &erasure {
            Erasure::Subject(subject) => answered(self.empty_notices(subject)).await?,
            Erasure::Before(_) => self.reclaim().await?,
        }
        if !self.scrub().await? {
            problems
                .push("another program reads the database, so its write-ahead log was not emptied".into());
        }
        // Only now, as an export may have ended while the rows were emptied.
        let derived = self.derived_from(&Vec::from_iter(records.iter().map(|(seq, _)| *seq))).await?;
        Ok(Receipt {
            complete: problems.is_empty(),
            records: records.len(),
            stored_responses: responses.len(),
            files,
            derived,
            servers_cleared,
            servers_silent,
            problems,
            checkpoint,
        })
    }

    /// The rows of `personal` and of `responses`.
    async fn find(&self, erasure: &Erasure) -> Result<(Found, Found), Error> {
        let records = "SELECT seq, CAST(COALESCE(octet_length(content), 0) AS BIGINT) FROM personal";
        let responses = "SELECT seq, COALESCE(size, 0) + COALESCE(octet_length(responses.input), 0)
                             + COALESCE(octet_length(responses.response), 0)
                         FROM responses LEFT JOIN sealed USING (id)";
        let [records, responses] = match erasure {
            Erasure::Subject(subject) => {
                let needle = Subjects::one(subject)?;
                [records, responses]
                    .map(|select| format!("{select} WHERE replace(subjects, $1, '') <> subjects ORDER BY seq"))
                    .map(|sql| sqlx::query_as(AssertSqlSafe(sql)).bind(needle.stored().map(str::to_owned)))
            }
            Erasure::Before(time) => [
                format!("{records} JOIN records USING (seq) WHERE salt IS NOT NULL AND time < $1 ORDER BY seq"),
                format!(
                    "{responses} WHERE time < $1 AND (responses.response IS NOT NULL OR salt IS NOT NULL) ORDER BY seq"
                ),
            ]
            .map(|sql| sqlx::query_as(AssertSqlSafe(sql)).bind(time.as_millisecond())),
        };
        let readers = self.readers.for_scan();
        Ok((records.fetch_all(&readers).await?, responses.fetch_all(&readers).await?))
    }

    pub(crate) async fn empty(
        &self,
        table: Rows,
        mut rows: &[(i64, i64)],
        is_disk_full: bool,
    ) -> Result<(), Error> {
        let chunk_bytes = if is_disk_full { SMALL_CHUNK_BYTES } else { CHUNK_BYTES };
        let mut connection = self.connect().await?;
        while !rows.is_empty() {
            let (mut seqs, mut num_bytes) = (Vec::new(), 0);
            while num_bytes < chunk_bytes
                && let Some((seq, size)) = rows.split_off_first()
            {
                seqs.push(*seq);
                num_bytes += size + PAGE_BYTES;
            }
            if is_disk_full {
                self.scrub().await?;
            }
            answered(empty_chunk(&mut connection, table, &seqs)).await?;
            let_writers_in().await;
        }
        Ok(())
    }

    async fn empty_notices(&self, subject: &str) -> Result<(), Error> {
        let mut connection = self.connect().await?;
        let mut transaction = begin_write(&mut connection).await?;
        let update = sqlx::query("UPDATE notices SET subject = NULL WHERE subject = $1").bind(subject);
        update.execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }
}

async fn empty_chunk(connection: &mut Connection, table: Rows, seqs: &[i64]) -> Result<(), Error> {
    let mut transaction = begin_write(connection).await?;
    match table {
        Rows::Personal => {
            let update = format!(
                "UPDATE personal SET salt = NULL, subjects = NULL, content = NULL WHERE seq IN ({})",
                list(seqs)
            );
            sqlx::query(AssertSqlSafe(update)).persistent(false).execute(&mut *transaction).await?;
        }
        Rows::Responses => shares::discard(&mut transaction, seqs).await?,
    }
    Ok(transaction.commit().await?)
}
