//! Records whose commit failed. They go first in the next.

use std::collections::HashSet;

use crate::chain::Chain;
use crate::database::Connection;
use crate::record::Details;
use crate::{Change, Entry, Error, SERVER};

/// How many records wait in memory for a disk that takes no writes.
const MAX_ENTRIES: usize = 10_000;

#[derive(Default)]
pub struct Backlog {
    pub entries: Vec<Entry>,
    num_lost: u64,
    unanswered: Option<UnansweredCommit>,
}

/// If it took effect all the same, writing its records again would bill them twice.
struct UnansweredCommit {
    /// The head that it would have left.
    chain: Chain,
    /// The ids of its records, and the lost ones that it counted.
    ids: HashSet<String>,
    num_lost: u64,
}

impl Backlog {
    pub fn keep(&mut self, mut entry: Entry) {
        entry.drop_content();
        if std::mem::take(&mut entry.changes).iter().any(|change| matches!(change, Change::Answer(_))) {
            entry.waive_cost();
        }
        if let Details::Request(request) = &mut entry.details {
            request.fail_unwritten();
        }
        // Only requests that were running at the failure are admitted, so those are few.
        if self.entries.len() < MAX_ENTRIES || entry.is_admitted {
            self.entries.push(entry);
        } else {
            self.num_lost += 1;
        }
    }

    /// Leaves only the number of the requests that never ran.
    pub fn shorten(&mut self) {
        self.num_lost += self.entries.extract_if(.., |entry| !entry.is_admitted).count() as u64;
    }

    /// The record that counts those that were not kept.
    pub fn lost(&self) -> Option<Entry> {
        let details = serde_json::json!({"count": self.num_lost});
        (self.num_lost > 0).then(|| Entry::event("records_lost", SERVER, details))
    }

    /// Notes a commit that is about to be sent, with the records of `ids` and, if `is_included`, all that are here.
    pub fn expect(&mut self, chain: Chain, mut ids: HashSet<String>, is_included: bool) {
        let mut num_lost = 0;
        if is_included {
            ids.extend(self.entries.iter().map(|entry| entry.id.clone()));
            num_lost = self.num_lost;
        }
        self.unanswered = Some(UnansweredCommit { chain, ids, num_lost });
    }

    /// Forgets what the expected commit wrote.
    pub fn confirm(&mut self) {
        if let Some(UnansweredCommit { ids, num_lost, .. }) = self.unanswered.take() {
            self.entries.retain(|entry| !ids.contains(&entry.id));
            self.num_lost -= num_lost;
        }
    }

    /// Finds out whether a commit whose answer never came took effect.
    pub async fn resolve(&mut self, connection: &mut Connection) -> Result<(), Error> {
        match &self.unanswered {
            Some(commit) if commit.chain.is_stored(connection).await? => self.confirm(),
            _ => self.unanswered = None,
        }
        Ok(())
    }
}
