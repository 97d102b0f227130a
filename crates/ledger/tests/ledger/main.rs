//! The ledger on real files. Tampering goes around the crate, in plain SQL.

mod budgets;
mod erasure;
mod keys;
mod redaction;
mod tampering;
mod trail;

use std::fs;
use std::sync::Arc;

use pavio_ledger::{
    AgentFilesErased, Entry, Erasure, Filter, Ledger, Outcome, Receipt, Record, Recorder, Request, Subjects,
};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};
use tempfile::TempDir;

struct Fixture {
    folder: TempDir,
    ledger: Ledger,
    recorder: Recorder,
}

impl Fixture {
    async fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap()).await
    }

    async fn open(folder: TempDir) -> Self {
        let ledger = Ledger::open(folder.path()).await.unwrap();
        let recorder = Recorder::start(&ledger, "http://first").await.unwrap();
        Self { folder, ledger, recorder }
    }

    async fn connect(&self) -> SqliteConnection {
        let options = SqliteConnectOptions::new().filename(self.folder.path().join("ledger/ledger.db"));
        options.connect().await.unwrap()
    }

    async fn sql(&self, sql: &str) {
        let mut connection = self.connect().await;
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
        connection.close().await.unwrap();
    }

    async fn record_all(&self, entries: impl IntoIterator<Item = Entry>) {
        let pending = entries.into_iter().map(|entry| self.recorder.record(entry));
        futures::future::try_join_all(pending).await.unwrap();
    }

    /// With the server's confirmation given in advance.
    async fn erase(&self, erasure: Erasure) -> Receipt {
        self.recorder.heartbeat(i64::MAX).await.unwrap();
        let no_files = Arc::new(|_: &Erasure| Ok(AgentFilesErased::default())) as _;
        self.ledger.erase(&erasure, "test", &no_files).await.unwrap()
    }

    async fn newest(&self) -> Vec<Record> {
        self.ledger.list(&Filter::default(), None, 100).await.unwrap()
    }

    /// All bytes of all files, as text.
    fn bytes(&self) -> String {
        let files = fs::read_dir(self.folder.path().join("ledger")).unwrap();
        files
            .map(|file| String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).into_owned())
            .collect()
    }
}

fn completed() -> Request {
    Request { outcome: Outcome::Completed, status: Some(200), model: Some("m".into()), ..Request::default() }
}

/// A request of `subject`'s that logged `text`.
fn said(id: impl ToString, subject: &str, text: &str) -> Entry {
    let mut entry = Entry::request(id.to_string(), completed());
    entry.subjects = Subjects::one(subject).unwrap();
    entry.content = Some(serde_json::json!({"request": text}).to_string());
    entry
}
