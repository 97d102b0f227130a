//! Requests that end before a key of theirs is accepted. Anyone can cause them, so past a rate they are only counted.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pavio_ledger::{Entry, Pending, Recorder, RequestRecord, SERVER, Timestamp};
use serde_json::json;

use super::rate::Rates;

/// Of all strangers together, each with a record and a line of the log.
const RECORDED_A_MINUTE: NonZeroU32 = NonZeroU32::new(60).unwrap();

#[derive(Default)]
pub struct Strangers {
    rate: Rates,
    tally: Mutex<Option<Tally>>,
}

/// The refusals that are not on record yet.
struct Tally {
    since: Timestamp,
    /// By the error's code.
    errors: BTreeMap<String, u64>,
    /// By the name of the key, for those that were revoked or have expired.
    keys: BTreeMap<String, u64>,
}

impl Strangers {
    fn tally(&self) -> MutexGuard<'_, Option<Tally>> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False if this refusal should have a record of its own.
    pub fn count_if_past_limit(&self, key: Option<String>, refusal: &RequestRecord) -> bool {
        if self.rate.take("", RECORDED_A_MINUTE).is_ok() {
            return false;
        }
        let mut tally = self.tally();
        let new = || Tally { since: Timestamp::now(), errors: BTreeMap::new(), keys: BTreeMap::new() };
        let Tally { errors, keys, .. } = tally.get_or_insert_with(new);
        // One that left before its answer has no error.
        let error = refusal.error.as_deref().unwrap_or(refusal.outcome.name());
        *errors.entry(error.to_owned()).or_default() += 1;
        if let Some(key) = key {
            *keys.entry(key).or_default() += 1;
        }
        true
    }

    /// Puts those counted so far in one record and one line of the log.
    pub fn record(&self, recorder: &Recorder) -> Option<Pending> {
        let Tally { since, errors, keys } = self.tally().take()?;
        let count: u64 = errors.values().sum();
        tracing::warn!(count, %since, "more requests without a valid key were refused");
        let details = json!({"count": count, "since": since, "errors": errors, "keys": keys});
        Some(recorder.record(Entry::event("refusals_counted", SERVER, details)))
    }
}
