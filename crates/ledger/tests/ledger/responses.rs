use pavio_ledger::{Erasure, Lookup, Secret, Timestamp, without_secrets};

use crate::{Fixture, response, storing};

const DAY_MS: i64 = 86_400_000;

fn public_id(number: usize) -> String {
    format!("resp_{number:032x}")
}

impl Fixture {
    /// Gives the client's id.
    async fn store(&self, key: &str, number: usize, text: &str, is_readable: bool) -> String {
        let (mut stored, secret) = (response(public_id(number), "ana", text), Secret::random());
        stored.key = key.into();
        self.record_all([storing(stored, &secret, is_readable)]).await;
        secret.join(&public_id(number))
    }

    async fn fetch(&self, key: &str, id: &str) -> Option<String> {
        let lookup = Lookup { key, id, with_input: true, is_operator: false };
        self.ledger.stored_response(lookup).await.unwrap().map(|stored| stored.input)
    }

    async fn held(&self, key: &str, ids: &[String]) -> Vec<bool> {
        futures::future::join_all(ids.iter().map(async |id| self.fetch(key, id).await.is_some())).await
    }
}

/// The bytes are those of Python's `cryptography`, by the recipe in docs/governance.md:
/// `nonce + AESGCM(hmac.digest(secret, salt + b"input", "sha256")).encrypt(nonce, "Olá".encode(), None)`.
#[test]
fn the_sealed_format_is_the_documented_one() {
    let id = format!("{}sk0123456789abcdefABCDEF", public_id(1));
    let (secret, salt) = (Secret::split(&id).1.unwrap(), [7; 16]);
    let sealed = hex::decode("000102030405060708090a0b21e45dd2e55589153cd78388aaf25fed8469caea").unwrap();
    assert_eq!(secret.open(&salt, "input", sealed.clone()).unwrap(), "Olá".as_bytes());
    assert_eq!(secret.open(&salt, "response", sealed.clone()), None);
    assert_eq!(secret.open(&[8; 16], "input", sealed.clone()), None);
    assert_eq!(Secret::random().open(&salt, "input", sealed.clone()), None);
    assert!((0..sealed.len()).all(|len| secret.open(&salt, "input", sealed[..len].to_vec()).is_none()));
}

#[test]
fn a_secret_is_cut_from_any_text_even_if_it_is_not_whole() {
    let (public, id) = (public_id(1), Secret::random().join(&public_id(1)));
    let text = format!("/v1/responses/{id}?x {} msg_{}_0 {id}", &id[..id.len() - 1], &id[5..]);
    let expected = format!("/v1/responses/{public}?x {public} msg_{}_0 {public}", &public[5..]);
    assert_eq!(without_secrets(&text), expected);
    let digest = format!("sha256_{}", "ab".repeat(32));
    assert_eq!(without_secrets(&digest), digest);
}

#[tokio::test]
async fn only_the_whole_id_and_the_same_key_open_a_response() {
    let test = Fixture::new().await;
    let ids = [test.store("k", 0, "quokka", false).await, test.store("k", 1, "quokka", true).await];
    for (number, id) in ids.iter().enumerate() {
        assert_eq!(test.fetch("k", id).await.unwrap(), "quokka");
        assert_eq!(test.fetch("other", id).await, None);
        let wrong = [public_id(number), Secret::random().join(&public_id(number)), format!("{id}x")];
        assert_eq!(test.held("k", &wrong).await, [false; 3]);
        let lookup = Lookup { key: "k", id: &wrong[0], with_input: true, is_operator: true };
        assert_eq!(test.ledger.stored_response(lookup).await.unwrap().is_some(), number == 1);
    }
}

#[tokio::test]
async fn a_response_expires_after_30_days_unless_it_is_kept_readable() {
    let test = Fixture::new().await;
    let ids = [test.store("k", 0, "a", false).await, test.store("k", 1, "b", true).await];
    let sealed = async || {
        let select =
            sqlx::query_as::<_, (i64, i64)>("SELECT COUNT(*), (SELECT size FROM shares) FROM sealed");
        test.ledger.sweep().await.unwrap();
        select.fetch_one(&mut test.connect().await).await.unwrap()
    };
    test.sql(&format!("UPDATE sealed SET expires = expires - {}", 30 * DAY_MS - 600_000)).await;
    // Each of its two texts has a nonce of 12 bytes and a tag of 16.
    assert_eq!((sealed().await, test.held("k", &ids).await), ((2, 2 * (12 + 1 + 16)), vec![true, true]));
    test.sql("UPDATE sealed SET expires = expires - 600000").await;
    assert_eq!(test.held("k", &ids).await, [false, true]);
    assert_eq!((sealed().await, test.held("k", &ids).await), ((1, 0), vec![false, true]));
}

#[tokio::test]
async fn a_key_that_fills_its_share_has_no_room_and_loses_nothing() {
    let test = Fixture::new().await;
    // Each response takes a little over 2000 bytes, so the eleventh fills the share.
    let (ledger, text) = (test.ledger.clone().with_response_storage(21_000), "x".repeat(1000));
    let has_room = async |key| ledger.room_for_responses(key).await.unwrap() > 0;
    let mut ids = Vec::new();
    for number in 0..11 {
        assert!(has_room("loud").await);
        ids.push(test.store("loud", number, &text, false).await);
    }
    assert_eq!((has_room("loud").await, has_room("quiet").await), (false, true));
    assert_eq!(test.held("loud", &ids).await, [true; 11]);

    // What is deleted or erased counts no more.
    test.recorder.remove(vec![pavio_ledger::Change::Delete(public_id(10))]).await.unwrap();
    assert!(has_room("loud").await);
    assert_eq!(test.erase(Erasure::Before(Timestamp::now())).await.counts.stored_responses, 10);
    assert_eq!(ledger.room_for_responses("loud").await.unwrap(), 21_000);
}
