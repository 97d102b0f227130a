use std::fs;

use pavio_ledger::{Checkpoint, Erasure};

use crate::{Fixture, Site, either, said};

async fn ten_records() -> Fixture {
    let test = Fixture::new().await;
    test.record_all((1..=10).map(|i| said(i, &format!("person {i}"), "hello"))).await;
    test
}

async fn fault(test: &Fixture, checkpoints: &[Checkpoint]) -> Option<String> {
    let verdict = test.ledger.verify(checkpoints).await.unwrap();
    assert_eq!(verdict.ok, verdict.fault.is_none());
    verdict.fault.map(|fault| fault.message)
}

/// Cuts the trail after record `seq`, and covers the tracks.
async fn cut(test: &Fixture, seq: i64) {
    test.sql(&format!(
        "DELETE FROM records WHERE seq > {seq}; DELETE FROM personal WHERE seq > {seq};
         UPDATE head SET seq = {seq}, hash = (SELECT hash FROM records WHERE seq = {seq})"
    ))
    .await;
}

#[tokio::test]
async fn each_kind_of_change_names_the_first_record() {
    let changed = [
        "time = time + 1",
        "kind = 'export'",
        "id = 'other'",
        "key_name = ''",
        "run = 'r'",
        "details = replace(details, 'completed', 'refused')",
        either("details = CAST(x'ff' AS TEXT)", "details = 'not JSON'"),
        "commitment = NULL",
        "hash = commitment",
    ]
    .map(|set| (format!("UPDATE records SET {set} WHERE seq IN (4, 7)"), "record 4 was changed"));
    let personal =
        ["content = '{}'", "content = NULL", "subjects = 'x'", "salt = NULL", "salt = substr(salt, 2)"].map(
            |set| (format!("UPDATE personal SET {set} WHERE seq = 4"), "record 4 had its subject or content"),
        );
    let others = [
        ("DELETE FROM records WHERE seq = 4", "record 4 was removed"),
        ("DELETE FROM records WHERE seq = 1", "record 1 was removed"),
        ("DELETE FROM records WHERE seq > 8", "record 9 was removed"),
        ("DELETE FROM records", "record 1 was removed"),
        ("DELETE FROM personal WHERE seq = 4", "record 4 lost its subject or content"),
        ("DELETE FROM head", "the trail's head is missing"),
        ("UPDATE head SET hash = (SELECT commitment FROM records WHERE seq = 1)", "record 10 was changed"),
        ("UPDATE head SET seq = 9, hash = (SELECT hash FROM records WHERE seq = 9)", "record 10 lies past"),
        ("INSERT INTO records SELECT 0, time, kind, id, '', '', '', NULL, hash FROM records LIMIT 1", "record 0 was added"),
        (
            "UPDATE records SET seq = -seq WHERE seq IN (4, 5); UPDATE records SET seq = 9 + seq WHERE seq < 0",
            "record 4 was changed",
        ),
    ]
    .map(|(sql, expected)| (sql.to_owned(), expected));
    for (sql, expected) in changed.into_iter().chain(personal).chain(others) {
        let test = ten_records().await;
        assert_eq!(fault(&test, &[]).await, None);
        test.sql(&sql).await;
        let fault = fault(&test, &[]).await.unwrap_or_default();
        assert!(fault.starts_with(expected), "{sql}: {fault}");
    }
}

#[tokio::test]
async fn an_erasure_excuses_only_what_it_erased() {
    let test = ten_records().await;
    test.erase(Erasure::Subject("person 3".into())).await;
    assert_eq!(fault(&test, &[]).await, None);
    test.sql("DELETE FROM personal WHERE seq = 4").await;
    assert!(fault(&test, &[]).await.unwrap().starts_with("record 4 lost"));
    test.sql("UPDATE records SET details = replace(details, '[3,3]', '[3,4]')").await;
    assert_eq!(fault(&test, &[]).await.unwrap(), "record 11 was changed");
}

#[tokio::test]
async fn only_a_checkpoint_shows_a_careful_cut_or_rewrite() {
    let test = ten_records().await;
    let first = test.ledger.checkpoint().await.unwrap();
    test.record_all((11..=15).map(|i| said(i, "ana", "hello"))).await;
    let checkpoints = [test.ledger.checkpoint().await.unwrap(), first];
    test.record_all([said(16, "ana", "hello")]).await;
    assert_eq!(fault(&test, &checkpoints).await, None);

    cut(&test, 12).await;
    assert_eq!(fault(&test, &[]).await, None);
    assert!(fault(&test, &checkpoints).await.unwrap().starts_with("record 13 was removed"));
    test.record_all((13..=20).map(|i| said(i, "ana", "forged"))).await;
    assert_eq!(fault(&test, &[]).await, None);
    assert!(fault(&test, &checkpoints).await.unwrap().starts_with("record 11 or a later one up to 15"));
}

#[tokio::test]
async fn a_rollback_to_an_older_copy_is_caught() {
    let test = ten_records().await;
    let copy = Site::new().await;
    let folder = copy.folder.path().join("ledger");
    fs::create_dir(&folder).unwrap();
    fs::copy(test.site.folder.path().join("ledger/signing.key"), folder.join("signing.key")).unwrap();
    if crate::postgres().is_some() {
        let mut restore = std::process::Command::new("bash");
        restore.args([
            "-o",
            "pipefail",
            "-c",
            r#"pg_dump "$0" | psql --quiet "$1""#,
            &test.site.url,
            &copy.url,
        ]);
        assert!(restore.output().unwrap().status.success());
    } else {
        test.sql(&format!("VACUUM INTO '{}'", folder.join("ledger.db").display())).await;
    }
    test.record_all([said(11, "ana", "hello")]).await;
    let checkpoint = test.ledger.checkpoint().await.unwrap();
    let fault = fault(&Fixture::open(copy).await, &[checkpoint]).await.unwrap();
    assert!(fault.starts_with("record 11 was removed, or the ledger was rolled back"), "{fault}");
}

#[tokio::test]
async fn a_changed_or_foreign_checkpoint_is_refused() {
    let test = ten_records().await;
    let text = serde_json::to_string(&test.ledger.checkpoint().await.unwrap()).unwrap();
    let saved = Checkpoint::parse_all(&format!("\u{feff}{text}\r\n\r\n{text}\r\n")).unwrap();
    assert_eq!((saved.len(), fault(&test, &saved).await), (2, None));
    let changed = Checkpoint::parse_all(&text.replace("\"seq\":10", "\"seq\":9")).unwrap();
    assert!(fault(&test, &changed).await.unwrap().contains("signature does not match"));
    assert!(fault(&ten_records().await, &saved).await.unwrap().contains("another key"));
    assert!(Checkpoint::parse_all("\n").is_err() && Checkpoint::parse_all("{}").is_err());
}
